//! Asks a guest to start a process, or for its accounts or processes.

use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::path::Path;

use libos_launch::exec::{FromGuest, LARGEST_PACKET, LARGEST_REQUEST, PIECE, Processes, Request, ToGuest};
use nabla_host::channel::Channel;
use nabla_host::descriptors;
use rustix::io::{read, retry_on_intr};
use rustix::net::{self, SendFlags};

use super::{Error, SOCKET};
use crate::terminal::Size;

const LARGEST_REPORT: usize = 8 << 20;

/// If it is dropped, or this process is killed, the guest kills the process.
pub struct Session {
    pub(super) socket: OwnedFd,
    pub(super) has_terminal: bool,
}

impl Session {
    /// Returns once the guest whose folder that is has executed the program. `size` is that of its terminal, if any.
    pub fn start(folder: &Path, request: &Request, size: Size) -> Result<Self, Error> {
        let bytes = request.encode();
        if bytes.len() > LARGEST_REQUEST {
            return Err(Error::TooLarge);
        }
        let session = Self::connect(folder, request.terminal)?;
        bytes.chunks(PIECE).for_each(|piece| session.send(ToGuest::Request(piece)));
        session.resize(size);
        session.begin(ToGuest::Start)
    }

    pub(super) fn connect(folder: &Path, has_terminal: bool) -> Result<Self, Error> {
        let socket = OwnedFd::from(Channel::unconnected()?);
        let outcome = descriptors::in_folder(folder, SOCKET, |address| net::connect(&socket, address));
        outcome.map_err(|cause| match cause.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => Error::NotOffered,
            _ => cause.into(),
        })?;
        Ok(Self { socket, has_terminal })
    }

    /// Sends the packet that sets the guest to work, and waits for its answer.
    fn begin(self, packet: ToGuest) -> Result<Self, Error> {
        self.send(packet);
        match self.receive(&mut vec![0; LARGEST_PACKET]) {
            Some(FromGuest::Started) => Ok(self),
            Some(FromGuest::Refused(why)) => Err(Error::Refused(String::from_utf8_lossy(why).into())),
            Some(FromGuest::NotFound(why)) => Err(Error::NotFound(String::from_utf8_lossy(why).into())),
            _ => Err(Error::Gone),
        }
    }

    /// The guest's `/etc/passwd` and `/etc/group`, as they are now.
    pub fn accounts(folder: &Path) -> Result<[String; 2], Error> {
        let files = Self::report(folder, ToGuest::ReadAccounts)?.ok_or(Error::TooManyAccounts)?;
        Ok(files.map(|file| String::from_utf8_lossy(&file).into()))
    }

    pub fn processes(folder: &Path) -> Result<Processes, Error> {
        let [list, _] = Self::report(folder, ToGuest::ListProcesses)?.ok_or(Error::ProcessList)?;
        Processes::decode(&list).or(Err(Error::ProcessList))
    }

    /// The output and the errors that answer `question`. None if either is too large.
    fn report(folder: &Path, question: ToGuest) -> Result<Option<[Vec<u8>; 2]>, Error> {
        let session = Self::connect(folder, false)?.begin(question)?;
        let (mut files, mut buffer) = ([Vec::new(), Vec::new()], vec![0; LARGEST_PACKET]);
        while files.iter().all(|file| file.len() <= LARGEST_REPORT) {
            match session.receive(&mut buffer).ok_or(Error::Gone)? {
                FromGuest::Output(bytes) => files[0].extend(bytes),
                FromGuest::Errors(bytes) => files[1].extend(bytes),
                FromGuest::Ended(_) => return Ok(Some(files)),
                _ => continue,
            }
            session.send(ToGuest::OutputTaken);
        }
        Ok(None)
    }

    /// If the guest is gone, the next `receive` says so.
    pub(super) fn send(&self, packet: ToGuest) {
        _ = retry_on_intr(|| net::send(&self.socket, &packet.encode(), SendFlags::NOSIGNAL));
    }

    pub(super) fn receive<'a>(&self, buffer: &'a mut [u8]) -> Option<FromGuest<'a>> {
        // A reset only says that the server left packets of ours unread. Its own last ones follow.
        let mut attempt = || retry_on_intr(|| read(&self.socket, &mut *buffer));
        let length = attempt().or_else(|_| attempt()).ok()?;
        FromGuest::decode(&buffer[..length])
    }

    pub(super) fn resize(&self, Size { rows, columns }: Size) {
        self.send(ToGuest::Resize { rows, columns });
    }
}
