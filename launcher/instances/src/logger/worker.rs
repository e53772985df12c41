//! The logger's own side, under its filter.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::OwnedFd;

use nabla_host::channel::Channel;
use nabla_host::helpers::LOGGER;
use nabla_host::signals;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{SendFlags, send};

use super::{Order, Report};
use crate::log::{Current, Gap, MAX_ENTRY, Rotate, Stream, Writer};
use crate::message::Message;

/// More reads than it takes to empty a pipe or a terminal. A helper that outlives the guest could write for ever.
const LAST_READS: usize = 256;
/// While a command is this far behind, the guest's output is not read, so the guest waits and nothing is lost.
const BACKLOG: usize = 64 << 10;
/// Linux takes a message this long whole or not at all, so a logger that is killed leaves no half of one.
const PIECE: usize = 32 << 10;

struct Monitor {
    channel: Channel,
    /// Orders that came while we waited for a file.
    deferred: VecDeque<(Order, Vec<OwnedFd>)>,
}

impl Monitor {
    /// If the monitor is gone, the next order says so.
    fn report(&self, report: &Report) {
        _ = self.channel.send(report, &[]);
    }
}

impl Rotate for Monitor {
    fn rotate(&mut self) -> io::Result<File> {
        self.report(&Report::FileIsFull);
        loop {
            match self.channel.receive()?.ok_or(Errno::PIPE)? {
                (Order::NextFile(errno), mut files) => {
                    return files.pop().map(File::from).ok_or(io::Error::from_raw_os_error(errno.unwrap_or(libc::EIO)));
                }
                other => self.deferred.push_back(other),
            }
        }
    }
}

struct Client {
    socket: OwnedFd,
    unsent: VecDeque<Vec<u8>>,
}

impl Client {
    fn new(socket: OwnedFd) -> Self {
        Self { socket, unsent: VecDeque::new() }
    }

    /// False if it has gone.
    fn flush(&mut self) -> bool {
        while let Some(message) = self.unsent.front_mut() {
            match send(&self.socket, message, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
                Ok(count) if count == message.len() => drop(self.unsent.pop_front()),
                Ok(count) => drop(message.drain(..count)),
                Err(errno) => return errno == Errno::AGAIN,
            }
        }
        true
    }

    fn is_behind(&self) -> bool {
        self.unsent.iter().map(Vec::len).sum::<usize>() >= BACKLOG
    }

    fn interest(&self) -> PollFd<'_> {
        PollFd::new(&self.socket, if self.unsent.is_empty() { PollFlags::empty() } else { PollFlags::OUT })
    }
}

struct Worker {
    log: Writer<Monitor>,
    loss: Option<Gap>,
    outputs: Vec<(Stream, File)>,
    clients: Vec<Client>,
    /// The monitor has given its last order, or has been killed.
    is_ending: bool,
}

pub fn run(
    channel: Channel,
    file: Current,
    loss: Option<Gap>,
    outputs: Vec<(Stream, File)>,
    clients: Vec<OwnedFd>,
) -> io::Result<()> {
    signals::ignore_requests_to_stop();
    LOGGER.confine().map_err(io::Error::other)?;
    let log = Writer::new(file, Monitor { channel, deferred: VecDeque::new() });
    let clients = clients.into_iter().map(Client::new).collect();
    let mut worker = Worker { log, loss, outputs, clients, is_ending: false };
    while !worker.is_ending || worker.clients.iter().any(|client| !client.unsent.is_empty()) {
        worker.turn()?;
    }
    Ok(())
}

impl Worker {
    /// Waits for something to do, and does it.
    fn turn(&mut self) -> io::Result<()> {
        if let Some(order) = self.log.files.deferred.pop_front() {
            self.obey(Some(order));
            return Ok(());
        }
        let takes_output = !self.clients.iter().any(Client::is_behind);
        let mut waits: Vec<_> = self.clients.iter().map(Client::interest).collect();
        waits.extend(self.outputs.iter().filter(|_| takes_output).map(|(_, it)| PollFd::new(it, PollFlags::IN)));
        // Last, so that a command is attached before the answer to its first input is read.
        waits.extend((!self.is_ending).then(|| PollFd::new(&self.log.files.channel, PollFlags::IN)));
        retry_on_intr(|| poll(&mut waits, None))?;
        let events: Vec<_> = waits.iter().map(PollFd::revents).collect();

        let mut of_clients = events.iter();
        let is_there = |events: &PollFlags| !events.intersects(!PollFlags::OUT);
        self.clients.retain_mut(|client| of_clients.next().is_some_and(is_there) && client.flush());
        if !self.is_ending && events.last().is_some_and(|events| !events.is_empty()) {
            let order = self.log.files.channel.receive()?;
            self.obey(order);
        } else if takes_output {
            self.copy_output();
        }
        Ok(())
    }

    fn obey(&mut self, order: Option<(Order, Vec<OwnedFd>)>) {
        match order {
            Some((Order::Attach, sockets)) => self.clients.extend(sockets.into_iter().map(Client::new)),
            Some((Order::Close(number), _)) => self.outputs.retain(|(stream, _)| *stream as u8 != number),
            Some((Order::Drain, _)) => {
                self.drain();
                self.log.files.report(&Report::Drained);
            }
            Some((Order::End(status), _)) => {
                self.tell_all(&Message::Ended(status));
                self.is_ending = true;
            }
            Some((Order::NextFile(_), _)) => {}
            None => {
                self.drain();
                self.is_ending = true;
            }
        }
    }

    fn drain(&mut self) {
        _ = (0..LAST_READS).all(|_| self.copy_output());
        self.outputs.clear();
    }

    /// One read of each output. Those that have ended are closed. False if there was nothing.
    fn copy_output(&mut self) -> bool {
        let (mut pieces, mut buffer) = (Vec::new(), [0; MAX_ENTRY]);
        self.outputs.retain_mut(|(stream, file)| match file.read(&mut buffer) {
            Ok(count @ 1..) => {
                pieces.push((*stream, buffer[..count].to_vec()));
                true
            }
            result => result.is_err_and(|cause| cause.kind() == ErrorKind::WouldBlock),
        });
        for (stream, bytes) in &pieces {
            self.append(*stream, bytes);
            if !self.clients.is_empty() {
                bytes.chunks(PIECE).for_each(|piece| self.tell_all(&Message::Output(*stream, piece.into())));
            }
        }
        !pieces.is_empty()
    }

    /// A full disk costs the log its entries, and the guest nothing.
    fn append(&mut self, stream: Stream, bytes: &[u8]) {
        if self.loss.take_if(|gap| self.log.mark(gap).is_ok()).is_some() {
            self.log.files.report(&Report::HasMarkedLoss);
        }
        if self.loss.is_none()
            && let Err(cause) = self.log.append(stream, bytes)
        {
            let since = self.loss.insert(Gap::now(&cause)).since;
            self.log.files.report(&Report::LosesOutput { since, errno: cause.raw_os_error().unwrap_or(libc::EIO) });
        }
    }

    fn tell_all(&mut self, message: &Message) {
        let bytes = message.encode();
        self.clients.retain_mut(|client| {
            client.unsent.push_back(bytes.clone());
            client.flush()
        });
    }
}
