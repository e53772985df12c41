//! Netlink's messages and attributes. The crates for it bring an async runtime, into the start of every guest.

use std::io;
use std::os::fd::OwnedFd;

use rustix::net::{AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType, recv, send, socket_with};

const HEADER: usize = 16;
const ERROR: u16 = 2;
const DONE: u16 = 3;
const REQUEST: u16 = 1;
pub const ACKNOWLEDGE: u16 = 4;
const DUMP: u16 = 0x300;
pub const REPLACE: u16 = 0x100;
pub const EXCLUSIVE: u16 = 0x200;
pub const CREATE: u16 = 0x400;
const NESTED: u16 = 0x8000;
/// No part of a dump is longer.
const LONGEST_REPLY: usize = 32 << 10;

pub struct Netlink(pub OwnedFd);

pub fn attribute(kind: u16, value: impl AsRef<[u8]>) -> Vec<u8> {
    let value = value.as_ref();
    let length = u16::try_from(4 + value.len()).expect("our attributes are short");
    let mut bytes = [&length.to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

pub fn text(kind: u16, value: &str) -> Vec<u8> {
    attribute(kind, [value.as_bytes(), &[0]].concat())
}

pub fn nest(kind: u16, parts: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | NESTED, parts.concat())
}

pub fn message(kind: u16, flags: u16, parts: &[Vec<u8>]) -> Vec<u8> {
    let body = parts.concat();
    let length = u32::try_from(HEADER + body.len()).expect("our messages are short");
    [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &(flags | REQUEST).to_ne_bytes(), &[0; 8], &body].concat()
}

/// A run of attributes.
#[derive(Clone, Copy)]
pub struct Attributes<'a>(pub &'a [u8]);

impl<'a> Attributes<'a> {
    pub fn get(self, wanted: u16) -> Option<&'a [u8]> {
        let mut rest = self.0;
        loop {
            let [a, b, c, d] = *rest.first_chunk()?;
            let length = usize::from(u16::from_ne_bytes([a, b]));
            let value = rest.get(4..length)?;
            if u16::from_ne_bytes([c, d]) & !NESTED == wanted {
                return Some(value);
            }
            rest = rest.get(length.next_multiple_of(4)..)?;
        }
    }

    pub fn array<const N: usize>(self, kind: u16) -> Option<[u8; N]> {
        self.get(kind)?.try_into().ok()
    }

    pub fn number(self, kind: u16) -> Option<u32> {
        self.array(kind).map(u32::from_ne_bytes)
    }

    pub fn text(self, kind: u16) -> Option<String> {
        Some(String::from_utf8_lossy(self.get(kind)?.split(|byte| *byte == 0).next()?).into())
    }

    pub fn inside(self, kind: u16) -> Option<Self> {
        self.get(kind).map(Self)
    }
}

impl Netlink {
    /// `None` is the routing protocol.
    pub fn open(protocol: Option<Protocol>) -> io::Result<Self> {
        Ok(Self(socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?))
    }

    pub fn change(&self, kind: u16, flags: u16, parts: &[Vec<u8>]) -> io::Result<()> {
        self.exchange(&message(kind, flags | ACKNOWLEDGE, parts)).map(drop)
    }

    /// The body of each entry.
    pub fn dump(&self, kind: u16, header: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        self.exchange(&message(kind, DUMP, &[header.into()]))
    }

    /// Sends messages, and reads up to the first error, acknowledgement or end of a dump.
    pub fn exchange(&self, messages: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        send(&self.0, messages, SendFlags::empty())?;
        let (mut bodies, mut buffer) = (Vec::new(), Vec::with_capacity(LONGEST_REPLY));
        loop {
            buffer.clear();
            recv(&self.0, rustix::buffer::spare_capacity(&mut buffer), RecvFlags::empty())?;
            let mut rest = &buffer[..];
            while let Some(&[a, b, c, d, e, f]) = rest.first_chunk() {
                let length = u32::from_ne_bytes([a, b, c, d]) as usize;
                let body = rest.get(HEADER..length).ok_or(io::ErrorKind::InvalidData)?;
                if matches!(u16::from_ne_bytes([e, f]), ERROR | DONE) {
                    return match body.first_chunk().copied().map_or(0, i32::from_ne_bytes) {
                        0 => Ok(bodies),
                        negated => Err(io::Error::from_raw_os_error(-negated)),
                    };
                }
                bodies.push(body.into());
                rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}
