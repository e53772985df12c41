//! The confined process that reads one run's output, and copies it to the log and to the attached commands.
//!
//! The monitor starts guests and writes the instance's state, so it can't be confined, and reads none of that output.
//! This is its side. The logger can open nothing, so it gets each command's socket and each file of the log from here.

mod worker;

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use nabla_host::channel::Channel;
use nabla_host::helpers::LOGGER;
use nabla_host::process::{self, Pid};
use rustix::process::{Signal, WaitOptions, kill_process, waitpid};
use serde::{Deserialize, Serialize};

use crate::log::{Folder, Gap, Rotate, Stream};
use crate::time::Moment;

#[derive(Serialize, Deserialize)]
enum Order {
    /// It comes with the socket of a command that wants the output.
    Attach,
    /// The stream of this number is to have no reader.
    Close(u8),
    /// The guest has ended, so what it has written is the last.
    Drain,
    /// With the status to give the commands. The logger exits when they have all that is meant for them.
    End(i32),
    /// The answer to [`Report::FileIsFull`]. It comes with the file, or has the error's number.
    NextFile(Option<i32>),
}

/// The guest may have taken the logger over, so this has no text, and names no file.
#[derive(Serialize, Deserialize)]
enum Report {
    FileIsFull,
    LosesOutput { since: Moment, errno: i32 },
    HasMarkedLoss,
    Drained,
}

/// What the monitor has to act on.
pub enum Event {
    /// Where the log lacks output and doesn't say so yet, if anywhere.
    Loss(Option<Gap>),
    Killed,
    /// It is not replaced, or the guest could try an attack on it until it works.
    Crashed,
}

pub struct Logger {
    /// The monitor's copies, which keep the guest's writers from `SIGPIPE` while a logger is replaced.
    pub outputs: Vec<(Stream, File)>,
    pub is_drained: bool,
    channel: Channel,
    pid: Pid,
}

/// A logger that may still be waiting for a slow command.
pub struct Ending(Pid);

impl Ending {
    pub fn is_over(&self) -> bool {
        !matches!(waitpid(Some(self.0), WaitOptions::NOHANG), Ok(None))
    }
}

impl Logger {
    /// From now on only the logger may write to `clients`.
    pub fn start(
        outputs: Vec<(Stream, File)>,
        log: &Folder,
        loss: Option<Gap>,
        clients: &[BorrowedFd],
    ) -> io::Result<Self> {
        let (channel, theirs) = Channel::pair()?;
        let current = log.current()?;
        let clients = clients.iter().map(BorrowedFd::try_clone_to_owned).collect::<io::Result<Vec<_>>>()?;
        let copies = outputs.iter().map(|(stream, file)| Ok((*stream, file.try_clone()?)));
        let copies = copies.collect::<io::Result<Vec<_>>>()?;
        let mut kept = vec![theirs.as_raw_fd(), current.file.as_raw_fd()];
        kept.extend(copies.iter().map(|(_, file)| file.as_raw_fd()).chain(clients.iter().map(AsRawFd::as_raw_fd)));
        let pid = LOGGER.fork(&kept, || worker::run(theirs.into(), current, loss, copies, clients).is_err().into())?;
        Ok(Self { outputs, is_drained: false, channel, pid })
    }

    /// If the logger is gone, the next [`Logger::serve`] says so.
    fn order(&self, order: &Order, descriptors: &[BorrowedFd]) {
        _ = self.channel.send(order, descriptors);
    }

    pub fn attach(&self, client: BorrowedFd) {
        self.order(&Order::Attach, &[client]);
    }

    pub fn close(&mut self, stream: Stream) {
        self.outputs.retain(|(other, _)| *other != stream);
        self.order(&Order::Close(stream as u8), &[]);
    }

    pub fn drain(&self) {
        self.order(&Order::Drain, &[]);
    }

    pub fn end(self, status: i32) -> Ending {
        self.order(&Order::End(status), &[]);
        Ending(self.pid)
    }

    /// Takes one report. Call it when the descriptor is readable.
    pub fn serve(&mut self, log: &mut Folder) -> Option<Event> {
        let report = self.channel.receive();
        match report {
            Ok(Some((Report::FileIsFull, _))) => match log.rotate() {
                Ok(file) => self.order(&Order::NextFile(None), &[file.as_fd()]),
                Err(cause) => self.order(&Order::NextFile(cause.raw_os_error()), &[]),
            },
            Ok(Some((Report::LosesOutput { since, errno }, _))) => {
                return Some(Event::Loss(Some(Gap { since, cause: io::Error::from_raw_os_error(errno).to_string() })));
            }
            Ok(Some((Report::HasMarkedLoss, _))) => return Some(Event::Loss(None)),
            Ok(Some((Report::Drained, _))) => self.is_drained = true,
            Ok(None) | Err(_) => {
                // This doesn't change the status of one that is dying already.
                _ = kill_process(self.pid, Signal::KILL);
                let was_killed = process::wait(self.pid).is_ok_and(process::was_killed);
                return Some(if was_killed && report.is_ok() { Event::Killed } else { Event::Crashed });
            }
        }
        None
    }
}

impl AsFd for Logger {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}
