//! Reads one file of a log, and finds the next entry after one that is damaged.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use super::entry::Header;
use super::{Entry, Gap, MAX_ENTRY, Version};
use crate::time::Moment;

const WINDOW: u64 = 4 * MAX_ENTRY as u64;
/// From 2017 to 2262. For want of a checksum, that tells an entry of version 1 from other bytes.
const LIKELY_TIMES: Range<u64> = 0x15 << 56..1 << 63;

pub struct Segment {
    file: File,
    version: Version,
    /// Of the next entry.
    offset: u64,
    /// The file's length, when it was last asked for.
    end: u64,
    /// The file's bytes from `window_start` on.
    window: Vec<u8>,
    window_start: u64,
    /// The damage at `offset` has been reported.
    has_warned: bool,
}

impl Segment {
    pub fn new(file: File, version: Version) -> Self {
        Self { file, version, offset: 0, end: 0, window: Vec::new(), window_start: 0, has_warned: false }
    }

    pub fn rewind(&mut self) {
        (self.offset, self.has_warned) = (0, false);
    }

    /// None at the end. Unless the file `is_complete`, an entry that is cut short there may be still on its way.
    pub fn next(&mut self, is_complete: bool) -> io::Result<Option<Entry>> {
        if let Some(entry) = self.take()? {
            return Ok(Some(entry));
        }
        (self.end, self.window) = (self.file.metadata()?.len(), Vec::new());
        if let Some(entry) = self.take()? {
            return Ok(Some(entry));
        }
        let damaged = Entry::Gap(Gap { since: Moment::default(), cause: "its file is damaged".into() });
        match self.find(self.offset + 1..self.end)? {
            Some(next) => {
                self.offset = next;
                if std::mem::take(&mut self.has_warned) { self.take() } else { Ok(Some(damaged)) }
            }
            None if self.offset >= self.end || self.has_warned => Ok(None),
            None if !is_complete && self.is_cut_short(self.offset)? => Ok(None),
            None => {
                self.has_warned = true;
                Ok(Some(damaged))
            }
        }
    }

    fn take(&mut self) -> io::Result<Option<Entry>> {
        let Some((entry, after)) = self.entry_at(self.offset)? else { return Ok(None) };
        // Without a checksum, a length that has grown shows only in the entries that it would swallow.
        if self.version == Version::One && !self.may_follow(after)? && self.find(self.offset + 1..after)?.is_some() {
            return Ok(None);
        }
        (self.offset, self.has_warned) = (after, false);
        Ok(Some(entry))
    }

    fn find(&mut self, offsets: Range<u64>) -> io::Result<Option<u64>> {
        for offset in offsets {
            let is_likely = self.version == Version::Two || self.is_likely(offset)?;
            if is_likely && self.entry_at(offset)?.is_some() {
                return Ok(Some(offset));
            }
        }
        Ok(None)
    }

    fn is_likely(&mut self, offset: u64) -> io::Result<bool> {
        Ok(self.header_at(offset)?.is_some_and(|header| LIKELY_TIMES.contains(&header.time.0)))
    }

    fn may_follow(&mut self, offset: u64) -> io::Result<bool> {
        Ok(offset == self.end || self.is_likely(offset)?)
    }

    fn is_cut_short(&mut self, offset: u64) -> io::Result<bool> {
        let length = self.header_at(offset)?.map_or(0, |header| header.length);
        Ok(offset + (self.version.header_size() + length) as u64 > self.end)
    }

    fn header_at(&mut self, offset: u64) -> io::Result<Option<Header>> {
        let version = self.version;
        Ok(self.bytes(offset, version.header_size())?.and_then(|bytes| Header::parse(version, bytes)))
    }

    /// With the offset that follows it.
    fn entry_at(&mut self, offset: u64) -> io::Result<Option<(Entry, u64)>> {
        let Some(header) = self.header_at(offset)? else { return Ok(None) };
        let start = self.version.header_size();
        let whole = self.bytes(offset, start + header.length)?;
        Ok(whole.and_then(|whole| Some((header.complete(offset, &whole[start..])?, offset + whole.len() as u64))))
    }

    /// None if the file ends before they do.
    fn bytes(&mut self, offset: u64, length: usize) -> io::Result<Option<&[u8]>> {
        let (after, fit) = (offset + length as u64, |it: u64| usize::try_from(it).map_err(io::Error::other));
        if after > self.end {
            return Ok(None);
        }
        if offset < self.window_start || after > self.window_start + self.window.len() as u64 {
            self.window.resize(fit((self.end - offset).min(WINDOW))?, 0);
            let count = self.file.read_at(&mut self.window, offset)?;
            self.window.truncate(count);
            self.window_start = offset;
        }
        Ok(self.window[fit(offset - self.window_start)?..].get(..length))
    }
}
