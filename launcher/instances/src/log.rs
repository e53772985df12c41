//! An instance's output, in the files `log.1`, `log.2` and so on, of which only the last few are kept.
//!
//! A file is a row of entries: the stream's number in a byte, the time in 64 bits, a length in 32, and that many bytes.
//! Numbers are little-endian.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::time::Moment;

const HEADER: usize = 13;
pub const MAX_ENTRY: usize = 64 << 10;
pub const MIN_SIZE: u64 = 1 << 10;
pub const MAX_FILES: u64 = 100;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Bounds {
    /// Of each file, in bytes.
    pub size: u64,
    pub files: u64,
}

impl Default for Bounds {
    fn default() -> Self {
        Self { size: 10 << 20, files: 3 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stream {
    Output = 1,
    Errors = 2,
}

pub struct Entry {
    pub stream: Stream,
    pub time: Moment,
    pub bytes: Vec<u8>,
}

fn path(folder: &Path, number: u64) -> PathBuf {
    folder.join(format!("log.{number}"))
}

fn numbers(folder: &Path) -> Vec<u64> {
    let number = |entry: fs::DirEntry| entry.file_name().to_str()?.strip_prefix("log.")?.parse().ok();
    let mut numbers: Vec<_> = fs::read_dir(folder).into_iter().flatten().flatten().filter_map(number).collect();
    numbers.sort_unstable();
    numbers
}

/// One file, read up to `offset`.
struct Segment {
    file: BufReader<File>,
    offset: u64,
}

impl Segment {
    fn open(path: PathBuf) -> Option<Self> {
        Some(Self { file: BufReader::new(File::open(path).ok()?), offset: 0 })
    }

    /// None at the end, and at an entry that is unfinished or damaged.
    fn next(&mut self) -> Option<Entry> {
        let entry = self.read();
        match &entry {
            Some(entry) => self.offset += (HEADER + entry.bytes.len()) as u64,
            None => _ = self.file.seek(SeekFrom::Start(self.offset)),
        }
        entry
    }

    fn read(&mut self) -> Option<Entry> {
        let mut header = [0; HEADER];
        self.file.read_exact(&mut header).ok()?;
        let [stream, time @ .., l0, l1, l2, l3] = header;
        let stream = [Stream::Output, Stream::Errors].into_iter().find(|known| *known as u8 == stream)?;
        let length = Some(u32::from_le_bytes([l0, l1, l2, l3]) as usize).filter(|length| *length <= MAX_ENTRY)?;
        let mut bytes = vec![0; length];
        self.file.read_exact(&mut bytes).ok()?;
        Some(Entry { stream, time: Moment(u64::from_le_bytes(time)), bytes })
    }
}

pub struct Writer {
    folder: PathBuf,
    bounds: Bounds,
    number: u64,
    file: File,
    length: u64,
}

impl Writer {
    /// Goes on after the last whole entry.
    pub fn open(folder: PathBuf, bounds: Bounds) -> io::Result<Self> {
        let number = numbers(&folder).pop().unwrap_or(1);
        let length = Segment::open(path(&folder, number)).map_or(0, |mut segment| {
            while segment.next().is_some() {}
            segment.offset
        });
        let file = Self::open_file(&folder, number)?;
        file.set_len(length)?;
        Ok(Self { folder, bounds, number, file, length })
    }

    fn open_file(folder: &Path, number: u64) -> io::Result<File> {
        File::options().write(true).create(true).truncate(false).mode(0o600).open(path(folder, number))
    }

    pub fn append(&mut self, stream: Stream, bytes: &[u8]) -> io::Result<()> {
        let time = Moment::now().0.to_le_bytes();
        let most = usize::try_from(self.bounds.size.max(MIN_SIZE) / 4).map_or(MAX_ENTRY, |most| most.min(MAX_ENTRY));
        for piece in bytes.chunks(most) {
            let length = u32::try_from(piece.len()).map_err(io::Error::other)?;
            let entry = [&[stream as u8], &time[..], &length.to_le_bytes(), piece].concat();
            if self.length + entry.len() as u64 > self.bounds.size {
                self.rotate()?;
            }
            self.file.write_all_at(&entry, self.length).inspect_err(|_| _ = self.file.set_len(self.length))?;
            self.length += entry.len() as u64;
        }
        Ok(())
    }

    fn rotate(&mut self) -> io::Result<()> {
        self.file = Self::open_file(&self.folder, self.number + 1)?;
        (self.number, self.length) = (self.number + 1, 0);
        let mut old = numbers(&self.folder).into_iter().filter(|number| number + self.bounds.files <= self.number);
        old.try_for_each(|number| fs::remove_file(path(&self.folder, number)))
    }
}

/// Gives the entries in order. After a None, it gives those that have been written since.
pub struct Reader {
    folder: PathBuf,
    /// Open already, since the writer may remove them.
    segments: Vec<Segment>,
    current: usize,
    last_number: u64,
}

impl Reader {
    pub fn open(folder: PathBuf) -> Self {
        let mut reader = Self { folder, segments: Vec::new(), current: 0, last_number: 0 };
        reader.catch_up();
        reader
    }

    /// Opens the files that are new, and lets go of those that are read. False if there are none.
    pub fn catch_up(&mut self) -> bool {
        self.segments.drain(..std::mem::take(&mut self.current));
        let before = self.last_number;
        for number in numbers(&self.folder).into_iter().filter(|number| *number > before) {
            self.segments.extend(Segment::open(path(&self.folder, number)));
            self.last_number = number;
        }
        self.last_number != before
    }

    /// Back to the first file that is open.
    pub fn rewind(&mut self) {
        self.current = 0;
        for segment in &mut self.segments {
            segment.offset = 0;
            _ = segment.file.rewind();
        }
    }
}

impl Iterator for Reader {
    type Item = Entry;

    fn next(&mut self) -> Option<Entry> {
        loop {
            let entry = self.segments.get_mut(self.current)?.next();
            if entry.is_some() || self.current + 1 == self.segments.len() {
                return entry;
            }
            self.current += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const SMALL: Bounds = Bounds { size: MIN_SIZE, files: 8 };

    fn rest(reader: &mut Reader) -> Vec<u8> {
        reader.flat_map(|entry| entry.bytes).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 32, ..ProptestConfig::default() })]
        #[test]
        fn a_follower_sees_all_and_the_files_keep_the_end(
            writes in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..2000), 1..20),
        ) {
            let folder = tempfile::tempdir().unwrap();
            let mut writer = Writer::open(folder.path().into(), SMALL).unwrap();
            let mut follower = Reader::open(folder.path().into());
            for bytes in &writes {
                writer.append(Stream::Output, bytes).unwrap();
                follower.catch_up();
                prop_assert_eq!(&rest(&mut follower), bytes);
            }
            let sizes = fs::read_dir(&folder).unwrap().map(|file| file.unwrap().metadata().unwrap().len());
            prop_assert!(sizes.sum::<u64>() <= SMALL.size * SMALL.files);
            let (all, kept) = (writes.concat(), rest(&mut Reader::open(folder.path().into())));
            prop_assert!(all.ends_with(&kept) && kept.len() >= all.len().min(4000));
        }
    }

    #[test]
    fn an_entry_that_was_cut_short_hides_none_that_come_later() {
        for cut in 1..HEADER as u64 + 4 {
            let folder = tempfile::tempdir().unwrap();
            let mut writer = Writer::open(folder.path().into(), SMALL).unwrap();
            writer.append(Stream::Output, b"whole ").unwrap();
            writer.append(Stream::Output, b"torn").unwrap();
            writer.file.set_len(writer.length - cut).unwrap();
            Writer::open(folder.path().into(), SMALL).unwrap().append(Stream::Errors, b"later").unwrap();
            assert_eq!(rest(&mut Reader::open(folder.path().into())), b"whole later");
        }
    }
}
