//! Green threads, in turn, on each host process.
//!
//! There is no idle thread. The last one to block waits for the devices: on its own stack until the guest has forked,
//! and from then on aside, on the host process's private stack.

pub mod load;
mod priority;
pub mod usage;

use alloc::boxed::Box;
use alloc::rc::{Rc, Weak};
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};

pub use priority::Priority;
pub(crate) use usage::begin_turn;
use usage::{Account, end_turn};

use crate::driver::Interest;
use crate::host::{self, Host};
use crate::kernel::local;
use crate::task::{self, Thread};
use crate::time::{self, Deadline, Nanos, Timer};
use crate::wait::{Events, Watcher};
use crate::{Errno, Result, arch, kernel, signal};

#[derive(Default)]
pub struct State {
    /// Those of threads that have ended.
    spare_stacks: RefCell<Vec<Stack>>,
    account: Account,
    load: load::Load,
    /// A thread that is woken now has a device to thank.
    is_serving: Cell<bool>,
}

/// The default is the one that the guest started on.
#[derive(Clone, Copy, Default)]
pub(crate) struct Stack {
    top: u64,
    /// The serial number of a host process that has it mapped.
    mapped_in: Option<u64>,
}

/// The scheduler's part of a thread.
pub struct Context {
    asleep: Cell<bool>,
    /// None before it starts, and after it has ended.
    host: RefCell<Option<Rc<Host>>>,
    stack: Cell<Stack>,
    stack_pointer: Cell<u64>,
    /// What it does on an empty stack, if it has yet to.
    start: RefCell<Option<Box<dyn FnOnce()>>>,
    /// Only the program's threads have it.
    pub parked: RefCell<Option<Box<arch::Parked>>>,
    pub priority: Cell<Priority>,
    debt: priority::Debt,
    account: Account,
    place_in_meter: Cell<usize>,
    alarm: Timer,
    this: Weak<Thread>,
}

impl Context {
    pub(crate) fn new(this: &Weak<Thread>) -> Self {
        let thread = this.clone();
        Self {
            asleep: Cell::new(false),
            host: RefCell::new(None),
            stack: Cell::default(),
            stack_pointer: Cell::new(0),
            start: RefCell::new(None),
            parked: RefCell::new(None),
            priority: Cell::default(),
            debt: Default::default(),
            account: Account::default(),
            place_in_meter: Cell::new(0),
            alarm: Timer::new(move || thread.upgrade().iter().for_each(|thread| wake(thread))),
            this: this.clone(),
        }
    }

    pub(crate) fn host(&self) -> Rc<Host> {
        self.host.borrow().clone().expect("the thread has started, and not ended")
    }

    pub(crate) fn is_here(&self) -> bool {
        self.host.borrow().as_deref().is_some_and(|host| core::ptr::eq(host, host::this()))
    }

    pub fn is_asleep(&self) -> bool {
        self.asleep.get()
    }

    /// Whether another host process may be running the program on this thread right now.
    pub(crate) fn runs_elsewhere(&self) -> bool {
        let runs = |host: &Host| host.current.borrow().as_ref().is_some_and(|it| core::ptr::eq(&it.context, self));
        !self.is_here() && self.host.borrow().as_deref().is_some_and(|host| !host.is_aside.get() && runs(host))
    }
}

impl Watcher for Thread {
    fn notify(&self, _: Events) {
        wake(self);
    }
}

pub fn wake(thread: &Thread) {
    if thread.context.asleep.replace(false)
        && let Some(host) = &*thread.context.host.borrow()
    {
        host.run_queue.borrow_mut().extend(thread.context.this.upgrade());
        host::alert(host);
        if kernel().sched.is_serving.get() {
            host::note_service(host);
        }
    }
}

/// Sleeps until something wakes this thread, which may be for no reason: the caller checks and comes again.
///
/// It fails, without sleeping, with [`Errno::RESTART`] if a signal is pending and `ETIMEDOUT` if the deadline is past.
pub fn sleep(deadline: Deadline) -> Result<()> {
    if task::wait_while_stopped() {
        return Ok(());
    }
    if signal::is_pending() {
        return Err(Errno::RESTART);
    }
    if deadline.is_some_and(|deadline| deadline <= time::monotonic()) {
        return Err(Errno::ETIMEDOUT);
    }
    sleep_uninterruptibly(deadline);
    task::wait_while_stopped();
    Ok(())
}

