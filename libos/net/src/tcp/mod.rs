//! TCP, with window scaling, selective acknowledgements, timestamps, tail loss probes and CUBIC.
//!
//! Inside, a place in a stream is a *position*, which unlike a sequence number never wraps. The SYN is at
//! [`ORIGIN`], the data follows it, and the FIN follows the data.

mod calls;
mod congestion;
mod connection;
mod cookies;
mod gathering;
mod input;
mod notice;
mod output;
mod receiver;
mod round_trip;
pub mod segment;
mod sender;
mod table;
mod timestamps;
mod urgent;

pub use calls::{Info, Push};
pub use connection::Connection;
pub use notice::Notice;
pub use sender::Bytes;
pub use table::{Listener, Table};

/// High enough that no sequence number stands for a position below zero.
const ORIGIN: usize = 1 << 32;
/// The most data that one packet carries, when the device segments it or it goes over loopback.
const LONGEST_BURST: usize = 65535 - 40 - 60;
/// Buffers start at the first size and grow, with the traffic, to the second.
const FIRST_BUFFER: usize = 256 << 10;
const LARGEST_BUFFER: usize = 4 << 20;
/// A peer can't make us work harder than this.
const SMALLEST_SEGMENT: u16 = 88;
