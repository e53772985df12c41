//! The bytes of a session in which the guest reads or writes files. [`libos_launch::files`] has their format.

use std::ffi::OsStr;
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use libos_launch::exec::{FromGuest, LARGEST_PACKET, PIECE, ToGuest, WINDOW};
use libos_launch::files::{Failure, GENERATED, IN_MEMORY, Job, LONGEST_PATH, Request, SHRUNK};
use nabla_host::text::Shown;
use rustix::io::Errno;

use super::Session;

/// If it is dropped, or this process is killed, the guest gives up the job.
pub struct Transfer {
    session: Session,
    packet: Vec<u8>,
    /// The last packet of output.
    output: io::Cursor<Vec<u8>>,
    /// Packets of input that the guest hasn't taken.
    unacknowledged: usize,
    has_ended: bool,
}

impl Transfer {
    /// `folder` is the guest's. An error of the kind `NotFound`, here or later, means that a file is missing there.
    pub fn start(folder: &Path, request: &Request) -> io::Result<Self> {
        if request.path.len() > LONGEST_PATH {
            return Err(Errno::NAMETOOLONG.into());
        }
        let session = Session::connect(folder, false).map_err(|cause| match cause {
            super::Error::NotOffered => cut_off("the guest is just starting or ending; try again"),
            cause => io::Error::other(cause),
        })?;
        session.send(ToGuest::Request(&request.encode()));
        session.send(ToGuest::Transfer);
        let (packet, output) = (vec![0; LARGEST_PACKET], io::Cursor::default());
        Ok(Self { session, packet, output, unacknowledged: 0, has_ended: false })
    }

    /// Whether no guest answers there, as while one starts or ends.
    pub fn is_cut_off(folder: &Path) -> bool {
        let answer = Self::start(folder, &Request::new(Job::Describe, b"/")).and_then(|mut it| it.receive());
        answer.is_err_and(|cause| cause.kind() == ErrorKind::ConnectionAborted)
    }

    fn receive(&mut self) -> io::Result<()> {
        match self.session.receive(&mut self.packet) {
            Some(FromGuest::Output(bytes)) => {
                self.session.send(ToGuest::OutputTaken);
                self.output = io::Cursor::new(bytes.into());
            }
            Some(FromGuest::InputTaken) => self.unacknowledged = self.unacknowledged.saturating_sub(1),
            Some(FromGuest::Ended(0)) => self.has_ended = true,
            last => {
                self.has_ended = true;
                let failure = if let Some(FromGuest::Refused(bytes)) = last { Failure::decode(bytes) } else { None };
                return Err(failure.map_or_else(|| cut_off("the guest has ended; try again"), explain));
            }
        }
        Ok(())
    }

    fn send(&mut self, piece: &[u8]) -> io::Result<()> {
        while self.unacknowledged >= WINDOW && !self.has_ended {
            self.receive()?;
        }
        if self.has_ended {
            return Err(io::Error::other("the guest takes no more files"));
        }
        self.unacknowledged += 1;
        self.session.send(ToGuest::Input(piece));
        Ok(())
    }

    /// Ends the input, and waits until the guest has written all of it, or has removed a file that was cut short.
    pub fn finish(&mut self) -> io::Result<()> {
        self.send(&[])?;
        while !self.has_ended {
            self.receive()?;
        }
        Ok(())
    }
}

fn cut_off(message: &'static str) -> io::Error {
    io::Error::new(ErrorKind::ConnectionAborted, message)
}

fn explain(Failure { error, path }: Failure) -> io::Error {
    let cause = match u16::try_from(error).unwrap_or(0) {
        SHRUNK => io::Error::other("it became shorter as it was read; try again"),
        GENERATED => io::Error::other("the library OS makes up such files; use `solo5-nabla exec`"),
        IN_MEMORY => io::Error::other("it is only in memory, and so would be lost; start the instance first"),
        number if i32::from(number) == Errno::XDEV.raw_os_error() => {
            io::Error::other("a link leads out of the destination, or onto another mount")
        }
        number => io::Error::from_raw_os_error(number.into()),
    };
    // Readers try again after `Interrupted`.
    let kind = if cause.kind() == ErrorKind::NotFound { ErrorKind::NotFound } else { ErrorKind::Other };
    io::Error::new(kind, format!("{}: {cause}", Shown(OsStr::from_bytes(&path[..path.len().min(300)]))))
}

impl Read for Transfer {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.output.read(buffer)? {
                0 if !self.has_ended && !buffer.is_empty() => self.receive()?,
                count => return Ok(count),
            }
        }
    }
}

/// Each write is a packet.
impl Write for Transfer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        bytes.chunks(PIECE).next().map_or(Ok(0), |piece| self.send(piece).map(|()| piece.len()))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
