//! How much private memory each process has, and which of them is killed when the guest's is used up.

use alloc::rc::Rc;
use core::cell::Cell;

use linux_raw_sys::general::SIGKILL;

use super::{Fault, limit};
use crate::task::{self, Ending, Process};
use crate::{Errno, Result, log};

/// The `oom_score_adj` of a process that is killed only when there is nobody else.
pub const SPARED: i32 = -1000;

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
    pub(super) fn of_copy(bytes: usize) -> Self {
        super::charge_unchecked(bytes);
        Self { bytes: Cell::new(bytes as u64), peak: Cell::new(bytes as u64), ..Self::default() }
    }

    pub fn peak(&self) -> u64 {
        self.peak.get()
    }

    pub(super) fn charge(&self, bytes: u64) -> Result<()> {
        if self.is_written_off.get() {
            return Err(Errno::ENOMEM);
        }
        super::charge(bytes as usize)?;
        self.bytes.update(|old| old + bytes);
        self.peak.update(|peak| peak.max(self.bytes.get()));
        Ok(())
    }

    pub(super) fn refund(&self, bytes: u64) {
        if !self.is_written_off.get() {
            self.bytes.update(|old| old - bytes);
            super::refund(bytes as usize);
        }
    }

    fn write_off(&self) {
        self.refund(self.bytes.get());
        self.is_written_off.set(true);
    }
}

/// The process's share of `--mem` in thousandths, plus its `oom_score_adj`, times `--mem`. None if it is spared.
fn badness(process: &Process) -> Option<i128> {
    let adjustment = Some(process.settings.oom_adjustment.get()).filter(|&it| it != SPARED)?;
    Some(1000 * i128::from(process.memory.footprint.bytes.get()) + i128::from(adjustment) * limit() as i128)
}

/// `/proc/PID/oom_score`
pub fn score(process: &Process) -> i128 {
    badness(process).map_or(0, |badness| (1000 + badness / limit() as i128) * 2 / 3)
}

fn is_ending(process: &Process) -> bool {
    process.threads.borrow().iter().all(|thread| thread.signals.is_ending())
}

/// One that is on its way out anyway comes first.
fn choose_victim() -> Option<Rc<Process>> {
    let holders =
        task::processes().into_iter().filter(|it| !it.memory.is_lodger() && it.memory.footprint.bytes.get() != 0);
    let ranked = holders.map(|process| ((is_ending(&process), badness(&process)), process));
    ranked.filter(|(rank, _)| *rank != (false, None)).max_by_key(|(rank, _)| *rank).map(|(_, process)| process)
}

/// Repeats `attempt`, and kills a process each time that it finds no memory. It fails once that was the current one.
pub(super) fn at_any_cost(mut attempt: impl FnMut() -> Result<(), Fault>) -> Result<(), Fault> {
    loop {
        let outcome = attempt();
        if outcome != Err(Fault::OutOfMemory) || is_ending(&task::process()) {
            return outcome;
        }
        let victim = choose_victim().unwrap_or_else(task::process);
        if let Some(leader) = victim.leader().filter(|_| !is_ending(&victim)) {
            let (name, size) = (leader.name.borrow().clone(), limit() >> 20);
            log!("{} was killed: the guest's {size} MiB of memory are used up; raise --mem", name.escape_ascii());
            task::end_process(&victim, Ending::Killed(SIGKILL));
        }
        if victim.id == task::process().id {
            return outcome;
        }
        victim.memory.footprint.write_off();
        // A child of `vfork` goes with the memory that it has borrowed.
        if task::process().memory.footprint.is_written_off.get() {
            task::end_process(&task::process(), Ending::Killed(SIGKILL));
            return outcome;
        }
    }
}
