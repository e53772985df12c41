//! The round-trip time and the time-outs that follow from it (RFC 6298, with Linux's floor).
//!
//! What is sent twice can't be timed. So a timer that is too short for the path must stay longer, or stay off, until
//! a round trip has been measured again: otherwise it would prevent the very measurement that corrects it.

use crate::{MILLISECOND, NEVER, SECOND, Time};

const SHORTEST_TIMEOUT: Time = 200 * MILLISECOND;
const LONGEST_TIMEOUT: Time = 120 * SECOND;
/// Of a series of time-outs, this many outlast it. A long one more often means an outage than a slow path.
const MOST_KEPT_BACKOFFS: u32 = 2;

pub struct RoundTrip {
    pub smoothed: Option<Time>,
    pub variation: Time,
    pub shortest: Time,
    /// How often the time-out has been doubled since the last measurement.
    kept_backoffs: u32,
    /// A probe has been sent since the last measurement (RFC 8985, 7.3).
    pub has_probed: bool,
}

impl RoundTrip {
    pub const UNKNOWN: Self =
        Self { smoothed: None, variation: 0, shortest: NEVER, kept_backoffs: 0, has_probed: false };

    pub fn add(&mut self, sample: Time) {
        let was_backed_off = core::mem::take(&mut self.kept_backoffs) != 0;
        let (smoothed, variation) = match self.smoothed {
            // The time-outs came from a change of the path, and the old estimate says nothing about the new one.
            Some(_) if was_backed_off && sample > self.timeout(0) => (sample, sample / 2),
            None => (sample, sample / 2),
            Some(old) => ((7 * old + sample) / 8, (3 * self.variation + old.abs_diff(sample)) / 4),
        };
        (self.smoothed, self.variation) = (Some(smoothed), variation);
        (self.shortest, self.has_probed) = (self.shortest.min(sample), false);
    }

    /// An acknowledgement has ended a series of this many time-outs.
    pub fn keep_backoffs(&mut self, backoffs: u32) {
        self.kept_backoffs = self.kept_backoffs.saturating_add(backoffs.min(MOST_KEPT_BACKOFFS));
    }

    /// After this many time-outs in a row.
    pub fn timeout(&self, backoffs: u32) -> Time {
        let first = self.smoothed.map_or(SECOND, |smoothed| smoothed + SHORTEST_TIMEOUT.max(4 * self.variation));
        first.saturating_mul(1 << backoffs.saturating_add(self.kept_backoffs).min(16)).min(LONGEST_TIMEOUT)
    }

    /// When to send a probe for a lost tail. The peer may delay its answer to a lone segment.
    pub fn probe_timeout(&self, lone_segment: bool) -> Time {
        let slack = if lone_segment { 50 * MILLISECOND } else { 5 * MILLISECOND };
        self.smoothed.map_or(SECOND, |smoothed| 2 * smoothed + slack).min(self.timeout(0))
    }
}
