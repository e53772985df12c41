//! How processes begin.

use alloc::boxed::Box;
use alloc::rc::Rc;
use core::cell::{Cell, RefCell};

use linux_raw_sys::general::{CAP_SYS_ADMIN, CAP_SYS_RESOURCE, RLIMIT_NPROC, SIGKILL};

use super::family::{self, Family};
use super::life::{STACK_COST, finish_thread, live};
use super::{Ending, Process, Settings, Thread, new_id, processes, sandbox};
use crate::host::{self, Host};
use crate::memory::{self, ProcessMemory};
use crate::platform::Forking;
use crate::sched::{self, Stack};
use crate::time::{self, MILLISECOND};
use crate::user::UserPtr;
use crate::{Errno, Result, code, kernel, log, task};

/// How a child differs from its parent.
#[derive(Default)]
pub struct Birth {
    /// As for `vfork`: the child runs in its parent's memory and host process, until it executes a program.
    pub borrows_memory: bool,
    /// 0 for the parent's.
    pub stack: u64,
    pub thread_pointer: Option<u64>,
    pub exit_signal: u32,
    /// Where the child finds its id, unless 0.
    pub id_at: u64,
}

/// Fails as `fork` does if the guest has no second process to give, and says why the first time.
fn forking() -> Result<&'static dyn Forking> {
    kernel().platform.forking().map_err(|cause| {
        if !kernel().tasks.explained_refusal.replace(true) {
            match cause {
                Errno::EINVAL => log!("the program gets ENOSYS for a new process, since the guest runs with --no-fork"),
                _ => log!(
                    "the program gets ENOSYS for a new process, since the host refused the guest a user namespace \
                     ({cause:?}); see `solo5-nabla doctor`"
                ),
            }
        }
        Errno::ENOSYS
    })
}

fn check_count() -> Result<()> {
    let (table, limit) = (&kernel().tasks, forking()?.limit());
    if table.processes.borrow().len() >= limit && !table.explained_limit.replace(true) {
        log!("the guest has its limit of {limit} processes, and gets EAGAIN for more; raise --pids-limit");
    }
    if table.is_closing.get() || table.processes.borrow().len() >= limit { Err(Errno::EAGAIN) } else { Ok(()) }
}

/// `RLIMIT_NPROC` counts a user's threads, and those of its processes that have yet to be waited for.
pub(super) fn check_user_limit() -> Result<()> {
    let (caller, limit) = (task::credentials(), task::process().limits.current(RLIMIT_NPROC));
    if limit == u64::MAX || caller.user.real == 0 || caller.can(CAP_SYS_RESOURCE) || caller.can(CAP_SYS_ADMIN) {
        return Ok(());
    }
    let of_user = processes().into_iter().filter(|it| it.credentials().user.real == caller.user.real);
    let count: usize = of_user.map(|process| process.threads.borrow().len().max(1)).sum();
    if (count as u64) < limit { Ok(()) } else { Err(Errno::EAGAIN) }
}

/// `copied` is how many bytes of private memory the child gets.
fn check_room(copied: usize) -> Result<()> {
    check_count()?;
    check_user_limit()?;
    if task::thread().signals.is_ending() {
        return Err(Errno::EAGAIN);
    }
    memory::ensure_room(copied + STACK_COST).inspect_err(|_| {
        if !kernel().tasks.explained_shortage.replace(true) {
            log!("a fork gets ENOMEM, since the child's copy of {} MiB doesn't fit; raise --mem", copied >> 20);
        }
    })
}

/// A process that has ended counts against the host's limit for a moment more.
fn new_host(check: impl Fn() -> Result<()>) -> Result<Rc<Host>> {
    const PATIENCE: u32 = 1000;
    for _ in 0..PATIENCE {
        check()?;
        match host::fork() {
            Err(Errno::EAGAIN) => sched::sleep_uninterruptibly(time::after(MILLISECOND)),
            outcome => return outcome,
        }
    }
    Err(Errno::EAGAIN)
}

