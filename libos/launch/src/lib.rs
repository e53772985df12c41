//! The launcher's message to the library OS: what to run, as whom, and with which devices.
//!
//! It is [`MAGIC`], [`VERSION`], and then the fields of [`Launch`] in their order. Strings may hold any bytes.

#![cfg_attr(not(test), no_std)]

extern crate alloc;

mod calls;
pub mod exec;
pub mod files;
pub mod keeper;
mod restrictions;
mod wire;

use alloc::string::String;
use alloc::vec::Vec;
use core::fmt;
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};

pub use calls::{CallSet, UnknownCall};
pub use restrictions::{DeviceNode, Groups, MountFlags, Privileges, Restrictions, Seccomp};
use wire::{Wire, record};

pub const MAGIC: [u8; 8] = *b"NABLARUN";
/// Goes up with every change to the fields.
pub const VERSION: u32 = 5;
/// The Linux whose interface the library OS has, as `uname` gives it.
pub const RELEASE: &str = "6.1.0-nabla";

record! {
    #[derive(Clone, Debug, Default, PartialEq, Eq)]
    pub struct Launch {
        /// As with `execvp`, a first word without a slash is looked for in the environment's `PATH`. With none, the
        /// guest only serves [`files`], until its standard input ends.
        pub arguments: Vec<Vec<u8>>,
        /// Each is `NAME=VALUE`.
        pub environment: Vec<Vec<u8>>,
        /// An absolute path. It is made if it is missing.
        pub working_folder: Vec<u8>,
        pub user: u32,
        pub group: u32,
        /// The supplementary groups.
        pub groups: Vec<u32>,
        pub privileges: Privileges,
        pub restrictions: Restrictions,
        pub umask: Option<u32>,
        /// Those that aren't named keep their defaults.
        pub limits: Vec<Limit>,
        pub read_only_root: bool,
        /// What takes the changes to the root image.
        pub layer: Option<Layer>,
        /// The file server's share that is the root, under an engine.
        pub root_share: Option<u32>,
        /// The share in which to keep a copy of what `/proc` says of the processes.
        pub process_share: Option<u32>,
        pub host_name: Vec<u8>,
        pub domain_name: Option<Vec<u8>>,
        /// In bytes.
        pub memory_limit: u64,
        /// The user has set no limit, so this one is a share of the host's memory.
        pub has_default_memory: bool,
        /// How many of the host's cores its threads may run on at once.
        pub cores: u32,
        /// The thousandths of a core that the library OS must keep them to. 0 if the host sees to that.
        pub cpu_quota: u32,
        /// Print each system call on stderr.
        pub trace: bool,
        pub sandbox: Option<ImageSandbox>,
        /// The standard streams are a terminal in raw mode, and the program is to see one.
        pub terminal: bool,
        /// None leaves only loopback.
        pub network: Option<Network>,
        /// In the order to mount them.
        pub mounts: Vec<Mount>,
        /// Written into the root before anything is mounted.
        pub files: Vec<SmallFile>,
        pub devices: Vec<DeviceNode>,
    }
}

record! {
    /// A disk for the writable layer. The library OS formats it if its first block is zeroes.
    #[derive(Clone, Debug, Default, PartialEq, Eq)]
    pub struct Layer {
        /// The block device's name in the manifest.
        pub device: String,
        /// The ID of the image that it lies over.
        pub image: String,
        /// It has never been written. Its server may start only at the first request, so nothing should be read.
        pub is_blank: bool,
        /// It ends with the guest, and so needs no syncs, no flusher and no unmounting.
        pub is_temporary: bool,
        /// In bytes, on the host's disk at the start.
        pub host_free: Option<u64>,
    }
}

record! {
    /// Such as `/etc/resolv.conf`. It replaces whatever the image has there.
    #[derive(Clone, Debug, Default, PartialEq, Eq)]
    pub struct SmallFile {
        pub path: Vec<u8>,
        pub bytes: Vec<u8>,
    }
}

