//! An entry in a file: its kind in a byte, the time in 64 bits, a length in 16, a checksum in 32, and that many bytes.
//!
//! Numbers are little-endian. Version 1 has other kinds, a length in 32 bits, and no checksum.

use super::{Entry, Gap, MAX_ENTRY, Stream, Version};
use crate::time::Moment;

/// A longer line takes several entries.
pub const LONGEST_LINE: usize = 16 << 10;
/// The kinds are bytes that UTF-8 never has, so that a search for the next entry has few places to try.
const OUTPUT: u8 = 0xf5;
const ERRORS: u8 = 0xf6;
const GAP: u8 = 0xf7;

pub struct Header {
    /// None for a gap, whose bytes are its cause.
    stream: Option<Stream>,
    pub time: Moment,
    pub length: usize,
    checksum: Option<u32>,
}

impl Version {
    pub const fn header_size(self) -> usize {
        match self {
            Self::One => 13,
            Self::Two => 15,
        }
    }
}

impl Header {
    pub fn parse(version: Version, bytes: &[u8]) -> Option<Self> {
        let (&kind, rest) = bytes.split_first()?;
        let (time, rest) = rest.split_first_chunk()?;
        let stream = match (version, kind) {
            (Version::One, 1) | (Version::Two, OUTPUT) => Some(Stream::Output),
            (Version::One, 2) | (Version::Two, ERRORS) => Some(Stream::Errors),
            (Version::Two, GAP) => None,
            _ => return None,
        };
        let (length, longest, checksum) = match *rest {
            [a, b, c, d] => (u32::from_le_bytes([a, b, c, d]) as usize, MAX_ENTRY, None),
            [a, b, c, d, e, f] => {
                (u16::from_le_bytes([a, b]).into(), LONGEST_LINE, Some(u32::from_le_bytes([c, d, e, f])))
            }
            _ => return None,
        };
        (1..=longest).contains(&length).then(|| Self {
            stream,
            time: Moment(u64::from_le_bytes(*time)),
            length,
            checksum,
        })
    }

    /// None if the checksum is wrong.
    pub fn complete(&self, offset: u64, bytes: &[u8]) -> Option<Entry> {
        if self.checksum.is_some_and(|stored| stored != checksum(offset, &fields(self.stream, self.time, bytes), bytes))
        {
            return None;
        }
        Some(match self.stream {
            Some(stream) => Entry::Text { stream, time: self.time, bytes: bytes.into() },
            None => Entry::Gap(Gap { since: self.time, cause: String::from_utf8_lossy(bytes).into() }),
        })
    }
}

/// Adds an entry of version 2 that will stand at `offset` in its file. Without a stream, it is a gap.
pub fn encode(out: &mut Vec<u8>, offset: u64, stream: Option<Stream>, time: Moment, bytes: &[u8]) {
    let fields = fields(stream, time, bytes);
    out.extend(fields);
    out.extend(checksum(offset, &fields, bytes).to_le_bytes());
    out.extend(bytes);
}

fn fields(stream: Option<Stream>, time: Moment, bytes: &[u8]) -> [u8; 11] {
    let mut fields = [stream.map_or(GAP, |it| if it == Stream::Output { OUTPUT } else { ERRORS }); 11];
    fields[1..9].copy_from_slice(&time.0.to_le_bytes());
    fields[9..].copy_from_slice(&bytes.len().to_le_bytes()[..2]);
    fields
}

/// It covers the offset, so that a log which a guest has printed isn't taken for entries of this one.
fn checksum(offset: u64, fields: &[u8], bytes: &[u8]) -> u32 {
    let mut sum = crc32fast::Hasher::new();
    [&offset.to_le_bytes(), fields, bytes].into_iter().for_each(|part| sum.update(part));
    sum.finalize()
}
