//! Sees to it that all of the guest's processes leave the root image's file before Linux lets a writer at it.
//!
//! Only the first process gets the lease's signal, and it may have been stopped. So this one holds the lease too, and
//! looks at it from time to time.

use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicI32, AtomicU32};

use linux_raw_sys::general::F_RDLCK;
use tender_plan::fork::{FREE, LEASE_PATIENCE, ProcessTable, lease_descriptors};

use crate::syscall;

/// In nanoseconds. With [`LEASE_PATIENCE`], it stays below the time that a writer waits.
pub const PERIOD: u64 = 5_000_000_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lease {
    /// There was none, or no process needs it any more.
    Gone,
    Held,
    /// A writer has waited since this second of the monotonic clock, or a little longer.
    Wanted(u64),
    /// The guest must end.
    Overdue,
}

impl Lease {
    /// An image has a lease for each of its files, `count` in all, and they come and go together.
    pub fn inherit(count: u64) -> Self {
        if count != 0 { Self::Held } else { Self::Gone }
    }

    pub fn next(self, count: u64, table: &ProcessTable) -> Self {
        let has_writer = |descriptor| syscall::get_lease(descriptor) != Ok(F_RDLCK.into());
        let first_has_released = table.is_lease_wanted.load(SeqCst) != 0;
        let holds = |(slot, released): (&AtomicI32, &AtomicU32)| slot.load(SeqCst) > FREE && released.load(SeqCst) == 0;
        match self {
            Self::Gone => self,
            _ if first_has_released && !table.slots.iter().zip(&table.has_released).any(holds) => {
                lease_descriptors(count).for_each(syscall::close);
                Self::Gone
            }
            Self::Held if first_has_released || lease_descriptors(count).any(has_writer) => {
                Self::Wanted(syscall::seconds())
            }
            Self::Wanted(since) if syscall::seconds() > since + LEASE_PATIENCE => Self::Overdue,
            _ => self,
        }
    }
}
