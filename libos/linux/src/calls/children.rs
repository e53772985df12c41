//! Making threads and processes, and waiting for children.

use alloc::rc::Rc;

use linux_raw_sys::general::*;
use linux_raw_sys::ptrace::{PTRACE_EVENT_CLONE, PTRACE_EVENT_FORK, PTRACE_EVENT_VFORK, PTRACE_EVENT_VFORK_DONE};

use super::{Task, lacking, resources};
use crate::ipc::semaphores;
use crate::memory::PAGE_SIZE;
use crate::memory::user::UserPtr;
use crate::platform::Plain;
use crate::platform::convert::Integer;
use crate::task::namespaces::{Choice, SEVERAL};
use crate::task::signal::{self, Info};
use crate::task::{Change, ForkOptions, Process, Thread, pidfd, ptrace};
use crate::{Errno, Result, sched, task};

/// Above this an address can't be loaded into a segment's base.
pub const ADDRESSES_END: u64 = (1 << 47) - 4096;
const FOR_ANY: u32 = CLONE_SYSVSEM
    | CLONE_SETTLS
    | CLONE_PARENT_SETTID
    | CLONE_CHILD_SETTID
    | CLONE_CHILD_CLEARTID
    | CLONE_DETACHED
    | CLONE_IO
    | CLONE_PTRACE
    | CLONE_UNTRACED;
pub const NAMESPACES: u32 =
    CLONE_NEWNS | CLONE_NEWCGROUP | CLONE_NEWUTS | CLONE_NEWIPC | CLONE_NEWUSER | CLONE_NEWPID | CLONE_NEWNET;

#[derive(Default)]
struct Cloning {
    flags: u64,
    exit_signal: u64,
    stack: u64,
    thread_pointer: u64,
    /// These three are addresses.
    parent_id: u64,
    child_id: u64,
    pidfd: u64,
}

impl Cloning {
    fn has(&self, flag: u32) -> bool {
        self.flags & u64::from(flag) != 0
    }

    fn thread_pointer(&self) -> Option<u64> {
        self.has(CLONE_SETTLS).then_some(self.thread_pointer)
    }

    fn thread(&self, task: &Task) -> Result<Rc<Thread>> {
        const NEEDED: u32 = CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD;
        if self.flags & !u64::from(FOR_ANY | CLONE_PARENT) != NEEDED.into() {
            return Err(Errno::EINVAL);
        }
        let child = task::clone_thread(self.stack, self.thread_pointer(), task)?;
        if self.has(CLONE_CHILD_SETTID) {
            _ = UserPtr::new(self.child_id).write(child.id.get(), task);
        }
        Ok(child)
    }

    fn process(&self, number: u32, task: &mut Task) -> Result<Rc<Thread>> {
        const SHARED: u32 = CLONE_VM | CLONE_FILES | CLONE_FS | CLONE_SIGHAND | CLONE_PARENT;
        let known = u64::from(FOR_ANY | SHARED | SEVERAL | CLONE_VFORK | CLONE_PIDFD) | CLONE_CLEAR_SIGHAND;
        let clashes = self.has(CLONE_NEWNS) && self.has(CLONE_FS)
            || self.has(CLONE_NEWIPC) && self.has(CLONE_SYSVSEM)
            || self.has(CLONE_SIGHAND) && (!self.has(CLONE_VM) || self.flags & CLONE_CLEAR_SIGHAND != 0)
            || self.has(CLONE_PARENT) && task.process().parent().is_none();
        if self.has(NAMESPACES & !SEVERAL) {
            return Err(Errno::EPERM);
        } else if self.exit_signal > signal::LAST.into() || clashes {
            return Err(Errno::EINVAL);
        } else if self.flags & !known != 0 {
            return lacking(number, ", with these flags,", task);
        } else if self.has(CLONE_PIDFD) {
            UserPtr::new(self.pidfd).write(task.descriptors().next_free(0, task)?, task)?;
        }
        let namespaces = Choice::fresh(self.flags.low_bits(), task)?;
        let child = task::fork(
            &ForkOptions {
                borrows_memory: self.has(CLONE_VM),
                shares_descriptors: self.has(CLONE_FILES),
                shares_directories: self.has(CLONE_FS),
                shares_handlers: self.has(CLONE_SIGHAND),
                is_sibling: self.has(CLONE_PARENT),
                stack: self.stack,
                thread_pointer: self.thread_pointer(),
                exit_signal: self.exit_signal.saturate::<u32>(),
                id_at: if self.has(CLONE_CHILD_SETTID) { self.child_id } else { 0 },
            },
            task,
        )?;
        namespaces.give_to(&child, task);
        if self.flags & CLONE_CLEAR_SIGHAND != 0 {
            child.process.signals.forget_handlers(task);
        }
        if self.has(CLONE_PIDFD) {
            _ = UserPtr::new(self.pidfd).write(pidfd::open(child.process.clone(), 0, task).unwrap_or(-1), task);
        }
        Ok(child)
    }

