//! How long to spin before sleeping. Times are in time-stamp counter cycles, of which a microsecond has 2,000 to 4,000.

use core::arch::{asm, x86_64::_rdtsc};

/// Longer than a flash read, and than waking an idle virtual processor.
pub const LONGEST_SPIN: u64 = 512_000;
const SHORTEST_SPIN: u64 = 4_000;
/// A spinning loop that stands still for this long has lost its processor to another task.
const PREEMPTED: u64 = 2_000_000;
/// How long to stay away from spinning on a processor that others want. It grows while they go on wanting it.
const BACKOFF: u64 = 16_000_000;
const LONGEST_BACKOFF: u64 = 512_000_000;

pub fn now() -> u64 {
    // SAFETY: every x86-64 processor has the instruction.
    unsafe { _rdtsc() }
}

/// One more than this processor's number, or 0 where that can't be known.
pub fn processor() -> u32 {
    /// Linux keeps the number in this segment's limit. Unlike `rdpid` and `rdtscp`, `lsl` exists everywhere.
    const SEGMENT: u32 = 15 * 8 + 3;
    let mut limit = u32::MAX;
    // SAFETY: `lsl` never faults, and leaves its destination alone when there is no such segment.
    unsafe { asm!("lsl {:e}, {:e}", inout(reg) limit, in(reg) SEGMENT, options(nomem, nostack)) };
    // The bits above the twelfth hold the memory node.
    if limit == u32::MAX { 0 } else { (limit & 0xfff) + 1 }
}

/// Learns whether spinning pays. All zeroes is a valid start.
#[derive(Debug, Default)]
pub struct Pacer {
    budget: u64,
    last_preempted: u64,
    backoff: u64,
    backoff_until: u64,
}

impl Pacer {
    /// How long a wait that starts at `now` may spin.
    pub fn budget(&self, now: u64) -> u64 {
        if now < self.backoff_until { 0 } else { self.budget.max(SHORTEST_SPIN) }
    }

    /// Takes note of a wait that outlasted its spin, and took `waited` in all.
    pub fn slept(&mut self, waited: u64) {
        self.budget =
            if waited < LONGEST_SPIN { LONGEST_SPIN.min(self.budget.max(waited) * 2) } else { self.budget / 2 };
    }

    /// Takes note of two successive turns of a spinning loop. One gap may be chance; a second soon after is a rival.
    pub fn turned(&mut self, before: u64, now: u64) {
        if now.saturating_sub(before) > PREEMPTED {
            let is_repeat = before < self.last_preempted.max(self.backoff_until).saturating_add(BACKOFF);
            self.backoff = if is_repeat { (self.backoff * 4).clamp(BACKOFF, LONGEST_BACKOFF) } else { 0 };
            self.backoff_until = now.saturating_add(self.backoff);
            self.last_preempted = now;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_waits_raise_the_budget_and_long_ones_lower_it() {
        let mut pacer = Pacer::default();
        pacer.slept(100_000);
        assert!(pacer.budget(0) > 100_000);
        (0..10).for_each(|_| pacer.slept(100_000));
        assert_eq!(pacer.budget(0), LONGEST_SPIN);
        (0..10).for_each(|_| pacer.slept(10 * LONGEST_SPIN));
        assert_eq!(pacer.budget(0), SHORTEST_SPIN);
    }

    #[test]
    fn repeated_preemption_stops_spinning_for_a_while() {
        let (mut pacer, start) = (Pacer::default(), 10 * BACKOFF);
        pacer.turned(start, start + 2 * PREEMPTED);
        assert_ne!(pacer.budget(start + 2 * PREEMPTED), 0);
        pacer.turned(start + 3 * PREEMPTED, start + 5 * PREEMPTED);
        assert_eq!(pacer.budget(start + 5 * PREEMPTED), 0);
        assert_ne!(pacer.budget(start + 3 * BACKOFF), 0);
    }
}
