//! Virtual processors. Each is one of the host's tasks. Those of a [`HostProcess`] run the threads of one process of the
//! guest, whose memory they share, and any that need no memory of their own.
//!
//! A thread's stack in the library OS is shared memory, so it can go on in another host process. That is how a child of
//! `vfork` gets one of its own, and how the threads of one that was killed let go of what they hold.

mod cores;
mod current;
mod errand;
mod grace;
mod host;
pub(crate) mod kernel_lock;
pub(crate) mod outbox;
mod pending;
mod sleep;

use alloc::collections::VecDeque;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::Cell;
use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::{Context, Lock};
use crate::platform::{Forked, Forking, arch};
use crate::sched::Thread;
use crate::sched::time::Nanos;
use crate::{Errno, Result, sched};

pub(super) use cores::{retire, start as start_core};
pub(crate) use errand::{can_run_errand, run_errand};
pub use grace::Grace;
pub use host::HostProcess;
pub(crate) use host::{end_if_killed, hosts, leave, reap_killed};
pub(super) use kernel_lock::LockState;
pub(crate) use pending::wait_for_pending;
pub(crate) use sleep::{alert, has_spare_core, note_service, sleep, wake_device_poller};

#[derive(Default)]
pub struct Vcpus {
    /// The first is the first process's first.
    all: Lock<Vec<Rc<Vcpu>>>,
    last_serial: Cell<u64>,
    eventfds: sleep::Eventfds,
    seats: kernel_lock::Seats,
}

#[derive(Default)]
pub struct Vcpu {
    /// Unlike a slot, it is never used again. The first's is 0.
    pub serial: u64,
    pub host: Rc<HostProcess>,
    /// No other of its host process has the same.
    pub number: u32,
    /// It is read without the lock.
    slot: AtomicU32,
    /// The top of a stack that it has for itself. 0 while it is the only one that the guest has had.
    private_stack: Cell<u64>,
    pub run_queue: Lock<VecDeque<Rc<Thread>>>,
    /// The thread that runs, or ran last.
    pub current: current::Current,
    /// Whether the processor has that thread's vector state and segment bases.
    pub is_loaded: Cell<bool>,
    /// Whether that thread's memory is gone: see [`Context::has_memory`].
    pub(super) lacks_memory: Cell<bool>,
    /// It is on its private stack, so any of its threads could go on elsewhere.
    pub is_idle: Cell<bool>,
    /// Its thread is in the middle of a call, though it doesn't hold the lock: see [`errand`].
    is_on_errand: Cell<bool>,
    pub turn_start: Cell<Nanos>,
    /// When it last looked at the devices without sleeping.
    pub(super) polled_at: Cell<Nanos>,
    pub meter: sched::usage::Meter,
    /// It is running the drivers and the timers, which have nothing to do with the current thread.
    pub is_driving: Cell<bool>,
    /// When it last became idle, if its host process has several.
    pub(super) ran_at: Cell<Nanos>,
    /// When it last had work while another of its host process had too.
    pub(super) needed_at: Cell<Nanos>,
    /// How often it has taken the lock from others.
    entries: Cell<u64>,
    /// It has ended of its own accord, and the host has said that it has ended.
    is_retired: Cell<bool>,
    is_dead: Cell<bool>,
    sleep_state: sleep::SleepState,
    pub(super) reader: kernel_lock::Reader,
}

impl Vcpu {
    /// Without a host process, it is the first of a new one.
    fn idle(host: Option<Rc<HostProcess>>, number: u32, private_stack: u64, cx: &Context) -> Rc<Self> {
        let last_serial = &cx.sched().vcpus.last_serial;
        last_serial.update(|serial| serial + 1);
        let serial = last_serial.get();
        let host = host.unwrap_or_else(|| Rc::new(HostProcess { serial, ..HostProcess::default() }));
        let (private_stack, is_idle) = (Cell::new(private_stack), Cell::new(true));
        Rc::new(Self { serial, host, number, private_stack, is_idle, ..Self::default() })
    }

