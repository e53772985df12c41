//! [`GuestSpec`], the one description of a guest.
//!
//! A command line or an OCI bundle turns into it once, an instance stores it, and `nabla-runtime` starts it. By then
//! every path is absolute, every variable has its value, and the image's defaults have been applied. Nothing here does
//! I/O.
//!
//! Instances keep it as JSON. A new field needs `#[serde(default)]`, and any other change needs a new [`VERSION`].

pub mod capabilities;
pub mod cpus;
mod destination;
mod device;
pub mod environment;
pub mod instance;
pub mod limits;
mod mount;
mod network;
mod port;
pub mod seccomp;
pub mod size;
mod stored;
mod text;
mod user;

use std::os::fd::RawFd;

pub use cpus::Cpus;
pub use destination::{Destination, DestinationError, Hosts, MOST_DESTINATIONS, is_host_name};
pub use device::{BlockDevice, BlockSource, NetDevice, TapSource};
pub use libos_launch::{Addressing, DeviceNode, Limit, MountFlags, Privileges, Tmpfs};
pub use mount::{Mount, MountSource, TmpfsError, VolumeName, VolumeNameError};
pub use network::{Bridge, Membership, Network, Path as NetworkPath, Tap, is_network_name};
pub use port::{MOST_PORTS, Port, PortError, Protocol};
use serde::{Deserialize, Serialize};
pub use stored::{Version, addressing as stored_addressing};
pub use text::{Bytes, HostPath};
pub use user::{User, UserError};

/// Of the stored form.
pub const VERSION: u32 = 1;
pub const MIB: u64 = 1 << 20;
/// The largest memory, stack or volume.
pub const MAX_SIZE: u64 = 8 << 40;
pub const DEFAULT_MEMORY: u64 = 512 * MIB;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GuestSpec {
    pub version: Version,
    /// In bytes. None for no limit, which gives the guest all of the host's memory and swap.
    pub memory: Option<u64>,
    /// In place of all that, a guest without a limit gets half of what the host or its cgroup has at each start.
    #[serde(default)]
    pub has_default_memory: bool,
    #[serde(default)]
    pub cpus: Cpus,
    pub keys: Keys,
    /// Makes the heap and the stack executable.
    pub executable_heap: bool,
    /// Turns core dumps on, in this folder.
    pub dump_folder: Option<HostPath>,
    /// The socket of the shared storage server. Without one, volumes are files in the home.
    pub storage_server: Option<HostPath>,
    pub network: Network,
    pub program: Program,
}

/// Whether protection keys keep the guest off the tender.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Keys {
    #[default]
    Auto,
    Require,
    Off,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Program {
    Unikernel(Unikernel),
    Linux(Box<Linux>),
}

/// Where a unikernel, or a Linux guest's root, comes from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    /// The unikernel's ELF file, or a file that starts with an EROFS file system.
    File(HostPath),
    /// The same, which the caller has opened.
    Open(OpenFile),
    /// The whole name of a stored image.
    Image(String),
}

/// A file that stays open until the guest starts. The OCI runtime opens its files before it enters the namespaces.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OpenFile {
    pub descriptor: RawFd,
    /// What a message calls it, such as "the disk 'data'".
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Unikernel {
    pub source: Source,
    pub arguments: Vec<Bytes>,
    /// In bytes.
    pub stack: Option<u64>,
    /// [`GuestSpec::network`] goes to the manifest's first network device that is not among these.
    pub nets: Vec<NetDevice>,
    pub blocks: Vec<BlockDevice>,
    /// The tender exits with this status after a fault, instead of dying by the signal.
    pub fault_status: Option<u8>,
}

/// Linux programs on the library OS.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Linux {
    pub root: Source,
    pub read_only_root: bool,
    /// The most that the writable layer takes, in bytes. None leaves that to the host's disk.
    #[serde(default)]
    pub layer_size: Option<u64>,
    pub process: Process,
    /// Groups that the first process has, and that `exec` gives to any other user too.
    #[serde(default)]
    pub added_groups: Vec<u32>,
    /// The most processes that it may have at once. None for as many as a guest can have, and 1 forbids fork.
    pub pids_limit: Option<u32>,
    pub host_name: String,
    pub domain_name: Option<String>,
    /// The lines to add to `/etc/hosts`. With None, that file and `/etc/hostname` are left to an engine's mounts.
    pub hosts: Option<Vec<(String, std::net::IpAddr)>>,
    /// In the order to mount them.
    pub mounts: Vec<Mount>,
    #[serde(with = "stored::device_nodes")]
    pub device_nodes: Vec<DeviceNode>,
    pub restrictions: Restrictions,
    /// Prints each system call on stderr.
    pub trace: bool,
}

