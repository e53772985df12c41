//! What is wrong with a command line. Each message is one line.

use std::ffi::OsString;
use std::io;
use std::net::Ipv4Addr;
use std::path::PathBuf;

use nabla_host::text::Shown;
use nabla_image::{LISTING_HINT, Name};
use nabla_spec::{MOST_PORTS, environment};
use solo5_abi::fork::MOST_PROCESSES;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// `given` is the flag as it was typed, fit to be shown.
    #[error("{given}: {problem}")]
    Flag { given: String, problem: Problem },
    #[error("--{flag}:{device} is given twice; leave one out")]
    DeviceFlagTwice { flag: &'static str, device: String },
    #[error("name a unikernel's file or an image after the options")]
    NoGuest,
    #[error("can't open {}: {cause}, and no image has that name; {LISTING_HINT}", Shown(word))]
    NoSuchGuest { word: OsString, cause: io::Error },
    #[error("{} was not pulled, so nothing is started; `solo5-nabla images` lists the images that are here", Shown(.0))]
    NotPulled(OsString),

    #[error("{0} is for an image of Linux programs, not a unikernel's file; leave it out")]
    OnlyForLinux(String),
    #[error("the image {0} holds a unikernel: {1}")]
    InUnikernelImage(Name, Box<Error>),
    #[error("{0} is an image, which takes no --net, --block or --stack; use --tap and -v")]
    OnlyForUnikernels(Name),
    #[error("the image {0} has no command; give one after its name")]
    NoCommand(Name),
    #[error("two volumes are mounted on {}; leave one out", Shown(.0))]
    MountedTwice(PathBuf),
    #[error("the image's VOLUME '{}' is no path below /; build it again without that", Shown(.0))]
    ImageVolume(String),
    #[error("--mount: {} doesn't exist; make it, or use -v, which does", Shown(.0))]
    NoSource(PathBuf),

    #[error("a guest on a tap of yours takes no -p or --network; reach it at its --ip")]
    TapAndBridge,
    #[error("a guest with --network=none has no ports to publish; leave one of them out")]
    PortsWithoutNetwork,
    #[error("{flag} doesn't go with {mode}; leave one of them out")]
    NotInMode { flag: &'static str, mode: &'static str },
    #[error("--network-alias is for a network that `network create` has made; name one with --network")]
    AliasWithoutNetwork,
    #[error("--ip: expected a host's address and a prefix, such as 10.0.0.2/24 or fd00::2/64")]
    AddressWithoutPrefix,
    #[error("--ip: on a network, expected an address of its subnet without a prefix")]
    PrefixOnNetwork,
    #[error("a guest has IPv6 only on a tap of yours; add --tap=TAP")]
    Ipv6WithoutTap,
    #[error("without --tap, the prefix of --ip is from 8 to 30")]
    BridgePrefix,
    #[error("--gateway={gateway} is not another host of {address}/{prefix}; check both")]
    ForeignGateway { gateway: Ipv4Addr, address: Ipv4Addr, prefix: u8 },
    #[error("an {0} --gateway needs an {0} address; add --ip=ADDRESS/PREFIX")]
    GatewayWithoutAddress(&'static str),
    #[error("--tap needs the guest's address; add --ip=ADDRESS/PREFIX")]
    TapWithoutAddress,
    #[error("--ip needs a tap; add --tap=TAP, or publish a port")]
    AddressWithoutTap,

    #[error("{}: {cause}", Shown(path))]
    EnvFile { path: PathBuf, cause: environment::FileError },
    #[error("--security-opt: can't read the profile {}: {cause}", Shown(path))]
    ReadProfile { path: PathBuf, cause: io::Error },
    #[error("--security-opt: the profile is larger than the limit of 1 MiB")]
    LargeProfile,
    #[error("--security-opt: the profile is malformed: {}", Shown(.0.to_string()))]
    MalformedProfile(serde_json::Error),
    #[error(transparent)]
    User(#[from] nabla_spec::UserError),
    #[error(transparent)]
    Image(#[from] nabla_image::Error),
    #[error(transparent)]
    Installation(#[from] Box<tender_loader::Error>),
    #[error(transparent)]
    File(#[from] nabla_home::FileError),
}

/// What is wrong with one flag.
#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error("there is no such option; --help lists them")]
    Unknown,
    #[error("there is no such option here; `solo5-nabla run` has it")]
    OnlyForRun,
    #[error("it needs a value")]
    NeedsValue,
    #[error("it needs a value, after '=' in the same word")]
    NeedsAttachedValue,
    #[error("it takes no value")]
    TakesNoValue,
    /// With the form of the values that it takes.
    #[error("expected {0}")]
    Expected(&'static str),
    #[error("expected {}", .0.join(" or "))]
    Choice(Vec<&'static str>),
    #[error("expected --{0}:NAME, with 1 to 67 letters and digits")]
    DeviceName(&'static str),
    #[error("there is no --{attachment}:{device} for it to apply to")]
    NoDevice { attachment: &'static str, device: String },
    #[error("the working folder is gone; give the host's path in full")]
    NoWorkingFolder,
    #[error("the guest is a process and needs no stub; use `gdb --args` or `gdb -p`")]
    Gdb,
    #[error("expected a number of processes up to {MOST_PROCESSES}")]
    PidsLimit,
    #[error("a guest publishes at most {MOST_PORTS} ports")]
    TooManyPorts,
    #[error("the guest has one tap, with one address and gateway for each of IPv4 and IPv6")]
    SecondAddress,
    #[error("a guest can be on only one network")]
    SecondNetwork,
    #[error("at most {0} can be given")]
    TooMany(usize),
    #[error(transparent)]
    Destination(#[from] nabla_spec::DestinationError),
    #[error("after the path, expected ro or rw, noexec, nosuid or nodev")]
    BindOption,
    #[error("after the path, expected ro, rw or size=SIZE, nocopy, noexec, nosuid or nodev, with commas between")]
    VolumeOption,
    #[error("this type of mount takes no '{}'; the manual's reference lists what it takes", Shown(.0))]
    MountOption(String),
    #[error(transparent)]
    VolumeName(#[from] nabla_spec::VolumeNameError),
    #[error(transparent)]
    Tmpfs(#[from] nabla_spec::TmpfsError),
    #[error(transparent)]
    Port(#[from] nabla_spec::PortError),
}
