//! Limits on bytes and operations a second.

use std::time::{Duration, Instant};

use blk_client::control::Limits;

/// A bucket holds what its rate earns in this time.
const BURST: Duration = Duration::from_millis(100);

/// A token bucket that may go into debt, so that a request larger than the bucket gets through, and the next one pays.
/// Requests are given their times in order, so the readers of one volume share its rate fairly.
struct Bucket {
    rate: u64,
    /// When all that has been charged will have been earned.
    settled: Instant,
}

impl Bucket {
    fn charge(&mut self, amount: u64, now: Instant) -> Instant {
        if self.rate == 0 || amount == 0 {
            return now;
        }
        let start = self.settled.max(now);
        self.settled = start + Duration::from_nanos(amount * 1_000_000_000 / self.rate);
        start.checked_sub(BURST).unwrap_or(now)
    }
}

pub struct Throttle {
    bytes: Bucket,
    operations: Bucket,
}

impl Throttle {
    pub fn new(limits: Limits, now: Instant) -> Option<Self> {
        let bucket = |rate| Bucket { rate, settled: now };
        (limits != Limits::default())
            .then(|| Self { bytes: bucket(limits.bytes_per_second), operations: bucket(limits.operations_per_second) })
    }

    /// Charges for a request, and says when it may start.
    pub fn charge(&mut self, bytes: u64, now: Instant) -> Instant {
        self.bytes.charge(bytes, now).max(self.operations.charge(1, now))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many requests of `bytes` start within ten seconds.
    fn admitted(bytes_per_second: u64, operations_per_second: u64, bytes: u64) -> usize {
        let start = Instant::now();
        let mut throttle = Throttle::new(Limits { bytes_per_second, operations_per_second }, start).unwrap();
        let times = std::iter::successors(Some(start), |&now| Some(throttle.charge(bytes, now).max(now)));
        times.skip(1).take_while(|&time| time < start + Duration::from_secs(10)).count()
    }

    #[test]
    fn the_tighter_limit_decides() {
        assert_eq!(admitted(0, 100, 4096), 1010);
        assert_eq!(admitted(409_600, 0, 4096), 1010);
        assert_eq!(admitted(409_600, 10, 4096), 101);
        assert_eq!(admitted(40_960, 100, 4096), 101);
    }

    #[test]
    fn a_request_larger_than_the_bucket_gets_through_at_the_rate() {
        assert_eq!(admitted(1 << 18, 0, 1 << 20), 3);
    }
}