impl Process {
    /// All that a child has from its parent, but for its memory and its thread.
    fn inherit(parent: &Rc<Self>, memory: ProcessMemory, exit_signal: u32) -> Self {
        Self {
            id: new_id(),
            descriptors: parent.descriptors.clone(),
            fs: parent.fs.clone(),
            limits: parent.limits.clone(),
            memory,
            program: RefCell::new(parent.program.borrow().clone()),
            signals: parent.signals.for_child(),
            settings: Settings {
                is_subreaper: Cell::new(false),
                parent_death_signal: Cell::new(0),
                ..parent.settings.clone()
            },
            sandbox: parent.sandbox.clone(),
            family: Family::of_child(parent, exit_signal),
            ..Self::default()
        }
    }
}

/// Makes a child whose one thread returns 0 from the current call. It runs once the caller returns or blocks.
pub fn fork(birth: &Birth) -> Result<Rc<Thread>> {
    let parent = task::thread();
    let space = &parent.process.memory;
    let stack = Stack::take()?;
    let host = if birth.borrows_memory {
        check_room(0).map(|()| parent.context.host())
    } else {
        code::count_childrens_traps(&parent);
        new_host(|| check_room(space.inherited_bytes()))
    };
    let host = host.inspect_err(|_| stack.give_back())?;

    let memory = if birth.borrows_memory { space.lend() } else { space.copy() };
    let process = Rc::new(Process::inherit(&parent.process, memory, birth.exit_signal));
    let confinement = sandbox::confine_by_image(&parent.process, &process);
    let child = parent.copy(process.id, process.clone(), birth.stack, birth.thread_pointer);
    child.signals.alternate_stack.set(parent.signals.alternate_stack.get());
    family::register(&process);
    if !birth.borrows_memory {
        host.owner.replace(Rc::downgrade(&process));
    }
    let (id_at, is_copy) = (UserPtr::new(birth.id_at), !birth.borrows_memory);
    let work = move || {
        if is_copy {
            task::process().memory.settle_in_child();
            if confinement.is_some_and(|rules| sandbox::settle(rules).is_err()) {
                task::exit_process(127);
            }
        }
        _ = id_at.write_unless_null(task::process().id);
        live();
    };
    sched::start(&child, stack, host, Box::new(work));
    Ok(child)
}

/// Holds the parent of a `vfork` until the child has executed a program or ended.
pub fn wait_for_program(child: &Process, has_lent: bool) {
    let (thread, watcher) = (task::thread(), crate::wait::current_watcher());
    child.family.changed.add(watcher.clone());
    let is_underway = || !child.family.has_executed.get() && child.ending().is_none() && !thread.signals.is_ending();
    while child.memory.is_borrowed() || !has_lent && is_underway() {
        // The memory goes with its owner, and so must the child.
        if thread.signals.is_ending() {
            task::end_process(child, Ending::Killed(SIGKILL));
        }
        sched::sleep_uninterruptibly(None);
    }
    child.family.changed.remove(&watcher);
}

/// Before a new program is loaded: a process that has no memory of its own moves to a host process of its own.
pub(crate) fn move_out() -> Result<()> {
    let thread = task::thread();
    if thread.process.memory.is_lodger() {
        let host = new_host(|| if thread.signals.is_ending() { Err(Errno::EINTR) } else { Ok(()) })?;
        host.owner.replace(Rc::downgrade(&thread.process));
        thread.process.memory.become_own();
        thread.process.family.changed.wake(0);
        sched::move_to(host);
        memory::clear_host();
    }
    // For a parent that waits without having lent its memory.
    thread.process.family.changed.wake(0);
    Ok(())
}

/// Starts a process without a parent, in a session of its own, with no memory and no descriptors. It doesn't block.
///
/// `start` runs on the new process's thread, as root, and ends by executing a program. If it fails instead, the process
/// exits as a shell's child would.
pub fn spawn(start: impl FnOnce() -> Result<()> + 'static) -> Result<Rc<Process>> {
    check_count()?;
    let (stack, id) = (Stack::take()?, new_id());
    let process =
        Rc::new(Process { id, memory: ProcessMemory::none(), family: Family::of_leader(id), ..Process::default() });
    let thread = Thread::new(id, process.clone(), Rc::default());
    process.threads.borrow_mut().push(thread.clone());
    family::register(&process);
    let work = move || match start() {
        Ok(()) if !task::process().memory.is_lodger() => live(),
        outcome => {
            task::exit_process(if outcome == Err(Errno::ENOENT) { 127 } else { 126 });
            finish_thread();
        }
    };
    sched::start(&thread, stack, host::first(), Box::new(work));
    Ok(process)
}
