//! Whole frames, for packet sockets.

use alloc::vec::Vec;

use smoltcp::wire::{EthernetFrame, EthernetProtocol};

use super::{ETHERNET_HEADER, HEADROOM, Link, Packet, Via};
use crate::stack::Stack;
use crate::{Error, Result};

/// Frames beyond this are left out, until the owner has taken the others.
const MOST_BYTES: usize = 1 << 20;

pub struct Captured {
    /// A frame on the loopback is captured once, and counts as both outgoing and incoming.
    pub via: Via,
    pub is_outgoing: bool,
    /// It starts with a whole Ethernet header.
    pub frame: Vec<u8>,
}

#[derive(Default)]
pub struct Capture {
    frames: Vec<Captured>,
    bytes: usize,
}

impl Capture {
    #[cold]
    pub fn add(&mut self, via: Via, is_outgoing: bool, frame: &[u8]) {
        if self.bytes < MOST_BYTES && frame.len() >= ETHERNET_HEADER {
            self.bytes += frame.len();
            self.frames.push(Captured { via, is_outgoing, frame: frame.into() });
        }
    }

    #[cold]
    pub fn add_looped(&mut self, Packet { ip_header, payload, .. }: &Packet) {
        let kind = if ip_header.source.is_ipv4() { EthernetProtocol::Ipv4 } else { EthernetProtocol::Ipv6 };
        let frame = [&[0; 12][..], &u16::from(kind).to_be_bytes(), &ip_header.encode(payload.len()), payload].concat();
        self.add(Via::Loopback, true, &frame);
    }
}

impl Link {
    fn send_frame(&mut self, via: Via, bytes: &[u8]) -> Result<()> {
        let frame = EthernetFrame::new_checked(bytes).or(Err(Error::Invalid))?;
        let mtu = if via == Via::Loopback { super::LOOPBACK_MTU - ETHERNET_HEADER } else { self.interface.mtu };
        if frame.payload().len() > mtu.min(super::LONGEST_PAYLOAD - ETHERNET_HEADER) {
            return Err(Error::TooLong);
        }
        if via == Via::Ethernet {
            self.payload(bytes.len()).copy_from_slice(bytes);
            let start = HEADROOM - self.ethernet_offset();
            self.frame[start..HEADROOM].fill(0);
            self.transmit(start..HEADROOM + bytes.len());
            return Ok(());
        }
        self.sent_to_self.count(frame.payload().len());
        let is_ip = matches!(frame.ethertype(), EthernetProtocol::Ipv4 | EthernetProtocol::Ipv6);
        // A packet is captured when it is delivered.
        if !is_ip || self.loop_back(frame.ethertype(), frame.payload()).is_none() {
            self.capture.iter_mut().for_each(|capture| capture.add(via, true, bytes));
        }
        Ok(())
    }
}

impl Stack {
    pub fn set_capturing(&mut self, is_on: bool) {
        self.link.capture = is_on.then(Capture::default);
    }

    pub fn is_capturing(&self) -> bool {
        self.link.capture.is_some()
    }

    /// The frames since the last call.
    pub fn take_captured(&mut self) -> Vec<Captured> {
        self.link.capture.as_mut().map(|capture| core::mem::take(capture).frames).unwrap_or_default()
    }

    pub fn send_frame(&mut self, via: Via, frame: &[u8]) -> Result<()> {
        self.link.send_frame(via, frame)?;
        self.run_loopback();
        Ok(())
    }
}
