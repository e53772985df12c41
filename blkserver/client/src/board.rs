//! How the guests that have one volume find each other, and take turns. `docs/design-storage.md` has the design.
//!
//! Three files serve. Locks on the volume's own say who has it and whose turn it is. They belong to the open file that
//! the guest's storage server uses, so they last until its last write has ended. The board holds a version, and a notice
//! from each guest. The bell is a FIFO whose watchers wake whenever something is written to it.
//!
//! Each step can be repeated by another process that has the same open files.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};

use libos_launch::keeper::{LONGEST_NOTICE, RECORD_SIZE, Summary};
use rustix::fs::{CWD, FileType, Mode, OFlags, mknodat};
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::backing::DRAIN;
use crate::lock::{Holder, Range};

pub const MOST_GUESTS: u32 = 1024;
/// The longest that a keeper goes on asking for a turn without hearing from its guest again.
pub const ASKING_TIME: Duration = Duration::from_millis(50);
/// How long to wait for one who has the whole disk, as to fill it.
const GRACE: Duration = Duration::from_secs(1);
const SUFFIXES: [&str; 2] = [".board", ".bell"];
/// It ends with the version.
const MAGIC: u64 = u64::from_le_bytes(*b"S5NBORD1");
/// The header has the first slot, and each guest one of the others: its notice's length, and then the notice.
const SLOT_SIZE: u64 = LONGEST_NOTICE as u64 + 4096;
/// The length of a notice for which the host had no room.
const LOST: u32 = u32::MAX;

/// On the volume's file, past every disk's lock. Readers share it.
const TURN: Range = Range { start: 1 << 41, length: 1, shared: false };
/// On the board, while it is read or written.
const EDITING: Range = Range { start: 0, length: 1, shared: false };
/// On the board, by whoever is to have the next turn. It keeps the last from taking another first.
const NEXT: Range = Range { start: 2, length: 1, shared: false };

/// A guest's place at a board.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Seat {
    /// From 1.
    slot: u32,
    read_only: bool,
}

#[derive(Debug)]
pub struct Board {
    pub volume: File,
    board: File,
    pub bell: File,
    pub seat: Seat,
}

#[derive(Clone, Copy, Default)]
struct Header {
    version: u64,
    /// The slot of the writer whose turn has begun and not ended, or 0.
    writer: u64,
    /// The last that has been used.
    last_slot: u64,
}

/// What an attempt to take a turn has come to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attempt {
    Taken,
    /// Whoever has the volume must be told, with the bell.
    Next,
    Queued,
}

/// The board and the bell of a volume. They lie beside its file, whatever link leads there.
fn paths(volume: &Path) -> io::Result<[PathBuf; 2]> {
    let volume = fs::canonicalize(volume)?;
    let name = volume.file_name().unwrap_or_default();
    Ok(SUFFIXES.map(|suffix| volume.with_file_name(OsString::from_iter([".".as_ref(), name, suffix.as_ref()]))))
}

/// For a volume that no guest has, before its file is removed.
pub fn remove(volume: &Path) {
    paths(volume).into_iter().flatten().for_each(|path| _ = fs::remove_file(path));
}

/// Runs `work`, and for a moment longer keeps every guest from having a turn on these volumes. So a guest that `work`
/// stops holds up no other. If a guest keeps its turn for all of `patience`, `work` runs anyway.
pub fn between_turns<T>(volumes: &[PathBuf], patience: Duration, work: impl FnOnce() -> T) -> T {
    let (began, mut volumes) = (Instant::now(), volumes.to_vec());
    // So that two callers don't wait for each other.
    volumes.sort();
    volumes.dedup();
    let boards: Vec<_> = volumes.iter().filter_map(|path| Board::open(path, false, OFlags::empty()).ok()).collect();
    for board in &boards {
        while !matches!(board.try_lock_turn(), Ok(Attempt::Taken) | Err(_)) && began.elapsed() < patience {
            board.ring();
            sleep(Duration::from_millis(2));
        }
    }
    let outcome = work();
    if !boards.is_empty() {
        sleep(3 * ASKING_TIME);
    }
    outcome
}

