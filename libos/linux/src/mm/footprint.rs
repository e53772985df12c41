//! How much private memory each process has.

use core::cell::Cell;

use super::{Context, Fault};
use crate::platform::convert::to_usize;
use crate::sched::usage;
use crate::{Errno, Result, memory};

/// An address space's part of the account.
#[derive(Default)]
pub struct Footprint {
    bytes: Cell<u64>,
    peak: Cell<u64>,
    /// Its process has been killed, and its bytes count as free already: whoever needs them may be unable to wait.
    is_written_off: Cell<bool>,
}

impl Footprint {
    /// For a child's copy, whose room has been checked.
    pub(super) fn of_copy(bytes: usize, cx: &Context) -> Self {
        memory::charge_unchecked(bytes, cx);
        Self { bytes: Cell::new(bytes as u64), peak: Cell::new(bytes as u64), ..Self::default() }
    }

    pub fn peak(&self) -> u64 {
        self.peak.get()
    }

    pub(super) fn charge(&self, bytes: u64, cx: &Context) -> Result<()> {
        if self.is_written_off.get() {
            return Err(Errno::ENOMEM);
        }
        memory::charge(to_usize(bytes), cx)?;
        self.bytes.update(|old| old + bytes);
        self.peak.update(|peak| peak.max(self.bytes.get()));
        usage::count_new_pages(bytes / memory::PAGE, cx);
        Ok(())
    }

    pub(super) fn refund(&self, bytes: u64, cx: &Context) {
        if !self.is_written_off.get() {
            self.bytes.update(|old| old - bytes);
            memory::refund(to_usize(bytes), cx);
        }
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.get()
    }

    pub fn is_written_off(&self) -> bool {
        self.is_written_off.get()
    }

    pub fn write_off(&self, cx: &Context) {
        self.refund(self.bytes.get(), cx);
        self.is_written_off.set(true);
    }
}

/// Repeats `attempt`, and kills a process each time that it finds no memory. It fails once that was the current one.
pub(super) fn with_oom_killer(
    cx: &mut Context,
    mut attempt: impl FnMut(&mut Context) -> Result<(), Fault>,
) -> Result<(), Fault> {
    loop {
        let outcome = attempt(cx);
        if outcome != Err(Fault::OutOfMemory) || !cx.mm().tasks.kill_for_memory(cx) {
            return outcome;
        }
    }
}
