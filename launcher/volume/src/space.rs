//! What the host's disk offers a sparse file.

use std::io;
use std::os::fd::AsFd;

use nabla_spec::MIB;
use nabla_spec::size::MIN_VOLUME;
use rustix::process::{Resource, getrlimit};

/// A small disk may be enlarged later, or the home moved to another.
const SMALLEST_DEFAULT: u64 = 64 << 30;
/// A guest keeps some bytes in memory for each 128 MiB of a volume, used or not.
const LARGEST_DEFAULT: u64 = 2 << 40;

/// In bytes.
pub struct Space {
    total: u64,
    pub free: u64,
}

impl Space {
    /// None for a file system that tells no size, as a tmpfs without a limit does.
    pub fn around(file: impl AsFd) -> io::Result<Option<Self>> {
        let it = rustix::fs::fstatvfs(file)?;
        let [total, free] = [it.f_blocks, it.f_bavail].map(|blocks| blocks.saturating_mul(it.f_frsize));
        Ok((total != 0).then_some(Self { total, free }))
    }
}

/// The bytes that are free on the disk of that file.
pub fn host_free(file: impl AsFd) -> Option<u64> {
    Some(Space::around(file).ok()??.free)
}

/// For a layer or volume whose size nobody has chosen: so much that the host's disk is full first.
pub fn default_size(space: Option<&Space>) -> u64 {
    let size = space.map_or(0, |it| it.total).clamp(SMALLEST_DEFAULT, LARGEST_DEFAULT);
    let size = size.min(getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX)).max(MIN_VOLUME);
    size - size % MIB
}
