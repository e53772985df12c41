//! Numbers the guest's descriptors from 3 up, so that its rules follow from its command line alone and
//! one call closes all the rest.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};

use rustix::io::{FdFlags, fcntl_dupfd_cloexec, fcntl_setfd};
use tender_plan::FIRST_LAYER;

pub const FIRST: u32 = 3;

fn lift<T: AsFd + From<OwnedFd>>(descriptor: &mut T, floor: RawFd) -> io::Result<()> {
    if descriptor.as_fd().as_raw_fd() < floor {
        *descriptor = fcntl_dupfd_cloexec(&*descriptor, floor)?.into();
    }
    Ok(())
}

/// All the descriptors that this process still has a use for.
#[derive(Default)]
pub struct Descriptors<'a> {
    /// These stay with the guest, under the numbers that its rules name.
    pub kept: Vec<&'a mut OwnedFd>,
    /// So do these, but no rule names them.
    pub held: Vec<&'a mut OwnedFd>,
    /// These stay too, from [`FIRST_LAYER`] up.
    pub layers: Vec<&'a mut OwnedFd>,
    /// These two cross the exec for the core's steps, which then close them.
    pub rings: Vec<&'a mut OwnedFd>,
    pub files: Vec<&'a mut File>,
}

impl Descriptors<'_> {
    /// Leaves `gap` numbers free after those that are kept, and returns the numbers that the guest doesn't get:
    /// those before the layers', and the first after all. `core` is needed only for the exec.
    pub fn renumber(self, gap: u32, core: &mut File) -> io::Result<(Range<RawFd>, RawFd)> {
        let count = |list: &[_]| RawFd::try_from(list.len()).map_err(io::Error::other);
        let first_held = FIRST.cast_signed() + count(&self.kept)? + gap.cast_signed();
        let held_end = first_held + count(&self.held)?;
        let first_layer = if self.layers.is_empty() { held_end } else { FIRST_LAYER.cast_signed() };
        if held_end > first_layer {
            return Err(rustix::io::Errno::MFILE.into());
        }
        let floor = first_layer + count(&self.layers)?;
        lift(core, floor)?;
        for file in self.files {
            lift(file, floor)?;
            fcntl_setfd(file, FdFlags::empty())?;
        }
        for ring in self.rings {
            lift(ring, floor)?;
            fcntl_setfd(ring, FdFlags::empty())?;
        }
        let mut numbered: Vec<_> =
            (FIRST.cast_signed()..).zip(self.kept).chain((first_held..).zip(self.held)).collect();
        numbered.extend((first_layer..).zip(self.layers));
        numbered.iter_mut().try_for_each(|(_, descriptor)| lift(*descriptor, floor))?;
        for (number, descriptor) in numbered {
            // SAFETY: whatever had this number was inherited, and nothing here uses it any more.
            unsafe {
                if libc::dup2(descriptor.as_raw_fd(), number) < 0 {
                    return Err(io::Error::last_os_error());
                }
                *descriptor = OwnedFd::from_raw_fd(number);
            }
        }
        Ok((held_end..first_layer, floor))
    }
}
