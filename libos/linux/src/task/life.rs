//! How threads begin and end, their processes with them, and the guest with its first.

use alloc::boxed::Box;
use alloc::rc::Rc;

use linux_raw_sys::general::SIGKILL;

use super::{Ending, Process, Thread, family, new_id, process, processes, thread};
use crate::arch::{self, Parked};
use crate::sched::Stack;
use crate::time::{self, Nanos, SECOND};
use crate::user::UserPtr;
use crate::{Errno, Result, descriptors, fs, futex, kernel, memory, sched, signal, wait};

/// What a thread's stack in the library OS is taken to cost.
pub(super) const STACK_COST: usize = 16 << 10;
/// How long the guest's end waits for a process that it has killed. One that is stopped from outside never answers.
const LONGEST_FAREWELL: Nanos = 10 * SECOND;

impl Thread {
    /// A thread of `process` that returns 0 from the call that this one, the current one, is in.
    pub(super) fn copy(&self, id: i32, process: Rc<Process>, stack: u64, thread_pointer: Option<u64>) -> Rc<Self> {
        let child = Self::new(id, process, self.credentials.borrow().clone());
        child.name.replace(self.name.borrow().clone());
        child.signals.inherit(&self.signals);
        child.context.priority.set(self.context.priority.get().for_child());
        child.frame.registers.set(self.frame.registers.get());
        child.frame.xmm.set(self.frame.xmm.get());
        child.frame.update(|registers| {
            registers.rax = 0;
            registers.rsp = if stack == 0 { registers.rsp } else { stack };
        });
        let mut parked = Box::new(Parked::initial());
        parked.save();
        parked.bases.fs = thread_pointer.unwrap_or(parked.bases.fs);
        child.context.parked.replace(Some(parked));
        child.process.threads.borrow_mut().push(child.clone());
        child
    }
}

/// Makes a thread like the current one, which returns 0 from the current call. It runs once the caller blocks.
pub fn clone_thread(stack: u64, thread_pointer: Option<u64>) -> Result<Rc<Thread>> {
    let parent = thread();
    super::fork::check_user_limit()?;
    memory::ensure_room(STACK_COST).map_err(|_| Errno::EAGAIN)?;
    let own_stack = Stack::take_mapped()?;
    let child = parent.copy(new_id(), parent.process.clone(), stack, thread_pointer);
    sched::start(&child, own_stack, parent.context.host(), Box::new(live));
    Ok(child)
}

pub fn run_first_thread() -> ! {
    live();
    loop {
        sched::sleep_uninterruptibly(None);
    }
}

/// While the program runs, the stack holds nothing counted: if the host process is killed, it is thrown away.
pub(super) fn live() {
    let frame = &raw const thread().frame;
    // SAFETY: its host process holds the thread until it has ended.
    arch::run_program(unsafe { &*frame });
    finish_thread();
}

pub(crate) fn finish_thread() {
    let thread = thread();
    let process = &thread.process;
    release_futexes(&thread);
    thread.semaphore_undo.take();
    process.threads.borrow_mut().retain(|other| !Rc::ptr_eq(other, &thread));
    if !process.threads.borrow().is_empty() {
        family::leave_children(&thread);
        process.thread_ended.wake(0);
        return signal::choose_takers(process);
    }
    process.is_exiting.set(true);
    process.last_thread.replace(Some(thread.clone()));
    process.last_credentials.replace(thread.credentials.borrow().clone());
    family::forget_stop(process);
    if process.is_first() {
        exit_guest(process.status.get().shell_status());
    }
    signal::stop_interrupting(&thread);
    signal::forget_all(&thread);
    process.memory.give_up();
    process.family.changed.wake(0);
    process.program.take();
    descriptors::close_all();
    process.fs.forget_folders();
    if process.session() == process.id {
        fs::terminal::on_leader_exit(process.id);
    }
    sched::usage::settle();
    family::announce_end(process);
}

/// Tells those who wait for the thread, or for a lock of its, that it is gone.
pub fn release_futexes(thread: &Thread) {
    futex::release_robust_list(thread.robust_list.take(), thread.id.get());
    let word = UserPtr::<u32>::new(thread.clear_on_exit.take());
    word.prepare(1, memory::Access::Write);
    if !word.is_null() && word.write(0).is_ok() {
        _ = futex::Futex::shared(word).map(|futex| futex.wake(1, u32::MAX));
    }
}

/// Ends the current thread when its call returns.
pub fn exit_thread(status: u8) {
    let thread = thread();
    if !thread.signals.is_ending() {
        thread.process.status.set(Ending::Exited(status));
        signal::end(&thread);
    }
}

/// Ends every thread of the process, the current one when its call returns.
pub fn exit_process(status: u8) {
    end_process(&process(), Ending::Exited(status));
}

/// Of several reasons to end, the first counts.
pub fn end_process(process: &Process, ending: Ending) {
    if !process.is_exiting.replace(true) {
        process.status.set(ending);
        family::forget_stop(process);
        process.threads.borrow().iter().for_each(|thread| signal::end(thread));
    }
}

/// The thread's host process has been killed from outside, and its memory is gone.
pub(crate) fn note_killed(thread: &Thread) {
    thread.process.memory.note_lost();
    end_process(&thread.process, Ending::Killed(SIGKILL));
}

/// Returns when the current thread is the only one. It fails if another thread has told this one to end first.
pub fn end_other_threads() -> Result<()> {
    let thread = thread();
    if thread.signals.is_ending() {
        return Err(Errno::EINTR);
    }
    let threads = &thread.process.threads;
    threads.borrow().iter().filter(|other| !Rc::ptr_eq(other, &thread)).for_each(|other| signal::end(other));
    thread.process.thread_ended.wait_uninterruptibly(|| threads.borrow().len() == 1);
    Ok(())
}

/// Lets them finish what they are doing to a volume, and close their files.
fn end_other_processes() {
    kernel().tasks.is_closing.set(true);
    let (others, deadline) = (processes().split_off(1), time::monotonic() + LONGEST_FAREWELL);
    for process in &others {
        end_process(process, Ending::Killed(SIGKILL));
        process.family.changed.add(wait::current_watcher());
    }
    while others.iter().any(|process| process.ending().is_none()) && time::monotonic() < deadline {
        sched::sleep_uninterruptibly(Some(deadline));
    }
}

/// For the first process: ends the others, closes every file, and lets the drivers write back and drain.
pub fn wind_down() {
    signal::stop_interrupting(&thread());
    end_other_processes();
    memory::save_all();
    descriptors::close_all();
    kernel().drivers.finish();
}

pub fn exit_guest(status: u8) -> ! {
    // These keep files open too.
    process().memory.unmap(&memory::EVERYTHING);
    process().program.take();
    wind_down();
    kernel().platform.exit(status.max(kernel().drivers.has_lost_data.get().into()))
}
