//! Checks the addresses that the guest names. While the core runs its key is open, for the kernel too.

use core::ops::Range;

use tender_plan::RegionKind;

use crate::defence::Defence;
use crate::domain;
use crate::hypercall::Refusal;
use crate::syscall::index;

/// A range that the guest named. It becomes bytes only once it is known to be the guest's own.
#[derive(Clone, Copy)]
pub struct GuestRange {
    pub start: u64,
    pub length: u64,
}

impl GuestRange {
    /// The range of `count` values of `T`.
    pub fn of<T>(start: u64, count: u64) -> Self {
        Self { start, length: count.saturating_mul(size_of::<T>() as u64) }
    }

    /// For a range that has been checked.
    pub fn addresses(self) -> Range<u64> {
        self.start..self.start + self.length
    }

    /// Another core may change the bytes at any moment, so whoever acts on their values copies them first. They stay the
    /// guest's, and a fault on them is fatal.
    pub fn readable(self) -> Result<&'static [u8], Refusal> {
        // SAFETY: they are none of the core's.
        self.check(RegionKind::guest_may_read).map(|bytes| unsafe { &*bytes })
    }

    /// As [`Self::readable`]. The caller holds no other view of guest memory meanwhile.
    pub fn writable(self) -> Result<&'static mut [u8], Refusal> {
        // SAFETY: as above.
        self.check(RegionKind::guest_may_write).map(|bytes| unsafe { &mut *bytes })
    }

    fn check(self, allowed: impl Fn(RegionKind) -> bool) -> Result<*mut [u8], Refusal> {
        if self.length == 0 {
            return Ok(&raw mut *(&mut [] as &mut [u8]));
        }
        let end = self.start.checked_add(self.length).ok_or(Refusal::Invalid)?;
        // A range may run from one region on into the next.
        let mut checked = self.start;
        for region in domain::regions() {
            if (region.start..region.end).contains(&checked) && allowed(region.kind) {
                checked = region.end;
            }
            if checked >= end || !Defence::RangeCheck.is_on() {
                return Ok(core::ptr::slice_from_raw_parts_mut(self.start as *mut u8, index(self.length)));
            }
        }
        Err(Refusal::Invalid)
    }
}

#[repr(C, packed)]
struct Unaligned<T>(T);

/// Copies a value out of guest memory, and reads it only once.
///
/// # Safety
/// Every pattern of bits is a `T`.
pub unsafe fn load<T: Copy>(address: u64) -> Result<T, Refusal> {
    let bytes = GuestRange::of::<T>(address, 1).readable()?;
    // SAFETY: there are enough bytes, and the caller's promise.
    Ok(unsafe { bytes.as_ptr().cast::<Unaligned<T>>().read_volatile() }.0)
}

pub fn store<T: Copy>(address: u64, value: T) -> Result<(), Refusal> {
    let bytes = GuestRange::of::<T>(address, 1).writable()?;
    // SAFETY: there are enough bytes.
    unsafe { bytes.as_mut_ptr().cast::<T>().write_unaligned(value) };
    Ok(())
}
