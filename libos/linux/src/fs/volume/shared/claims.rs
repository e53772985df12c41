//! What a guest tells the others of a volume: which inodes it has in use, and its locks. Theirs may hold any bytes.

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::ops::RangeInclusive;

use libos_ext4::{Ino, ROOT};
use libos_launch::keeper::{LONGEST_NOTICE, RECORD_SIZE};

use crate::fs::Context;
use crate::fs::inode::Inode;
use crate::fs::locks::{FileLock, Owner};
use crate::fs::volume::number;
use crate::platform::convert::Integer;

/// Of each kind. A guest that has more claims everything of that kind.
const MOST_CLAIMS: usize = 5000;
const _: () = assert!(2 * MOST_CLAIMS * RECORD_SIZE <= LONGEST_NOTICE);
/// In place of a lock's inode.
const EVERY_FILE: Ino = 0;
/// A record is a word with an inode in its low half and these in its high half, and then the first and last of a range.
const IS_LOCK: u64 = 1 << 32;
const IS_FLOCK: u64 = 2 << 32;
const IS_EXCLUSIVE: u64 = 4 << 32;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Claims {
    pub inodes: Vec<RangeInclusive<Ino>>,
    locks: Vec<(Ino, FileLock)>,
}

fn is_flock(lock: &FileLock) -> bool {
    matches!(lock.owner, Owner::Flock(_))
}

fn meets((ino, lock): &(Ino, FileLock), file: Ino, range: &FileLock) -> bool {
    let overlaps = lock.first <= range.last && range.first <= lock.last;
    [file, EVERY_FILE].contains(ino) && is_flock(lock) == is_flock(range) && overlaps
}

impl Claims {
    pub fn everything() -> Self {
        let locks = [Owner::Process(0), Owner::Flock(0)].map(|owner| (EVERY_FILE, FileLock::whole(owner, true)));
        Self { inodes: alloc::vec![0..=Ino::MAX], locks: locks.into() }
    }

    pub fn of(in_use: &[Rc<Inode>], cx: &Context) -> Self {
        let numbers = in_use.iter().map(|inode| number(inode.ino));
        let mut it =
            Self { inodes: numbers.filter(|ino| *ino != ROOT).map(|ino| ino..=ino).collect(), locks: Vec::new() };
        in_use.iter().for_each(|inode| it.add_locks(inode, cx));
        it
    }

    fn add_locks(&mut self, inode: &Inode, cx: &Context) {
        self.locks.extend(inode.locks.read(cx).all().iter().map(|lock| (number(inode.ino), *lock)));
    }

    /// Its locks become those that it has now.
    pub fn restate(&mut self, inode: &Inode, cx: &Context) {
        self.locks.retain(|(ino, _)| *ino != number(inode.ino));
        self.add_locks(inode, cx);
    }

    /// False if it wasn't claimed.
    pub fn release(&mut self, ino: Ino) -> bool {
        self.inodes.iter().position(|it| *it == (ino..=ino)).map(|at| self.inodes.swap_remove(at)).is_some()
    }

    pub fn has_lock_in(&self, ino: Ino, range: &FileLock) -> bool {
        self.locks.iter().any(|held| meets(held, ino, range))
    }

    /// The first lock that is in the way of `wanted`.
    pub fn conflict(&self, ino: Ino, wanted: &FileLock) -> Option<FileLock> {
        let near = self.locks.iter().filter(|held| meets(held, ino, wanted)).map(|(_, lock)| *lock);
        near.filter(|held| held.exclusive || wanted.exclusive).min_by_key(|held| held.first)
    }

    pub fn encode(&self) -> impl Iterator<Item = u8> + use<> {
        let everything = Self::everything();
        let inodes = if self.inodes.len() > MOST_CLAIMS { &everything.inodes } else { &self.inodes };
        let locks = if self.locks.len() > MOST_CLAIMS { &everything.locks } else { &self.locks };
        let of_lock = |(ino, lock): &(Ino, FileLock)| {
            let flags = (u64::from(is_flock(lock)) * IS_FLOCK) | (u64::from(lock.exclusive) * IS_EXCLUSIVE);
            [u64::from(*ino) | IS_LOCK | flags, lock.first, lock.last]
        };
        let of_inodes = |it: &RangeInclusive<Ino>| [0, (*it.start()).into(), (*it.end()).into()];
        let records: Vec<_> = inodes.iter().map(of_inodes).chain(locks.iter().map(of_lock)).collect();
        records.into_iter().flatten().flat_map(u64::to_le_bytes)
    }

    pub fn decode(bytes: &[u8]) -> Self {
        let mut it = Self::default();
        for record in bytes.as_chunks::<8>().0.as_chunks::<3>().0 {
            let [head, first, last] = record.map(u64::from_le_bytes);
            if head & IS_LOCK == 0 {
                it.inodes.push(first.low_bits()..=last.low_bits());
            } else if first <= last && last <= FileLock::END {
                // As Linux shows a holder from outside the caller's namespace.
                let owner = if head & IS_FLOCK == 0 { Owner::Process(0) } else { Owner::Flock(0) };
                it.locks.push((head.low_bits(), FileLock { owner, exclusive: head & IS_EXCLUSIVE != 0, first, last }));
            }
        }
        it
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn any_notice_gives_valid_locks_that_are_passed_on_as_they_are(
            words in prop::collection::vec(prop_oneof![any::<u64>(), 0..9_u64, (0..8_u64).prop_map(|it| it << 32 | 5)], 0..64),
        ) {
            let claims = Claims::decode(&words.into_iter().flat_map(u64::to_le_bytes).collect::<Vec<_>>());
            prop_assert!(claims.locks.iter().all(|(_, it)| it.first <= it.last && it.last <= FileLock::END));
            prop_assert_eq!(Claims::decode(&claims.encode().collect::<Vec<_>>()), claims);
        }
    }

    #[test]
    fn too_many_claims_of_a_kind_become_one_on_everything() {
        let shared = FileLock::whole(Owner::Process(1), false);
        let many = Claims { inodes: alloc::vec![12..=12], locks: alloc::vec![(12, shared); MOST_CLAIMS + 1] };
        let seen = Claims::decode(&many.encode().collect::<Vec<_>>());
        assert_eq!((many.conflict(13, &shared), seen.conflict(13, &shared).is_some()), (None, true));
        assert_eq!(seen.inodes, many.inodes);
    }
}
