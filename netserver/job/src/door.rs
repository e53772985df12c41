//! The socket at which a running server takes requests, in a network's or an instance's folder.
//!
//! A connection carries one request and its reply. Each is JSON and descriptors, in packets whose first byte says whether
//! more follow.

use std::io::{self, ErrorKind};
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::path::Path;
use std::time::{Duration, Instant};

use nabla_host::channel::Channel;
use nabla_host::descriptors;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Guest, Job, MOST_GUESTS, MOST_SIDECARS, Segment, Way};

const SOCKET: &str = "network.1";
const PACKET: usize = 32 << 10;
const DESCRIPTORS: usize = 4;
/// More than a job with the most ports and destinations takes.
pub const LONGEST_MESSAGE: usize = 4 << 20;
/// For a server that is stopped, or whose workers keep being killed.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Join(Box<Job>),
    /// Makes a guest the sidecar of the instance with this id.
    Share(String, Guest),
    Rename {
        id: String,
        name: String,
    },
    /// Has the instance with this id drive its tap itself, or not. With None it only asks.
    Mode(String, Option<bool>),
    Status,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    /// With the guest's place in its [`Job`].
    Joined(Segment, Way, u8),
    /// Whether it is direct.
    Mode(bool),
    Status(Status),
    Refused(Refusal),
}

#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    #[error("another guest has the address {0}")]
    AddressInUse(Ipv4Addr),
    #[error("it has no free address, or its limit of {MOST_GUESTS} guests")]
    Full,
    #[error("it has its limit of {MOST_SIDECARS} sidecars")]
    TooManySidecars,
    #[error("it was given no tap at its start")]
    NoTap,
    #[error("its sidecars need the server; stop them first")]
    HasSidecars,
    #[error("it isn't running")]
    NotRunning,
    #[error("its server lacks descriptors or memory")]
    Failed,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub worker_pid: u32,
    pub restarts: u32,
    pub guests: Vec<Attached>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Attached {
    pub id: String,
    pub name: String,
    pub segment: Segment,
    /// Its connections and flows through the host's sockets.
    pub connections: usize,
}

impl Request {
    pub fn descriptors(&mut self) -> Vec<&mut RawFd> {
        match self {
            Self::Join(job) => job.descriptors().collect(),
            Self::Share(_, guest) => guest.descriptors().collect(),
            Self::Rename { .. } | Self::Mode(..) | Self::Status => Vec::new(),
        }
    }

    /// Gives it the descriptors that came with it, which whoever carries it out must close. False if some are missing.
    pub fn adopt(&mut self, received: Vec<OwnedFd>) -> bool {
        let numbers = self.descriptors();
        let fits = numbers.len() == received.len();
        if fits {
            numbers.into_iter().zip(received).for_each(|(number, it)| *number = it.into_raw_fd());
        }
        fits
    }
}

/// Takes the place of an earlier one. It doesn't block.
pub fn open(folder: &Path) -> io::Result<OwnedFd> {
    _ = std::fs::remove_file(folder.join(SOCKET));
    let socket = OwnedFd::from(Channel::unconnected()?);
    descriptors::in_folder(folder, SOCKET, |address| rustix::net::bind(&socket, address))?;
    rustix::net::listen(&socket, libc::SOMAXCONN)?;
    rustix::io::ioctl_fionbio(&socket, true)?;
    Ok(socket)
}

/// None if no server is there.
pub fn knock(folder: &Path) -> io::Result<Option<Channel>> {
    let channel = Channel::unconnected()?;
    channel.set_timeout(Some(PATIENCE))?;
    match descriptors::in_folder(folder, SOCKET, |address| rustix::net::connect(&channel, address)) {
        Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => Ok(None),
        outcome => outcome.map(|()| Some(channel)),
    }
}

/// Asks again if the worker is killed, or if the server was about to end. None once `knock` finds no server.
pub fn ask(request: &mut Request, mut knock: impl FnMut() -> io::Result<Option<Channel>>) -> io::Result<Option<Reply>> {
    // SAFETY: the caller keeps those that it names open.
    let passed = request.descriptors().into_iter().map(|number| unsafe { BorrowedFd::borrow_raw(*number) });
    let (passed, start) = (passed.collect::<Vec<_>>(), Instant::now());
    while start.elapsed() < PATIENCE {
        let Some(channel) = knock()? else { return Ok(None) };
        match send(&channel, request, &passed).and_then(|()| Incoming::default().read(&channel)) {
            Ok((reply, _)) => return Ok(Some(reply)),
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => break,
            Err(cause) if !matches!(cause.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) => {
                return Err(cause);
            }
            Err(_) => std::thread::sleep(Duration::from_millis(2)),
        }
    }
    Err(ErrorKind::TimedOut.into())
}

/// That of the server at a folder's door, after it has carried out `request`.
pub fn status_after(mut request: Request, folder: &Path) -> io::Result<Option<Status>> {
    match ask(&mut request, || knock(folder))? {
        Some(Reply::Status(status)) => Ok(Some(status)),
        Some(_) => Err(ErrorKind::InvalidData.into()),
        None => Ok(None),
    }
}

pub fn send(socket: impl AsFd, message: &impl Serialize, passed: &[BorrowedFd]) -> io::Result<()> {
    let bytes = serde_json::to_vec(message)?;
    let (mut texts, mut groups) = (bytes.chunks(PACKET), passed.chunks(DESCRIPTORS));
    for left in (0..texts.len().max(groups.len())).rev() {
        let packet = [&[(left != 0).into()], texts.next().unwrap_or_default()].concat();
        descriptors::send(&socket, &packet, groups.next().unwrap_or_default())?;
    }
    Ok(())
}

/// What has come of a message so far.
#[derive(Default)]
pub struct Incoming {
    bytes: Vec<u8>,
    descriptors: Vec<OwnedFd>,
}

impl Incoming {
    /// After `WouldBlock` it can go on.
    pub fn read<T: DeserializeOwned>(&mut self, socket: impl AsFd) -> io::Result<(T, Vec<OwnedFd>)> {
        let mut packet = vec![0; 1 + PACKET];
        while self.bytes.len() <= LONGEST_MESSAGE {
            let (length, passed) = descriptors::receive(&socket, &mut packet)?;
            let (has_more, text) = packet[..length].split_first().ok_or(ErrorKind::BrokenPipe)?;
            self.bytes.extend(text);
            self.descriptors.extend(passed);
            if *has_more == 0 {
                return Ok((serde_json::from_slice(&self.bytes)?, std::mem::take(&mut self.descriptors)));
            }
        }
        Err(ErrorKind::InvalidData.into())
    }
}
