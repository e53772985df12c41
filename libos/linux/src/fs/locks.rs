//! A file's advisory locks. `flock`'s and `fcntl`'s don't see each other; POSIX and open-file locks do.

use alloc::vec::Vec;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// A POSIX lock's: a process id.
    Process(i32),
    /// An `F_OFD_SETLK` lock's: what identifies the open file.
    OpenFile(usize),
    /// A `flock` lock's: likewise.
    Flock(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileLock {
    pub owner: Owner,
    pub exclusive: bool,
    pub first: u64,
    pub last: u64,
}

impl FileLock {
    /// The `last` of a lock that reaches to any end that the file may get.
    pub const END: u64 = i64::MAX.cast_unsigned();

    pub fn whole(owner: Owner, exclusive: bool) -> Self {
        Self { owner, exclusive, first: 0, last: Self::END }
    }

    fn overlaps(&self, first: u64, last: u64) -> bool {
        self.first <= last && first <= self.last
    }

    fn is_of_family(&self, other: &Self) -> bool {
        matches!(self.owner, Owner::Flock(_)) == matches!(other.owner, Owner::Flock(_))
    }

    fn excludes(&self, other: &Self) -> bool {
        self.owner != other.owner
            && self.is_of_family(other)
            && (self.exclusive || other.exclusive)
            && self.overlaps(other.first, other.last)
    }
}

/// One owner's locks neither overlap nor, if they are of one kind, touch.
#[derive(Debug, Default)]
pub struct Locks(Vec<FileLock>);

impl Locks {
    pub fn all(&self) -> &[FileLock] {
        &self.0
    }

    /// The locks of `range`'s owner that reach into it.
    pub fn held(&self, range: &FileLock) -> Vec<FileLock> {
        let is_in = |held: &&FileLock| held.owner == range.owner && held.overlaps(range.first, range.last);
        self.0.iter().filter(is_in).copied().collect()
    }

    /// The parts of `range` that no lock of its family covers.
    pub fn gaps(&self, range: &FileLock) -> Vec<FileLock> {
        let mut gaps = Self(alloc::vec![*range]);
        let covering = self.0.iter().filter(|held| held.is_of_family(range));
        covering.for_each(|held| gaps.release(&FileLock { owner: range.owner, ..*held }));
        gaps.0
    }

    /// The first lock that is in the way of `wanted`.
    pub fn conflict(&self, wanted: &FileLock) -> Option<FileLock> {
        self.0.iter().filter(|held| held.excludes(wanted)).min_by_key(|held| held.first).copied()
    }

    /// Replaces whatever its owner held in its range, or returns the obstacle.
    pub fn take(&mut self, mut wanted: FileLock) -> Result<(), FileLock> {
        if let Some(conflict) = self.conflict(&wanted) {
            return Err(conflict);
        }
        self.release(&wanted);
        let (before, after) = (wanted.first.saturating_sub(1), wanted.last + 1);
        self.0.retain(|held| {
            let joins =
                held.owner == wanted.owner && held.exclusive == wanted.exclusive && held.overlaps(before, after);
            if joins {
                (wanted.first, wanted.last) = (wanted.first.min(held.first), wanted.last.max(held.last));
            }
            !joins
        });
        self.0.push(wanted);
        Ok(())
    }

    /// Drops whatever `range`'s owner holds in it.
    pub fn release(&mut self, range: &FileLock) {
        let mut remains = Vec::new();
        self.0.retain(|held| {
            let is_cut = held.owner == range.owner && held.overlaps(range.first, range.last);
            if is_cut && held.first < range.first {
                remains.push(FileLock { last: range.first - 1, ..*held });
            }
            if is_cut && held.last > range.last {
                remains.push(FileLock { first: range.last + 1, ..*held });
            }
            !is_cut
        });
        self.0.append(&mut remains);
    }
}
