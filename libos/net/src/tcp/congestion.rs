//! CUBIC (RFC 9438), in bytes.

use crate::{MILLISECOND, Time};

/// Congestion avoidance since the last loss.
#[derive(Clone)]
struct Epoch {
    start: Time,
    /// Milliseconds from the start until the curve is back at the peak.
    plateau: u64,
    /// The window that Reno would have.
    reno: usize,
}

#[derive(Clone)]
pub struct Congestion {
    pub window: usize,
    pub threshold: usize,
    /// The window at the last loss.
    peak: usize,
    epoch: Option<Epoch>,
}

/// Milliseconds cubed for each segment of growth: 1e9 / 0.4.
const FLATNESS: u64 = 2_500_000_000;

impl Congestion {
    pub fn new(segment: usize) -> Self {
        Self { window: 10 * segment, threshold: usize::MAX, peak: 0, epoch: None }
    }

    pub fn grow(&mut self, acknowledged: usize, segment: usize, now: Time) {
        if self.window < self.threshold {
            self.window = (self.window + acknowledged).min(self.threshold).min(super::LARGEST_BUFFER);
            return;
        }
        self.peak = if self.epoch.is_none() { self.peak.max(self.window) } else { self.peak };
        let epoch = self.epoch.get_or_insert_with(|| {
            let plateau = cube_root(((self.peak - self.window) / segment) as u64 * FLATNESS);
            Epoch { start: now, plateau, reno: self.window }
        });
        let elapsed = (now - epoch.start) / MILLISECOND;
        let distance = elapsed.abs_diff(epoch.plateau).min(100_000).pow(3) / (FLATNESS / 16);
        let distance = usize::try_from(distance).unwrap_or(0) * segment / 16;
        let curve = if elapsed < epoch.plateau { self.peak.saturating_sub(distance) } else { self.peak + distance };
        epoch.reno += acknowledged * segment * 9 / 17 / self.window;
        let target = curve.clamp(self.window, self.window * 3 / 2);
        let cubic = self.window + (target - self.window) * acknowledged.min(self.window) / self.window;
        self.window = cubic.max(epoch.reno).min(super::LARGEST_BUFFER);
    }

    pub fn shrink(&mut self, segment: usize) {
        // Below the last peak, there is a newcomer to make room for.
        self.peak = if self.window < self.peak { self.window * 17 / 20 } else { self.window };
        self.threshold = (self.window * 7 / 10).max(2 * segment);
        self.window = self.threshold;
        self.epoch = None;
    }

    /// After a time-out.
    pub fn restart(&mut self, segment: usize) {
        self.window = segment;
        self.epoch = None;
    }
}

fn cube_root(value: u64) -> u64 {
    (0..21).rev().fold(0, |root, bit| if (root | 1u64 << bit).pow(3) <= value { root | 1 << bit } else { root })
}
