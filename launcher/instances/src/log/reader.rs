//! Gives a log's entries in order, across its files.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::PathBuf;

use super::segment::Segment;
use super::{Entry, FileName, Gap};
use crate::time::Moment;

enum Part {
    File(Segment),
    /// Stands for files that were dropped while a follower lagged.
    Missing,
}

pub struct Reader {
    folder: PathBuf,
    /// Open already, since the writer may remove them.
    parts: Vec<Part>,
    current: usize,
    last: Option<FileName>,
    /// Nobody is writing, so an entry that is cut short will stay so.
    pub is_complete: bool,
}

impl Reader {
    pub fn open(folder: PathBuf) -> io::Result<Self> {
        let mut reader = Self { folder, parts: Vec::new(), current: 0, last: None, is_complete: false };
        reader.catch_up().map(|_| reader)
    }

    /// Opens the files that are new, and lets go of those that are read. False if there are none.
    pub fn catch_up(&mut self) -> io::Result<bool> {
        self.parts.drain(..std::mem::take(&mut self.current));
        let before = self.last;
        for name in FileName::all_in(&self.folder).into_iter().filter(|name| Some(*name) > before) {
            let file = match File::open(name.within(&self.folder)) {
                Err(cause) if cause.kind() == ErrorKind::NotFound => continue,
                file => file?,
            };
            self.parts.extend(self.last.filter(|last| name.number - last.number > 1).map(|_| Part::Missing));
            self.parts.push(Part::File(Segment::new(file, name.version)));
            self.last = Some(name);
        }
        Ok(self.last != before)
    }

    /// Back to the first file that is open.
    pub fn rewind(&mut self) {
        self.current = 0;
        for part in &mut self.parts {
            if let Part::File(segment) = part {
                segment.rewind();
            }
        }
    }

    /// After a None, it gives those that have been written since.
    pub fn read(&mut self) -> io::Result<Option<Entry>> {
        loop {
            let is_last = self.current + 1 >= self.parts.len();
            match self.parts.get_mut(self.current) {
                None => return Ok(None),
                Some(Part::File(segment)) => match segment.next(self.is_complete || !is_last)? {
                    None if !is_last => self.current += 1,
                    entry => return Ok(entry),
                },
                Some(Part::Missing) => {
                    self.current += 1;
                    let cause = "its file was dropped before it could be read".into();
                    return Ok(Some(Entry::Gap(Gap { since: Moment::default(), cause })));
                }
            }
        }
    }
}
