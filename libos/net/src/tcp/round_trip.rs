//! The round-trip time and the time-outs that follow from it (RFC 6298, with Linux's floor).

use crate::{MILLISECOND, SECOND, Time};

const SHORTEST_TIMEOUT: Time = 200 * MILLISECOND;
const LONGEST_TIMEOUT: Time = 120 * SECOND;

#[derive(Default)]
pub struct RoundTrip {
    pub smoothed: Option<Time>,
    pub variation: Time,
}

impl RoundTrip {
    pub fn add(&mut self, sample: Time) {
        let (smoothed, variation) = match self.smoothed {
            None => (sample, sample / 2),
            Some(old) => ((7 * old + sample) / 8, (3 * self.variation + old.abs_diff(sample)) / 4),
        };
        (self.smoothed, self.variation) = (Some(smoothed), variation);
    }

    /// After this many time-outs in a row.
    pub fn timeout(&self, backoffs: u32) -> Time {
        let first = self.smoothed.map_or(SECOND, |smoothed| smoothed + SHORTEST_TIMEOUT.max(4 * self.variation));
        first.saturating_mul(1 << backoffs.min(16)).min(LONGEST_TIMEOUT)
    }

    /// When to send a probe for a lost tail. The peer may delay its answer to a lone segment.
    pub fn probe_timeout(&self, lone_segment: bool) -> Time {
        let slack = if lone_segment { 50 * MILLISECOND } else { 5 * MILLISECOND };
        self.smoothed.map_or(SECOND, |smoothed| 2 * smoothed + slack).min(self.timeout(0))
    }
}
