//! How processes begin.

use alloc::rc::Rc;
use core::cell::Cell;

use linux_raw_sys::general::{CAP_SYS_ADMIN, CAP_SYS_RESOURCE, RLIMIT_NPROC, SIGKILL};

use super::family::Family;
use super::lifecycle::{finish_thread, run_thread};
use super::{Context, Ending, Process, Settings, Thread, family, new_id, processes, sandbox};
use crate::fs::log;
use crate::memory::STACK_COST;
use crate::memory::user::UserPtr;
use crate::mm::{ProcessMemory, code};
use crate::platform::Forking;
use crate::sched::time::{self, MILLISECOND};
use crate::sched::vcpu::{self, Vcpu};
use crate::sched::{Lock, Stack};
use crate::{Errno, Result, memory, mm, sched, task};

/// How a child differs from its parent.
#[derive(Default)]
pub struct ForkOptions {
    /// As for `vfork`: the child runs in its parent's memory and host process, until it executes a program.
    pub borrows_memory: bool,
    /// These three last until either executes a program.
    pub shares_descriptors: bool,
    pub shares_directories: bool,
    pub shares_handlers: bool,
    /// It becomes a child of the caller's parent.
    pub is_sibling: bool,
    /// 0 for the parent's.
    pub stack: u64,
    pub thread_pointer: Option<u64>,
    pub exit_signal: u32,
    /// Where the child finds its id, unless 0.
    pub id_at: u64,
}

/// Fails as `fork` does if the guest has no second process to give, and says why the first time.
fn forking(cx: &Context) -> Result<&'static dyn Forking> {
    cx.platform().forking().map_err(|cause| {
        if !cx.tasks().explained_refusal.replace(true) {
            match cause {
                Errno::EINVAL => {
                    log!(cx, "the program gets ENOSYS for a new process, since the guest runs with --no-fork")
                }
                _ => log!(
                    cx,
                    "the program gets ENOSYS for a new process, since the host refused the guest a user namespace \
                     ({cause:?}); see `solo5-nabla doctor`"
                ),
            }
        }
        Errno::ENOSYS
    })
}

fn check_count(cx: &Context) -> Result<()> {
    let (table, limit) = (&cx.tasks(), forking(cx)?.limit());
    if table.processes.read(cx).len() >= limit && !table.explained_limit.replace(true) {
        log!(cx, "the guest has its limit of {limit} processes, and gets EAGAIN for more; raise --pids-limit");
    }
    if table.is_closing.get() || table.processes.read(cx).len() >= limit { Err(Errno::EAGAIN) } else { Ok(()) }
}

/// Whether the current user would be over `RLIMIT_NPROC` with that many more. It counts a user's threads, and those of
/// its processes that have yet to be waited for.
fn exceeds_user_limit(more: isize, cx: &Context) -> bool {
    let (user, limit) = (cx.credentials().user.real, cx.limit(RLIMIT_NPROC));
    let of_user = || processes(cx).into_iter().filter(|it| it.credentials(cx).user.real == user);
    let count = || of_user().map(|process| process.threads.read(cx).len().max(1)).sum::<usize>();
    limit != u64::MAX && user != 0 && count().saturating_add_signed(more) as u64 > limit
}

pub(super) fn check_user_limit(cx: &Context) -> Result<()> {
    let caller = cx.credentials();
    if !caller.can(CAP_SYS_RESOURCE) && !caller.can(CAP_SYS_ADMIN) && exceeds_user_limit(1, cx) {
        return Err(Errno::EAGAIN);
    }
    cx.thread().is_over_user_limit.set(false);
    Ok(())
}

/// Programs seldom check `setuid`. So as on Linux it succeeds for a user who has too many others already, and the
/// `execve` after it fails.
pub fn note_new_user(cx: &Context) {
    cx.thread().is_over_user_limit.set(exceeds_user_limit(-1, cx));
}

