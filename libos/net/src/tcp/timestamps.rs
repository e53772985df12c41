//! Timestamps (RFC 7323). They tell an old segment from a new one with the same number, and let the peer measure round
//! trips and use a port again at once.
//!
//! Our own measurements don't use them: after an outage, an echo can't be told from that of a very slow path.

use smoltcp::wire::TcpTimestampRepr;

use super::segment::Segment;
use crate::{MILLISECOND, SECOND, Time};

/// What they take of each segment.
pub const OVERHEAD: usize = 12;
/// After this long, the peer's clock may have gone more than halfway round.
const MEMORY: Time = 24 * 24 * 3600 * SECOND;

#[derive(Clone, Copy)]
pub struct Timestamps {
    /// Hides how long we have been running.
    offset: u32,
    /// The peer's stamp that we echo, and when it came.
    recent: u32,
    heard: Time,
}

impl Timestamps {
    pub fn new(offset: u32, now: Time) -> Self {
        Self { offset, recent: 0, heard: now }
    }

    pub fn option(&self, now: Time) -> TcpTimestampRepr {
        let [a, b, c, d, ..] = (now / MILLISECOND).to_le_bytes();
        TcpTimestampRepr::new(self.offset.wrapping_add(u32::from_le_bytes([a, b, c, d])), self.recent)
    }

    /// How much later than the last one a segment's stamp is.
    pub fn lead(&self, segment: &Segment) -> i32 {
        segment.timestamp.map_or(0, |it| it.tsval.wrapping_sub(self.recent).cast_signed())
    }

    pub fn is_old(&self, segment: &Segment, now: Time) -> bool {
        self.lead(segment) < 0 && now - self.heard < MEMORY
    }

    /// `None` if the segment has none.
    pub fn with(self, segment: &Segment, now: Time) -> Option<Self> {
        segment.timestamp.map(|it| Self { recent: it.tsval, heard: now, ..self })
    }
}