/// As [`sleep`], without its checks.
pub fn sleep_uninterruptibly(deadline: Deadline) {
    let thread = task::thread();
    thread.context.alarm.set(deadline);
    thread.context.asleep.set(true);
    usage::note(&thread, |turns| turns.waits += 1);
    run_next(thread.context.stack_pointer.as_ptr());
    thread.context.alarm.set(None);
}

/// Looks at the devices, and lets each thread that can run have a turn.
pub fn yield_now() {
    poll_devices();
    let thread = task::thread();
    host::this().run_queue.borrow_mut().push_back(thread.clone());
    run_next(thread.context.stack_pointer.as_ptr());
}

/// After each tick of processor time.
pub(crate) fn on_tick(thread: &Rc<Thread>) {
    usage::count_tick(thread, arch::tick_was_inside());
    let rivals = host::this().run_queue.borrow().iter().map(|rival| rival.context.priority.get().weight()).max();
    if let Some(greatest_weight) = rivals {
        thread.context.debt.incur(thread.context.priority.get(), greatest_weight);
        usage::note(thread, |turns| turns.preemptions += 1);
    }
    usage::settle();
    if host::has_company() {
        host::appoint_watcher();
    }
    yield_now();
}

/// Runs the drivers and the timers once, without sleeping. It costs a host call.
pub fn poll_devices() {
    drive(|| false, false);
}

/// `in_vain` says that the last sleep ended without a thread to run.
fn drive(may_sleep: impl Fn() -> bool, in_vain: bool) {
    let kernel = kernel();
    let Interest { handles, deadline } = kernel.drivers.prepare();
    let (ready, now);
    if may_sleep() {
        let start = end_turn();
        let deadline = time::earliest(deadline, kernel.timers.next());
        ready = if host::has_company() {
            host::sleep(Interest { handles, deadline }, start, in_vain)
        } else {
            kernel.platform.poll(deadline.map_or(Nanos::MAX, |it| it.saturating_sub(start)), !handles, None)
        };
        now = begin_turn();
    } else {
        ready = kernel.platform.poll(0, !handles, None);
        now = time::monotonic();
    }
    if host::has_company() {
        host::bury_the_dead();
    }
    kernel.sched.is_serving.set(true);
    kernel.drivers.service(ready, now);
    kernel.sched.is_serving.set(false);
    kernel.timers.ring_due(now);
}

/// Returns when the current thread has its turn again, which may be in another host process.
fn run_next(save: *mut u64) {
    if host::this().run_queue.borrow().is_empty() && host::go_aside(save, idle) {
        return;
    }
    if let Some(resume) = hand_over(wait_for_thread()) {
        // SAFETY: the next thread's stack is as it left it, or freshly prepared.
        unsafe { arch::switch_stacks(save, resume) };
    }
}

/// Runs on the private stack.
pub(crate) extern "C" fn idle() -> ! {
    let host = host::this();
    host.is_aside.set(true);
    if host.threads.borrow().is_empty() {
        host::leave();
    }
    let resume = hand_over(wait_for_thread()).unwrap_or_else(|| task::thread().context.stack_pointer.get());
    host.is_aside.set(false);
    // SAFETY: as in `run_next`.
    unsafe { arch::switch_stacks(&mut 0, resume) };
    unreachable!("nothing returns to the private stack")
}

fn wait_for_thread() -> Rc<Thread> {
    let (queue, mut in_vain) = (&host::this().run_queue, false);
    loop {
        let mut ready = queue.borrow_mut();
        while let Some(next) = ready.pop_front() {
            if !next.context.debt.passes(next.context.priority.get(), !ready.is_empty()) {
                return next;
            }
            ready.push_back(next);
        }
        drop(ready);
        drive(|| queue.borrow().is_empty(), in_vain);
        in_vain = true;
    }
}