pub fn check_user_limit_for_program(cx: &Context) -> Result<()> {
    let is_over = &cx.thread().is_over_user_limit;
    is_over.set(is_over.get() && exceeds_user_limit(0, cx));
    if is_over.get() { Err(Errno::EAGAIN) } else { Ok(()) }
}

fn check_limits(cx: &Context) -> Result<()> {
    check_count(cx)?;
    check_user_limit(cx)?;
    if cx.thread().signals.is_ending() { Err(Errno::EAGAIN) } else { Ok(()) }
}

/// A process that has ended counts against the host's limit for a moment more.
fn new_vcpu(cx: &mut Context, check: impl Fn(&mut Context) -> Result<()>) -> Result<Rc<Vcpu>> {
    const ATTEMPTS: u32 = 1000;
    for _ in 0..ATTEMPTS {
        check(cx)?;
        match vcpu::fork(cx) {
            Err(Errno::EAGAIN) => sched::sleep_uninterruptibly(time::after(MILLISECOND, cx), cx),
            outcome => return outcome,
        }
    }
    Err(Errno::EAGAIN)
}

impl Process {
    /// All that a child has from its parent, but for its memory and its thread.
    fn inherit(parent: &Rc<Self>, memory: ProcessMemory, options: &ForkOptions, cx: &Context) -> Self {
        Self {
            id: new_id(cx),
            descriptors: parent.descriptors.for_child(options.shares_descriptors),
            directories: parent.directories.for_child(options.shares_directories),
            started: time::monotonic(cx),
            limits: parent.limits.clone(),
            memory,
            program: Lock::new(parent.program.get()),
            signals: parent.signals.for_child(options.shares_handlers),
            settings: Settings {
                is_subreaper: Cell::new(false),
                parent_death_signal: Cell::new(0),
                ..parent.settings.clone()
            },
            sandbox: parent.sandbox.clone(),
            family: if options.is_sibling {
                parent.family.of_sibling()
            } else {
                Family::of_child(parent, options.exit_signal, cx)
            },
            ..Self::default()
        }
    }
}

/// Makes a child whose one thread returns 0 from the current call. It runs once the caller returns or blocks.
pub fn fork(options: &ForkOptions, cx: &mut Context) -> Result<Rc<Thread>> {
    let parent = cx.thread();
    let space = &parent.process.memory;
    let stack = Stack::take(cx)?;
    let vcpu = if options.borrows_memory {
        check_limits(cx).and_then(|()| memory::ensure_room(STACK_COST, cx)).map(|()| parent.sched.vcpu())
    } else {
        if !parent.is_traced() {
            code::count_childrens_traps(space, &parent.code_rights(), cx);
        }
        new_vcpu(cx, |cx| {
            check_limits(cx)?;
            space.prepare_copy(STACK_COST, cx)?;
            // It may have waited for memory.
            check_limits(cx)
        })
    };
    let vcpu = vcpu.inspect_err(|_| stack.give_back(cx))?;

    let memory = if options.borrows_memory { space.lend() } else { space.copy(cx) };
    let process = Rc::new(Process::inherit(&parent.process, memory, options, cx));
    let confinement = sandbox::confine_by_image(&parent.process, &process, cx);
    let child = parent.copy(process.id, process.clone(), options.stack, options.thread_pointer, cx);
    child.signals.alternate_stack.set(parent.signals.alternate_stack.get());
    family::register(&process, cx);
    if !options.borrows_memory {
        super::set_owner(&vcpu, &process);
    }
    let (id_at, is_copy) = (UserPtr::new(options.id_at), !options.borrows_memory);
    let work = move |cx: &mut Context| {
        if is_copy
            && (cx.process().memory.withhold_in_child(cx).is_err()
                || confinement.is_some_and(|rules| sandbox::withhold_memory(rules, cx).is_err()))
        {
            task::exit_process(127, cx);
        }
        _ = id_at.write_unless_null(cx.process_id(), cx);
        run_thread(cx);
    };
    sched::start(child.clone(), stack, vcpu, cx, work);
    Ok(child)
}