record! {
    #[derive(Clone, Debug, Default, PartialEq, Eq)]
    pub struct Network {
        /// The network device's name in the manifest.
        pub device: String,
        pub ipv4: Option<Addressing<Ipv4Addr>>,
        pub ipv6: Option<Addressing<Ipv6Addr>>,
        pub more_addresses: Vec<Subnet>,
        /// They win over the addresses' own networks and gateways, unless those have a longer prefix.
        pub routes: Vec<Route>,
        pub neighbours: Vec<Neighbour>,
        /// The link was made for this guest, so it needn't announce its addresses.
        pub is_new: bool,
        /// The UDP port of IPv4's gateway on which the network server hears of the limits of the connections it makes.
        pub proxy_port: Option<u32>,
        /// The network server is at the device's other end.
        pub has_server: bool,
        /// For a guest that shares another's network, its own ephemeral ports.
        pub sidecar_ports: Option<Ports>,
        /// The addresses are those of a namespace that others use too, where the server must take each port that is bound.
        pub claims_ports: bool,
        /// A second device, to a server that can drive the first in the guest's place.
        pub server_device: Option<String>,
    }
}

record! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Ports {
        pub first: u16,
        pub count: u16,
    }
}

record! {
    /// What the image denies a program's children. Its paths have no links in them.
    #[derive(Clone, Debug, Default, PartialEq, Eq)]
    pub struct ImageSandbox {
        /// The programs whose children it is for. With none, it is for the first process's.
        pub parents: Vec<Vec<u8>>,
        pub denied: CallSet,
        pub withholds_shared: bool,
        pub withholds_environment: bool,
        /// The files whose mappings a child doesn't get.
        pub withheld_files: Vec<Vec<u8>>,
    }
}

impl Network {
    /// All of its addresses.
    pub fn subnets(&self) -> impl Iterator<Item = Subnet> {
        let ipv4 = self.ipv4.map(|it| Subnet { address: it.address.into(), prefix: it.prefix });
        let ipv6 = self.ipv6.map(|it| Subnet { address: it.address.into(), prefix: it.prefix });
        ipv4.into_iter().chain(ipv6).chain(self.more_addresses.iter().copied())
    }
}

record! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Subnet {
        pub address: IpAddr,
        pub prefix: u8,
    }
}

record! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Route {
        pub to: Subnet,
        /// `None` if that network is on the link.
        pub gateway: Option<IpAddr>,
    }
}

record! {
    /// One whose MAC is known without asking.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Neighbour {
        pub address: IpAddr,
        pub mac: [u8; 6],
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Addressing<Address> {
    pub address: Address,
    /// The length of the network's prefix, in bits.
    pub prefix: u8,
    pub gateway: Option<Address>,
}

record! {
    #[derive(Clone, Debug, Default, PartialEq, Eq)]
    pub struct Mount {
        pub kind: MountKind,
        /// For a volume, its block device's name in the manifest.
        pub device: String,
        /// The user's name for it, for messages.
        pub volume: String,
        /// An absolute path. It is made if it is missing.
        pub path: Vec<u8>,
        pub read_only: bool,
        pub flags: MountFlags,
        /// For a volume that is a sparse file, the bytes that the host's disk had free at the start.
        pub host_free: Option<u64>,
    }
}

record! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Limit {
        /// One of `RLIMIT_*`.
        pub resource: u32,
        pub current: u64,
        pub maximum: u64,
    }
}

record! {
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Tmpfs {
        /// In bytes.
        pub size: Option<u64>,
        /// These three are its root folder's.
        pub permissions: Option<u32>,
        pub user: Option<u32>,
        pub group: Option<u32>,
        /// It starts with what the image has in that folder.
        pub shows_image: bool,
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum MountKind {
    /// ext4, on a device of its own.
    #[default]
    Volume,
    /// The file server's share with this number.
    Host(u32),
    Tmpfs(Tmpfs),
    /// One file in memory, with these contents.
    Copy(Vec<u8>),
    /// Nothing new: what the library OS has mounted there, such as `/proc`, gets the flags.
    Own,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    Version(u32),
    Malformed,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Version(version) => write!(
                f,
                "the launcher speaks version {version} and the library OS version {VERSION}; install both from one build"
            ),
            Self::Malformed => f.write_str("the launcher's message is malformed; start images with `solo5-nabla run`"),
        }
    }
}

impl core::error::Error for Error {}

