//! The one root of all state.
//!
//! The global allocator's heap is memory that all of a guest's processes share, and [`Kernel`] lies in it. Keep no
//! state in statics, and no pointer to a stack in the heap: both are private to one host process.

use alloc::boxed::Box;
use alloc::rc::Rc;
use core::cell::{Cell, RefCell};
use core::sync::atomic::{AtomicBool, Ordering};

use crate::platform::{Machine, Platform};
use crate::task::Thread;
use crate::{calls, driver, fs, futex, memory, net, sched, task, time};

pub struct Kernel {
    pub platform: &'static dyn Platform,
    pub machine: Machine,
    pub calls: calls::State,
    pub drivers: driver::Drivers,
    pub fs: fs::State,
    pub(crate) futexes: futex::Table,
    pub(crate) lock: Lock,
    pub memory: memory::State,
    pub net: net::State,
    pub sched: sched::State,
    pub tasks: task::Table,
    pub timers: time::Timers,
}

/// Held by the host process that is in the library OS, except while it sleeps.
pub(crate) struct Lock(AtomicBool);

impl Lock {
    #[inline]
    pub fn acquire(&self) {
        while self.0.swap(true, Ordering::Acquire) {
            core::hint::spin_loop();
        }
    }

    #[inline]
    pub fn release(&self) {
        self.0.store(false, Ordering::Release);
    }
}

/// What each host process has for itself.
pub(crate) struct Local {
    kernel: Cell<Option<&'static Kernel>>,
    pub thread: RefCell<Option<Rc<Thread>>>,
}

impl Local {
    const fn new() -> Self {
        Self { kernel: Cell::new(None), thread: RefCell::new(None) }
    }
}

#[cfg(not(test))]
#[inline]
pub(crate) fn local() -> &'static Local {
    struct OneThread(Local);
    // SAFETY: a host process has one thread, and the handler of a signal that interrupts us doesn't come here.
    unsafe impl Sync for OneThread {}
    static LOCAL: OneThread = OneThread(Local::new());
    &LOCAL.0
}

/// Each test has a kernel of its own, made on first use.
#[cfg(test)]
pub(crate) fn local() -> &'static Local {
    thread_local!(static LOCAL: Cell<Option<&'static Local>> = const { Cell::new(None) });
    if LOCAL.get().is_none() {
        LOCAL.set(Some(Box::leak(Box::new(Local::new()))));
        crate::testing::start();
    }
    LOCAL.get().unwrap()
}

#[inline]
pub fn kernel() -> &'static Kernel {
    local().kernel.get().expect("the kernel is made first")
}

/// Makes the kernel, and makes the caller the first thread of the first process.
pub fn create(platform: &'static dyn Platform, machine: Machine) {
    let kernel = Kernel {
        platform,
        machine,
        calls: Default::default(),
        drivers: Default::default(),
        fs: Default::default(),
        futexes: Default::default(),
        lock: Lock(AtomicBool::new(true)),
        memory: Default::default(),
        net: Default::default(),
        sched: Default::default(),
        tasks: Default::default(),
        timers: Default::default(),
    };
    local().kernel.set(Some(Box::leak(Box::new(kernel))));
    local().thread.replace(Some(task::first_thread()));
    sched::begin_turn();
}
