//! A host's folder as a file system.

use alloc::vec::Vec;
use core::ops::Range;

use file_protocol::{self as protocol, Collision, Field, New, Operation, Time, each};

use super::mapped::{EVERY_PAGE, pages_of};
use super::{Folder, STEP, checked};
use crate::file::Timestamp;
use crate::fs::attributes::{Attributes, Change, Kind, Times, Usage};
use crate::fs::filesystem::{Allocation, FileSystem, Ino, Listed, Loan, Name, NewNode};
use crate::fs::transfer::in_steps;
use crate::memory::{PAGE_SIZE, Page};
use crate::user::{Sink, Source};
use crate::{Errno, Result};

/// Programs that treat network file systems with care know this one.
const FUSE_MAGIC: u64 = 0x6573_5546;
const LISTED_AT_ONCE: usize = 16 << 10;
/// ext4 ends a listing at the largest offset, which leaves a caller no room to add to it.
const END_POSITIONS: [u64; 2] = [i64::MAX as u64, i64::MAX as u64 - 2];

fn new(node: &NewNode) -> New {
    New { mode: node.kind.mode() | node.permissions, uid: node.uid, gid: node.gid }
}

impl Folder {
    /// Calls `take` with up to `length` bytes, and says whether more may follow.
    fn read_step<T>(&self, ino: Ino, offset: u64, length: usize, take: impl FnOnce(&[u8]) -> T) -> Result<(T, bool)> {
        // All of the room is copied, so it is fitted to the size last known, with a byte more to find the end.
        let expected = self.with_node(ino, |node| node.attributes.size)?.checked_sub(offset);
        let room = length.min(STEP).min(expected.map_or(STEP, |left| (left as usize).max(PAGE_SIZE) + 1));
        self.save(ino, pages_of(offset, room as u64))?;
        let answer = self.read_once(ino, offset, room)?;
        self.mapped.learn(ino, offset, answer.payload());
        Ok((take(answer.payload()), answer.payload().len() == room))
    }

    fn seek(&self, ino: Ino, offset: u64, hole: bool) -> Result<u64> {
        self.save(ino, EVERY_PAGE)?;
        Ok(self.ask(ino, Operation::Seek { offset, hole }, 0)?.reply.value)
    }
}

