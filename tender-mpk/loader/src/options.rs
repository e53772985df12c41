//! What the user asked for.

use std::ffi::OsString;
use std::ops::Range;
use std::os::fd::RawFd;
use std::path::PathBuf;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Keys {
    #[default]
    Auto,
    Require,
    Off,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NetSource {
    Tap(String),
    Inherited(RawFd),
    /// A descriptor that this process has set up, and that doesn't block.
    Prepared {
        descriptor: RawFd,
        mtu: u16,
        wire: Wire,
        /// Stays open as long as the guest lives, which can neither use nor close it.
        held: Option<RawFd>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wire {
    Tap,
    TapWithOffloads,
    /// A socket with little room, whose reader never stalls. A write waits for room rather than lose its frame.
    Relay,
    RelayWithOffloads,
}

#[derive(Clone, Debug)]
pub struct NetOptions {
    pub name: String,
    pub source: NetSource,
    /// Random if not given.
    pub mac: Option<[u8; 6]>,
}

#[derive(Clone, Debug)]
pub struct BlockOptions {
    pub device: blk_client::Device,
    pub direct: bool,
}

/// Makes the guest the library OS, which takes whatever devices it is given.
#[derive(Clone, Debug)]
pub struct Linux {
    pub root: RootFiles,
    /// The message to the library OS, which the tender doesn't read.
    pub launch: Vec<u8>,
    /// The most that it may have at once. With fewer than two it gets the policy that can't fork.
    pub processes: u32,
    /// How many one process may run on, if it can fork. With fewer than two it gets the policy that starts no core.
    pub cores: u32,
    /// The guest's end of the socket to the relay of `exec`. It doesn't block.
    pub exec: Option<RawFd>,
    /// The eventfd of an instance's monitor. It doesn't block.
    pub reports: Option<RawFd>,
    pub folders: Option<Folders>,
}

/// The files that, one after another, make up the root image.
#[derive(Clone, Debug)]
pub struct RootFiles {
    pub image: PathBuf,
    /// In the order of their starts, and at most [`MOST_LAYERS`](crate::MOST_LAYERS).
    pub layers: Vec<Layer>,
}

#[derive(Clone, Debug)]
pub struct Layer {
    pub path: PathBuf,
    /// The whole pages of the root image that are the first of this file.
    pub place: Range<u64>,
}

/// The host's folders and files that a guest shares. One server and one ring serve them all.
#[derive(Clone, Debug, Default)]
pub struct Folders {
    /// The guest's user and group.
    pub owner: (u32, u32),
    /// The launcher's message names each by its place here.
    pub shares: Vec<Share>,
    /// It comes after the others.
    pub root: Option<ContainerRoot>,
}

/// The working folder, as the share that is the guest's root. The root image then only holds copies of its files.
#[derive(Clone, Copy, Debug)]
pub struct ContainerRoot {
    pub read_only: bool,
    /// In nanoseconds since 1970. The copy of a file that last changed before this is still true.
    pub packed_before: u64,
    /// No other user of the host can reach it, so the guest may give its files set-ID bits and capabilities.
    pub is_private: bool,
}

#[derive(Clone, Debug)]
pub enum MountNamespace {
    Empty,
    /// The working folder is its root.
    Container {
        read_only: bool,
        mounts: Vec<MountPoint>,
    },
}

#[derive(Clone, Debug)]
pub struct MountPoint {
    /// It is made if it is missing.
    pub target: PathBuf,
    /// None for what only the guest has, such as its tmpfs.
    pub source: Option<PathBuf>,
    pub read_only: bool,
}

#[derive(Clone, Debug)]
pub struct Share {
    pub path: PathBuf,
    pub read_only: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub image: PathBuf,
    pub linux: Option<Linux>,
    pub arguments: Vec<OsString>,
    /// In bytes, as is `stack`.
    pub memory: u64,
    pub stack: Option<u64>,
    pub executable_heap: bool,
    pub keys: Keys,
    /// No name stands twice in either list.
    pub nets: Vec<NetOptions>,
    pub blocks: Vec<BlockOptions>,
    /// The shared storage server's.
    pub socket: Option<PathBuf>,
    /// Turns core dumps on, in this folder.
    pub dump_folder: Option<PathBuf>,
    /// It takes root. A tool that enters a container's mounts, as `podman cp` does, would otherwise work on the host's
    /// files.
    pub mount_namespace: Option<MountNamespace>,
    /// The guest's process runs under it. The helpers don't, as they are started before.
    pub apparmor_profile: Option<String>,
    /// Exit with this status after a fault, instead of dying by the signal.
    pub fault_status: Option<u8>,
}
