//! What a server leaves for the one that replaces it: which descriptor is which file, and how far its last call got.
//!
//! It lies in memory that they share. A server may be killed between any two stores, so each leaves it usable.

use std::io;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64};

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

/// A server's descriptors are numbered below this.
pub const MOST_DESCRIPTORS: usize = 1 << 20;

/// A node, as the journal has it.
#[derive(Clone, Copy)]
pub struct Saved {
    pub share: u32,
    pub number: u64,
    pub identity: (u64, u64),
    pub references: u64,
    pub is_watched: bool,
    /// The node's own descriptor.
    pub file: RawFd,
    /// Those that it has been opened as, or -1.
    pub opened: [RawFd; 4],
}

/// An `Option<[u64; N]>` that is set or cleared by one store.
struct Note<const N: usize> {
    is_set: AtomicBool,
    words: [AtomicU64; N],
}

impl<const N: usize> Note<N> {
    fn get(&self) -> Option<[u64; N]> {
        self.is_set.load(Relaxed).then(|| self.words.each_ref().map(|word| word.load(Relaxed)))
    }

    /// If it is set already, any mixture of its words and these must be valid.
    fn set(&self, words: [u64; N]) {
        self.words.iter().zip(words).for_each(|(place, word)| place.store(word, Release));
        self.is_set.store(true, Release);
    }

    fn clear(&self) {
        self.is_set.store(false, Release);
    }
}

struct Record {
    /// Its share, number, device, inode and references.
    node: Note<5>,
    is_watched: AtomicBool,
    opened: [AtomicI32; 4],
}

pub struct Journal {
    /// The sequence number of the last call that was begun. Only syncs are left pending behind it.
    call: AtomicU64,
    is_unfinished: AtomicBool,
    /// What that call found before it acted; see [`crate::replay`].
    found: Note<2>,
    /// The share and number of the node whose references it changed, and how many there had been.
    references: Note<3>,
    highest: AtomicI32,
    /// By the node's own descriptor.
    records: [Record; MOST_DESCRIPTORS],
}

/// Where a call stands, by its sequence number.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Attempt {
    First,
    /// A server was killed after it began the call, and before it had answered.
    Again,
    /// A sync that was under way.
    Overtaken,
}

impl Journal {
    /// It costs memory only as far as descriptors are used.
    pub fn new() -> io::Result<&'static Self> {
        let (access, how) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::NORESERVE);
        // SAFETY: the kernel chooses the address, it stays mapped, and zeroes are an empty journal.
        Ok(unsafe { &*mmap_anonymous(std::ptr::null_mut(), size_of::<Self>(), access, how)?.cast() })
    }

    pub fn is_empty(&self) -> bool {
        self.highest.load(Relaxed) == 0
    }

    pub fn begin(&self, sequence: u64) -> Attempt {
        let attempt = match sequence.cmp(&self.call.load(Relaxed)) {
            std::cmp::Ordering::Less => return Attempt::Overtaken,
            std::cmp::Ordering::Equal => Attempt::Again,
            std::cmp::Ordering::Greater => {
                self.found.clear();
                self.references.clear();
                self.call.store(sequence, Release);
                Attempt::First
            }
        };
        self.is_unfinished.store(true, Release);
        attempt
    }

    pub fn finish(&self) {
        self.is_unfinished.store(false, Release);
    }

    pub fn is_unfinished(&self) -> bool {
        self.is_unfinished.load(Relaxed)
    }

    /// `None` if the call had not looked yet, and so has not acted.
    pub fn found(&self) -> Option<Option<u64>> {
        self.found.get().map(|[is_some, found]| (is_some != 0).then_some(found))
    }

    pub fn note_found(&self, look: impl FnOnce() -> Option<u64>) {
        self.found.clear();
        let found = look();
        self.found.set([found.is_some().into(), found.unwrap_or_default()]);
    }

    /// A share, a node, and the references that it had before the last call.
    pub fn earlier_references(&self) -> Option<(u32, u64, u64)> {
        let [share, number, references] = self.references.get()?;
        Some((u32::try_from(share).ok()?, number, references))
    }

    pub fn save(&self, node: Saved) {
        let Some(record) = self.record(node.file) else { return };
        let Saved { number, identity: (device, inode), references, .. } = node;
        let (share, earlier) = (node.share.into(), record.node.get().map_or(0, |[.., references]| references));
        self.cover(node.opened.into_iter().fold(node.file, RawFd::max));
        if earlier != references && self.references.get().is_none_or(|[a, b, _]| [a, b] != [share, number]) {
            self.references.clear();
            self.references.set([share, number, earlier]);
        }
        record.opened.iter().zip(node.opened).for_each(|(place, descriptor)| place.store(descriptor, Release));
        record.is_watched.store(node.is_watched, Release);
        record.node.set([share, number, device, inode, references]);
    }

    pub fn forget(&self, file: RawFd) {
        self.record(file).inspect(|record| record.node.clear());
    }

    /// Has [`Self::descriptors`] include this one.
    pub fn cover(&self, descriptor: RawFd) {
        self.highest.store(self.highest.load(Relaxed).max(descriptor), Release);
    }

    /// All that may be open. Linux gives out the lowest free number, and one call opens only a few that are not saved.
    pub fn descriptors(&self) -> impl Iterator<Item = RawFd> + use<> {
        (0..self.highest.load(Relaxed).saturating_add(16)).take(MOST_DESCRIPTORS)
    }

    pub fn saved(&self, file: RawFd) -> Option<Saved> {
        let record = self.record(file)?;
        let [share, number, device, inode, references] = record.node.get()?;
        let (share, is_watched) = (u32::try_from(share).ok()?, record.is_watched.load(Relaxed));
        let opened = record.opened.each_ref().map(|descriptor| descriptor.load(Relaxed));
        Some(Saved { share, number, identity: (device, inode), references, is_watched, file, opened })
    }

    fn record(&self, file: RawFd) -> Option<&Record> {
        self.records.get(usize::try_from(file).ok()?)
    }
}
