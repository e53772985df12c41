//! The relay: it joins this process's standard streams, terminal and signals to those of a process in a guest.
//!
//! `attach`, `run` and `exec` all use it. They differ only in the [`Peer`] that leads to the guest.

mod sink;

use std::io;
use std::os::fd::AsFd;
use std::time::Instant;

use nabla_host::process::{ConfineError, Helper};
use nabla_host::signals::{self, Set, SignalFd};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, read, retry_on_intr};
use rustix::stdio::{stderr, stdin, stdout};

use self::sink::{Progress, Sink};
use crate::terminal::{RawMode, Size};

/// The most input that is read at once.
const MOST_INPUT: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stream {
    Output = 1,
    Errors = 2,
}

/// The way to the guest. No method waits for the guest, and any of them may give the relay its [`Peer::end`].
pub trait Peer: AsFd {
    type End;

    /// Asked before each wait, and only once all output has been written if `is_idle`.
    fn end(&mut self, is_idle: bool) -> Option<Self::End>;

    /// Called when the descriptor is readable. Returns output, if that is what came.
    fn receive(&mut self) -> Option<(Stream, Vec<u8>)>;

    /// The last output has been written, or dropped for lack of a reader.
    fn acknowledge_output(&mut self) {}

    /// How many bytes of input it would take now.
    fn input_room(&self) -> usize;

    /// No bytes means the end of the input.
    fn send_input(&mut self, bytes: &[u8]);

    fn resize(&mut self, size: Size);

    fn signal(&mut self, signal: i32);

    /// Nobody reads this stream of ours any more.
    fn report_reader_gone(&mut self, stream: Stream);

    /// Sends what it can of what had to wait. True if it needs the descriptor to become writable.
    fn flush(&mut self) -> bool {
        false
    }

    /// When [`Peer::end`] is to be asked though nothing has happened.
    fn deadline(&self) -> Option<Instant> {
        None
    }
}

#[derive(Clone, Copy)]
pub struct Relay {
    /// Our input is passed on.
    pub has_input: bool,
    /// The guest's side is a terminal. It follows the size of ours, which is raw while our input is passed on.
    pub has_terminal: bool,
    /// These go to the peer, and stay blocked afterwards.
    pub signals: Set,
    /// The peer hears at once that a reader has gone, and not only when there is output for that reader.
    pub watches_readers: bool,
    /// What this process becomes before it reads the guest's bytes, if it stays in the background.
    pub helper: Option<&'static Helper>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("can't write the output: {0}")]
    Output(io::Error),
    #[error("can't pass on the streams: {0}")]
    Host(#[from] io::Error),
    #[error(transparent)]
    Confine(#[from] ConfineError),
}

/// Output that its reader has yet to take. Meanwhile the peer isn't read, so the guest waits and nothing is lost.
struct Backlog {
    sink: usize,
    bytes: Vec<u8>,
    written: usize,
}

impl Relay {
    /// All signals but those of job control, which are for this process.
    pub fn most_signals() -> Set {
        use libc::{SIGCHLD, SIGCONT, SIGPIPE, SIGTSTP, SIGTTIN, SIGTTOU};
        Set::ALL.without(&[SIGCHLD, SIGCONT, SIGPIPE, SIGTSTP, SIGTTIN, SIGTTOU])
    }

    pub fn run<P: Peer>(self, peer: &mut P) -> Result<P::End, Error> {
        signals::set_ignored(libc::SIGPIPE, true);
        let signals = SignalFd::new(self.signals.with(&[libc::SIGWINCH]))?;
        let _raw = (self.has_terminal && self.has_input).then(|| RawMode::enter(stdin()).ok());
        let mut sinks = [Sink::new(Stream::Output, stdout()), Sink::new(Stream::Errors, stderr())];
        if let Some(helper) = self.helper {
            helper.take_name();
            helper.confine()?;
        }
        self.follow_size(peer);
        let (mut is_input_open, mut backlog) = (self.has_input, None::<Backlog>);
        let mut buffer = vec![0; if self.has_input { MOST_INPUT } else { 0 }];
        loop {
            let has_unsent = peer.flush();
            if let Some(end) = peer.end(backlog.is_none()) {
                return Ok(end);
            }
            let room = peer.input_room().min(buffer.len());
            let mut of_peer = PollFlags::empty();
            of_peer.set(PollFlags::IN, backlog.is_none());
            of_peer.set(PollFlags::OUT, has_unsent);
            let of_sink = |place: usize| match &backlog {
                Some(backlog) if backlog.sink == place => Some(PollFd::new(&sinks[place], PollFlags::OUT)),
                _ => (self.watches_readers && sinks[place].has_reader())
                    .then(|| PollFd::new(&sinks[place], PollFlags::empty())),
            };
            let watched = [
                Some(PollFd::new(&signals, PollFlags::IN)),
                (is_input_open && room != 0).then(|| PollFd::from_borrowed_fd(stdin(), PollFlags::IN)),
                (!of_peer.is_empty()).then(|| PollFd::new(peer, of_peer)),
                of_sink(0),
                of_sink(1),
            ];
            let [of_signals, of_input, of_peer, of_sinks @ ..] =
                wait(watched, peer.deadline().filter(|_| backlog.is_none()))?;

            if !of_signals.is_empty() {
                match signals.next()? {
                    libc::SIGWINCH => self.follow_size(peer),
                    signal => peer.signal(signal),
                }
            }
            if !of_input.is_empty() {
                match read(stdin(), &mut buffer[..room]) {
                    Err(Errno::AGAIN | Errno::INTR) => {}
                    outcome => {
                        let length = outcome.unwrap_or(0);
                        peer.send_input(&buffer[..length]);
                        is_input_open = length != 0;
                    }
                }
            }
            for (sink, events) in sinks.iter_mut().zip(of_sinks) {
                if self.watches_readers && events.intersects(!PollFlags::OUT) {
                    sink.lose_reader(peer);
                }
            }
            if backlog.is_none() && of_peer.intersects(!PollFlags::OUT) {
                backlog =
                    peer.receive().map(|(stream, bytes)| Backlog { sink: stream as usize - 1, bytes, written: 0 });
            }
            if let Some(Backlog { sink, bytes, written }) = &mut backlog {
                match sinks[*sink].write(&bytes[*written..]).map_err(Error::Output)? {
                    Progress::Wrote(count) => *written += count,
                    Progress::NoReader => {
                        sinks[*sink].lose_reader(peer);
                        *written = bytes.len();
                    }
                }
                if *written == bytes.len() {
                    backlog = None;
                    peer.acknowledge_output();
                }
            }
        }
    }

    fn follow_size(self, peer: &mut impl Peer) {
        if let Some(size) = self.has_terminal.then(Size::of_own_terminal).flatten() {
            peer.resize(size);
        }
    }
}

/// Returns the events of each, and none for those that aren't watched.
fn wait<const COUNT: usize>(all: [Option<PollFd>; COUNT], deadline: Option<Instant>) -> io::Result<[PollFlags; COUNT]> {
    let mut watched: Vec<_> = all.iter().flatten().cloned().collect();
    let limit = deadline.and_then(|it| Timespec::try_from(it.saturating_duration_since(Instant::now())).ok());
    retry_on_intr(|| poll(&mut watched, limit.as_ref()))?;
    let mut events = watched.iter().map(PollFd::revents);
    Ok(all.map(|watch| watch.and_then(|_| events.next()).unwrap_or(PollFlags::empty())))
}
