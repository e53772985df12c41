//! Segments on the wire, and their sequence numbers.

use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{IpProtocol, TcpControl, TcpPacket, TcpRepr, TcpSeqNumber};

use super::{ORIGIN, timestamps};
use crate::Options;
use crate::link::{IpHeader, Link, Packet, Transport};
use crate::stack::Ends;

pub type Segment<'a> = TcpRepr<'a>;
pub const HEADER: usize = 20;
const NO_OPERATION: u8 = 1;

/// Turns one direction's positions into sequence numbers and back.
#[derive(Clone, Copy, Default)]
pub struct Numbering {
    /// The SYN's number.
    pub first: u32,
}

impl Numbering {
    #[expect(clippy::cast_possible_truncation, reason = "sequence numbers wrap")]
    pub fn number(self, position: usize) -> u32 {
        self.first.wrapping_add(position as u32)
    }

    pub fn wire(self, position: usize) -> TcpSeqNumber {
        TcpSeqNumber(self.number(position).cast_signed())
    }

    /// Of the positions with that number, the closest to `near`.
    pub fn position(self, number: u32, near: usize) -> usize {
        const { assert!(ORIGIN.is_multiple_of(1 << 32)) };
        near.wrapping_add_signed(number.wrapping_sub(self.number(near)).cast_signed() as isize)
    }
}

pub fn number(wire: TcpSeqNumber) -> u32 {
    wire.0.cast_unsigned()
}

pub fn parse<'a>(packet: &'a Packet) -> Option<Segment<'a>> {
    let (source, destination) = (packet.ip_header.source.into(), packet.ip_header.destination.into());
    let bytes = TcpPacket::new_unchecked(&*packet.payload);
    let segment = TcpRepr::parse(&bytes, &source, &destination, &ChecksumCapabilities::ignored()).ok()?;
    packet.is_intact(packet.payload.len()).then_some(segment)
}

/// Of a packet that [`parse`] has taken. 0 if it has none.
pub fn urgent_pointer(packet: &Packet) -> u16 {
    let bytes = TcpPacket::new_unchecked(&*packet.payload);
    if bytes.urg() { bytes.urgent_at() } else { 0 }
}

/// A segment without data or options.
pub fn bare(
    ends: &Ends,
    control: TcpControl,
    seq_number: TcpSeqNumber,
    ack_number: Option<TcpSeqNumber>,
) -> Segment<'static> {
    Segment {
        src_port: ends.local.port(),
        dst_port: ends.remote.port(),
        control,
        seq_number,
        ack_number,
        window_len: 0,
        window_scale: None,
        max_seg_size: None,
        sack_permitted: false,
        sack_ranges: [None; 3],
        timestamp: None,
        payload: &[],
    }
}

/// What follows a header: `length` bytes that `fill` writes, in segments of `segment` bytes.
pub(crate) struct Data<F> {
    pub length: usize,
    pub segment: usize,
    /// How far it is to the end of the urgent data, or 0.
    pub urgent: usize,
    pub fill: F,
}

pub(crate) fn nothing(urgent: usize) -> Data<impl FnOnce(&mut [u8])> {
    Data { length: 0, segment: 0, urgent, fill: |_: &mut [u8]| {} }
}

pub(crate) fn send(
    link: &mut Link,
    ends: &Ends,
    options: &Options,
    segment: &Segment,
    data: Data<impl FnOnce(&mut [u8])>,
) {
    let ip_header = IpHeader::new(ends.local.ip(), ends.remote.ip(), IpProtocol::Tcp).with(options);
    let header = segment.header_len();
    let (head, body) = link.payload(header + data.length).split_at_mut(header);
    head.fill(0);
    let (source, destination) = (ip_header.source.into(), ip_header.destination.into());
    let mut head = TcpPacket::new_unchecked(head);
    segment.emit(&mut head, &source, &destination, &ChecksumCapabilities::ignored());
    if data.urgent != 0 {
        head.set_urg(true);
        head.set_urgent_at(crate::field(data.urgent));
    }
    // Linux's fast path takes a lone timestamp only with its padding before it.
    if segment.timestamp.is_some() && header == HEADER + timestamps::OVERHEAD {
        head.options_mut().rotate_right(2);
        head.options_mut()[..2].fill(NO_OPERATION);
    }
    (data.fill)(body);
    link.send(&ip_header, header + data.length, Transport::Tcp { header, segment: data.segment });
}

pub(crate) fn send_empty(link: &mut Link, ends: &Ends, options: &Options, segment: &Segment) {
    send(link, ends, options, segment, nothing(0));
}

/// Answers a segment that belongs to no connection.
pub(crate) fn refuse(link: &mut Link, ends: &Ends, segment: &Segment) {
    let reset = match segment.ack_number {
        _ if segment.control == TcpControl::Rst => return,
        Some(acknowledged) => bare(ends, TcpControl::Rst, acknowledged, None),
        None => bare(ends, TcpControl::Rst, TcpSeqNumber(0), Some(segment.seq_number + segment.segment_len())),
    };
    send_empty(link, ends, &Options::default(), &reset);
}
