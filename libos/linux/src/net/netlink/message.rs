//! Netlink's messages and their attributes. A program chooses every byte of a request.

use alloc::vec::Vec;
use core::net::IpAddr;

use linux_raw_sys::net::{AF_INET, AF_INET6};
use linux_raw_sys::netlink::NLM_F_DUMP;

use crate::platform::convert::Integer;
use crate::{Errno, Result};

/// The size of `struct nlmsghdr`.
pub const HEADER: usize = 16;
/// An attribute's type without the flags for nesting and byte order.
const TYPE_MASK: u16 = 0x3fff;

pub struct Request<'a> {
    pub kind: u32,
    pub flags: u32,
    pub sequence: u32,
    /// With its header.
    pub whole: &'a [u8],
}

pub enum Reply {
    Done,
    /// The type of the message, and its body.
    One(u32, Vec<u8>),
    Dump(u32, Vec<Vec<u8>>),
}

/// Ends at the first that is cut short.
pub fn requests(mut bytes: &[u8]) -> impl Iterator<Item = Request<'_>> {
    core::iter::from_fn(move || {
        let [length, both, sequence, _] = bytes.as_chunks().0.first_chunk()?.map(u32::from_ne_bytes);
        let whole = bytes.get(..length as usize).filter(|whole| whole.len() >= HEADER)?;
        bytes = bytes.get(whole.len().next_multiple_of(4)..).unwrap_or_default();
        Some(Request { kind: both & 0xffff, flags: both >> 16, sequence, whole })
    })
}

pub fn encode(kind: u32, flags: u32, sequence: u32, port: u32, body: &[u8]) -> Vec<u8> {
    let header = [(HEADER + body.len()).saturate::<u32>(), kind | flags << 16, sequence, port].map(u32::to_ne_bytes);
    [header.as_flattened(), body, &[0; 3][..body.len().wrapping_neg() % 4]].concat()
}

impl<'a> Request<'a> {
    pub fn is_dump(&self) -> bool {
        self.flags & NLM_F_DUMP != 0
    }

    pub fn body(&self) -> &'a [u8] {
        &self.whole[HEADER..]
    }

    /// The structure that its body starts with, and the attributes after that.
    pub fn split<const SIZE: usize>(&self) -> Result<([u8; SIZE], Attributes<'a>)> {
        let (head, rest) = self.body().split_first_chunk().ok_or(Errno::EINVAL)?;
        Ok((*head, Attributes(rest)))
    }
}

#[derive(Clone, Copy)]
pub struct Attributes<'a>(&'a [u8]);

impl<'a> Iterator for Attributes<'a> {
    type Item = (u32, &'a [u8]);

    fn next(&mut self) -> Option<Self::Item> {
        let [length, kind] = self.0.as_chunks().0.first_chunk()?.map(u16::from_ne_bytes);
        let data = self.0.get(4..length.into())?;
        self.0 = self.0.get(usize::from(length).next_multiple_of(4)..).unwrap_or_default();
        Some(((kind & TYPE_MASK).into(), data))
    }
}

impl<'a> Attributes<'a> {
    pub fn get(mut self, wanted: u32) -> Option<&'a [u8]> {
        self.find(|(kind, _)| *kind == wanted).map(|(_, data)| data)
    }

    fn sized<const SIZE: usize>(self, kind: u32) -> Result<Option<[u8; SIZE]>> {
        self.get(kind).map(|data| data.first_chunk().copied().ok_or(Errno::ERANGE)).transpose()
    }

    pub fn number(self, kind: u32) -> Result<Option<u32>> {
        Ok(self.sized(kind)?.map(u32::from_ne_bytes))
    }

    pub fn address(self, kind: u32, family: u8) -> Result<Option<IpAddr>> {
        match family.into() {
            AF_INET => Ok(self.sized::<4>(kind)?.map(IpAddr::from)),
            AF_INET6 => Ok(self.sized::<16>(kind)?.map(IpAddr::from)),
            _ => Err(Errno::EOPNOTSUPP),
        }
    }

    /// A request that asks for more than these is refused, rather than done in part.
    pub fn allow_only(mut self, known: &[u32]) -> Result<()> {
        if self.all(|(kind, _)| known.contains(&kind)) { Ok(()) } else { Err(Errno::EOPNOTSUPP) }
    }
}

/// A message's body, as it is written.
pub struct Body(pub Vec<u8>);

impl Body {
    pub fn with(mut self, kind: u32, data: impl AsRef<[u8]>) -> Self {
        self.0.extend(((4 + data.as_ref().len().saturate::<u32>()) | kind << 16).to_ne_bytes());
        self.0.extend(data.as_ref());
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }

    pub fn with_any(self, kind: u32, data: Option<impl AsRef<[u8]>>) -> Self {
        data.into_iter().fold(self, |body, data| body.with(kind, data))
    }
}

pub fn family_of(address: IpAddr) -> u8 {
    if address.is_ipv4() { AF_INET } else { AF_INET6 }.low_bits::<u8>()
}

pub fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}
