//! Why a guest wasn't started. Each message is one line.

use std::io;
use std::os::fd::RawFd;
use std::path::PathBuf;

use nabla_host::text::Shown;
use solo5_abi::key_instruction::KeyInstruction;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("can't open {}: {cause}", Shown(path))]
    Open { path: PathBuf, cause: io::Error },
    #[error("{} is not a regular file, so it is not a unikernel", Shown(.0))]
    NotAFile(PathBuf),
    #[error("{} lies on a file system mounted noexec, so its programs can't run; keep images elsewhere", Shown(.0))]
    NoExec(PathBuf),
    #[error("a Linux program can have 57 volumes and network devices, and {0} were given")]
    TooManyDevices(usize),
    #[error("{} {cause}", Shown(path))]
    Image { path: PathBuf, cause: solo5_image::Error },
    #[error(
        "{} is built for Solo5's {target} target, which needs a hypervisor; build it for spt, hvt or nabla",
        Shown(path)
    )]
    Target { path: PathBuf, target: &'static str },
    #[error("{} is built for the unknown Solo5 target {target}; build it for spt, hvt or nabla", Shown(path))]
    UnknownTarget { path: PathBuf, target: u32 },
    #[error("{} needs version {version} of the {target} ABI, and this tender knows {known}", Shown(path))]
    AbiVersion { path: PathBuf, target: &'static str, version: u32, known: &'static str },
    #[error(
        "{} has the bytes of {} in its code at file offset {offset:#x}, which could undo the protection keys; \
         rebuild it, or run it with --mpk=off",
        Shown(path),
        instruction.name()
    )]
    KeyInstruction { path: PathBuf, instruction: KeyInstruction, offset: u64 },

    #[error("{} needs a block device named '{name}'; add --block:{name}=FILE", Shown(path))]
    MissingBlock { path: PathBuf, name: String },
    #[error("{} needs a network device named '{name}'; add --net:{name}=TAP", Shown(path))]
    MissingNet { path: PathBuf, name: String },
    #[error("{} declares no {kind} device named '{name}'; it declares {declared}", Shown(path))]
    Undeclared { path: PathBuf, kind: &'static str, name: String, declared: String },
    #[error("{} declares the device '{name}' twice; mend its manifest", Shown(path))]
    DeclaredTwice { path: PathBuf, name: String },
    #[error("{} is code that the guest runs, so the guest may not write it; give '{name}' another file", Shown(path))]
    WritableCode { path: PathBuf, name: String },
    #[error(transparent)]
    Block(#[from] blk_client::Error),
    #[error("there is no network interface named '{0}'; make it with `ip tuntap add {0} mode tap`")]
    NoTap(String),
    #[error("the tap '{0}' is down; run `ip link set {0} up`")]
    TapDown(String),
    #[error("the tap '{0}' is in use; stop the process that has it, or name another")]
    TapBusy(String),
    #[error("'{0}' is not a tap device with one queue; make one with `ip tuntap add NAME mode tap`")]
    NotATap(String),
    #[error("can't attach to the tap '{name}': {cause}; this user must own it, and be able to open /dev/net/tun")]
    Tap { name: String, cause: io::Error },
    #[error("descriptor {descriptor} can't be the network device '{name}': {problem}")]
    Descriptor { name: String, descriptor: RawFd, problem: &'static str },

    #[error("{} needs more memory; give it --mem={needed} or more", Shown(path))]
    TooLittleMemory { path: PathBuf, needed: u64 },
    #[error("{} is an hvt image, which can't address more than 4 GiB; give it --mem=4G or less", Shown(.0))]
    HvtMemory(PathBuf),
    #[error("{} keeps its stack in its heap, as Solo5's own images do; leave out --stack", Shown(.0))]
    ForeignStack(PathBuf),
    #[error("the guest's command line is {0} bytes long, and the limit is 8191")]
    CommandLine(usize),

    #[error("--mpk=require, but this host has no memory protection keys; see `solo5-nabla doctor`")]
    NoKeys,
    #[error("this host has no FSGSBASE instructions, which guests need; see `solo5-nabla doctor`")]
    NoTlsInstructions,
    #[error("can't find where this program is installed: {0}; is /proc mounted?")]
    Installation(io::Error),
    #[error("can't start the tender's core, {}: {cause}; every user must be able to run it", Shown(path))]
    Core { path: PathBuf, cause: io::Error },
    #[error(
        "the guest can't dump core in {}: {cause}; name a folder that doesn't exist yet, or that all may write",
        Shown(path)
    )]
    DumpFolder { path: PathBuf, cause: io::Error },
    #[error("can't give the guest a mount namespace: {0}; leave that out of its configuration")]
    MountNamespace(io::Error),
    #[error("can't apply the AppArmor profile '{}': {cause}; is it loaded?", Shown(profile))]
    AppArmor { profile: String, cause: io::Error },
    #[error("can't prepare the guest's process: {0}")]
    Prepare(#[from] io::Error),
    #[error(transparent)]
    Policy(#[from] seccomp_policies::Error),
    #[error(transparent)]
    Privileges(#[from] nabla_host::privileges::Error),
}

impl From<rustix::io::Errno> for Error {
    fn from(errno: rustix::io::Errno) -> Self {
        Self::Prepare(errno.into())
    }
}
