use std::ffi::OsString;
use std::io;
use std::path::PathBuf;

use nabla_host::text::Shown;

use crate::backing::Geometry;
use crate::board::MOST_GUESTS;
use crate::lock::Holder;

/// Each is one line.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{} doesn't exist; make a disk with: truncate -s 1G FILE", Shown(.0))]
    Missing(PathBuf),
    #[error("can't open {}: {cause}", Shown(.path))]
    Open { path: PathBuf, cause: io::Error },
    #[error("{} is neither a file nor a block device", Shown(.0))]
    NotADisk(PathBuf),
    #[error("{} is mounted, or in use by the kernel or another program; unmount or release it", Shown(.0))]
    Mounted(PathBuf),
    #[error("{} is a read-only device; attach it read-only", Shown(.0))]
    WriteProtected(PathBuf),
    #[error("{} is in use by {holder}; stop that first", Shown(.path))]
    InUse { path: PathBuf, holder: Holder },
    #[error("{} is in use by {holder}; stop it, or attach both with --block-read-only:{}", Shown(.path), Shown(.device))]
    InUseByGuest { path: PathBuf, holder: Holder, device: String },
    #[error("{} has {MOST_GUESTS} guests, which is the limit; stop one first", Shown(.0))]
    TooManyGuests(PathBuf),
    #[error("the file system of {} offers no direct I/O; use the page cache, or move the file", Shown(.0))]
    NoDirectIo(PathBuf),
    #[error("{} {problem}", Shown(.path))]
    Geometry { path: PathBuf, problem: Geometry },
    #[error("'{}' is a volume, and direct mode would give the guest the whole store; use ring mode", Shown(.0))]
    DirectVolume(String),
    #[error("'{}' is in direct mode, which always uses the page cache; use ring mode to bypass it", Shown(.0))]
    DirectUncached(String),
    #[error("'{}' is a volume, so its server decides on caching; start that with --direct", Shown(.0))]
    VolumeCache(String),
    #[error("can't prepare {label}: {cause}")]
    Prepare { label: String, cause: io::Error },
    #[error("can't make a block ring: {0}")]
    Ring(io::Error),
    #[error("can't start {}: {cause}", Shown(.program))]
    Start { program: PathBuf, cause: io::Error },
    #[error("no storage server at {}: {cause}; start `solo5-blkserver serve`, or name its socket with --socket", Shown(.socket))]
    NoServer { socket: PathBuf, cause: io::Error },
    #[error("no permission to use {}; ask its owner for access", Shown(.0))]
    SocketDenied(PathBuf),
    #[error("the socket path {} is longer than the 107 bytes that Linux allows; choose a shorter one", Shown(.0))]
    SocketPath(PathBuf),
    #[error("the storage server gave no answer: {0}")]
    Conversation(io::Error),
    #[error("{}", Shown(.reason))]
    Refused { reason: String, lasting: bool },
    #[error("SOLO5_BLKSERVER_TIMEOUT is '{}'; set it to a whole number of seconds", Shown(.0))]
    Patience(OsString),
}