    fn run(&self, number: u32, task: &mut Task) -> Result<i32> {
        if self.thread_pointer().is_some_and(|address| address >= ADDRESSES_END) {
            return Err(Errno::EPERM);
        }
        let child = if self.has(CLONE_THREAD) { self.thread(task) } else { self.process(number, task) }?;
        let id = child.id.get();
        if self.has(CLONE_PARENT_SETTID) {
            _ = UserPtr::new(self.parent_id).write(id, task);
        }
        if self.has(CLONE_CHILD_CLEARTID) {
            child.clear_on_exit.set(self.child_id);
        }
        if self.has(CLONE_SYSVSEM) {
            child.semaphore_undo.replace(Some(semaphores::undo(task) as _));
        }
        if task.thread().is_traced() {
            self.tell_tracer(&child, task);
        }
        if self.has(CLONE_VFORK) {
            task::wait_for_program(&child.process, self.has(CLONE_VM), task);
            ptrace::stops::at_event(PTRACE_EVENT_VFORK_DONE, id.saturate(), task);
        }
        sched::quota::pay(task);
        Ok(id)
    }

    fn tell_tracer(&self, child: &Rc<Thread>, task: &mut Task) {
        let event = match self.exit_signal {
            _ if self.has(CLONE_VFORK) => PTRACE_EVENT_VFORK,
            signal if signal == SIGCHLD.into() => PTRACE_EVENT_FORK,
            _ => PTRACE_EVENT_CLONE,
        };
        let is_reported = !self.has(CLONE_UNTRACED) && task.thread().reports(event);
        if is_reported || self.has(CLONE_PTRACE) {
            ptrace::pass_on(child, task);
        }
        if is_reported {
            ptrace::stops::at_event(event, child.id.get().saturate(), task);
        }
    }
}

/// Reads a structure of which the caller may know fewer fields or more. Those that we don't know must be zero.
pub fn read_extensible<T: Plain>(from: UserPtr, size: usize, task: &Task) -> Result<T> {
    let (mut value, bytes) =
        (T::zeroed(), if size <= PAGE_SIZE { from.read_vec(size, task) } else { Err(Errno::E2BIG) }?);
    let (known, rest) = bytes.split_at(size.min(size_of::<T>()));
    value.as_bytes_mut()[..known.len()].copy_from_slice(known);
    if rest.iter().all(|&byte| byte == 0) { Ok(value) } else { Err(Errno::E2BIG) }
}

fn fork(flags: u32, task: &mut Task) -> Result<i32> {
    Cloning { flags: flags.into(), exit_signal: SIGCHLD.into(), ..Cloning::default() }.run(__NR_fork, task)
}

/// The first change among the children that are `wanted`. None if there is none yet, and the options say not to wait.
/// `wanted` gets the id of a child or of a traced thread, and its process.
fn wait(
    wanted: impl Fn(i32, &Process) -> bool,
    options: u32,
    to: UserPtr<rusage>,
    task: &mut Task,
) -> Result<Option<(i32, Change, Info)>> {
    let (parent, thread) = (task.process(), task.thread());
    let is_of_kind = |child: &Process| {
        (options & __WALL != 0 || (child.family.exit_signal.get() != SIGCHLD) == (options & __WCLONE != 0))
            && (options & __WNOTHREAD == 0 || child.is_child_of(&thread))
    };
    let is_asked = |child: &Process, change: &Change, task: &Task| match change {
        Change::Ended(_) => options & WEXITED != 0,
        // A tracer hears of that from each thread.
        Change::Stopped(_) => options & WSTOPPED != 0 && !child.is_traced_by(&parent, task),
        Change::Continued => options & WCONTINUED != 0,
    };
    let found = parent.family.children_changed.retry_unless(options & WNOHANG != 0, task, |task| {
        let otherwise = match parent.changed_tracee(|it| wanted(it.id.get(), &it.process), options & WEXITED != 0, task)
        {
            Ok((tracee, change)) => return Ok((tracee.process.clone(), Some(tracee), change)),
            Err(error) => error,
        };
        let mut children =
            parent.children().into_iter().filter(|child| wanted(child.id, child) && is_of_kind(child)).peekable();
        children.peek().ok_or(otherwise)?;
        let change_of = |child: &Process| child.family.unreported.get().filter(|it| is_asked(child, it, task));
        children.find_map(|child| change_of(&child).map(|it| (child, None, it))).ok_or(Errno::EAGAIN)
    });
    let (child, tracee, change) = match found {
        Err(Errno::EAGAIN) => return Ok(None),
        found => found?,
    };
    let usage = child.usage() + child.family.children_usage.get();
    if let Some(tracee) = tracee {
        if options & WNOWAIT == 0 {
            parent.note_reported(&tracee, task);
        }
        to.write_unless_null(resources::describe(usage), task)?;
        return Ok(Some((tracee.id.get(), change, tracee.info_for_tracer(change, task))));
    }
    if options & WNOWAIT == 0 {
        child.family.unreported.set(None);
        if matches!(change, Change::Ended(_)) {
            parent.family.children_usage.update(|sum| sum + usage);
            task::reap(&child, task);
        }
    }
    to.write_unless_null(resources::describe(usage), task)?;
    Ok(Some((child.id, change, change.info(&child, task))))
}

