//! Locks, waiting, time, device drivers, and green threads that take turns on each virtual processor.
//!
//! There is no idle thread. The last one to block waits for the devices: on its own stack while the guest has only had
//! one virtual processor, and from then on on that one's private stack.

pub mod affinity;
mod balance;
mod contention;
mod context;
mod crowding;
mod deferred;
pub(crate) mod driver;
pub(crate) mod load;
mod lock;
pub mod order;
pub mod parallel;
mod priority;
pub(crate) mod quota;
mod stack;
mod thread;
pub mod time;
pub(crate) mod usage;
pub(crate) mod vcpu;
pub mod wait;

use alloc::boxed::Box;
use alloc::rc::Rc;
use core::cell::Cell;
use core::ptr::NonNull;

use usage::{Account, end_turn};

use crate::platform::{Machine, Platform, arch};
use crate::sched::driver::Interest;
use crate::sched::time::{Deadline, Nanos};
use crate::sched::vcpu::Vcpu;
use crate::{Errno, Result};

pub use balance::stay_on_first_vcpu;
pub use context::{Context, KernelRef, Layer, Layered};
pub(crate) use context::{layer, process_local};
pub use deferred::defer;
pub(crate) use deferred::{accept_deferred, finish_deferred, has_deferred, run_all_deferred, run_deferred};
pub use lock::Lock;
pub use parallel::{Latched, Parallel};
pub use priority::Priority;
pub use stack::Stack;
pub use thread::{Task, Thread};
pub(crate) use usage::begin_turn;

/// The lowest layer's part of the kernel.
pub struct State {
    platform: &'static dyn Platform,
    machine: Machine,
    new_kernel_thread: fn(&Context) -> Rc<Thread>,
    pub(crate) drivers: driver::Drivers,
    timers: time::Timers,
    vcpus: vcpu::Vcpus,
    deferred: deferred::Deferred,
    pub stacks: stack::Stacks,
    account: Account,
    load: load::Load,
    contention: contention::Contention,
    quota: quota::Quota,
    /// A thread that is woken now was woken by a device.
    is_serving: Cell<bool>,
}

impl State {
    pub(crate) fn new(
        platform: &'static dyn Platform,
        machine: Machine,
        new_kernel_thread: fn(&Context) -> Rc<Thread>,
    ) -> Self {
        let (drivers, timers, vcpus, deferred, stacks, account, load, contention, is_serving) = Default::default();
        Self {
            platform,
            machine,
            new_kernel_thread,
            drivers,
            timers,
            vcpus,
            deferred,
            stacks,
            account,
            load,
            contention,
            quota: quota::Quota::default(),
            is_serving,
        }
    }
}

pub fn wake(thread: &Thread, cx: &Context) {
    if thread.sched.asleep.replace(false)
        && let (Some(last), Some(thread)) = (thread.sched.vcpu.get(), thread.sched.this.upgrade())
    {
        let vcpu = if last.host.has_several() { balance::choose(&thread, last, cx) } else { last };
        balance::enqueue(thread, &vcpu, cx);
        if cx.sched().is_serving.get() {
            vcpu::note_service(&vcpu);
        }
    }
}

/// The last step before the current thread goes back to the program.
#[inline]
pub(crate) fn leave_kernel(cx: &Context) {
    if vcpu::has_others(cx) {
        if cx.vcpu().host.has_several() {
            balance::share_out(cx);
        }
        vcpu::kernel_lock::release(cx);
    }
}

/// Sleeps until something wakes this thread, which may be for no reason: the caller checks and comes again.
///
/// It fails, without sleeping, with [`Errno::RESTART`] if a signal is pending and `ETIMEDOUT` if the deadline is past.
pub fn sleep(deadline: Deadline, cx: &mut Context) -> Result<()> {
    let thread = cx.current();
    if thread.wait_while_stopped(cx) {
        return Ok(());
    }
    if thread.is_interrupted() {
        thread.sched.missed_deadline.set(deadline);
        return Err(Errno::RESTART);
    }
    if deadline.is_some_and(|deadline| deadline <= time::monotonic(cx)) {
        return Err(Errno::ETIMEDOUT);
    }
    sleep_uninterruptibly(deadline, cx);
    thread.wait_while_stopped(cx);
    Ok(())
}

/// As [`sleep`], without its checks.
pub fn sleep_uninterruptibly(deadline: Deadline, cx: &mut Context) {
    let thread = cx.current();
    thread.sched.alarm.set(deadline, cx);
    thread.sched.asleep.set(true);
    thread.sched.balance.end_delay(cx);
    usage::note(&thread, |turns| turns.waits += 1, cx);
    run_next(thread.sched.stack_pointer.as_ptr(), cx);
    thread.sched.alarm.set(None, cx);
}

/// Looks at the devices, and lets each thread that can run have a turn.
pub fn yield_now(cx: &mut Context) {
    poll_devices(cx);
    take_next_turn(cx);
}

fn take_next_turn(cx: &mut Context) {
    let thread = cx.current();
    cx.vcpu().run_queue.write(cx).push_back(thread.clone());
    run_next(thread.sched.stack_pointer.as_ptr(), cx);
}

