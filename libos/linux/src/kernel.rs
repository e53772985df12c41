//! The one root of all state.
//!
//! The global allocator's heap is memory that all of a guest's processes share, and [`Kernel`] lies in it. Keep no
//! state in statics, and no pointer to a stack in the heap: both are private to one host process.

use alloc::boxed::Box;
use core::cell::Cell;

use crate::platform::{Machine, Platform};
use crate::{calls, driver, fs, futex, host, ipc, memory, net, sched, task, time};

pub struct Kernel {
    pub platform: &'static dyn Platform,
    pub machine: Machine,
    pub calls: calls::State,
    pub drivers: driver::Drivers,
    pub fs: fs::State,
    pub(crate) futexes: futex::Table,
    pub(crate) hosts: host::Hosts,
    pub(crate) ipc: ipc::State,
    pub(crate) lock: host::Lock,
    pub memory: memory::State,
    pub net: net::State,
    pub sandboxes: task::sandbox::State,
    pub sched: sched::State,
    pub tasks: task::Table,
    pub timers: time::Timers,
}

/// What each host process has for itself. It holds nothing counted, since a fork copies it and a kill loses it.
pub(crate) struct Local {
    kernel: Cell<Option<&'static Kernel>>,
    pub host: Cell<Option<&'static host::Host>>,
    pub standing: host::Standing,
    pub errand: host::Errand,
    /// See [`memory::is_here`].
    pub has_memory: Cell<bool>,
    pub fetched_span: memory::Span,
}

impl Local {
    const fn new() -> Self {
        Self {
            kernel: Cell::new(None),
            host: Cell::new(None),
            standing: host::Standing::new(),
            errand: host::Errand::new(),
            has_memory: Cell::new(true),
            fetched_span: memory::Span::new(),
        }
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
        hosts: Default::default(),
        ipc: Default::default(),
        lock: host::Lock,
        memory: Default::default(),
        net: Default::default(),
        sandboxes: Default::default(),
        sched: Default::default(),
        tasks: Default::default(),
        timers: Default::default(),
    };
    local().kernel.set(Some(Box::leak(Box::new(kernel))));
    host::begin();
    sched::start_first(&task::first_thread());
}
