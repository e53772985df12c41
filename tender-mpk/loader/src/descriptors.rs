//! Numbers the guest's descriptors from 3 up without a gap, so that its rules follow from its command line alone and
//! one call closes all the rest.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};

use rustix::io::{FdFlags, fcntl_dupfd_cloexec, fcntl_setfd};

pub const FIRST: u32 = 3;

fn lift<T: AsFd + From<OwnedFd>>(descriptor: &mut T, floor: RawFd) -> io::Result<()> {
    if descriptor.as_fd().as_raw_fd() < floor {
        *descriptor = fcntl_dupfd_cloexec(&*descriptor, floor)?.into();
    }
    Ok(())
}

/// `kept` stay with the guest. `rings` and `mapped` cross the exec for the core to map, and `core` doesn't.
/// These must be all the descriptors that this process still has a use for.
pub fn renumber<'a>(
    mut kept: Vec<&mut OwnedFd>,
    rings: Vec<&mut OwnedFd>,
    mapped: impl Iterator<Item = &'a mut File>,
    core: &mut File,
) -> io::Result<RawFd> {
    let first = FIRST.cast_signed();
    let floor = first + RawFd::try_from(kept.len()).map_err(io::Error::other)?;
    lift(core, floor)?;
    for file in mapped {
        lift(file, floor)?;
        fcntl_setfd(file, FdFlags::empty())?;
    }
    for ring in rings {
        lift(ring, floor)?;
        fcntl_setfd(ring, FdFlags::empty())?;
    }
    kept.iter_mut().try_for_each(|descriptor| lift(*descriptor, floor))?;
    for (number, descriptor) in (first..).zip(kept) {
        // SAFETY: whatever had this number was inherited, and nothing here uses it any more.
        unsafe {
            if libc::dup2(descriptor.as_raw_fd(), number) < 0 {
                return Err(io::Error::last_os_error());
            }
            *descriptor = OwnedFd::from_raw_fd(number);
        }
    }
    Ok(floor)
}
