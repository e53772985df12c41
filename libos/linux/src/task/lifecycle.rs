//! How threads begin and end, their processes with them, and the guest with its first.

use alloc::boxed::Box;
use alloc::rc::Rc;

use linux_raw_sys::general::SIGKILL;

use super::{Context, Ending, Process, Thread, family, futex, new_id, processes, ptrace};
use crate::memory::user::UserPtr;
use crate::platform::arch::{self, SavedState};
use crate::sched::time::{self, Nanos, SECOND};
use crate::sched::{Stack, wait};
use crate::task::signal;
use crate::{Errno, Result, memory, mm, sched};

/// How long the guest's end waits for a process that it has killed. One that is stopped from outside never answers.
const KILL_TIMEOUT: Nanos = 10 * SECOND;

impl Thread {
    /// A thread of `process` that returns 0 from the call that this one, the current one, is in.
    pub(super) fn copy(
        &self,
        id: i32,
        process: Rc<Process>,
        stack: u64,
        thread_pointer: Option<u64>,
        cx: &Context,
    ) -> Rc<Self> {
        let child = Self::new(id, process, self.credentials.get());
        child.name.replace(self.name.get());
        child.namespaces.replace(self.namespaces.get());
        child.keyrings.session.replace(self.keyrings.session.get());
        child.keyrings.for_requests.set(self.keyrings.for_requests.get());
        child.timer_slack.inherit(&self.timer_slack);
        child.io_priority.set(self.io_priority.get());
        child.memory_policy.set(self.memory_policy.get());
        child.signals.inherit(&self.signals);
        child.sched.priority.set(self.sched.priority.get().for_child());
        child.sched.affinity.set(self.sched.affinity.get());
        child.frame.registers.set(self.frame.registers.get());
        child.frame.xmm.set(self.frame.xmm.get());
        child.frame.update(|registers| {
            registers.rax = 0;
            registers.rsp = if stack == 0 { registers.rsp } else { stack };
        });
        let mut saved = Box::new(SavedState::initial());
        saved.save();
        saved.bases.fs = thread_pointer.unwrap_or(saved.bases.fs);
        child.sched.saved.replace(Some(saved));
        child.process.threads.write(cx).push(child.clone());
        child
    }
}

/// Makes a thread like the current one, which returns 0 from the current call. It runs once the caller blocks.
pub fn clone_thread(stack: u64, thread_pointer: Option<u64>, cx: &Context) -> Result<Rc<Thread>> {
    let parent = cx.thread();
    super::fork::check_user_limit(cx)?;
    memory::ensure_room(memory::STACK_COST, cx).map_err(|_| Errno::EAGAIN)?;
    let own_stack = Stack::take_mapped(cx)?;
    let child = parent.copy(new_id(cx), parent.process.clone(), stack, thread_pointer, cx);
    sched::start(child.clone(), own_stack, parent.sched.vcpu(), cx, run_thread);
    Ok(child)
}

pub fn run_first_thread(cx: &mut Context) -> ! {
    run_thread(cx);
    loop {
        sched::sleep_uninterruptibly(None, cx);
    }
}

/// While the program runs, the stack holds nothing counted: if the host process is killed, it is thrown away.
pub(super) fn run_thread(cx: &mut Context) {
    sched::accept_deferred(cx);
    let frame = &raw const cx.thread().frame;
    // SAFETY: its host process holds the thread until it has ended.
    arch::run_program(unsafe { &*frame });
    finish_thread(cx);
}

pub(super) fn finish_thread(cx: &mut Context) {
    leave_process(cx);
    sched::finish_deferred(cx);
}