    fn slot(&self) -> u32 {
        self.slot.load(Relaxed)
    }

    pub fn is_first_of_its_process(&self) -> bool {
        self.serial == self.host.serial
    }

    /// The current thread, unless it is idle.
    pub fn running(&self) -> Option<Rc<Thread>> {
        self.current.get().filter(|_| !self.is_idle.get())
    }

    pub(super) fn has_ended(&self) -> bool {
        self.is_retired.get() || self.is_dead.get()
    }
}

fn lasting(vcpu: &Rc<Vcpu>) -> &'static Vcpu {
    // SAFETY: a host process gives this only its own, which the table holds for as long as they run our code.
    unsafe { &*Rc::as_ptr(vcpu) }
}

pub(crate) fn start_first(cx: &Context) {
    let first = Rc::new(Vcpu { is_loaded: Cell::new(true), ..Vcpu::default() });
    cx.local().vcpu.set(Some(lasting(&first)));
    cx.local().vcpus[0].set(Some(lasting(&first)));
    host::add(&first, cx);
}

pub(crate) fn first(cx: &Context) -> Rc<Vcpu> {
    cx.sched().vcpus.all.read(cx)[0].clone()
}

fn forking(cx: &Context) -> &'static dyn Forking {
    cx.platform().forking().expect("the guest has forked")
}

/// Before there is another virtual processor.
fn prepare_private_stack(cx: &Context) -> Result<()> {
    if cx.vcpu().private_stack.get() == 0 {
        cx.vcpu().private_stack.set(cx.platform().forking()?.private_stack(0)?);
    }
    Ok(())
}

/// Goes on with `work` on the private stack, if there is one yet, and leaves this stack's pointer in `save`.
pub(crate) fn switch_to_private_stack(save: *mut u64, work: extern "C" fn() -> !, cx: &mut Context) -> bool {
    let top = cx.vcpu().private_stack.get();
    // SAFETY: whatever ran on that stack has left it for good.
    (top != 0).then(|| unsafe { arch::switch_stacks(save, arch::prepare_stack(top, work)) }).is_some()
}

/// Returns the virtual processor of a copy of this host process. It waits for the lock, so the caller gives it a thread
/// before it blocks.
pub(crate) fn fork(cx: &mut Context) -> Result<Rc<Vcpu>> {
    /// The child can't return to a stack that it shares with its parent.
    extern "C" fn on_private_stack() -> ! {
        // SAFETY: the stack is empty.
        let cx = &mut unsafe { Context::at_entry() };
        let fork_handoff = &cx.local().fork_handoff;
        fork_handoff.outcome.set(match forking(cx).fork() {
            Ok(Forked::Child(slot)) => {
                arch::forget_other_cores();
                cx.local().vcpus[arch::core_number()].set(fork_handoff.child.get());
                cx.own_vcpu().slot.store(slot, Relaxed);
                kernel_lock::join(cx);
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

    prepare_private_stack(cx)?;
    let fork_handoff = &cx.local().fork_handoff;
    let child = Vcpu::idle(None, cx.vcpu().number, cx.vcpu().private_stack.get(), cx);
    fork_handoff.child.set(Some(lasting(&child)));
    kernel_lock::share(cx);
    switch_to_private_stack(fork_handoff.caller.as_ptr(), on_private_stack, cx);
    child.slot.store(fork_handoff.outcome.get()?, Relaxed);
    host::add(&child, cx);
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

/// Whether other virtual processors may be running.
#[inline]
pub(crate) fn has_others(cx: &Context) -> bool {
    cx.local().lock_state.is_shared()
}

pub(crate) fn this_counted(cx: &Context) -> Rc<Vcpu> {
    let siblings = cx.vcpu().host.vcpus.read(cx);
    siblings.iter().find(|vcpu| vcpu.serial == cx.vcpu().serial).expect("it hasn't left").clone()
}
