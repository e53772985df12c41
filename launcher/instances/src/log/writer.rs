//! Adds to a log, an entry for each line, and drops its oldest file.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::entry::{self, LONGEST_LINE};
use super::{Bounds, FileName, Gap, MIN_SIZE, Stream, Version};
use crate::time::Moment;

const HEADER: usize = Version::Two.header_size();

/// The files of a log.
pub struct Folder {
    path: PathBuf,
    bounds: Bounds,
    number: u64,
}

/// The file that is being added to.
pub struct Current {
    pub file: File,
    length: u64,
    /// Of version 1's file with the same number.
    older_length: u64,
    most: u64,
}

pub trait Rotate {
    /// Returns a new, empty file, and drops the oldest.
    fn rotate(&mut self) -> io::Result<File>;
}

impl Folder {
    /// Makes the first file, if there is none.
    pub fn open(path: PathBuf, bounds: Bounds) -> io::Result<Self> {
        let number = FileName::all_in(&path).pop().map_or(1, |name| name.number);
        open_file(&path, number).map(|_| Self { path, bounds, number })
    }

    /// A writer goes on after whatever it holds.
    pub fn current(&self) -> io::Result<Current> {
        let older = FileName { number: self.number, version: Version::One }.within(&self.path);
        let (file, older_length) = (open_file(&self.path, self.number)?, older.metadata().map_or(0, |it| it.len()));
        Ok(Current { length: file.metadata()?.len(), file, older_length, most: self.bounds.size })
    }
}

impl Rotate for Folder {
    fn rotate(&mut self) -> io::Result<File> {
        let file = open_file(&self.path, self.number + 1)?;
        self.number += 1;
        // One that stays is tried again at the next turn.
        let old = FileName::all_in(&self.path).into_iter().filter(|it| it.number + self.bounds.files <= self.number);
        old.for_each(|name| _ = fs::remove_file(name.within(&self.path)));
        Ok(file)
    }
}

pub struct Writer<R> {
    pub files: R,
    current: Current,
    /// The entries to write next.
    batch: Vec<u8>,
    /// Where each of them ends.
    ends: Vec<usize>,
}

impl<R: Rotate> Writer<R> {
    pub fn new(current: Current, files: R) -> Self {
        Self { files, current, batch: Vec::new(), ends: Vec::new() }
    }

    /// After an error, the lines up to some point are in the log, and none of the others.
    pub fn append(&mut self, stream: Stream, bytes: &[u8]) -> io::Result<()> {
        let time = Moment::now();
        let most = usize::try_from(self.current.most.max(MIN_SIZE) / 4).unwrap_or(usize::MAX).min(LONGEST_LINE);
        for piece in bytes.split_inclusive(|byte| *byte == b'\n').flat_map(|line| line.chunks(most)) {
            self.add(Some(stream), time, piece)?;
        }
        self.flush()
    }

    pub fn mark(&mut self, gap: &Gap) -> io::Result<()> {
        self.add(None, gap.since, gap.cause.as_bytes()).and_then(|()| self.flush())
    }

    fn add(&mut self, stream: Option<Stream>, time: Moment, bytes: &[u8]) -> io::Result<()> {
        if self.current.older_length + self.current.length + (self.batch.len() + HEADER + bytes.len()) as u64
            > self.current.most
        {
            self.flush()?;
            self.current = Current { file: self.files.rotate()?, length: 0, older_length: 0, ..self.current };
        }
        let offset = self.current.length + self.batch.len() as u64;
        entry::encode(&mut self.batch, offset, stream, time, bytes);
        self.ends.push(self.batch.len());
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        let outcome = self.current.file.write_all_at(&self.batch, self.current.length);
        if outcome.is_ok() {
            self.current.length += self.batch.len() as u64;
        } else {
            // A follower may have read the entries that are whole, so they stay.
            let reached = rustix::fs::fstat(&self.current.file).map_or(0, |it| it.st_size.cast_unsigned());
            let ends = self.ends.iter().map(|end| self.current.length + *end as u64);
            self.current.length = ends.take_while(|end| *end <= reached).last().unwrap_or(self.current.length);
            _ = self.current.file.set_len(self.current.length);
        }
        self.batch.clear();
        self.ends.clear();
        outcome
    }
}

fn open_file(folder: &Path, number: u64) -> io::Result<File> {
    let path = FileName { number, version: Version::Two }.within(folder);
    File::options().write(true).create(true).truncate(false).mode(0o600).open(path)
}