impl FileSystem for Folder {
    fn type_name(&self) -> &'static str {
        "hostfs"
    }

    fn as_folder(&self) -> Option<&Folder> {
        Some(self)
    }

    fn usage(&self) -> Result<Usage> {
        let answer = self.ask(self.root, Operation::Usage, size_of::<protocol::Usage>())?;
        let protocol::Usage { blocks, free_blocks, inodes, free_inodes } =
            Field::take(&mut answer.payload()).ok_or(Errno::EIO)?;
        Ok(Usage { magic: FUSE_MAGIC, blocks, free_blocks, inodes, free_inodes })
    }

    fn root(&self) -> Ino {
        self.root
    }

    fn attributes(&self, ino: Ino) -> Result<Attributes> {
        if self.with_node(ino, |node| node.learned)? != (self.lease(), self.server.changes.get()) {
            self.ask(ino, Operation::Attributes, 0)?;
        }
        self.with_node(ino, |node| node.attributes)
    }

    fn change(&self, ino: Ino, change: &Change) -> Result<()> {
        let Change { permissions, uid, gid, accessed, modified, is_touch } = *change;
        let time =
            |Timestamp { seconds, nanoseconds }| if is_touch { Time::NOW } else { Time { seconds, nanoseconds } };
        let change =
            protocol::Change { permissions, uid, gid, accessed: accessed.map(time), modified: modified.map(time) };
        self.ask(ino, Operation::Change { change }, 0).map(drop)
    }

    /// The host can't be told to set an access time alone.
    fn set_times(&self, ino: Ino, times: Times) -> Result<()> {
        let Some(now) = times.modified else { return Ok(()) };
        self.change(ino, &Change { modified: Some(now), is_touch: true, ..Change::default() })
    }

    fn release(&self, ino: Ino) {
        self.mapped.forget(ino);
        let node = self.nodes.borrow_mut().remove(&ino);
        node.inspect(|node| self.post(ino, Operation::Release { references: node.references }));
    }

    fn lookup(&self, name: Name) -> Result<Ino> {
        self.find(name.directory, Operation::Lookup { name: checked(name)? })
    }

    fn list(&self, directory: Ino, position: u64, take: &mut dyn FnMut(Listed) -> bool) -> Result<()> {
        let [theirs, ours] = END_POSITIONS;
        let mut position = if position == ours { theirs } else { position };
        let keeps_time = self.with_node(directory, |node| node.keeps_access_time)?;
        loop {
            let answer = self.ask(directory, Operation::List { position, keeps_time }, LISTED_AT_ONCE)?;
            if answer.payload().is_empty() {
                return Ok(());
            }
            for protocol::Listed { name, node, mode, next } in each(answer.payload()) {
                position = next;
                let next = if next == theirs { ours } else { next };
                if !take(Listed { name: name.text(), ino: node, kind: Kind::from_mode(mode), next }) {
                    return Ok(());
                }
            }
        }
    }

    fn read_link(&self, ino: Ino) -> Result<Vec<u8>> {
        Ok(self.ask(ino, Operation::ReadLink, PAGE_SIZE)?.payload().into())
    }

    fn create(&self, name: Name, node: &NewNode) -> Result<Ino> {
        self.find(name.directory, Operation::Create { name: checked(name)?, new: new(node), target: node.target })
    }

    fn create_unnamed(&self, node: &NewNode) -> Result<Ino> {
        self.find(self.root, Operation::CreateUnnamed { new: new(node) })
    }

    fn link(&self, name: Name, node: Ino) -> Result<()> {
        self.ask(name.directory, Operation::Link { name: checked(name)?, node }, 0).map(drop)
    }

    fn remove(&self, name: Name) -> Result<()> {
        self.ask(name.directory, Operation::Remove { name: checked(name)? }, 0).map(drop)
    }

    fn rename(&self, from: Name, to: Name) -> Result<()> {
        self.move_name(from, to, Collision::Replace)
    }

    fn rename_to_vacant(&self, from: Name, to: Name) -> Result<()> {
        self.move_name(from, to, Collision::Refuse)
    }

    fn exchange(&self, first: Name, second: Name) -> Result<()> {
        self.move_name(first, second, Collision::Exchange)
    }

    fn read(&self, ino: Ino, offset: u64, to: &mut Sink) -> Result<usize> {
        let mut has_more = true;
        in_steps(to.remaining(), |done| {
            let mut taken = Ok(0);
            if has_more {
                (taken, has_more) =
                    self.read_step(ino, offset + done as u64, to.remaining(), |bytes| to.write(bytes))?;
            }
            taken
        })
    }

    fn lend(&self, ino: Ino, offset: u64, length: usize) -> Result<Loan> {
        Ok(self.read_step(ino, offset, length, |bytes| Loan::Cache(bytes.into(), 0..bytes.len()))?.0)
    }

    fn write(&self, ino: Ino, offset: u64, from: &mut Source) -> Result<usize> {
        Ok(self.write_or_append(ino, Some(offset), from)?.0)
    }

    fn truncate(&self, ino: Ino, size: u64) -> Result<()> {
        let kept = size.min(self.attributes(ino)?.size);
        self.ask(ino, Operation::Truncate { size }, 0).map(|_| self.mapped.zero(ino, kept..i64::MAX as u64))
    }

    fn allocate(&self, ino: Ino, offset: u64, length: u64, how: Allocation) -> Result<()> {
        let punches = how == Allocation::PunchHole;
        self.ask(ino, Operation::Allocate { offset, length, punches }, 0)?;
        if punches {
            self.mapped.zero(ino, offset..offset.saturating_add(length));
        }
        Ok(())
    }

    fn next_data(&self, ino: Ino, offset: u64) -> Result<Option<u64>> {
        self.seek(ino, offset, false).map(Some)
    }

    fn next_hole(&self, ino: Ino, offset: u64) -> Result<u64> {
        self.seek(ino, offset, true)
    }

    fn sync(&self, ino: Option<Ino>, data_only: bool) -> Result<()> {
        let files = ino.map_or_else(|| self.mapped.files(), |ino| alloc::vec![ino]);
        files.into_iter().try_for_each(|ino| self.save(ino, EVERY_PAGE))?;
        let (node, operation) = ino.map_or((self.root, Operation::SyncAll), |ino| (ino, Operation::Sync { data_only }));
        self.ask(node, operation, 0).map(drop)
    }

    fn share(&self, ino: Ino, pages: Range<u64>) -> Result<Vec<Page>> {
        self.map_pages(ino, pages)
    }

    fn expect_stores(&self, ino: Ino, pages: Range<u64>) -> Result<()> {
        self.mapped.expect_stores(self.share, ino, pages)
    }

    fn mark_written(&self, ino: Ino, pages: Range<u64>) -> Result<()> {
        self.save(ino, pages)
    }

    fn extended(&self, ino: Ino) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
        let answer = match self.ask(ino, Operation::Extended, PAGE_SIZE) {
            Err(Errno::ERANGE) => self.ask(ino, Operation::Extended, STEP),
            answer => answer,
        }?;
        let mut texts = each::<&[u8]>(answer.payload()).map(Vec::from);
        Ok(core::iter::from_fn(|| texts.next().zip(texts.next())).collect())
    }

    fn set_extended(&self, ino: Ino, name: &[u8], value: Option<&[u8]>) -> Result<()> {
        let operation =
            if value.is_some() { Operation::SetExtended { name } } else { Operation::RemoveExtended { name } };
        let fill = |message: &mut Vec<u8>| {
            message.extend_from_slice(value.unwrap_or_default());
            Ok(())
        };
        self.ask_with(ino, operation, fill, 0).map(drop)
    }
}