/// Holds the parent of a `vfork` until the child has executed a program or ended.
pub fn wait_for_program(child: &Process, has_lent: bool, cx: &mut Context) {
    let (thread, watcher) = (cx.thread(), crate::sched::wait::current_watcher(cx));
    child.family.changed.add(watcher.clone(), cx);
    let is_underway = || !child.family.has_executed.get() && child.ending().is_none() && !thread.signals.is_ending();
    while child.memory.is_borrowed() || !has_lent && is_underway() {
        // The memory goes with its owner, and so must the child.
        if thread.signals.is_ending() {
            task::end_process(child, Ending::Killed(SIGKILL), cx);
        }
        sched::sleep_uninterruptibly(None, cx);
    }
    child.family.changed.remove(&watcher, cx);
}

/// One of the other processes that run in this one's memory.
pub(super) fn borrower(owner: &Process, cx: &Context) -> Option<Rc<Process>> {
    let all = owner.memory.is_lent().then(|| processes(cx))?;
    all.into_iter().find(|it| it.memory.is_borrowed() && it.memory.identity() == owner.memory.identity())
}

/// Before a process leaves its memory. Those that run in it go with it.
pub(crate) fn end_borrowers(owner: &Process, cx: &mut Context) {
    while let Some(borrower) = borrower(owner, cx) {
        task::end_process(&borrower, Ending::Killed(SIGKILL), cx);
        borrower.family.changed.wait_uninterruptibly(cx, |_| !borrower.memory.is_borrowed());
    }
}

/// Before a new program is loaded: a process that has no memory of its own moves to a host process of its own.
///
/// `commit` is called once nothing can fail, and before the parent can hear of it.
pub(crate) fn leave_shared_vcpu(commit: impl FnOnce(), cx: &mut Context) -> Result<()> {
    let thread = cx.thread();
    let make = |cx: &mut Context| new_vcpu(cx, |_| if thread.signals.is_ending() { Err(Errno::EINTR) } else { Ok(()) });
    let vcpu = thread.process.memory.shares_vcpu().then(|| make(cx)).transpose()?;
    commit();
    if let Some(vcpu) = vcpu {
        super::set_owner(&vcpu, &thread.process);
        thread.process.memory.become_own(cx);
        thread.process.family.changed.wake(0, cx);
        sched::move_to(vcpu, cx);
        mm::clear_host(cx);
    }
    // For a parent that waits without having lent its memory.
    thread.process.family.changed.wake(0, cx);
    Ok(())
}

/// Starts a process without a parent, in a session of its own, with no memory and no descriptors.
///
/// `start` runs on the new process's thread, as root, and ends by executing a program. If it fails instead, the process
/// exits as a shell's child would.
pub fn spawn(cx: &Context, start: impl FnOnce(&mut Context) -> Result<()> + 'static) -> Result<Rc<Process>> {
    check_count(cx)?;
    let (stack, id) = (Stack::take(cx)?, new_id(cx));
    let process = Rc::new(Process {
        id,
        memory: ProcessMemory::none(),
        family: Family::of_leader(id),
        started: time::monotonic(cx),
        ..Process::default()
    });
    let thread = Thread::new(id, process.clone(), Rc::default());
    process.threads.write(cx).push(thread.clone());
    family::register(&process, cx);
    let work = move |cx: &mut Context| match start(cx) {
        Ok(()) if !cx.process().memory.shares_vcpu() => run_thread(cx),
        outcome => {
            task::exit_process(if outcome == Err(Errno::ENOENT) { 127 } else { 126 }, cx);
            finish_thread(cx);
        }
    };
    sched::start(thread, stack, vcpu::first(cx), cx, work);
    Ok(process)
}
