//! What a library OS and its network server send each other. The first byte says which it is: in a frame, that holds the
//! flags of the offload header, whose top bit nobody else uses.

use alloc::vec;
use alloc::vec::Vec;
use core::net::IpAddr;

use crate::link::OFFLOAD_HEADER;
use crate::{Binding, Claim, Notice};

pub(super) const BUNDLE: u8 = 0x80;
const NOTICE: u8 = 0x81;
const FAREWELL: u8 = 0x82;
const SIDECAR: u8 = 0x83;
const DEPARTURE: u8 = 0x84;
const CLAIM: u8 = 0x85;
const ANSWER: u8 = 0x86;
const RELEASE: u8 = 0x87;
const DIRECT: u8 = 0x88;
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
    Claim(Claim),
    /// With an errno, or 0.
    Answer(Claim, u8),
    Release(Binding),
    /// Whether the guest is to drive its tap itself from now on.
    Direct(bool),
}

impl<'a> Message<'a> {
    pub fn decode(bytes: &'a [u8]) -> Option<Self> {
        Some(match bytes.split_first()? {
            (first, _) if first & BUNDLE == 0 => Self::Frame(bytes),
            (&NOTICE, rest) => Self::Notice(Notice::decode(rest)?),
            (&FAREWELL, []) => Self::Farewell,
            (&SIDECAR, []) => Self::Sidecar,
            (&DEPARTURE, rest) => Self::Departure(address_in(rest)?),
            (&CLAIM, rest) => Self::Claim(Claim::decode(rest)?),
            (&ANSWER, [errno, rest @ ..]) => Self::Answer(Claim::decode(rest)?, *errno),
            (&RELEASE, rest) => Self::Release(Claim::decode(rest)?.binding),
            (&DIRECT, [is_direct]) => Self::Direct(*is_direct != 0),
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
            Self::Claim(claim) => claim.encode(&[CLAIM]),
            Self::Answer(claim, errno) => claim.encode(&[ANSWER, *errno]),
            &Self::Release(binding) => {
                Claim { binding, is_listening: false, is_v6_only: false, is_shared: false }.encode(&[RELEASE])
            }
            Self::Direct(is_direct) => vec![DIRECT, (*is_direct).into()],
        }
    }
}

impl Claim {
    fn encode(&self, head: &[u8]) -> Vec<u8> {
        let Self { binding: Binding { is_udp, address }, is_listening, is_v6_only, is_shared } = *self;
        let flags = [is_udp, is_listening, is_v6_only, is_shared].map(u8::from);
        [head, &flags, &address.port().to_be_bytes(), &octets(address.ip())].concat()
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let (&[flags @ .., a, b], address) = bytes.split_first_chunk::<6>()?;
        let [is_udp, is_listening, is_v6_only, is_shared] = flags.map(|it| it != 0);
        let address = (address_in(address)?, u16::from_be_bytes([a, b])).into();
        Some(Self { binding: Binding { is_udp, address }, is_listening, is_v6_only, is_shared })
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

    /// For a packet that this guest had no socket for: the marks for the other guests, and those that bring it back to be
    /// refused if there is no other.
    pub fn after(self, guest: usize) -> [Self; 2] {
        [self.offered_to.unwrap_or(0) | 1 << guest, !(1 << guest)].map(|seen| Self { offered_to: Some(seen), ..self })
    }

    pub fn put_in(self, header: &mut [u8; OFFLOAD_HEADER]) {
        header[0] &= !(LOOPED | OFFERED);
        header[0] |= if self.is_looped { LOOPED } else { 0 };
        if let Some(guests) = self.offered_to {
            header[0] |= OFFERED;
            header[2..4].copy_from_slice(&guests.to_le_bytes());
        }
    }
}
