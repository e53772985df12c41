//! How a program on the host starts a process in a running guest, and talks to it.
//!
//! Packets pass between that client and a relay, and between the relay and the guest's `KIND_EXEC` device. Each
//! starts with a byte for its kind; between the relay and the guest, the session's number comes before that.

use alloc::vec::Vec;

use crate::wire::{Wire, record};
use crate::{Limit, Privileges};

pub const SESSION_SIZE: usize = size_of::<u32>();
/// The most bytes of a stream, or of a request, in one packet.
pub const PIECE: usize = 16 << 10;
/// With the session's number.
pub const LARGEST_PACKET: usize = SESSION_SIZE + 1 + PIECE;
/// How many packets of a stream may be on their way before the first is acknowledged. So nobody queues without bound.
pub const WINDOW: usize = 4;
pub const LARGEST_REQUEST: usize = 4 << 20;
/// On it the guest says once, unasked, how the start of its first process went: as for any other process, or with
/// [`FromGuest::Errors`] if its own set-up failed.
pub const BOOT_SESSION: u32 = 0;

record! {
    /// The fields are as in [`crate::Launch`], whose restrictions hold here too.
    #[derive(Clone, Debug, Default, PartialEq, Eq)]
    pub struct Request {
        pub arguments: Vec<Vec<u8>>,
        pub environment: Vec<Vec<u8>>,
        /// It must exist.
        pub working_folder: Vec<u8>,
        pub user: u32,
        pub group: u32,
        pub groups: Vec<u32>,
        pub privileges: Privileges,
        /// Where these two say nothing, the guest's hold.
        pub umask: Option<u32>,
        pub limits: Vec<Limit>,
        /// Gives it a terminal of its own in place of three pipes.
        pub terminal: bool,
    }
}

impl Request {
    pub fn encode(&self) -> Vec<u8> {
        crate::encode(self)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, crate::Error> {
        crate::decode(bytes)
    }
}

record! {
    #[derive(Clone, Debug, Default, PartialEq, Eq)]
    pub struct Processes {
        pub all: Vec<ProcessFiles>,
        /// The text of `/proc/uptime`.
        pub uptime: Vec<u8>,
        /// In bytes.
        pub memory_limit: u64,
    }
}

record! {
    /// The texts of a process's files in `/proc`.
    #[derive(Clone, Debug, Default, PartialEq, Eq)]
    pub struct ProcessFiles {
        pub stat: Vec<u8>,
        pub status: Vec<u8>,
        pub command_line: Vec<u8>,
    }
}

impl Processes {
    pub fn encode(&self) -> Vec<u8> {
        crate::encode(self)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, crate::Error> {
        crate::decode(bytes)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ToGuest<'a> {
    /// From the relay: the client is gone.
    HangUp,
    /// The next piece of a [`Request`].
    Request(&'a [u8]),
    Start,
    /// An empty one ends the stream.
    Input(&'a [u8]),
    OutputTaken,
    Signal(u8),
    Resize {
        rows: u16,
        columns: u16,
    },
    /// Nobody reads this stream any more: 1 is stdout, and 2 is stderr.
    ReaderGone(u8),
    /// In place of a request and `Start`. Nothing runs: the guest's `/etc/passwd` comes as the output, and its
    /// `/etc/group` as the errors.
    ReadAccounts,
    /// Likewise, and [`Processes`] come as the output.
    ListProcesses,
    /// In place of `Start`, after a request of [`crate::files`].
    Transfer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FromGuest<'a> {
    Started,
    /// In place of `Started`, with a line for the user.
    Refused(&'a [u8]),
    /// As `Refused`, when the program or its working folder is missing.
    NotFound(&'a [u8]),
    Output(&'a [u8]),
    Errors(&'a [u8]),
    InputTaken,
    /// The process has ended, with the status that a shell would show, and nothing more follows.
    Ended(u8),
    /// Before that, if others hold its streams open: its own output has been sent, and theirs follows.
    Exited(u8),
}

impl<'a> ToGuest<'a> {
    pub fn encode(self) -> Vec<u8> {
        match self {
            Self::HangUp => [0].into(),
            Self::Request(bytes) => [&[1], bytes].concat(),
            Self::Start => [2].into(),
            Self::Input(bytes) => [&[3], bytes].concat(),
            Self::OutputTaken => [4].into(),
            Self::Signal(number) => [5, number].into(),
            Self::Resize { rows, columns } => [&[6][..], &rows.to_le_bytes(), &columns.to_le_bytes()].concat(),
            Self::ReaderGone(stream) => [7, stream].into(),
            Self::ReadAccounts => [8].into(),
            Self::ListProcesses => [20].into(),
            Self::Transfer => [30].into(),
        }
    }

    pub fn decode(packet: &'a [u8]) -> Option<Self> {
        Some(match *packet {
            [0] => Self::HangUp,
            [1, ref bytes @ ..] => Self::Request(bytes),
            [2] => Self::Start,
            [3, ref bytes @ ..] => Self::Input(bytes),
            [4] => Self::OutputTaken,
            [5, number] => Self::Signal(number),
            [6, a, b, c, d] => Self::Resize { rows: u16::from_le_bytes([a, b]), columns: u16::from_le_bytes([c, d]) },
            [7, stream] => Self::ReaderGone(stream),
            [8] => Self::ReadAccounts,
            [20] => Self::ListProcesses,
            [30] => Self::Transfer,
            _ => return None,
        })
    }
}

impl<'a> FromGuest<'a> {
    pub fn encode(self, session: u32) -> Vec<u8> {
        let (kind, rest): (u8, &[u8]) = match &self {
            Self::Started => (0, &[]),
            Self::Refused(line) => (1, &line[..line.len().min(PIECE)]),
            Self::NotFound(line) => (7, &line[..line.len().min(PIECE)]),
            Self::Output(bytes) => (2, bytes),
            Self::Errors(bytes) => (3, bytes),
            Self::InputTaken => (4, &[]),
            Self::Ended(status) => (5, core::slice::from_ref(status)),
            Self::Exited(status) => (6, core::slice::from_ref(status)),
        };
        [&session.to_le_bytes()[..], &[kind], rest].concat()
    }

    /// As the client gets it, without the session's number.
    pub fn decode(packet: &'a [u8]) -> Option<Self> {
        Some(match *packet {
            [0] => Self::Started,
            [1, ref line @ ..] => Self::Refused(line),
            [2, ref bytes @ ..] => Self::Output(bytes),
            [3, ref bytes @ ..] => Self::Errors(bytes),
            [4] => Self::InputTaken,
            [5, status] => Self::Ended(status),
            [6, status] => Self::Exited(status),
            [7, ref line @ ..] => Self::NotFound(line),
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..ProptestConfig::default() })]
        #[test]
        fn a_packet_is_refused_or_read_exactly(packet in prop::collection::vec(0..10_u8, 0..7)) {
            if let Some(read) = ToGuest::decode(&packet) {
                prop_assert_eq!(&read.encode(), &packet);
            }
            if let Some(read) = FromGuest::decode(&packet) {
                prop_assert_eq!(&read.encode(7)[SESSION_SIZE..], &packet);
            }
        }
    }
}