/// Makes `next` the current thread, and returns where it goes on. None if it was that already.
fn hand_over(next: Rc<Thread>) -> Option<u64> {
    extern "C" fn begin() -> ! {
        let work = task::thread().context.start.take().expect("a new thread has work");
        work();
        let thread = task::thread();
        kernel().sched.spare_stacks.borrow_mut().push(thread.context.stack.get());
        thread.context.parked.take();
        depart(&thread);
        drop(thread);
        run_next(&mut 0);
        unreachable!("a thread that has ended is never woken")
    }

    let (host, previous, context) = (host::this(), task::thread(), &next.context);
    if host.is_loaded.replace(true) && previous.context.is_here() {
        if Rc::ptr_eq(&previous, &next) {
            return None;
        }
        previous.context.parked.borrow_mut().iter_mut().for_each(|parked| parked.save());
    }
    end_turn();
    let stack = context.stack.get().mapped().expect("the host has room for a stack");
    context.stack.set(stack);
    if context.start.borrow().is_some() {
        // SAFETY: the stack is new, or its thread has ended.
        context.stack_pointer.set(unsafe { arch::prepare_stack(stack.top, begin) });
    }
    context.parked.borrow().iter().for_each(|parked| parked.load());
    local().has_memory.set(next.process.memory.is_on_a_host());
    let resume = context.stack_pointer.get();
    host.current.replace(Some(next));
    Some(resume)
}

impl Stack {
    pub(crate) fn take() -> Result<Self> {
        let spare = kernel().sched.spare_stacks.borrow_mut().pop();
        spare.map_or_else(|| kernel().platform.new_stack().map(|top| Self { top, mapped_in: None }), Ok)
    }

    pub(crate) fn give_back(self) {
        kernel().sched.spare_stacks.borrow_mut().push(self);
    }

    fn mapped(self) -> Result<Self> {
        let here = Some(host::this().serial);
        if self.top != 0 && self.mapped_in != here {
            kernel().platform.map_stack(self.top)?;
        }
        Ok(Self { mapped_in: here, ..self })
    }

    /// For a thread of this host process.
    pub(crate) fn take_mapped() -> Result<Self> {
        let stack = Self::take()?;
        stack.mapped().inspect_err(|_| stack.give_back())
    }
}

/// Runs `work` on a thread of the library OS's own, which may block, gets no signals, and doesn't keep the guest alive.
/// It belongs to the first process.
pub fn spawn(work: impl FnOnce() + 'static) -> Result<()> {
    start(&task::helper_thread(), Stack::take()?, host::first(), Box::new(work));
    Ok(())
}

pub(crate) fn start(thread: &Rc<Thread>, stack: Stack, host: Rc<Host>, work: Box<dyn FnOnce()>) {
    thread.context.stack.set(stack);
    thread.context.start.replace(Some(work));
    arrive(thread, host, true);
}

/// The caller becomes the first thread.
pub(crate) fn start_first(thread: &Rc<Thread>) {
    arrive(thread, host::first(), false);
    kernel().sched.load.start(time::monotonic());
    usage::start();
}

fn arrive(thread: &Rc<Thread>, host: Rc<Host>, is_queued: bool) {
    host.threads.borrow_mut().push(thread.clone());
    host.current.borrow_mut().get_or_insert_with(|| thread.clone());
    if is_queued {
        host.run_queue.borrow_mut().push_back(thread.clone());
        host::alert(&host);
    }
    thread.context.host.replace(Some(host));
}

fn depart(thread: &Rc<Thread>) {
    if let Some(host) = thread.context.host.take() {
        host.threads.borrow_mut().retain(|other| !Rc::ptr_eq(other, thread));
    }
}

/// Returns in the other host process, without the program's vector state.
pub(crate) fn move_to(host: Rc<Host>) {
    let thread = task::thread();
    depart(&thread);
    arrive(&thread, host, true);
    run_next(thread.context.stack_pointer.as_ptr());
}

/// Takes over a thread of a host process that has died. It goes on with its call, if it was in one.
pub(crate) fn adopt(thread: &Rc<Thread>, was_in_program: bool) {
    if was_in_program {
        thread.context.start.replace(Some(Box::new(task::finish_thread)));
    }
    thread.context.asleep.set(false);
    arrive(thread, host::this_counted(), true);
}
