//! How threads begin and end, and the guest with them.

use alloc::boxed::Box;
use alloc::rc::Rc;

use super::{Thread, new_id, process, thread};
use crate::arch::{self, Parked};
use crate::user::UserPtr;
use crate::{Errno, Result, descriptors, futex, kernel, memory, sched, signal};

/// What a thread's stack in the library OS is taken to cost.
const STACK_COST: usize = 16 << 10;

/// Makes a thread like the current one, which returns 0 from the current call. It runs once the caller blocks.
pub fn clone_thread(stack: u64, thread_pointer: Option<u64>) -> Result<Rc<Thread>> {
    let parent = thread();
    memory::ensure_room(STACK_COST).map_err(|_| Errno::EAGAIN)?;
    let child = Thread::new(new_id(), parent.process.clone(), super::credentials());
    child.name.replace(parent.name.borrow().clone());
    child.signals.inherit(&parent.signals);
    child.frame.registers.set(parent.frame.registers.get());
    child.frame.xmm.set(parent.frame.xmm.get());
    child.frame.update(|registers| {
        registers.rax = 0;
        registers.rsp = if stack == 0 { registers.rsp } else { stack };
    });
    let mut parked = Box::new(Parked::initial());
    parked.save();
    parked.bases.fs = thread_pointer.unwrap_or(parked.bases.fs);
    child.context.parked.replace(Some(parked));
    sched::start(child.clone(), Box::new(live))?;
    parent.process.threads.borrow_mut().push(child.clone());
    Ok(child)
}

pub fn run_first_thread() -> ! {
    live();
    loop {
        sched::sleep_uninterruptibly(None);
    }
}

fn live() {
    let thread = thread();
    arch::run_program(&thread.frame);

    let process = &thread.process;
    release_futexes(&thread);
    process.threads.borrow_mut().retain(|other| !Rc::ptr_eq(other, &thread));
    if process.threads.borrow().is_empty() {
        exit_guest(process.status.get());
    }
    process.thread_ended.wake(0);
    signal::choose_takers(process);
}

/// Tells those who wait for the thread, or for a lock of its, that it is gone.
pub fn release_futexes(thread: &Thread) {
    futex::release_robust_list(thread.robust_list.take(), thread.id.get());
    let word = UserPtr::<u32>::new(thread.clear_on_exit.take());
    if !word.is_null() && word.write(0).is_ok() {
        _ = futex::Futex::shared(word).map(|futex| futex.wake(1, u32::MAX));
    }
}

/// Ends the current thread when its call returns.
pub fn exit_thread(status: u8) {
    let thread = thread();
    if !thread.signals.is_ending() {
        thread.process.status.set(status);
        signal::end(&thread);
    }
}

/// Ends every thread of the process, the current one when its call returns.
pub fn exit_process(status: u8) {
    exit_thread(status);
    process().threads.borrow().iter().for_each(|thread| signal::end(thread));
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

/// Closes every file, and lets the drivers write back and drain.
pub fn wind_down() {
    signal::stop_interrupting(&thread());
    process().memory.write_back_all();
    for descriptor in descriptors::all() {
        _ = descriptors::close(descriptor);
    }
    kernel().drivers.finish();
}

pub fn exit_guest(status: u8) -> ! {
    // These keep files open too.
    process().memory.unmap(&memory::EVERYTHING);
    process().program.take();
    wind_down();
    kernel().platform.exit(status)
}