fn leave_process(cx: &mut Context) {
    let thread = cx.thread();
    let process = &thread.process;
    ptrace::stops::at_end(cx);
    release_futexes(&thread, cx);
    thread.semaphore_undo.take();
    thread.namespaces.take();
    thread.keyrings.own.take();
    thread.keyrings.session.take();
    process.threads.write(cx).retain(|other| !Rc::ptr_eq(other, &thread));
    ptrace::note_thread_end(&thread, cx);
    if !process.threads.read(cx).is_empty() {
        family::leave_children(&thread, cx);
        family::report_stop(process, cx);
        process.thread_ended.wake(0, cx);
        return signal::choose_takers(process, cx);
    }
    process.is_exiting.set(true);
    process.last_thread.replace(Some(thread.clone()));
    process.last_credentials.replace(thread.credentials.get());
    family::forget_stop(process);
    super::end_borrowers(process, cx);
    if process.is_first() {
        exit_guest(process.status.get().shell_status(), cx);
    }
    signal::stop_interrupting(&thread);
    signal::forget_all(&thread);
    process.unshare_all();
    process.memory.give_up(cx);
    process.family.changed.wake(0, cx);
    process.program.take();
    process.aio.clear();
    process.keyring.take();
    cx.descriptors().close_all(cx);
    cx.directories().forget_folders();
    // Its parent must find the files closed.
    sched::run_deferred(cx);
    process.memory.footprint.close(cx);
    if process.session() == process.id
        && let Some(terminal) = process.family.session.get().terminal.get().and_then(|it| it.upgrade())
    {
        terminal.note_leader_exit(process.id, cx);
    }
    sched::usage::settle(cx);
    family::announce_end(process, cx);
}

/// Tells those who wait for the thread, or for a lock of its, that it is gone.
pub fn release_futexes(thread: &Thread, cx: &mut Context) {
    futex::release_robust_list(thread.robust_list.take(), thread.id.get(), cx);
    futex::pass_on_locks(thread.id.get(), cx);
    let word = UserPtr::<u32>::new(thread.clear_on_exit.take());
    word.prepare(1, memory::Access::Write, cx);
    if !word.is_null() && word.write(0, cx).is_ok() {
        _ = futex::Futex::shared(word, cx).map(|futex| futex.wake(1, u32::MAX, cx));
    }
}

/// Ends the current thread when its call returns.
pub fn exit_thread(status: u8, cx: &Context) {
    let thread = cx.thread();
    if !thread.signals.is_ending() {
        thread.process.status.set(Ending::Exited(status));
        signal::end(&thread, cx);
    }
}

/// Ends every thread of the process, the current one when its call returns.
pub fn exit_process(status: u8, cx: &Context) {
    end_process(&cx.process(), Ending::Exited(status), cx);
}

/// Of several reasons to end, the first counts.
pub fn end_process(process: &Process, ending: Ending, cx: &Context) {
    if ending == Ending::Killed(SIGKILL) {
        ptrace::note_kill(process, cx);
    }
    if !process.is_exiting.replace(true) {
        process.status.set(ending);
        family::forget_stop(process);
        process.threads.read(cx).iter().for_each(|thread| signal::end(thread, cx));
    }
}

/// Returns when the current thread is the only one. It fails if another thread has told this one to end first.
pub fn end_other_threads(cx: &mut Context) -> Result<()> {
    let thread = cx.thread();
    if thread.signals.is_ending() {
        return Err(Errno::EINTR);
    }
    let threads = &thread.process.threads;
    threads.read(cx).iter().filter(|other| !Rc::ptr_eq(other, &thread)).for_each(|other| signal::end(other, cx));
    thread.process.thread_ended.wait_uninterruptibly(cx, |cx| threads.read(cx).len() == 1);
    Ok(())
}

/// Lets them finish what they are doing to a volume, and close their files.
fn end_other_processes(cx: &mut Context) {
    cx.tasks().is_closing.set(true);
    let (others, deadline) = (processes(cx).split_off(1), time::monotonic(cx) + KILL_TIMEOUT);
    for process in &others {
        end_process(process, Ending::Killed(SIGKILL), cx);
        process.family.changed.add(wait::current_watcher(cx), cx);
    }
    while others.iter().any(|process| process.ending().is_none()) && time::monotonic(cx) < deadline {
        sched::sleep_uninterruptibly(Some(deadline), cx);
    }
}

/// Whether [`shut_down`] has begun.
pub fn is_shutting_down(cx: &Context) -> bool {
    cx.tasks().is_closing.get()
}

/// For the first process: ends the others, closes every file, and lets the drivers write back and drain.
pub fn shut_down(cx: &mut Context) {
    signal::stop_interrupting(&cx.thread());
    sched::stay_on_first_vcpu(cx);
    end_other_processes(cx);
    mm::save_all(cx);
    cx.descriptors().close_all(cx);
    sched::run_all_deferred(cx);
    cx.sched().drivers.finish(cx);
}

pub fn exit_guest(status: u8, cx: &mut Context) -> ! {
    // These keep files open too.
    cx.process().memory.unmap(&mm::EVERYTHING, cx);
    cx.process().program.take();
    shut_down(cx);
    cx.platform().exit(status.max(cx.sched().drivers.has_lost_data.get().into()))
}
