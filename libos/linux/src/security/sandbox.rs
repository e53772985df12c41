//! The calls that a process and its descendants are denied.

use core::cell::Cell;

use libos_launch::CallSet;

use crate::memory::Context;
use crate::sched::{Lock, Parallel};

/// A child starts with a copy of its parent's. Nothing takes a call out of one.
#[derive(Clone, Default)]
pub struct Sandbox {
    denied: Lock<CallSet>,
    /// 0 outside any. A process that enters one gets a new number.
    number: Cell<u64>,
    /// It is in the image's, which applies once.
    pub is_in_images: Cell<bool>,
}

impl Sandbox {
    #[inline]
    pub fn denies(&self, call: u32) -> bool {
        self.number.get() != 0 && self.denied.inspect(move |denied| denied.has(call))
    }

    #[inline]
    pub fn denies_in_parallel(&self, call: u32, cx: &Parallel) -> bool {
        self.number.get() != 0 && self.denied.peek(cx).has(call)
    }

    /// `number` is one that no other sandbox has had.
    pub fn enter(&self, number: u64, denied: &CallSet, cx: &Context) {
        self.denied.write(cx).deny(denied);
        self.number.set(number);
    }

    pub fn number(&self) -> u64 {
        self.number.get()
    }

    /// Whether a process in this one may look into one in `other`, whose descriptors and environment it could take.
    pub fn reaches(&self, other: &Self) -> bool {
        self.number.get() == 0 || self.number == other.number
    }
}
