//! The limits of an IPC namespace, which root changes in `/proc/sys`. They start as Linux's do.

use core::cell::Cell;
use core::ops::RangeInclusive;

use super::{Context, objects};
use crate::platform::convert::Integer;
use crate::{Errno, Result};

#[derive(Clone, Copy)]
pub enum Tunable {
    LongestMessage,
    QueueCapacity,
    MostQueues,
    MostInASet,
    MostSemaphores,
    MostOperations,
    MostSets,
    LargestSegment,
    MostSegmentPages,
    MostSegments,
    UsualPosixMessages,
    MostPosixMessages,
    UsualPosixLength,
    LongestPosixMessage,
    MostPosixQueues,
}

/// Those that have been changed.
#[derive(Default)]
pub(super) struct Tunables([Cell<Option<u64>>; Tunable::MostPosixQueues as usize + 1]);

impl Tunable {
    /// What it starts as, and what it may be.
    fn values(self) -> (u64, RangeInclusive<u64>) {
        const INDICES: u64 = 1 << 15;
        const INT: u64 = i32::MAX as u64;
        match self {
            Self::LongestMessage => (8192, 0..=INT),
            Self::QueueCapacity => (16384, 0..=INT),
            Self::MostQueues | Self::MostSets => (32000, 0..=INDICES),
            Self::MostInASet => (32000, 0..=u16::MAX.into()),
            Self::MostSemaphores => (32000 * 32000, 0..=INT),
            Self::MostOperations => (500, 0..=u16::MAX.into()),
            Self::LargestSegment | Self::MostSegmentPages => (u64::MAX - (1 << 24), 0..=u64::MAX),
            Self::MostSegments => (4096, 0..=INDICES),
            Self::UsualPosixMessages | Self::MostPosixMessages => (10, 1..=1 << 16),
            Self::UsualPosixLength | Self::LongestPosixMessage => (8192, 128..=16 << 20),
            Self::MostPosixQueues => (256, 0..=INT),
        }
    }
}

pub fn limit<T: Integer>(tunable: Tunable, cx: &Context) -> T {
    objects(cx).tunables.0[tunable as usize].get().unwrap_or(tunable.values().0).saturate()
}

/// Changes as many as there are values for, or none.
pub fn tune(tunables: &[Tunable], values: &[u64], cx: &Context) -> Result<()> {
    let changes = || tunables.iter().zip(values);
    if !changes().all(|(tunable, value)| tunable.values().1.contains(value)) {
        return Err(Errno::EINVAL);
    }
    changes().for_each(|(&tunable, &value)| objects(cx).tunables.0[tunable as usize].set(Some(value)));
    Ok(())
}