/// A Linux guest's first process.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Process {
    /// Never empty. A first word without a slash is looked for in the environment's `PATH`.
    pub arguments: Vec<Bytes>,
    /// Each is `NAME=VALUE`, and no name stands twice. [`Process::whole_environment`] adds `HOME`.
    pub environment: Vec<Bytes>,
    /// An absolute path in the guest.
    pub working_folder: Bytes,
    pub user: User,
    #[serde(with = "stored::PrivilegesFields")]
    pub privileges: Privileges,
    pub umask: Option<u32>,
    #[serde(with = "stored::limits")]
    pub limits: Vec<Limit>,
    /// Its standard streams are a terminal.
    pub terminal: bool,
}

/// What holds for every process of a Linux guest.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Restrictions {
    pub seccomp: Option<seccomp::Profile>,
    /// These two are applied after the mounts, in this order.
    pub read_only_paths: Vec<Bytes>,
    pub masked_paths: Vec<Bytes>,
    /// Binding a port below this one takes `CAP_NET_BIND_SERVICE`.
    pub first_unprivileged_port: u32,
    /// Linux's `somaxconn`, if it isn't the default.
    pub longest_backlog: Option<u32>,
    /// The first and the last group that may open ping sockets, unless all may.
    #[serde(default)]
    pub ping_groups: Option<[u32; 2]>,
}

impl GuestSpec {
    /// With the default memory, and no network.
    pub fn new(program: Program) -> Self {
        Self {
            version: Version,
            memory: Some(DEFAULT_MEMORY),
            has_default_memory: false,
            cpus: Cpus::default(),
            keys: Keys::Auto,
            executable_heap: false,
            dump_folder: None,
            storage_server: None,
            network: Network::default(),
            program,
        }
    }

    pub fn linux(&self) -> Option<&Linux> {
        if let Program::Linux(linux) = &self.program { Some(linux) } else { None }
    }

    pub fn source(&self) -> &Source {
        match &self.program {
            Program::Unikernel(unikernel) => &unikernel.source,
            Program::Linux(linux) => &linux.root,
        }
    }

    /// A Linux guest's whole command, or a unikernel's arguments.
    pub fn arguments(&self) -> &[Bytes] {
        match &self.program {
            Program::Unikernel(unikernel) => &unikernel.arguments,
            Program::Linux(linux) => &linux.process.arguments,
        }
    }

    pub fn mounts(&self) -> &[Mount] {
        self.linux().map_or(&[], |linux| &linux.mounts)
    }

    /// The caller's descriptors that it names, as `@3` or `/dev/fd/3` does. They must stay open until each start.
    pub fn inherited_descriptors(&self) -> Vec<RawFd> {
        let (nets, blocks): (&[_], &[_]) = match &self.program {
            Program::Unikernel(unikernel) => (&unikernel.nets, &unikernel.blocks),
            Program::Linux(_) => (&[], &[]),
        };
        let own_tap = if let Network::Tap(tap) = &self.network { Some(&tap.source) } else { None };
        let taps = nets.iter().map(|net| &net.source).chain(own_tap);
        let taps = taps.filter_map(|tap| if let TapSource::Inherited(number) = tap { Some(*number) } else { None });
        let file = if let Source::File(path) = self.source() { Some(path) } else { None };
        let disks = blocks.iter().filter_map(|it| if let BlockSource::File(it) = &it.source { Some(it) } else { None });
        let binds = self.mounts().iter().filter_map(Mount::host_path);
        let paths = disks.chain(binds).chain(file).chain(&self.dump_folder).chain(&self.storage_server);
        taps.chain(paths.filter_map(HostPath::descriptor)).collect()
    }
}

impl Unikernel {
    pub fn new(source: Source, arguments: Vec<Bytes>) -> Self {
        Self { source, arguments, stack: None, nets: Vec::new(), blocks: Vec::new(), fault_status: None }
    }
}

impl Linux {
    /// With nothing mounted or restricted.
    pub fn new(root: Source, process: Process, host_name: String) -> Self {
        Self {
            root,
            read_only_root: false,
            layer_size: None,
            process,
            added_groups: Vec::new(),
            pids_limit: None,
            host_name,
            domain_name: None,
            hosts: None,
            mounts: Vec::new(),
            device_nodes: Vec::new(),
            restrictions: Restrictions::default(),
            trace: false,
        }
    }
}

impl Process {
    /// As under runc, `HOME` is the user's unless it is set.
    pub fn whole_environment(&self) -> Vec<Vec<u8>> {
        let mut entries: Vec<Vec<u8>> = self.environment.iter().map(|entry| entry.0.clone()).collect();
        if environment::value(&entries, "HOME").is_none() {
            entries.push(format!("HOME={}", self.user.home).into());
        }
        entries
    }
}
