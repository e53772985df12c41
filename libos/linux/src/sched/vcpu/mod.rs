//! Virtual processors. Each is one of the host's processes: it runs the threads of one process of the guest, whose
//! memory it holds, and any that need no memory of their own.
//!
//! A thread's stack in the library OS is shared memory, so it can go on in another host process. That is how a child of
//! `vfork` gets one of its own, and how the threads of one that was killed let go of what they hold.

mod current;
pub(crate) mod kernel_lock;
mod pending;
mod sleep;

use alloc::collections::VecDeque;
use alloc::rc::{Rc, Weak};
use alloc::vec::Vec;
use core::any::Any;
use core::cell::{Cell, OnceCell};

use super::{Context, Lock};
use crate::platform::{Forked, Forking, arch};
use crate::sched::Thread;
use crate::sched::time::Nanos;
use crate::{Errno, Result, sched};

pub(super) use kernel_lock::LockState;
pub(crate) use pending::wait_for_pending;
pub(crate) use sleep::{alert, note_service, sleep, wake_device_poller};

#[derive(Default)]
pub struct Vcpus {
    /// The first is the first process's.
    all: Lock<Vec<Rc<Vcpu>>>,
    last_serial: Cell<u64>,
    eventfds: sleep::Eventfds,
    /// The top of a stack that each has for itself, from the first fork on.
    private_stack: OnceCell<u64>,
}

#[derive(Default)]
pub struct Vcpu {
    /// Unlike a slot, it is never used again. The first's is 0.
    pub serial: u64,
    slot: Cell<u32>,
    /// The process whose memory it holds.
    pub owner: Lock<Option<Weak<dyn Any>>>,
    pub threads: Lock<Vec<Rc<Thread>>>,
    pub run_queue: Lock<VecDeque<Rc<Thread>>>,
    /// The thread that runs, or ran last.
    pub current: current::Current,
    /// Whether the processor has that thread's vector state and segment bases.
    pub is_loaded: Cell<bool>,
    /// It is on its private stack, so any of its threads could go on elsewhere.
    pub is_idle: Cell<bool>,
    pub turn_start: Cell<Nanos>,
    pub meter: sched::usage::Meter,
    /// It is running the drivers and the timers, which have nothing to do with the current thread.
    pub is_driving: Cell<bool>,
    pending: pending::Pending,
    sleep_state: sleep::SleepState,
}

fn lasting(vcpu: &Rc<Vcpu>) -> &'static Vcpu {
    // SAFETY: a host process gives this only its own, which the table holds for as long as it runs our code.
    unsafe { &*Rc::as_ptr(vcpu) }
}

pub(crate) fn start_first(cx: &Context) {
    let first = Rc::new(Vcpu { is_loaded: Cell::new(true), ..Vcpu::default() });
    cx.local().vcpu.set(Some(lasting(&first)));
    cx.sched().vcpus.all.write(cx).push(first);
}

pub(crate) fn first(cx: &Context) -> Rc<Vcpu> {
    cx.sched().vcpus.all.read(cx)[0].clone()
}

pub(crate) fn all(cx: &Context) -> Vec<Rc<Vcpu>> {
    cx.sched().vcpus.all.get()
}

fn forking(cx: &Context) -> &'static dyn Forking {
    cx.platform().forking().expect("the guest has forked")
}

/// Goes on with `work` on the private stack, if there is one yet, and leaves this stack's pointer in `save`.
pub(crate) fn switch_to_private_stack(save: *mut u64, work: extern "C" fn() -> !, cx: &mut Context) -> bool {
    let top = cx.sched().vcpus.private_stack.get();
    // SAFETY: whatever ran on that stack has left it for good.
    top.map(|&top| unsafe { arch::switch_stacks(save, arch::prepare_stack(top, work)) }).is_some()
}

