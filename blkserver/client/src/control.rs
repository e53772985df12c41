//! The shared server's control protocol. A connection carries one [`Request`], then [`Reply`]s up to a final one.

use std::env;
use std::ffi::OsString;
use std::io;
use std::os::fd::BorrowedFd;
use std::path::{self, Path, PathBuf};
use std::time::Duration;

use nabla_host::channel::Channel;
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{self, SocketAddrUnix};
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::ring::Ends;

pub const VERSION: u32 = 1;
/// How long a client waits for a server that has stopped answering. It outlasts the server's own waits.
pub const ANSWER_TIME: Duration = Duration::from_secs(40);

#[derive(Debug, Serialize, Deserialize)]
pub struct Envelope<T> {
    pub version: u32,
    pub request: T,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Request {
    /// Comes with the ring, kick and wake descriptors. The connection then stays open for as long as the server lives.
    Attach(Attach),
    Create {
        volume: String,
        size: u64,
        ram: bool,
        settings: Settings,
    },
    Resize {
        volume: String,
        size: u64,
        shrink: bool,
    },
    Set {
        volume: String,
        settings: Settings,
    },
    Remove {
        volume: String,
    },
    Status,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Attach {
    pub volume: String,
    pub read_only: bool,
    pub sector_size: Option<u32>,
    /// The guest's process id, for messages only.
    pub guest: u32,
    /// What an earlier server granted for this ring.
    pub resume: Option<Grant>,
}

impl Attach {
    pub fn new(volume: &str, read_only: bool, sector_size: Option<u32>) -> Self {
        Self { volume: volume.to_owned(), read_only, sector_size, guest: std::process::id(), resume: None }
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Grant {
    /// Tells the volume from a later one of the same name.
    pub id: u64,
    pub capacity: u64,
    pub sector_size: u32,
    pub ram: bool,
}

/// Changes to a volume; `None` leaves a setting as it is.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    pub bytes_per_second: Option<u64>,
    pub operations_per_second: Option<u64>,
    pub writers: Option<Vec<Principal>>,
    pub readers: Option<Vec<Principal>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Principal {
    User(u32),
    Group(u32),
}

/// 0 means no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    pub bytes_per_second: u64,
    pub operations_per_second: u64,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    /// In bytes, during a long step.
    Progress {
        done: u64,
        total: u64,
    },
    /// One for each volume that the client may read, ahead of `Status`.
    Volume(Box<VolumeStatus>),
    Status(ServerStatus),
    Attached(Grant),
    Done,
    /// Unless it is `lasting`, a reconnector tries again.
    Refused {
        reason: String,
        lasting: bool,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ServerStatus {
    pub pid: u32,
    pub worker_pid: Option<u32>,
    pub restarts: u64,
    pub store: Option<StoreStatus>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct StoreStatus {
    pub path: String,
    pub size: u64,
    pub free: u64,
    pub direct: bool,
    pub flush_failed: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct VolumeStatus {
    pub name: String,
    pub size: u64,
    pub sector_size: u32,
    pub ram: bool,
    pub limits: Limits,
    pub writers: Vec<Principal>,
    pub readers: Vec<Principal>,
    /// The process ids of the guests that have it attached.
    pub guests: Vec<u32>,
    #[serde(flatten)]
    pub counts: Counts,
}

/// Since the server started.
#[derive(Debug, Serialize, Deserialize)]
pub struct Counts {
    pub reads: u64,
    pub writes: u64,
    pub flushes: u64,
    pub discards: u64,
    pub errors: u64,
    pub bytes_read: u64,
    pub bytes_written: u64,
    /// Worker restarts while the volume was attached.
    pub restarts: u64,
    pub latency_ns: Latency,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Latency {
    pub p50: u64,
    pub p99: u64,
    pub p999: u64,
    pub sum: u64,
    pub count: u64,
}

/// From the launcher to a private server, with the disk and its ring.
#[derive(Debug, Serialize, Deserialize)]
pub struct PrivateDisk {
    pub label: String,
    pub capacity: u64,
    pub sector_size: u32,
    pub read_only: bool,
    pub is_temporary: bool,
}

/// From the launcher to a reconnector, with the connection and its ring.
#[derive(Debug, Serialize, Deserialize)]
pub struct Keep {
    pub socket: OsString,
    pub request: Attach,
    pub patience: Duration,
}

pub fn default_socket() -> PathBuf {
    variable("SOLO5_BLKSERVER").unwrap_or_else(usual_socket)
}

/// Where the server listens when neither an option nor `$SOLO5_BLKSERVER` says.
pub fn usual_socket() -> PathBuf {
    variable("SOLO5_NABLA_HOME")
        .map_or_else(|| "/run/solo5-blkserver/socket".into(), |home| home.join("blkserver.sock"))
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// The chosen or the default socket, as a path that means the same from any working directory.
pub fn socket_path(chosen: Option<&Path>) -> PathBuf {
    let socket = chosen.map_or_else(default_socket, Path::to_owned);
    path::absolute(&socket).unwrap_or(socket)
}

pub fn address(socket: &Path) -> Result<SocketAddrUnix, Error> {
    SocketAddrUnix::new(socket).map_err(|_| Error::SocketPath(socket.into()))
}

/// Connects and sends a request. Read the answers with [`reply`].
pub fn ask(socket: &Path, request: &Request, descriptors: &[BorrowedFd]) -> Result<Channel, Error> {
    let address = address(socket)?;
    let server = Channel::unconnected().map_err(Error::Conversation)?;
    server.set_timeout(Some(ANSWER_TIME)).map_err(Error::Conversation)?;
    retry_on_intr(|| net::connect(&server, &address)).map_err(|errno| match errno {
        Errno::ACCESS => Error::SocketDenied(socket.into()),
        _ => Error::NoServer { socket: socket.into(), cause: errno.into() },
    })?;
    match server.send(&Envelope { version: VERSION, request }, descriptors) {
        // A server that turned the connection away has left its reason to be read.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(Error::Conversation(error)),
        _ => Ok(server),
    }
}

/// The next reply, with a refusal as an error.
pub fn reply(server: &Channel) -> Result<Reply, Error> {
    match server.receive() {
        Ok(Some((Reply::Refused { reason, lasting }, _))) => Err(Error::Refused { reason, lasting }),
        Ok(Some((reply, _))) => Ok(reply),
        Ok(None) => Err(Error::Conversation(io::Error::other("it closed the connection"))),
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Err(Error::Conversation(Errno::TIMEDOUT.into())),
        Err(error) => Err(Error::Conversation(error)),
    }
}

/// Reads the answer to an attach request.
pub fn grant(server: &Channel) -> Result<Grant, Error> {
    match reply(server)? {
        Reply::Attached(grant) => Ok(grant),
        _ => Err(Error::Conversation(io::ErrorKind::InvalidData.into())),
    }
}

pub fn attach(socket: &Path, request: &Attach, ends: &Ends) -> Result<(Channel, Grant), Error> {
    let server = ask(socket, &Request::Attach(request.clone()), &ends.as_fds())?;
    grant(&server).map(|grant| (server, grant))
}
