//! Green threads, in turn. There is no idle thread: the last one to block waits for the devices on its own stack.

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use alloc::rc::{Rc, Weak};
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};

use crate::kernel::local;
use crate::task::{self, Thread};
use crate::time::{self, Deadline, Nanos, Timer};
use crate::wait::{Events, Watcher};
use crate::{Errno, Result, arch, kernel, signal};

#[derive(Default)]
pub struct State {
    /// The tops of stacks whose threads have ended.
    spare_stacks: RefCell<Vec<u64>>,
    /// When the current turn began, and how long all earlier ones took.
    turn_start: Cell<Nanos>,
    busy: Cell<Nanos>,
}

/// A process's threads that wait for their turn.
#[derive(Default)]
pub struct RunQueue(RefCell<VecDeque<Rc<Thread>>>);

/// The scheduler's part of a thread.
pub struct Context {
    asleep: Cell<bool>,
    stack_top: Cell<u64>,
    stack_pointer: Cell<u64>,
    start: Cell<Option<Box<dyn FnOnce()>>>,
    /// Only the program's threads have it.
    pub parked: RefCell<Option<Box<arch::Parked>>>,
    busy: Cell<Nanos>,
    alarm: Timer,
    this: Weak<Thread>,
}

impl Context {
    pub(crate) fn new(this: &Weak<Thread>) -> Self {
        let thread = this.clone();
        Self {
            asleep: Cell::new(false),
            stack_top: Cell::new(0),
            stack_pointer: Cell::new(0),
            start: Cell::new(None),
            parked: RefCell::new(None),
            busy: Cell::new(0),
            alarm: Timer::new(move || thread.upgrade().iter().for_each(|thread| wake(thread))),
            this: this.clone(),
        }
    }
}

impl Watcher for Thread {
    fn notify(&self, _: Events) {
        wake(self);
    }
}

pub fn wake(thread: &Thread) {
    if thread.context.asleep.replace(false) {
        thread.process.run_queue.0.borrow_mut().extend(thread.context.this.upgrade());
    }
}

/// Sleeps until something wakes this thread, which may be for no reason: the caller checks and comes again.
///
/// It fails, without sleeping, with [`Errno::RESTART`] if a signal is pending and `ETIMEDOUT` if the deadline is past.
pub fn sleep(deadline: Deadline) -> Result<()> {
    if signal::is_pending() {
        return Err(Errno::RESTART);
    }
    if deadline.is_some_and(|deadline| deadline <= time::monotonic()) {
        return Err(Errno::ETIMEDOUT);
    }
    sleep_uninterruptibly(deadline);
    Ok(())
}

/// As [`sleep`], without its checks.
pub fn sleep_uninterruptibly(deadline: Deadline) {
    let thread = task::thread();
    thread.context.alarm.set(deadline);
    thread.context.asleep.set(true);
    run_next();
    thread.context.alarm.set(None);
}

/// Looks at the devices, and lets each thread that can run have a turn.
pub fn yield_now() {
    poll_devices();
    let thread = task::thread();
    thread.process.run_queue.0.borrow_mut().push_back(thread.clone());
    run_next();
}

/// Runs the drivers and the timers once, without sleeping. It costs a host call.
pub fn poll_devices() {
    drive(|| false);
}

fn drive(may_sleep: impl Fn() -> bool) {
    let kernel = kernel();
    let interest = kernel.drivers.prepare();
    let (ready, now);
    if may_sleep() {
        let start = end_turn();
        let deadline = time::earliest(interest.deadline, kernel.timers.next());
        kernel.lock.release();
        ready = kernel.platform.poll(deadline.map_or(Nanos::MAX, |it| it.saturating_sub(start)), !interest.handles);
        kernel.lock.acquire();
        now = begin_turn();
    } else {
        ready = kernel.platform.poll(0, !interest.handles);
        now = time::monotonic();
    }
    kernel.drivers.service(ready, now);
    kernel.timers.ring_due(now);
}

pub(crate) fn begin_turn() -> Nanos {
    let now = time::monotonic();
    kernel().sched.turn_start.set(now);
    now
}

/// Books the time since the turn began, and begins another.
fn end_turn() -> Nanos {
    let (state, start) = (&kernel().sched, kernel().sched.turn_start.get());
    let now = begin_turn();
    for busy in [&state.busy, &task::thread().context.busy] {
        busy.set(busy.get() + (now - start));
    }
    now
}

/// For how long the process has been running.
pub fn process_time() -> Nanos {
    end_turn();
    kernel().sched.busy.get()
}

pub fn thread_time(thread: &Thread) -> Nanos {
    end_turn();
    thread.context.busy.get()
}

fn run_next() {
    let previous = task::thread();
    if switch_from(previous.context.stack_pointer.as_ptr(), Some(&previous)) {
        load_registers();
    }
}

/// Returns whether another thread has run. `previous` is none for a thread that has ended.
fn switch_from(save: *mut u64, previous: Option<&Rc<Thread>>) -> bool {
    let process = task::process();
    let queue = &process.run_queue.0;
    while queue.borrow().is_empty() {
        drive(|| queue.borrow().is_empty());
    }
    let next = queue.borrow_mut().pop_front().expect("the queue isn't empty");
    drop(process);
    if let Some(previous) = previous {
        if Rc::ptr_eq(previous, &next) {
            return false;
        }
        previous.context.parked.borrow_mut().iter_mut().for_each(|parked| parked.save());
    } else {
        kernel().sched.spare_stacks.borrow_mut().push(task::thread().context.stack_top.get());
    }
    end_turn();
    let resume = next.context.stack_pointer.get();
    local().thread.replace(Some(next));
    // SAFETY: the next thread's stack is as it left it, or as `start` prepared it.
    unsafe { arch::switch_stacks(save, resume) };
    true
}

fn load_registers() {
    task::thread().context.parked.borrow().iter().for_each(|parked| parked.load());
}

/// Runs `work` on a thread of the library OS's own, which may block, gets no signals, and doesn't keep the guest alive.
pub fn spawn(work: impl FnOnce() + 'static) -> Result<()> {
    start(task::helper_thread(), Box::new(work))
}

pub(crate) fn start(thread: Rc<Thread>, work: Box<dyn FnOnce()>) -> Result<()> {
    extern "C" fn begin() -> ! {
        let work = task::thread().context.start.take().expect("a new thread has work");
        load_registers();
        work();
        switch_from(&mut 0, None);
        unreachable!("a thread that has ended is never woken")
    }

    let spare = kernel().sched.spare_stacks.borrow_mut().pop();
    let top = spare.map_or_else(|| kernel().platform.new_stack(), Ok)?;
    thread.context.stack_top.set(top);
    // SAFETY: the stack is new, or its thread has ended.
    thread.context.stack_pointer.set(unsafe { arch::prepare_stack(top, begin) });
    thread.context.start.set(Some(work));
    thread.process.run_queue.0.borrow_mut().push_back(thread.clone());
    Ok(())
}
