//! Adds to a log, an entry for each line, and drops its oldest file.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::entry::{self, LONGEST_LINE};
use super::{Bounds, FileName, Gap, MIN_SIZE, Stream, Version};
use crate::time::Moment;

const HEADER: usize = Version::Two.header_size();

pub struct Writer {
    folder: PathBuf,
    bounds: Bounds,
    number: u64,
    file: File,
    length: u64,
    /// Of version 1's file with the same number.
    older_length: u64,
    /// The entries to write next.
    batch: Vec<u8>,
    /// Where each of them ends.
    ends: Vec<usize>,
}

impl Writer {
    /// Goes on after whatever the last file holds.
    pub fn open(folder: PathBuf, bounds: Bounds) -> io::Result<Self> {
        let number = FileName::all_in(&folder).pop().map_or(1, |name| name.number);
        let older = FileName { number, version: Version::One }.within(&folder);
        let (file, older_length) = (open_file(&folder, number)?, older.metadata().map_or(0, |it| it.len()));
        let length = file.metadata()?.len();
        Ok(Self { folder, bounds, number, file, length, older_length, batch: Vec::new(), ends: Vec::new() })
    }

    /// After an error, the lines up to some point are in the log, and none of the others.
    pub fn append(&mut self, stream: Stream, bytes: &[u8]) -> io::Result<()> {
        let time = Moment::now();
        let most = usize::try_from(self.bounds.size.max(MIN_SIZE) / 4).unwrap_or(usize::MAX).min(LONGEST_LINE);
        for piece in bytes.split_inclusive(|byte| *byte == b'\n').flat_map(|line| line.chunks(most)) {
            self.add(Some(stream), time, piece)?;
        }
        self.flush()
    }

    pub fn mark(&mut self, gap: &Gap) -> io::Result<()> {
        self.add(None, gap.since, gap.cause.as_bytes()).and_then(|()| self.flush())
    }

    fn add(&mut self, stream: Option<Stream>, time: Moment, bytes: &[u8]) -> io::Result<()> {
        if self.older_length + self.length + (self.batch.len() + HEADER + bytes.len()) as u64 > self.bounds.size {
            self.flush()?;
            self.rotate()?;
        }
        let offset = self.length + self.batch.len() as u64;
        entry::encode(&mut self.batch, offset, stream, time, bytes);
        self.ends.push(self.batch.len());
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        let outcome = self.file.write_all_at(&self.batch, self.length);
        if outcome.is_ok() {
            self.length += self.batch.len() as u64;
        } else {
            // A follower may have read the entries that are whole, so they stay.
            let reached = self.file.metadata().map_or(0, |it| it.len());
            let ends = self.ends.iter().map(|end| self.length + *end as u64);
            self.length = ends.take_while(|end| *end <= reached).last().unwrap_or(self.length);
            _ = self.file.set_len(self.length);
        }
        self.batch.clear();
        self.ends.clear();
        outcome
    }

    fn rotate(&mut self) -> io::Result<()> {
        self.file = open_file(&self.folder, self.number + 1)?;
        (self.number, self.length, self.older_length) = (self.number + 1, 0, 0);
        let mut old =
            FileName::all_in(&self.folder).into_iter().filter(|it| it.number + self.bounds.files <= self.number);
        old.try_for_each(|name| fs::remove_file(name.within(&self.folder)))
    }
}

fn open_file(folder: &Path, number: u64) -> io::Result<File> {
    let path = FileName { number, version: Version::Two }.within(folder);
    File::options().write(true).create(true).truncate(false).mode(0o600).open(path)
}
