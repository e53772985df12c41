//! TCP, UDP, ping and raw sockets on IPv4 and IPv6, over loopback and at most one Ethernet device.
//!
//! Nothing here waits or reads a clock. The owner of a [`Stack`] sets its time, hands it frames, and takes the
//! [`events`] of its sockets after each call. Addresses are canonical: an IPv4 peer of an IPv6 socket is `V4`.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod claims;
mod datagrams;
mod failures;
mod icmp;
mod link;
mod listing;
mod loan;
mod multicast;
mod options;
mod pages;
mod pod;
mod ports;
mod ranges;
mod raw;
mod router;
mod sockets;
mod stack;
mod tcp;
mod udp;

pub use claims::{Binding, Claim};
pub use datagrams::{Datagram, DatagramOptions, Filter, Overrides};
pub use failures::Failure;
pub use icmp::{Report, echo_types, is_about_another, is_error};
pub use link::{
    Captured, Device, Interface, IpHeader, LONGEST_FRAME, Neighbour, OFFLOAD_HEADER, Packet, Subnet, Traffic, Via,
    flow_of,
};
pub use listing::Listed;
pub use loan::Loan;
pub use options::{MtuDiscovery, Options, PerFamily};
pub use pod::RESOLVER;
pub use ranges::Ranges;
pub use router::{Bundle, Marks, Message, Router, address_in, octets};
pub use sockets::{Family, Protocol};
pub use stack::{Ends, SocketId, Stack};
pub use tcp::{Bytes, Info, Notice, Push, segment};

/// Nanoseconds on a monotonic clock.
pub type Time = u64;
/// The deadline of a timer that isn't set.
pub const NEVER: Time = Time::MAX;
const MILLISECOND: Time = 1_000_000;
const SECOND: Time = 1000 * MILLISECOND;

/// Linux's `POLL*` bits.
pub mod events {
    pub const IN: u32 = 0x1;
    pub const PRI: u32 = 0x2;
    pub const OUT: u32 = 0x4;
    pub const ERR: u32 = 0x8;
    pub const HUP: u32 = 0x10;
    /// The peer has announced urgent data. It is only ever an event, never a state.
    pub const RDBAND: u32 = 0x80;
    pub const RDHUP: u32 = 0x2000;
    /// The program itself has shut the socket down.
    pub const SHUT: u32 = IN | OUT | HUP | RDHUP;
    pub const ALL: u32 = SHUT | ERR;
}

/// Numbered as Linux's errno.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u16)]
pub enum Error {
    WouldBlock = 11,
    Denied = 13,
    NoDevice = 19,
    Invalid = 22,
    BrokenPipe = 32,
    NoNetwork = 64,
    WrongProtocol = 71,
    NoDestination = 89,
    TooLong = 90,
    NoProtocol = 92,
    NotSupported = 95,
    WrongFamily = 97,
    AddressInUse = 98,
    NoSuchAddress = 99,
    NetworkUnreachable = 101,
    Aborted = 103,
    Reset = 104,
    NoBuffers = 105,
    Connected = 106,
    NotConnected = 107,
    TimedOut = 110,
    Refused = 111,
    HostDown = 112,
    HostUnreachable = 113,
    Already = 114,
    InProgress = 115,
}

pub type Result<T> = core::result::Result<T, Error>;

/// A length for a 16-bit field. Callers have bounded it.
fn field(length: usize) -> u16 {
    u16::try_from(length).unwrap_or(u16::MAX)
}