impl Board {
    fn open(path: &Path, read_only: bool, making: OFlags) -> io::Result<Self> {
        let ([board, bell], mode) = (paths(path)?, Mode::RUSR | Mode::WUSR);
        let open = |path: &Path, flags| rustix::fs::open(path, flags | OFlags::CLOEXEC, mode).map(File::from);
        if !fs::metadata(path)?.is_file() {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let volume = open(path, if read_only { OFlags::RDONLY } else { OFlags::RDWR })?;
        let board = open(&board, OFlags::RDWR | OFlags::NOFOLLOW | making)?;
        if !making.is_empty() {
            // Opening it shows whether it is there.
            _ = mknodat(CWD, &bell, FileType::Fifo, mode, 0);
        }
        let bell = open(&bell, OFlags::RDWR | OFlags::NOFOLLOW | OFlags::NONBLOCK)?;
        if !bell.metadata()?.file_type().is_fifo() {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        Ok(Self { volume, board, bell, seat: Seat { slot: 0, read_only } })
    }

    /// Makes this process one of the volume's guests. `None` if there can be no board, as in a folder that is read-only
    /// or full. The caller may still be able to take the whole disk.
    pub(crate) fn join(path: &Path, read_only: bool) -> Result<Option<Self>, Error> {
        let Ok(mut it) = Self::open(path, read_only, OFlags::CREATE) else { return Ok(None) };
        let began = Instant::now();
        it.seat.slot = loop {
            match it.editing(|| it.find_slot()) {
                Ok(Ok(slot)) => break slot,
                Ok(Err(Some(holder))) if began.elapsed() < if holder.has_ended() { DRAIN } else { GRACE } => {
                    sleep(Duration::from_millis(1));
                }
                Ok(Err(Some(holder))) => return Err(Error::InUse { path: path.into(), holder }),
                Ok(Err(None)) => return Err(Error::TooManyGuests(path.into())),
                Err(_) => return Ok(None),
            }
        };
        Ok(Some(it))
    }

    /// The inner error is whoever is in the way, or none if every slot is taken.
    fn find_slot(&self) -> io::Result<Result<u32, Option<Holder>>> {
        let mut header = match (Range::disk(false).holder(&self.volume)?, self.header()) {
            (Some(_), Ok(header)) => header,
            // It is at another board.
            (Some(holder), Err(_)) if holder.takes_turns => return Ok(Err(Some(holder))),
            _ => Header::default(),
        };
        for slot in 1..=MOST_GUESTS {
            let lock = Range::guest(slot, self.seat.read_only);
            while !self.is_anothers(slot)? {
                if lock.try_lock(&self.volume)? {
                    header.last_slot = header.last_slot.max(slot.into());
                    // Otherwise the turn of the slot's last guest, which has died in it, would pass for this one's.
                    if header.writer == u64::from(slot) {
                        (header.version, header.writer) = (header.version.wrapping_add(1), 0);
                    }
                    return self.set_length(slot, 0).and_then(|()| self.set_header(header)).map(|()| Ok(slot));
                } else if let Some(holder) = lock.holder(&self.volume)? {
                    return Ok(Err(Some(holder)));
                }
            }
        }
        Ok(Err(None))
    }

    pub fn as_fds(&self) -> [BorrowedFd<'_>; 3] {
        [&self.volume, &self.board, &self.bell].map(AsFd::as_fd)
    }

    pub fn from_fds(seat: Seat, descriptors: [OwnedFd; 3]) -> Self {
        let [volume, board, bell] = descriptors.map(File::from);
        Self { volume, board, bell, seat }
    }

    fn is_anothers(&self, slot: u32) -> io::Result<bool> {
        Ok(Range::slot(slot).holder(&self.volume)?.is_some_and(|it| it.takes_turns))
    }

    fn editing<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        EDITING.lock(&self.board)?;
        let outcome = work();
        EDITING.unlock(&self.board).and(outcome)
    }

    fn header(&self) -> io::Result<Header> {
        let mut words = [[0; 8]; 4];
        self.board.read_exact_at(words.as_flattened_mut(), 0)?;
        let [MAGIC, version, writer, last_slot] = words.map(u64::from_le_bytes) else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        Ok(Header { version, writer, last_slot })
    }

    fn set_header(&self, Header { version, writer, last_slot }: Header) -> io::Result<()> {
        self.board.write_all_at([MAGIC, version, writer, last_slot].map(u64::to_le_bytes).as_flattened(), 0)
    }

    fn set_length(&self, slot: u32, length: u32) -> io::Result<()> {
        self.board.write_all_at(&length.to_le_bytes(), u64::from(slot) * SLOT_SIZE)
    }

    /// The bell keeps a byte, since a watcher that comes late looks whether there is one.
    pub fn ring(&self) {
        _ = (&self.bell).read(&mut [0; 64]);
        _ = (&self.bell).write(&[1]);
    }

    fn try_lock_turn(&self) -> io::Result<Attempt> {
        if !NEXT.try_lock(&self.board)? {
            return Ok(Attempt::Queued);
        }
        let turn = Range { shared: self.seat.read_only, ..TURN };
        Ok(if turn.try_lock(&self.volume)? { Attempt::Taken } else { Attempt::Next })
    }

    /// Whatever comes of it, the caller must [`stop_asking`](Self::stop_asking) in the end.
    pub fn try_take(&self) -> io::Result<Attempt> {
        let attempt = self.try_lock_turn()?;
        if attempt == Attempt::Taken {
            self.editing(|| {
                let header = self.header()?;
                // A writer that has died may have changed anything.
                let version = header.version.wrapping_add((header.writer != 0).into());
                let writer = if self.seat.read_only { 0 } else { self.seat.slot.into() };
                self.set_header(Header { version, writer, ..header })
            })?;
        }
        Ok(attempt)
    }

    pub fn stop_asking(&self) -> io::Result<()> {
        NEXT.unlock(&self.board)
    }

    /// Whether another waits for a turn.
    pub fn has_rival(&self) -> io::Result<bool> {
        Ok(NEXT.holder(&self.board)?.is_some())
    }

    pub fn give(&self, has_changed: bool) -> io::Result<()> {
        let noted = self.editing(|| match self.header()? {
            header if header.writer != u64::from(self.seat.slot) => Ok(()),
            header => self.set_header(Header {
                version: header.version.wrapping_add(has_changed.into()),
                writer: 0,
                ..header
            }),
        });
        TURN.unlock(&self.volume)?;
        self.ring();
        noted
    }

    pub fn post(&self, notice: &[u8]) -> io::Result<()> {
        let is_valid = notice.len() <= LONGEST_NOTICE && notice.len().is_multiple_of(RECORD_SIZE);
        let length = u32::try_from(notice.len()).ok().filter(|_| is_valid).ok_or(io::ErrorKind::InvalidInput)?;
        self.editing(|| {
            let written = self.board.write_all_at(notice, u64::from(self.seat.slot) * SLOT_SIZE + 4);
            self.set_length(self.seat.slot, written.map_or(LOST, |()| length))
        })
    }

    /// Fills the start of `room` with the notices of the other guests, if they all fit.
    pub fn look(&self, mut room: &mut [u8]) -> io::Result<Summary> {
        self.editing(|| {
            let header = self.header()?;
            let mut summary = Summary { version: header.version, ..Summary::default() };
            for slot in (1..=MOST_GUESTS).take_while(|slot| u64::from(*slot) <= header.last_slot) {
                if self.is_anothers(slot)? {
                    let (mut length, at) = ([0; 4], u64::from(slot) * SLOT_SIZE);
                    self.board.read_exact_at(&mut length, at)?;
                    let length = u32::from_le_bytes(length);
                    (summary.others, summary.length) = (summary.others + 1, summary.length + u64::from(length));
                    room.split_off_mut(..length as usize).map_or(Ok(()), |it| self.board.read_exact_at(it, at + 4))?;
                }
            }
            Ok(summary)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backing::Backing;

    fn volume() -> (tempfile::TempDir, PathBuf) {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("data.ext4");
        fs::write(&path, [0; 4096]).unwrap();
        (folder, path)
    }

    fn join(path: &Path, read_only: bool) -> Board {
        Board::join(path, read_only).unwrap().unwrap()
    }

    fn take(board: &Board) -> u64 {
        assert_eq!(board.try_take().unwrap(), Attempt::Taken);
        board.stop_asking().unwrap();
        board.look(&mut []).unwrap().version
    }

    #[test]
    fn readers_share_a_turn_and_a_writer_that_waits_is_next() {
        let (_folder, path) = volume();
        let [first, second, writer] = [true, true, false].map(|read_only| join(&path, read_only));
        assert_eq!((take(&first), take(&second), first.has_rival().unwrap()), (0, 0, false));
        assert_eq!(writer.try_take().unwrap(), Attempt::Next);
        assert!(first.has_rival().unwrap());
        first.give(false).unwrap();
        assert_eq!([&first, &writer].map(|it| it.try_take().unwrap()), [Attempt::Queued, Attempt::Next]);
        second.give(false).unwrap();
        assert_eq!(take(&writer), 0);
        assert_eq!(first.try_take().unwrap(), Attempt::Next);
    }

    #[test]
    fn the_version_counts_changes_and_dead_writers_and_nothing_that_a_reader_says() {
        let (_folder, path) = volume();
        let [reader, writer] = [true, false].map(|read_only| join(&path, read_only));
        for (board, has_changed, found) in [(&writer, false, 0), (&reader, true, 0), (&writer, true, 0)] {
            assert_eq!(take(board), found);
            // As by a keeper that takes the place of one that was killed.
            (0..2).for_each(|_| board.give(has_changed).unwrap());
        }
        assert_eq!(take(&writer), 1);
        drop(writer);
        assert_eq!(take(&reader), 2);
    }

    #[test]
    fn a_dead_writers_turn_counts_though_the_next_guest_in_its_slot_gives_up_asking() {
        let (_folder, path) = volume();
        let [dying, survivor] = [(); 2].map(|()| join(&path, false));
        assert_eq!(take(&dying), 0);
        drop(dying);
        join(&path, false).give(false).unwrap();
        assert_eq!(take(&survivor), 1);
    }

    #[test]
    fn a_notice_is_whole_records_and_ends_with_its_guest() {
        let (_folder, path) = volume();
        let [first, second] = [(); 2].map(|()| join(&path, false));
        second.post(&[7; RECORD_SIZE]).unwrap();
        for length in [RECORD_SIZE + 1, LONGEST_NOTICE + RECORD_SIZE] {
            assert!(second.post(&vec![1; length]).is_err());
        }
        let mut room = [0; RECORD_SIZE];
        assert_eq!(first.look(&mut room).unwrap(), Summary { version: 0, others: 1, length: RECORD_SIZE as u64 });
        assert_eq!((room, second.look(&mut []).unwrap().length), ([7; RECORD_SIZE], 0));
        drop(second);
        assert_eq!(first.look(&mut room).unwrap(), Summary::default());
        let _third = join(&path, false);
        assert_eq!(first.look(&mut room).unwrap(), Summary { others: 1, ..Summary::default() });
    }

    #[test]
    fn guests_that_take_turns_never_meet_one_that_does_not() {
        let (_folder, path) = volume();
        for (joins_read_only, opens_read_only) in [(false, false), (false, true), (true, false)] {
            let joined = join(&path, joins_read_only);
            let refusal = Backing::open(&path, opens_read_only, false).unwrap_err().to_string();
            assert!(refusal.contains("another device of this guest"), "{refusal}");
            drop(joined);
            let _whole = Backing::open(&path, opens_read_only, false).unwrap();
            assert!(matches!(Board::join(&path, joins_read_only), Err(Error::InUse { .. })));
        }
        let _joined = join(&path, false);
        remove(&path);
        assert!(matches!(Board::join(&path, false), Err(Error::InUse { .. })));
    }
}
