//! What a command and a monitor say on their socket: a kind in a byte, a length in 32 bits, and that many bytes.

use std::io::{self, ErrorKind, Read};
use std::os::unix::net::UnixStream;

use nabla_streams::terminal::Size;
use rustix::net::{SendFlags, send};

use crate::log::Stream;
use crate::state::State;

const HEADER: usize = 5;
const MAX_LENGTH: usize = 1 << 20;

pub enum Message {
    /// The first three answer the command that started the monitor.
    Started,
    Failed(String),
    AlreadyRunning,
    Output(Stream, Vec<u8>),
    /// With this status. Nothing follows.
    Ended(i32),
    State(Box<State>),

    /// Asks for the guest's output.
    Attach,
    /// The guest is to outlive this command.
    Detach,
    Input(Vec<u8>),
    EndOfInput,
    Resize(Size),
    AskState,
    /// From the command that owns the guest: nobody reads this stream of its own any more.
    ReaderGone(Stream),
}

impl Message {
    pub fn encode(&self) -> Vec<u8> {
        let (kind, body): (u8, &[u8]) = match self {
            Self::Output(stream, bytes) => (*stream as u8, bytes),
            Self::Started => (3, &[]),
            Self::Failed(why) => (4, why.as_bytes()),
            Self::AlreadyRunning => (5, &[]),
            Self::Ended(status) => (6, &status.to_le_bytes()),
            Self::Attach => (7, &[]),
            Self::Detach => (8, &[]),
            Self::Input(bytes) => (9, bytes),
            Self::EndOfInput => (10, &[]),
            Self::Resize(Size { rows, columns }) => (11, &[rows.to_le_bytes(), columns.to_le_bytes()].concat()),
            Self::AskState => (12, &[]),
            Self::ReaderGone(stream) => (14, &[*stream as u8]),
            Self::State(state) => (13, &serde_json::to_vec(state).unwrap_or_default()),
        };
        let body = &body[..body.len().min(MAX_LENGTH)];
        [&[kind], &body.len().to_le_bytes()[..4], body].concat()
    }

    /// `UnexpectedEof` if `source` ends before the message does.
    pub fn read(mut source: impl Read) -> io::Result<Self> {
        let mut header = [0; HEADER];
        source.read_exact(&mut header)?;
        let [kind, length @ ..] = header;
        let length = Some(u32::from_le_bytes(length) as usize).filter(|length| *length <= MAX_LENGTH);
        let mut body = vec![0; length.ok_or(ErrorKind::InvalidData)?];
        source.read_exact(&mut body)?;
        Ok(match (kind, &body[..]) {
            (1, _) => Self::Output(Stream::Output, body),
            (2, _) => Self::Output(Stream::Errors, body),
            (3, _) => Self::Started,
            (4, why) => Self::Failed(String::from_utf8_lossy(why).into()),
            (5, _) => Self::AlreadyRunning,
            (6, &[a, b, c, d]) => Self::Ended(i32::from_le_bytes([a, b, c, d])),
            (7, _) => Self::Attach,
            (8, _) => Self::Detach,
            (9, _) => Self::Input(body),
            (10, _) => Self::EndOfInput,
            (11, &[a, b, c, d]) => {
                Self::Resize(Size { rows: u16::from_le_bytes([a, b]), columns: u16::from_le_bytes([c, d]) })
            }
            (12, _) => Self::AskState,
            (14, [1]) => Self::ReaderGone(Stream::Output),
            (14, [2]) => Self::ReaderGone(Stream::Errors),
            (13, state) => Self::State(serde_json::from_slice(state).map_err(|_| ErrorKind::InvalidData)?),
            _ => return Err(ErrorKind::InvalidData.into()),
        })
    }

    pub fn send(&self, socket: &UnixStream) -> io::Result<()> {
        let mut rest = &self.encode()[..];
        while !rest.is_empty() {
            rest = &rest[rustix::io::retry_on_intr(|| send(socket, rest, SendFlags::NOSIGNAL))?..];
        }
        Ok(())
    }
}
