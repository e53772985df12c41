//! A directory in memory.

use alloc::collections::BTreeMap;
use alloc::rc::Rc;

use crate::fs::attributes::Kind;
use crate::fs::filesystem::{Ino, Listed};

type Entry = (Rc<[u8]>, Ino, Option<Kind>);

/// An entry keeps its position for life, and a new one gets a higher one, so a listing survives changes.
#[derive(Default)]
pub struct Directory {
    positions: BTreeMap<Rc<[u8]>, u64>,
    entries: BTreeMap<u64, Entry>,
    end: u64,
}

impl Directory {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn get(&self, name: &[u8]) -> Option<Ino> {
        Some(self.entries[self.positions.get(name)?].1)
    }

    pub fn set(&mut self, name: &[u8], ino: Ino, kind: Option<Kind>) {
        let name: Rc<[u8]> = name.into();
        let position = *self.positions.entry(name.clone()).or_insert(self.end);
        self.entries.insert(position, (name, ino, kind));
        self.end = self.end.max(position + 1);
    }

    pub fn remove(&mut self, name: &[u8]) {
        if let Some(position) = self.positions.remove(name) {
            self.entries.remove(&position);
        }
    }

    pub fn list(&self, position: u64, take: &mut dyn FnMut(Listed) -> bool) {
        for (position, &(ref name, ino, kind)) in self.entries.range(position..) {
            if !take(Listed { name, ino, kind, next: position + 1 }) {
                break;
            }
        }
    }
}
