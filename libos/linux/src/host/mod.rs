//! The host's processes. Each is a processor to the library OS: it runs the threads of one process of the guest, whose
//! memory it holds, and any that need no memory of their own.
//!
//! A thread's stack in the library OS is shared memory, so it can go on in another host process. That is how a child of
//! `vfork` gets one of its own, and how the threads of one that was killed let go of what they hold.

mod lock;
mod sleep;

use alloc::collections::VecDeque;
use alloc::rc::{Rc, Weak};
use alloc::vec::Vec;
use core::cell::{Cell, OnceCell, RefCell};

pub(crate) use lock::{Lock, Standing};
pub(crate) use sleep::{alert, appoint_watcher, note_service, sleep};

use crate::kernel::local;
use crate::platform::{Forked, Forking};
use crate::task::{self, Process, Thread};
use crate::time::Nanos;
use crate::{Errno, Result, arch, kernel, sched};

#[derive(Default)]
pub struct Hosts {
    /// The first is the first process's.
    all: RefCell<Vec<Rc<Host>>>,
    last_serial: Cell<u64>,
    bells: sleep::Bells,
    /// The top of a stack that each has for itself, from the first fork on.
    private_stack: OnceCell<u64>,
}

#[derive(Default)]
pub(crate) struct Host {
    /// Unlike a slot, it is never used again. The first's is 0.
    pub serial: u64,
    slot: Cell<u32>,
    /// Whose memory it holds.
    pub owner: RefCell<Weak<Process>>,
    pub threads: RefCell<Vec<Rc<Thread>>>,
    pub run_queue: RefCell<VecDeque<Rc<Thread>>>,
    /// The thread that runs, or ran last.
    pub current: RefCell<Option<Rc<Thread>>>,
    /// Whether the processor has that thread's vector state and segment bases.
    pub is_loaded: Cell<bool>,
    /// It is on its private stack, so any of its threads could go on elsewhere.
    pub is_aside: Cell<bool>,
    pub turn_start: Cell<Nanos>,
    pub meter: sched::usage::Meter,
    pub stale: crate::memory::Stale,
    rest: sleep::Rest,
}

/// The caller keeps it no longer than until it blocks, since it may go on in another.
#[inline]
pub(crate) fn this() -> &'static Host {
    local().host.get().expect("the kernel is made first")
}

fn lasting(host: &Rc<Host>) -> &'static Host {
    // SAFETY: a host process gives this only its own, which the table holds for as long as it runs our code.
    unsafe { &*Rc::as_ptr(host) }
}

pub(crate) fn begin() {
    let first = Rc::new(Host { is_loaded: Cell::new(true), ..Host::default() });
    local().host.set(Some(lasting(&first)));
    kernel().hosts.all.borrow_mut().push(first);
}

pub(crate) fn first() -> Rc<Host> {
    kernel().hosts.all.borrow()[0].clone()
}

pub(crate) fn all() -> Vec<Rc<Host>> {
    kernel().hosts.all.borrow().clone()
}

fn forking() -> &'static dyn Forking {
    kernel().platform.forking().expect("the guest has forked")
}

/// Goes on with `work` on the private stack, if there is one yet, and leaves this stack's pointer in `save`.
pub(crate) fn go_aside(save: *mut u64, work: extern "C" fn() -> !) -> bool {
    let top = kernel().hosts.private_stack.get();
    // SAFETY: whatever ran on that stack has left it for good.
    top.map(|&top| unsafe { arch::switch_stacks(save, arch::prepare_stack(top, work)) }).is_some()
}

/// Returns a copy of this host process. It waits for the lock, so the caller gives it a thread before it blocks.
pub(crate) fn fork() -> Result<Rc<Host>> {
    /// The child can't return to a stack that it shares with its parent.
    extern "C" fn aside() -> ! {
        let errand = &local().errand;
        errand.outcome.set(match forking().fork() {
            Ok(Forked::Child(slot)) => {
                local().host.set(errand.child.get());
                kernel().lock.join(slot);
                sched::begin_turn();
                sched::idle()
            }
            Ok(Forked::Parent(slot)) => Ok(slot),
            Err(error) => Err(error),
        });
        // SAFETY: `go_aside` saved it.
        unsafe { arch::switch_stacks(&mut 0, errand.caller.get()) };
        unreachable!("nothing returns to the private stack")
    }

    let (hosts, errand) = (&kernel().hosts, &local().errand);
    if hosts.private_stack.get().is_none() {
        _ = hosts.private_stack.set(kernel().platform.forking()?.private_stack()?);
    }
    hosts.last_serial.update(|serial| serial + 1);
    let child = Rc::new(Host { serial: hosts.last_serial.get(), is_aside: Cell::new(true), ..Host::default() });
    errand.child.set(Some(lasting(&child)));
    kernel().lock.share();
    go_aside(errand.caller.as_ptr(), aside);
    child.slot.set(errand.outcome.get()?);
    hosts.all.borrow_mut().push(child.clone());
    Ok(child)
}

/// What [`fork`] takes to the private stack and back. It holds nothing counted, which the child would count again.
pub(crate) struct Errand {
    child: Cell<Option<&'static Host>>,
    caller: Cell<u64>,
    outcome: Cell<Result<u32>>,
}

impl Errand {
    pub const fn new() -> Self {
        Self { child: Cell::new(None), caller: Cell::new(0), outcome: Cell::new(Err(Errno::EAGAIN)) }
    }
}

/// Whether other host processes may be running.
#[inline]
pub(crate) fn has_company() -> bool {
    local().standing.is_shared()
}

/// Ends this host process, on its private stack, once its last thread has gone.
pub(crate) fn leave() -> ! {
    let serial = this().serial;
    this().current.take();
    kernel().hosts.all.borrow_mut().retain(|host| host.serial != serial);
    sleep::hand_over_devices();
    kernel().lock.release();
    forking().leave()
}

/// Takes over the threads of the host processes that have been killed from outside, to end them.
pub(crate) fn bury_the_dead() {
    let all = &kernel().hosts.all;
    while let Some(slot) = forking().next_death() {
        let Some(index) = all.borrow().iter().position(|host| host.slot.get() == slot) else { continue };
        let dead = all.borrow_mut().remove(index);
        sleep::rise(&dead);
        // Between calls, a thread's stack holds nothing that it must let go of.
        let in_program = dead.current.take().filter(|_| !dead.is_aside.get());
        dead.run_queue.take();
        for thread in dead.threads.take() {
            sched::adopt(&thread, in_program.as_ref().is_some_and(|it| Rc::ptr_eq(it, &thread)));
            task::note_killed(&thread);
        }
    }
    if all.borrow().len() == 1 {
        kernel().lock.keep();
    }
}

pub(crate) fn this_counted() -> Rc<Host> {
    let all = kernel().hosts.all.borrow();
    all.iter().find(|host| host.serial == this().serial).expect("it hasn't left").clone()
}