const WHOSE: u32 = __WALL | __WCLONE | __WNOTHREAD;

impl Task {
    fn clone(&mut self, flags: u32, stack: u64, parent_id: u64, child_id: u64, thread_pointer: u64) -> Result<i32> {
        let (flags, exit_signal) = ((flags & !CSIGNAL).into(), (flags & CSIGNAL).into());
        Cloning { flags, exit_signal, stack, thread_pointer, parent_id, child_id, pidfd: parent_id }
            .run(__NR_clone, self)
    }

    fn clone3(&mut self, arguments: UserPtr<u8>, size: usize) -> Result<i32> {
        if size < CLONE_ARGS_SIZE_VER0 as usize {
            return Err(Errno::EINVAL);
        }
        let [flags, pidfd, child_id, parent_id, exit_signal, stack, stack_size, thread_pointer, ids, id_count, _group] =
            read_extensible::<[u64; 11]>(arguments, size, self)?;
        let keeps_parent = flags & u64::from(CLONE_THREAD | CLONE_PARENT) != 0;
        if flags & u64::from(CLONE_DETACHED) != 0
            || keeps_parent && exit_signal != 0
            || (stack == 0) != (stack_size == 0)
            || (ids == 0) != (id_count == 0)
        {
            return Err(Errno::EINVAL);
        } else if id_count != 0 {
            // Nobody may choose a child's id.
            return Err(Errno::EPERM);
        }
        let stack = stack.wrapping_add(stack_size);
        Cloning { flags, exit_signal, stack, thread_pointer, parent_id, child_id, pidfd }.run(__NR_clone3, self)
    }

    fn wait4(&mut self, target: i32, status: UserPtr<u32>, options: u32, usage: UserPtr<rusage>) -> Result<i32> {
        if options & !(WNOHANG | WUNTRACED | WCONTINUED | WHOSE) != 0 {
            return Err(Errno::EINVAL);
        }
        let group = if target == 0 { self.process().group() } else { target.checked_neg().ok_or(Errno::ESRCH)? };
        let wanted =
            |id, child: &Process| if target > 0 { id == target } else { target == -1 || child.group() == group };
        let Some((id, change, _)) = wait(wanted, options | WEXITED, usage, self)? else { return Ok(0) };
        status.write_unless_null(change.status(), self).map(|()| id)
    }

    fn waitid(&mut self, kind: u32, id: i32, to: UserPtr<Info>, options: u32, usage: UserPtr<rusage>) -> Result<()> {
        const CHANGES: u32 = WEXITED | WSTOPPED | WCONTINUED;
        if options & !(WNOHANG | WNOWAIT | CHANGES | WHOSE) != 0 || options & CHANGES == 0 {
            return Err(Errno::EINVAL);
        }
        let found = match (kind, id) {
            (P_ALL, _) => wait(|_, _| true, options, usage, self)?,
            (P_PID, 1..) => wait(|child, _| child == id, options, usage, self)?,
            (P_PGID, 0..) => {
                let group = if id == 0 { self.process().group() } else { id };
                wait(|_, child| child.group() == group, options, usage, self)?
            }
            (P_PIDFD, 0..) => {
                let open = self.descriptors().get(id, self)?;
                let (process, no_wait) = (pidfd::process_of(&open)?, if open.is_nonblocking() { WNOHANG } else { 0 });
                let found = wait(|_, child| core::ptr::eq(child, &*process), options | no_wait, usage, self)?;
                if found.is_none() && options & WNOHANG == 0 {
                    return Err(Errno::EAGAIN);
                }
                found
            }
            _ => return Err(Errno::EINVAL),
        };
        to.write_unless_null(found.map(|(_, _, info)| info).unwrap_or_default(), self)
    }

    fn pidfd_open(&mut self, id: i32, flags: u32) -> Result<i32> {
        if id <= 0 || flags & !O_NONBLOCK != 0 {
            return Err(Errno::EINVAL);
        }
        pidfd::open(
            Some(task::find_process(id, self)?).filter(|process| process.id == id).ok_or(Errno::EINVAL)?,
            flags,
            self,
        )
    }
}

calls! {
    __NR_clone => Task::clone,
    __NR_clone3 => Task::clone3,
    __NR_fork => |task| fork(0, task),
    __NR_vfork => |task| fork(CLONE_VM | CLONE_VFORK, task),
    __NR_wait4 => Task::wait4,
    __NR_waitid => Task::waitid,
    __NR_pidfd_open => Task::pidfd_open,
}
