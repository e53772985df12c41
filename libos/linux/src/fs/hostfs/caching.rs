//! How long names and attributes are believed.
//!
//! Usually that is one lease. But a program uses its root all the time, and others hardly ever change it. So where the
//! same question about the root keeps coming, the host is asked to report changes, and its answer holds until it does.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use file_protocol::Operation;

use super::{Folder, Lease, Node, checked};
use crate::fs::Context;
use crate::fs::attributes::Kind;
use crate::fs::filesystem::{Ino, Name};
use crate::sched::time::{self, MILLISECOND, Nanos};
use crate::{Errno, Result};

/// A watch must save about this many calls to pay.
const REPEATS: u32 = 8;
/// The host takes milliseconds to end a process that has a watch, which a short run would notice.
const LEAST_AGE: Nanos = 250 * MILLISECOND;
const MOST_NAMES: usize = 512;

/// The state of things when the server was asked.
#[derive(Clone, Copy, Default)]
pub struct Moment {
    pub lease: Lease,
    pub changes: u64,
    /// See [`super::Server::epoch`].
    pub epoch: u64,
}

#[derive(Default)]
pub struct Cached {
    /// When its attributes were learned. The default is never.
    pub learned: Moment,
    /// What its names led to, in the epoch `names_epoch`.
    names: BTreeMap<Vec<u8>, Option<Ino>>,
    names_epoch: u64,
    /// How many calls a watch would have saved.
    repeats: u32,
    is_watched: bool,
}

impl Node {
    fn is_fresh(&self, now: Moment) -> bool {
        let Cached { learned, is_watched, .. } = self.cached;
        // The guest can write to such a file only through this node, which then loses its contents.
        let is_out_of_reach = self.contents().is_some() && self.attributes.links == 1 && learned.epoch == now.epoch;
        learned.lease == now.lease && (learned.changes == now.changes || is_out_of_reach)
            || is_watched && learned.epoch == now.epoch
    }
}

impl Folder {
    /// Asks for the file's attributes, unless they are still good.
    pub(super) fn refresh(&self, ino: Ino, cx: &mut Context) -> Result<()> {
        let now = self.server.now(cx);
        let (is_fresh, learned) = self.with_node(ino, cx, |node| (node.is_fresh(now), node.cached.learned))?;
        if !is_fresh {
            if learned.epoch == now.epoch {
                self.note_repeat(ino, cx);
            }
            self.ask(ino, Operation::Attributes, 0, cx)?;
        }
        Ok(())
    }

    fn note_repeat(&self, ino: Ino, cx: &mut Context) {
        let is_due = |node: &mut Node| {
            node.cached.repeats = node.cached.repeats.saturating_add(1);
            node.cached.repeats == REPEATS
        };
        if self.is_root()
            && time::monotonic(cx) > cx.fs().started + LEAST_AGE
            && self.with_node(ino, cx, is_due) == Ok(true)
        {
            // A host that has no watch to spare is simply asked each time.
            let is_watched = self.watch(ino, cx).is_ok();
            _ = self
                .with_node(ino, cx, |node| node.cached = Cached { repeats: REPEATS, is_watched, ..Cached::default() });
        }
    }

    pub(super) fn look_up_in_root(&self, name: Name, cx: &mut Context) -> Result<Ino> {
        let epoch = self.server.epoch.get();
        let known = self.with_node(name.directory, cx, |Node { cached, .. }| {
            let found = cached.names.get(name.name).filter(|_| cached.names_epoch == epoch);
            found.map(|found| (*found, cached.is_watched))
        })?;
        match known {
            Some((None, true)) => return Err(Errno::ENOENT),
            Some((Some(ino), true)) if self.nodes.read(cx).contains_key(&ino) => return Ok(ino),
            Some((_, false)) => self.note_repeat(name.directory, cx),
            _ => {}
        }
        let was_watched = self.with_node(name.directory, cx, |node| node.cached.is_watched)?;
        let found = match self.find(name.directory, Operation::Lookup { name: checked(name)? }, cx) {
            Err(Errno::ENOENT) => None,
            found => Some(found?),
        };
        if let Some(ino) = found {
            self.find_original(name, ino, cx);
            // Once it is released, its number may go to another of the file's names.
            if self.with_node(ino, cx, |node| node.attributes.links > 1 && node.attributes.kind != Kind::Directory)? {
                return Ok(ino);
            }
        }
        self.with_node(name.directory, cx, |Node { cached, .. }| {
            if cached.names_epoch != epoch || cached.names.len() == MOST_NAMES {
                (cached.names, cached.names_epoch) = (BTreeMap::new(), epoch);
            }
            if cached.is_watched == was_watched {
                cached.names.insert(name.name.into(), found);
            }
        })?;
        found.ok_or(Errno::ENOENT)
    }
}
