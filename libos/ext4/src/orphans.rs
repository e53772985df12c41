//! Inodes without links that are still in use. On the disk each names the one before it, and the superblock the last.

use alloc::collections::BTreeMap;

use crate::Ino;

/// 0 stands for none.
#[derive(Clone, Copy)]
pub struct Neighbours {
    pub earlier: Ino,
    pub later: Ino,
}

#[derive(Default)]
pub struct Orphans {
    all: BTreeMap<Ino, Neighbours>,
    pub last: Ino,
}

impl Orphans {
    pub fn contains(&self, ino: Ino) -> bool {
        self.all.contains_key(&ino)
    }

    pub fn iter(&self) -> impl Iterator<Item = Ino> {
        self.all.keys().copied()
    }

    pub fn insert(&mut self, ino: Ino, place: Neighbours) {
        self.all.insert(ino, place);
        self.join(place.earlier, ino);
        self.join(ino, place.later);
    }

    pub fn remove(&mut self, ino: Ino) -> Option<Neighbours> {
        self.all.remove(&ino).inspect(|place| self.join(place.earlier, place.later))
    }

    fn join(&mut self, earlier: Ino, later: Ino) {
        self.all.entry(earlier).and_modify(|place| place.later = later);
        *self.all.get_mut(&later).map_or(&mut self.last, |place| &mut place.earlier) = earlier;
    }
}