/// The current thread goes on there, on another virtual processor of its host process.
fn go_on_at(vcpu: &Rc<Vcpu>, cx: &mut Context) {
    let thread = cx.current();
    balance::enqueue(thread.clone(), vcpu, cx);
    run_next(thread.sched.stack_pointer.as_ptr(), cx);
}

/// After each tick of processor time.
pub(crate) fn on_tick(cx: &mut Context) {
    let thread = &cx.current();
    usage::count_tick(thread, arch::tick_was_inside(), cx);
    let rivals = cx.vcpu().run_queue.read(cx).iter().map(|rival| rival.sched.priority.get().weight()).max();
    if let Some(greatest_weight) = rivals {
        thread.sched.deficit.incur(thread.sched.priority.get(), greatest_weight);
        usage::note(thread, |turns| turns.preemptions += 1, cx);
    }
    let turn_start = cx.vcpu().turn_start.get();
    usage::settle(cx);
    let turn = cx.vcpu().turn_start.get() - turn_start;
    let waited = cx.vcpu().meter.waited.take();
    if vcpu::has_others(cx) {
        vcpu::wake_device_poller(cx);
        cx.sched().contention.give_way(thread, waited, cx);
    }
    quota::pay(cx);
    poll_devices(cx);
    match balance::on_tick(turn, waited, cx) {
        Some(other) => go_on_at(&other, cx),
        None => take_next_turn(cx),
    }
}

/// Runs the drivers and the timers once, without sleeping. It costs a host call.
pub fn poll_devices(cx: &mut Context) {
    drive(false, false, cx);
}

/// `was_spurious` says that the last sleep ended without a thread to run.
fn drive(may_sleep: bool, was_spurious: bool, cx: &mut Context) {
    let state = cx.sched();
    cx.vcpu().is_driving.set(true);
    let Interest { handles, deadline } = state.drivers.prepare(cx);
    let (ready, now);
    if may_sleep && cx.vcpu().run_queue.read(cx).is_empty() {
        let start = end_turn(cx);
        let deadline = time::earliest(deadline, state.timers.next(cx));
        ready = if vcpu::has_others(cx) {
            vcpu::sleep(Interest { handles, deadline }, start, was_spurious, cx)
        } else {
            state.platform.poll(deadline.map_or(Nanos::MAX, |it| it.saturating_sub(start)), !handles, None)
        };
        now = begin_turn(cx);
    } else {
        ready = state.platform.poll(0, !handles, None);
        now = time::monotonic(cx);
        cx.vcpu().polled_at.set(now);
    }
    if vcpu::has_others(cx) {
        vcpu::reap_killed(cx);
    }
    state.is_serving.set(true);
    state.drivers.service(ready, now, cx);
    state.is_serving.set(false);
    state.timers.expire(now, cx);
    cx.vcpu().is_driving.set(false);
}

/// Returns when the current thread has its turn again, which may be in another host process.
fn run_next(save: *mut u64, cx: &mut Context) {
    if cx.vcpu().run_queue.read(cx).is_empty() && vcpu::switch_to_private_stack(save, enter_idle, cx) {
        return;
    }
    if let Some(resume) = hand_over(wait_for_thread(cx), cx) {
        // SAFETY: the next thread's stack is as it left it, or freshly prepared.
        unsafe { arch::switch_stacks(save, resume) };
    }
}

extern "C" fn enter_idle() -> ! {
    // SAFETY: the stack is empty.
    idle(&mut unsafe { Context::at_entry() })
}

/// Runs on the private stack.
fn idle(cx: &mut Context) -> ! {
    cx.vcpu().is_idle.set(true);
    if cx.vcpu().host.has_several() {
        // Its last thread may go on elsewhere.
        unload(cx);
        usage::settle(cx);
        cx.vcpu().ran_at.set(cx.vcpu().turn_start.get());
    }
    let resume = hand_over(wait_for_thread(cx), cx).unwrap_or_else(|| cx.current().sched.stack_pointer.get());
    cx.vcpu().is_idle.set(false);
    // SAFETY: as in `run_next`.
    unsafe { arch::switch_stacks(&mut 0, resume) };
    unreachable!("nothing returns to the private stack")
}

fn wait_for_thread(cx: &mut Context) -> Rc<Thread> {
    let mut was_spurious = false;
    loop {
        let mut ready = cx.vcpu().run_queue.write(cx);
        while let Some(next) = ready.pop_front() {
            if !next.sched.deficit.passes(next.sched.priority.get(), !ready.is_empty()) {
                return next;
            }
            ready.push_back(next);
        }
        drop(ready);
        if cx.vcpu().is_idle.get() && find_work_or_end(cx) {
            continue;
        }
        drive(true, was_spurious, cx);
        was_spurious = true;
    }
}

