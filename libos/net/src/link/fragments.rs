//! Reassembles fragmented packets, in bounded memory.

use alloc::vec::Vec;
use core::net::IpAddr;

use smoltcp::wire::IpProtocol;

use super::{IpHeader, LONGEST_PAYLOAD};
use crate::ranges::Ranges;
use crate::{SECOND, Time};

const MOST_PACKETS: usize = 16;
const LIFETIME: Time = 30 * SECOND;

#[derive(Clone, Copy)]
pub struct Piece {
    pub identifier: u32,
    pub offset: usize,
    pub more: bool,
}

impl Piece {
    pub fn unless_whole(self) -> Option<Self> {
        (self.more || self.offset != 0).then_some(self)
    }
}

struct Partial {
    key: (IpAddr, IpAddr, IpProtocol, u32),
    expiry: Time,
    bytes: Vec<u8>,
    arrived: Ranges,
    length: Option<usize>,
}

/// The oldest first.
#[derive(Default)]
pub struct Fragments(Vec<Partial>);

impl Fragments {
    /// Returns the packet's payload once it is whole.
    pub fn add(&mut self, ip_header: &IpHeader, piece: Piece, bytes: &[u8], now: Time) -> Option<Vec<u8>> {
        let span = piece.offset..piece.offset + bytes.len();
        if span.end > LONGEST_PAYLOAD {
            return None;
        }
        let key = (ip_header.source, ip_header.destination, ip_header.protocol, piece.identifier);
        self.0.retain(|partial| partial.expiry > now);
        let index = self.0.iter().position(|partial| partial.key == key).unwrap_or_else(|| {
            if self.0.len() == MOST_PACKETS {
                self.0.remove(0);
            }
            self.0.push(Partial {
                key,
                expiry: now + LIFETIME,
                bytes: Vec::new(),
                arrived: Ranges::default(),
                length: None,
            });
            self.0.len() - 1
        });

        let partial = &mut self.0[index];
        // A fragment can't rewrite what a firewall has already seen.
        if partial.arrived.within(span.clone()) != 0 {
            return None;
        }
        if partial.bytes.len() < span.end {
            partial.bytes.try_reserve_exact(span.end - partial.bytes.len()).ok()?;
            partial.bytes.resize(span.end, 0);
        }
        partial.bytes[span.clone()].copy_from_slice(bytes);
        if !piece.more {
            partial.length = Some(span.end);
        }
        partial.arrived.insert(span);
        let whole =
            partial.length? == partial.bytes.len() && partial.arrived.first_gap(0..partial.bytes.len()).is_none();
        whole.then(|| self.0.remove(index).bytes)
    }
}