impl Launch {
    pub fn encode(&self) -> Vec<u8> {
        encode(self)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Error> {
        decode(bytes)
    }
}

fn encode(message: &impl Wire) -> Vec<u8> {
    let mut bytes = MAGIC.to_vec();
    VERSION.put(&mut bytes);
    message.put(&mut bytes);
    bytes
}

fn decode<Message: Wire>(bytes: &[u8]) -> Result<Message, Error> {
    let mut rest = bytes.strip_prefix(&MAGIC).ok_or(Error::Malformed)?;
    match u32::take(&mut rest).ok_or(Error::Malformed)? {
        VERSION => Message::take(&mut rest).filter(|_| rest.is_empty()).ok_or(Error::Malformed),
        other => Err(Error::Version(other)),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn example() -> Launch {
        Launch {
            arguments: vec![b"sh".to_vec(), vec![], vec![0, 0xff, b'\n']],
            environment: vec!["A=é b".into()],
            working_folder: "/srv".into(),
            user: 1000,
            group: 100,
            groups: vec![4, 27],
            privileges: Privileges { bounding: 1 << 40, no_new_privileges: true, ..Privileges::default() },
            restrictions: Restrictions {
                seccomp: Some(Seccomp { verdicts: vec![None, Some(1)], program: vec![6] }),
                masked_paths: vec!["/proc/kcore".into()],
                ..Restrictions::default()
            },
            domain_name: Some("example".into()),
            devices: vec![DeviceNode { path: "/dev/fuse".into(), ..DeviceNode::default() }],
            umask: Some(0o27),
            limits: vec![Limit { resource: 7, current: 1024, maximum: u64::MAX }],
            read_only_root: true,
            layer: Some(Layer {
                device: "layer".into(),
                image: "ab".into(),
                is_blank: true,
                is_temporary: false,
                host_free: Some(9),
            }),
            root_share: Some(2),
            process_share: Some(1),
            host_name: "web".into(),
            memory_limit: 5 << 32,
            has_default_memory: true,
            cores: 3,
            cpu_quota: 2500,
            trace: true,
            sandbox: Some(ImageSandbox { denied: CallSet([1, 2, 3, 4, 5, 6, 7, 8]), ..ImageSandbox::default() }),
            files: vec![SmallFile { path: "/etc/hosts".into(), bytes: "::1 a".into() }],
            terminal: true,
            network: Some(Network {
                device: "eth0".into(),
                ipv4: Some(Addressing {
                    address: [10, 0, 0, 2].into(),
                    prefix: 24,
                    gateway: Some([10, 0, 0, 1].into()),
                }),
                ipv6: Some(Addressing { address: Ipv6Addr::LOCALHOST, prefix: 64, gateway: None }),
                more_addresses: vec![Subnet { address: [10, 0, 1, 2].into(), prefix: 32 }],
                routes: vec![Route { to: Subnet { address: [0; 16].into(), prefix: 0 }, gateway: None }],
                neighbours: vec![Neighbour { address: [10, 0, 0, 1].into(), mac: [2, 0, 0, 0, 0, 1] }],
                is_new: true,
                proxy_port: Some(9),
                has_server: true,
                sidecar_ports: Some(Ports { first: 40_000, count: 3072 }),
                claims_ports: true,
                server_device: Some("server".into()),
            }),
            mounts: vec![Mount {
                kind: MountKind::Host(7),
                device: "v0".into(),
                volume: "data".into(),
                path: "/data".into(),
                read_only: true,
                flags: MountFlags { noexec: true, ..MountFlags::default() },
                host_free: None,
            }],
        }
    }

    #[test]
    fn every_field_arrives() {
        assert_eq!(Launch::decode(&example().encode()), Ok(example()));
    }

    #[test]
    fn another_version_is_named() {
        let mut bytes = example().encode();
        bytes[MAGIC.len()] = 99;
        assert_eq!(Launch::decode(&bytes), Err(Error::Version(99)));
    }

    #[test]
    fn a_short_or_long_message_is_refused() {
        let bytes = example().encode();
        for length in 0..bytes.len() {
            assert_eq!(Launch::decode(&bytes[..length]), Err(Error::Malformed));
        }
        assert_eq!(Launch::decode(&[bytes, vec![0]].concat()), Err(Error::Malformed));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]
        #[test]
        fn a_damaged_message_is_refused_or_read_exactly(at: prop::sample::Index, byte: u8) {
            let mut bytes = example().encode();
            *at.get_mut(&mut bytes) = byte;
            if let Ok(launch) = Launch::decode(&bytes) {
                prop_assert_eq!(launch.encode(), bytes);
            }
        }
    }
}
