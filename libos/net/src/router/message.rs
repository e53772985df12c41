//! What a library OS and its network server send each other. The first byte says which it is: in a frame, that holds the
//! flags of the offload header, whose top bit nobody else uses.

use alloc::vec;
use alloc::vec::Vec;
use core::net::IpAddr;

use crate::Notice;
use crate::link::OFFLOAD_HEADER;

pub(super) const BUNDLE: u8 = 0x80;
const NOTICE: u8 = 0x81;
const FAREWELL: u8 = 0x82;
const SIDECAR: u8 = 0x83;
const DEPARTURE: u8 = 0x84;
const LOOPED: u8 = 0x40;
const OFFERED: u8 = 0x20;

pub enum Message<'a> {
    Frame(&'a [u8]),
    Notice(Notice),
    /// The guest is about to end. The server sends it back once the guest may go.
    Farewell,
    /// From now on, other guests share this one's addresses and loopback.
    Sidecar,
    /// A guest with this address has ended, and may have left connections open.
    Departure(IpAddr),
}

impl<'a> Message<'a> {
    pub fn decode(bytes: &'a [u8]) -> Option<Self> {
        Some(match bytes.split_first()? {
            (first, _) if first & BUNDLE == 0 => Self::Frame(bytes),
            (&NOTICE, rest) => Self::Notice(Notice::decode(rest)?),
            (&FAREWELL, []) => Self::Farewell,
            (&SIDECAR, []) => Self::Sidecar,
            (&DEPARTURE, rest) => Self::Departure(address_in(rest)?),
            _ => return None,
        })
    }

    pub fn encode(&self) -> Vec<u8> {
        match self {
            Self::Frame(frame) => frame.to_vec(),
            Self::Notice(notice) => [&[NOTICE][..], &notice.encode()].concat(),
            Self::Farewell => vec![FAREWELL],
            Self::Sidecar => vec![SIDECAR],
            Self::Departure(address) => [&[DEPARTURE][..], &octets(*address)].concat(),
        }
    }
}

/// IPv4's addresses are written in their mapped form.
pub fn octets(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    }
}

pub fn address_in(bytes: &[u8]) -> Option<IpAddr> {
    Some(IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?).to_canonical())
}

/// How a packet travels among the guests of a [pod](crate::pod). They are kept in its frame's offload header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Marks {
    /// It was sent on the loopback.
    pub is_looped: bool,
    /// A guest that has no socket for it is to send it back with this, a bit for each guest that has seen it.
    pub offered_to: Option<u16>,
}

impl Marks {
    pub fn of(frame: &[u8]) -> Self {
        let &[flags, _, a, b] = frame.first_chunk().unwrap_or(&[0; 4]);
        Self { is_looped: flags & LOOPED != 0, offered_to: (flags & OFFERED != 0).then(|| u16::from_le_bytes([a, b])) }
    }

    pub(crate) fn add_to(self, header: &mut [u8; OFFLOAD_HEADER]) {
        header[0] |= if self.is_looped { LOOPED } else { 0 };
        if let Some(guests) = self.offered_to {
            header[0] |= OFFERED;
            header[2..4].copy_from_slice(&guests.to_le_bytes());
        }
    }
}