/// For an idle virtual processor. Returns whether it has taken a thread from another.
fn find_work_or_end(cx: &Context) -> bool {
    let (vcpu, host) = (cx.vcpu(), &cx.vcpu().host);
    vcpu::end_if_killed(cx);
    if host.threads.read(cx).is_empty() {
        vcpu::leave(cx);
    } else if !host.has_several() {
        return false;
    } else if balance::steal(cx) {
        vcpu.needed_at.set(vcpu.turn_start.get());
        return true;
    } else if vcpu.retirement(cx).is_some_and(|time| time <= vcpu.turn_start.get()) {
        vcpu::retire(cx);
    }
    false
}

/// Takes the current thread's vector state out of the processor.
fn unload(cx: &Context) {
    let thread = cx.current();
    if cx.vcpu().is_loaded.replace(false) && thread.sched.is_in_this_host_process(cx) {
        thread.sched.saved.write(cx).iter_mut().for_each(|saved| saved.save());
    }
}

/// Makes `next` the current thread, and returns where it goes on. None if it was that already.
fn hand_over(next: Rc<Thread>, cx: &Context) -> Option<u64> {
    extern "C" fn begin() -> ! {
        // SAFETY: the stack is empty.
        let cx = &mut unsafe { Context::at_entry() };
        let work = cx.current().sched.start.take().expect("a new thread has work");
        work(cx);
        let thread = cx.current();
        thread.sched.stack.get().give_back(cx);
        thread.sched.saved.take();
        depart(&thread, cx);
        drop(thread);
        run_next(&mut 0, cx);
        unreachable!("a thread that has ended is never woken")
    }

    let (vcpu, scheduling) = (cx.vcpu(), &next.sched);
    if vcpu.is_loaded.get() && vcpu.current.address() == NonNull::new(Rc::as_ptr(&next).cast_mut().cast()) {
        return None;
    }
    unload(cx);
    vcpu.is_loaded.set(true);
    end_turn(cx);
    let stack = scheduling.stack.get().mapped(cx).expect("the host has room for a stack");
    scheduling.stack.set(stack);
    if scheduling.start.read(cx).is_some() {
        // SAFETY: the stack is new, or its thread has ended.
        scheduling.stack_pointer.set(unsafe { arch::prepare_stack(stack.top, begin) });
    }
    scheduling.saved.read(cx).iter().for_each(|saved| saved.load());
    vcpu.lacks_memory.set(!next.has_memory());
    let resume = scheduling.stack_pointer.get();
    vcpu.current.replace(Some(next));
    Some(resume)
}

/// Runs `work` on a thread of the library OS's own, which may block, gets no signals, and doesn't keep the guest alive.
/// It belongs to the first process.
pub fn spawn<C: Layer>(cx: &C, work: impl FnOnce(&mut C) + 'static) -> Result<()> {
    let cx = cx.base();
    let work = |cx: &mut Context| work(C::from_base_mut(cx));
    start((cx.sched().new_kernel_thread)(cx), Stack::take(cx)?, vcpu::first(cx), cx, work);
    Ok(())
}

pub(crate) fn start<C: Layer>(
    thread: Rc<Thread>,
    stack: Stack,
    vcpu: Rc<Vcpu>,
    cx: &C,
    work: impl FnOnce(&mut C) + 'static,
) {
    thread.sched.stack.set(stack);
    thread.sched.start.replace(Some(Box::new(|cx| work(C::from_base_mut(cx)))));
    arrive(&thread, vcpu, true, cx.base());
}

/// The caller becomes the first thread.
pub(crate) fn start_first(thread: Rc<Thread>, cx: &Context) {
    arrive(&thread, vcpu::first(cx), false, cx);
    cx.sched().load.start(time::monotonic(cx));
    usage::start(cx);
}

fn arrive(thread: &Rc<Thread>, vcpu: Rc<Vcpu>, is_queued: bool, cx: &Context) {
    vcpu.host.threads.write(cx).push(thread.clone());
    if vcpu.current.address().is_none() {
        vcpu.current.replace(Some(thread.clone()));
    }
    if is_queued {
        balance::enqueue(thread.clone(), &vcpu, cx);
    }
    thread.sched.vcpu.replace(Some(vcpu));
}

fn depart(thread: &Rc<Thread>, cx: &Context) {
    if let Some(vcpu) = thread.sched.vcpu.take() {
        vcpu.host.threads.write(cx).retain(|other| !Rc::ptr_eq(other, thread));
    }
}

/// Returns in the other host process, without the program's vector state.
pub(crate) fn move_to(vcpu: Rc<Vcpu>, cx: &mut Context) {
    let thread = cx.current();
    depart(&thread, cx);
    arrive(&thread, vcpu, true, cx);
    cx.vcpu().is_loaded.set(false);
    run_next(thread.sched.stack_pointer.as_ptr(), cx);
}

/// Takes over a thread of a host process that has died. It goes on with its call, if it was in one.
pub(crate) fn adopt(thread: &Rc<Thread>, was_in_program: bool, cx: &Context) {
    if was_in_program {
        thread.sched.start.replace(Some(Box::new(|cx| cx.current().finish(cx))));
    }
    thread.sched.asleep.set(false);
    arrive(thread, vcpu::this_counted(cx), true, cx);
}