/// Returns a copy of this host process. It waits for the lock, so the caller gives it a thread before it blocks.
pub(crate) fn fork(cx: &mut Context) -> Result<Rc<Vcpu>> {
    /// The child can't return to a stack that it shares with its parent.
    extern "C" fn on_private_stack() -> ! {
        // SAFETY: the stack is empty.
        let cx = &mut unsafe { Context::at_entry() };
        let fork_handoff = &cx.local().fork_handoff;
        fork_handoff.outcome.set(match forking(cx).fork() {
            Ok(Forked::Child(slot)) => {
                cx.local().vcpu.set(fork_handoff.child.get());
                kernel_lock::join(slot, cx);
                sched::begin_turn(cx);
                sched::idle(cx)
            }
            Ok(Forked::Parent(slot)) => Ok(slot),
            Err(error) => Err(error),
        });
        // SAFETY: `switch_to_private_stack` saved it.
        unsafe { arch::switch_stacks(&mut 0, fork_handoff.caller.get()) };
        unreachable!("nothing returns to the private stack")
    }

    let (vcpus, fork_handoff) = (&cx.sched().vcpus, &cx.local().fork_handoff);
    if vcpus.private_stack.get().is_none() {
        _ = vcpus.private_stack.set(cx.platform().forking()?.private_stack()?);
    }
    vcpus.last_serial.update(|serial| serial + 1);
    let child = Rc::new(Vcpu { serial: vcpus.last_serial.get(), is_idle: Cell::new(true), ..Vcpu::default() });
    fork_handoff.child.set(Some(lasting(&child)));
    kernel_lock::share(cx);
    switch_to_private_stack(fork_handoff.caller.as_ptr(), on_private_stack, cx);
    child.slot.set(fork_handoff.outcome.get()?);
    vcpus.all.write(cx).push(child.clone());
    Ok(child)
}

/// What [`fork`] takes to the private stack and back. It holds nothing counted, which the child would count again.
pub(crate) struct ForkHandoff {
    child: Cell<Option<&'static Vcpu>>,
    caller: Cell<u64>,
    outcome: Cell<Result<u32>>,
}

impl ForkHandoff {
    pub const fn new() -> Self {
        Self { child: Cell::new(None), caller: Cell::new(0), outcome: Cell::new(Err(Errno::EAGAIN)) }
    }
}

/// Whether other host processes may be running.
#[inline]
pub(crate) fn has_others(cx: &Context) -> bool {
    cx.local().lock_state.is_shared()
}

/// Ends this host process, on its private stack, once its last thread has gone.
pub(crate) fn leave(cx: &Context) -> ! {
    let serial = cx.vcpu().serial;
    cx.vcpu().current.replace(None);
    cx.sched().vcpus.all.write(cx).retain(|vcpu| vcpu.serial != serial);
    sleep::hand_over_devices(cx);
    kernel_lock::release(cx);
    forking(cx).leave()
}

/// Takes over the threads of the host processes that have been killed from outside, to end them.
pub(crate) fn reap_killed(cx: &Context) {
    let all = &cx.sched().vcpus.all;
    while let Some(slot) = forking(cx).next_death() {
        let Some(index) = all.read(cx).iter().position(|vcpu| vcpu.slot.get() == slot) else { continue };
        let dead = all.write(cx).remove(index);
        sleep::mark_awake(&dead, cx);
        // Between calls, a thread's stack holds nothing that it must let go of.
        let in_program = dead.current.replace(None).filter(|_| !dead.is_idle.get());
        dead.run_queue.take();
        for thread in dead.threads.take() {
            sched::adopt(&thread, in_program.as_ref().is_some_and(|it| Rc::ptr_eq(it, &thread)), cx);
            thread.note_killed(cx);
        }
    }
    if all.read(cx).len() == 1 {
        kernel_lock::keep(cx);
    }
}

pub(crate) fn this_counted(cx: &Context) -> Rc<Vcpu> {
    let all = cx.sched().vcpus.all.read(cx);
    all.iter().find(|vcpu| vcpu.serial == cx.vcpu().serial).expect("it hasn't left").clone()
}
