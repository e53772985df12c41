//! Clocks and sleep.

use core::time::Duration;

use crate::sys;

/// Never goes back; its origin means nothing. Deadlines use this clock.
pub fn monotonic() -> Duration {
    Duration::from_nanos(sys::solo5_clock_monotonic())
}

/// UTC, counted from 1970.
pub fn wall() -> Duration {
    Duration::from_nanos(sys::solo5_clock_wall())
}

/// Stops the whole guest until the deadline, if any, or until a device is ready; true for the latter. A task uses
/// [`sleep`](crate::task::sleep) instead.
pub fn wait(deadline: Option<Duration>) -> bool {
    ready_devices(deadline) != 0
}

pub(crate) fn ready_devices(deadline: Option<Duration>) -> u64 {
    let mut ready = 0;
    sys::solo5_yield(deadline.and_then(|time| time.as_nanos().try_into().ok()).unwrap_or(u64::MAX), &mut ready);
    ready
}
