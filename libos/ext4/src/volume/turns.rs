//! Lends the disk to other guests, and takes it back. The caller sees to it that only one can change it at a time.

use alloc::vec::Vec;
use core::ops::RangeInclusive;

use super::{State, Volume};
use crate::cache::Cache;
use crate::disk::Disk;
use crate::queue::Ticket;
use crate::unsaved::Unsaved;
use crate::{Error, Ino, Result};

impl State {
    /// A flush follows every write before the disk is lent.
    fn last_change(&mut self) -> Ticket {
        let queue = &self.cache().queue;
        queue.last_flush.max(queue.last_discard)
    }
}

impl Volume {
    /// Says which inodes other guests have in use. Neither this one nor its flusher frees those.
    pub fn keep(&self, inodes: impl IntoIterator<Item = RangeInclusive<Ino>>) {
        let listed = |it: RangeInclusive<Ino>| {
            let entry = self.table.add_at_once(Unsaved::Kept { first: *it.start(), last: *it.end() }.encode());
            (it, entry)
        };
        let mut ranges: Vec<_> = inodes.into_iter().filter(|it| !it.is_empty()).collect();
        ranges.sort_unstable_by_key(|it| *it.start());
        ranges.dedup_by(|next, before| {
            let touches = *next.start() <= before.end().saturating_add(1);
            if touches {
                *before = *before.start()..=*before.end().max(next.end());
            }
            touches
        });
        let kept: Vec<_> = ranges.into_iter().map(listed).collect();
        self.kept.replace(kept);
    }

    pub(super) fn is_kept(&self, ino: Ino) -> bool {
        let kept = self.kept.borrow();
        kept.get(kept.partition_point(|(inodes, _)| *inodes.end() < ino)).is_some_and(|(it, _)| it.contains(&ino))
    }

    /// Leaves the disk clean and idle, and says whether it has changed since it was last taken. Deleted files that are
    /// `in_use`, which is in order, stay.
    ///
    /// Even after a failure, neither this guest nor its flusher writes to the disk until [`Self::resume`].
    pub fn suspend(&self, in_use: &[Ino]) -> Result<bool> {
        let is_read_only = self.state.borrow().write_error == Some(Error::ReadOnly);
        let closed = if is_read_only { Ok(()) } else { self.free_orphans(in_use).and_then(|()| self.close()) };
        self.state.borrow_mut().cache().queue.failed |= closed.is_err();
        self.wait_until(|state| !state.cache().queue.is_busy());
        self.table.set_hidden(true);
        closed.map(|()| self.state.borrow_mut().last_change() != self.change_before_turn.get())
    }

    /// Goes on after [`Self::suspend`] has succeeded, or a read-only mount. If another `has_changed` the disk, all that
    /// is cached is dropped. It frees no deleted file.
    pub fn resume(&self, has_changed: bool, read_only: bool) -> Result<()> {
        if has_changed {
            let cache = {
                let mut state = self.state.borrow_mut();
                let limit = state.cache().limit();
                Cache::new(state.cache().queue.successor(), limit)
            };
            let reopened = Disk::open(cache).and_then(|disk| Self::on(disk, true));
            let reopened = self.state.borrow_mut().fail_on_damage(reopened)?;
            self.state.swap(&reopened.state);
            // Their records stay in the table for good.
            self.state.borrow_mut().writers = core::mem::take(&mut reopened.state.borrow_mut().writers);
        }
        self.change_before_turn.set(self.state.borrow_mut().last_change());
        if read_only {
            return Ok(());
        }
        {
            let state = &mut *self.state.borrow_mut();
            state.mounted = Some(self.table.add(Unsaved::Mounted.encode()));
            state.write_error = None;
            state.cache().publish();
        }
        self.table.set_hidden(false);
        let opened = if has_changed { self.empty_journal().and_then(|()| self.read_orphans()) } else { Ok(()) };
        self.state.borrow_mut().fail_on_damage(opened)
    }
}
