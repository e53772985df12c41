//! Nice values and policies, which say how the threads of a process share its processor.

use core::cell::Cell;

use linux_raw_sys::general::SCHED_IDLE;

use crate::platform::convert::Integer;

#[derive(Clone, Copy, Default)]
pub struct Priority {
    pub nice: i32,
    /// `SCHED_NORMAL`, `SCHED_BATCH` or `SCHED_IDLE`.
    pub policy: u32,
    pub resets_on_fork: bool,
}

impl Priority {
    pub fn for_child(self) -> Self {
        Self { nice: if self.resets_on_fork { self.nice.max(0) } else { self.nice }, resets_on_fork: false, ..self }
    }

    /// As on Linux, each step of the nice value is a factor of 1.25.
    pub(super) fn weight(self) -> u32 {
        const OF_IDLE: u32 = 3;
        const WEIGHTS: [u32; 40] = {
            let (mut weights, mut step) = ([15 << 8; 40], 39);
            while step > 0 {
                weights[step - 1] = weights[step] + weights[step] / 4;
                step -= 1;
            }
            weights
        };
        if self.policy == SCHED_IDLE { OF_IDLE } else { WEIGHTS[(self.nice + 20).saturate::<usize>()] >> 8 }
    }
}

/// A thread that has used up a turn while a weightier one waited passes its next turns, until the two are even.
#[derive(Default)]
pub(super) struct Deficit(Cell<u32>);

impl Deficit {
    pub fn incur(&self, own: Priority, greatest_weight: u32) {
        self.0.update(|deficit| deficit.saturating_add(greatest_weight.saturating_sub(own.weight())));
    }

    /// Whether the thread passes this turn. One that has no rivals owes nothing any more.
    #[inline]
    pub fn passes(&self, own: Priority, has_rivals: bool) -> bool {
        if self.0.get() == 0 || !has_rivals {
            self.0.set(0);
            return false;
        }
        self.0.get().checked_sub(own.weight()).map(|rest| self.0.set(rest)).is_some()
    }
}
