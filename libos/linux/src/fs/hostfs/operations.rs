//! A host's folder as a file system.

use alloc::vec::Vec;
use core::ops::Range;

use file_protocol::{self as protocol, Collision, Field, New, Operation, Time, each};

use super::mapped::{EVERY_PAGE, pages_of};
use super::{Folder, STEP, checked};
use crate::fs::Context;
use crate::fs::attributes::{Attributes, Change, Kind, Times, Usage};
use crate::fs::file::Timestamp;
use crate::fs::filesystem::{Allocation, FileSystem, Ino, Listed, Loan, Name, NewNode};
use crate::fs::transfer::in_steps;
use crate::memory::user::{Sink, Source};
use crate::memory::{PAGE_SIZE, Page};
use crate::platform::convert::to_usize;
use crate::{Errno, Result};

/// Programs that treat network file systems with care know this one.
const FUSE_MAGIC: u64 = 0x6573_5546;
const OVERLAY_MAGIC: u64 = 0x794c_7630;

fn new(node: &NewNode) -> New {
    New { mode: node.kind.mode() | node.permissions, uid: node.uid, gid: node.gid }
}

impl Folder {
    /// Calls `take` with up to `length` bytes, and says whether more may follow.
    fn read_step<T>(
        &self,
        ino: Ino,
        offset: u64,
        length: usize,
        cx: &mut Context,
        take: impl FnOnce(&[u8]) -> T,
    ) -> Result<(T, bool)> {
        // All of the room is copied, so it is fitted to the size last known, with a byte more to find the end.
        let expected = self.with_node(ino, cx, |node| node.attributes.size)?.checked_sub(offset);
        let room = length.min(STEP).min(expected.map_or(STEP, |left| to_usize(left).max(PAGE_SIZE) + 1));
        self.save(ino, pages_of(offset, room as u64), cx)?;
        let answer = self.read_once(ino, offset, room, cx)?;
        self.mapped.learn(ino, offset, answer.payload(), cx);
        Ok((take(answer.payload()), answer.payload().len() == room))
    }

    fn seek(&self, ino: Ino, offset: u64, hole: bool, cx: &mut Context) -> Result<u64> {
        if let Some(size) = self.size_in_image(ino, cx) {
            return Ok(if hole { size } else { offset });
        }
        self.save(ino, EVERY_PAGE, cx)?;
        Ok(self.ask(ino, Operation::Seek { offset, hole }, 0, cx)?.reply.value)
    }
}

impl FileSystem for Folder {
    fn type_name(&self) -> &'static str {
        if self.is_root() { "overlay" } else { "hostfs" }
    }

    fn as_folder(&self) -> Option<&Folder> {
        Some(self)
    }

    fn usage(&self, cx: &mut Context) -> Result<Usage> {
        let answer = self.ask(self.root, Operation::Usage, size_of::<protocol::Usage>(), cx)?;
        let protocol::Usage { blocks, free_blocks, inodes, free_inodes } =
            Field::take(&mut answer.payload()).ok_or(Errno::EIO)?;
        let magic = if self.is_root() { OVERLAY_MAGIC } else { FUSE_MAGIC };
        Ok(Usage { magic, blocks, free_blocks, inodes, free_inodes })
    }

    fn root(&self) -> Ino {
        self.root
    }

    fn attributes(&self, ino: Ino, cx: &mut Context) -> Result<Attributes> {
        self.refresh(ino, cx)?;
        self.with_node(ino, cx, |node| node.attributes)
    }

    fn change(&self, ino: Ino, change: &Change, cx: &mut Context) -> Result<()> {
        let Change { permissions, uid, gid, accessed, modified, is_touch } = *change;
        let time =
            |Timestamp { seconds, nanoseconds }| if is_touch { Time::NOW } else { Time { seconds, nanoseconds } };
        let change =
            protocol::Change { permissions, uid, gid, accessed: accessed.map(time), modified: modified.map(time) };
        self.ask(ino, Operation::Change { change }, 0, cx).map(drop)
    }

    /// The host can't be told to set an access time alone.
    fn set_times(&self, ino: Ino, times: Times, cx: &mut Context) -> Result<()> {
        let Some(now) = times.modified else { return Ok(()) };
        self.change(ino, &Change { modified: Some(now), is_touch: true, ..Change::default() }, cx)
    }

    fn release(&self, ino: Ino, cx: &Context) {
        self.mapped.forget(ino, cx);
        let node = self.nodes.write(cx).remove(&ino);
        node.inspect(|node| self.post(ino, Operation::Release { references: node.references }, cx));
    }

    fn lookup(&self, name: Name, cx: &mut Context) -> Result<Ino> {
        if self.is_root() {
            return self.look_up_in_root(name, cx);
        }
        self.find(name.directory, Operation::Lookup { name: checked(name)? }, cx)
    }

    fn list(
        &self,
        directory: Ino,
        position: u64,
        cx: &mut Context,
        take: &mut dyn FnMut(Listed) -> bool,
    ) -> Result<()> {
        self.list_for(None, directory, position, cx, take)
    }

    fn read_link(&self, ino: Ino, cx: &mut Context) -> Result<Vec<u8>> {
        if let Some(text) = self.known_contents(ino, cx) {
            return Ok([text.body, text.tail].concat());
        }
        Ok(self.ask(ino, Operation::ReadLink, PAGE_SIZE, cx)?.payload().into())
    }

    fn create(&self, name: Name, node: &NewNode, cx: &mut Context) -> Result<Ino> {
        let operation = Operation::Create { name: checked(name)?, new: new(node), target: node.target };
        let made = self.find(name.directory, operation, cx)?;
        if node.kind == Kind::Directory {
            self.note_displaced(name, cx);
        }
        Ok(made)
    }

    fn create_unnamed(&self, node: &NewNode, cx: &mut Context) -> Result<Ino> {
        self.find(self.root, Operation::CreateUnnamed { new: new(node) }, cx)
    }

    fn link(&self, name: Name, node: Ino, cx: &mut Context) -> Result<()> {
        self.ask(name.directory, Operation::Link { name: checked(name)?, node }, 0, cx).map(drop)
    }

    fn remove(&self, name: Name, cx: &mut Context) -> Result<()> {
        self.ask(name.directory, Operation::Remove { name: checked(name)? }, 0, cx).map(drop)
    }

    fn rename(&self, from: Name, to: Name, cx: &mut Context) -> Result<()> {
        self.move_name(from, to, Collision::Replace, cx)
    }

    fn rename_to_vacant(&self, from: Name, to: Name, cx: &mut Context) -> Result<()> {
        self.move_name(from, to, Collision::Refuse, cx)
    }

    fn exchange(&self, first: Name, second: Name, cx: &mut Context) -> Result<()> {
        self.move_name(first, second, Collision::Exchange, cx)
    }

    fn read(&self, ino: Ino, offset: u64, to: &mut Sink, cx: &mut Context) -> Result<usize> {
        if let Some(data) = self.contents(ino, cx)? {
            return in_steps(to.remaining(), |done| to.write(data.run(to_usize(offset) + done)));
        }
        let mut has_more = true;
        in_steps(to.remaining(), |done| {
            let mut taken = Ok(0);
            if has_more {
                (taken, has_more) =
                    self.read_step(ino, offset + done as u64, to.remaining(), cx, |bytes| to.write(bytes))?;
            }
            taken
        })
    }

    fn lend(&self, ino: Ino, offset: u64, length: usize, cx: &mut Context) -> Result<Loan> {
        if let Some(run) = self.contents(ino, cx)?.map(|data| data.run(to_usize(offset))) {
            return Ok(Loan::Image(&run[..length.min(run.len())]));
        }
        Ok(self.read_step(ino, offset, length, cx, |bytes| Loan::Cache(bytes.into(), 0..bytes.len()))?.0)
    }

    fn write(&self, ino: Ino, offset: u64, from: &mut Source, cx: &mut Context) -> Result<usize> {
        Ok(self.write_or_append(ino, Some(offset), from, cx)?.0)
    }

    fn truncate(&self, ino: Ino, size: u64, cx: &mut Context) -> Result<()> {
        let kept = size.min(self.attributes(ino, cx)?.size);
        self.ask(ino, Operation::Truncate { size }, 0, cx).map(|_| self.mapped.zero(ino, kept..i64::MAX as u64, cx))
    }

    fn allocate(&self, ino: Ino, offset: u64, length: u64, how: Allocation, cx: &mut Context) -> Result<()> {
        let punches = how == Allocation::PunchHole;
        self.ask(ino, Operation::Allocate { offset, length, punches }, 0, cx)?;
        if punches {
            self.mapped.zero(ino, offset..offset.saturating_add(length), cx);
        }
        Ok(())
    }

    fn next_data(&self, ino: Ino, offset: u64, cx: &mut Context) -> Result<Option<u64>> {
        self.seek(ino, offset, false, cx).map(Some)
    }

    fn next_hole(&self, ino: Ino, offset: u64, cx: &mut Context) -> Result<u64> {
        self.seek(ino, offset, true, cx)
    }

    fn sync(&self, ino: Option<Ino>, data_only: bool, cx: &mut Context) -> Result<()> {
        let files = ino.map_or_else(|| self.mapped.files(cx), |ino| alloc::vec![ino]);
        files.into_iter().try_for_each(|ino| self.save(ino, EVERY_PAGE, cx))?;
        let (node, operation) = ino.map_or((self.root, Operation::SyncAll), |ino| (ino, Operation::Sync { data_only }));
        self.ask(node, operation, 0, cx).map(drop)
    }

    fn image_offset(&self, ino: Ino, cx: &Context) -> Option<u64> {
        self.known_contents(ino, cx).filter(|data| data.tail.is_empty()).map(|data| data.offset as u64)
    }

    fn share(&self, ino: Ino, pages: Range<u64>, cx: &mut Context) -> Result<Vec<Page>> {
        self.map_pages(ino, pages, cx)
    }

    fn expect_stores(&self, ino: Ino, pages: Range<u64>, cx: &Context) -> Result<()> {
        self.mapped.expect_stores(self.share, ino, pages, cx)
    }

    fn mark_written(&self, ino: Ino, pages: Range<u64>, cx: &mut Context) -> Result<()> {
        self.save(ino, pages, cx)
    }

    fn extended(&self, ino: Ino, cx: &mut Context) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
        let answer = match self.ask(ino, Operation::Extended, PAGE_SIZE, cx) {
            Err(Errno::ERANGE) => self.ask(ino, Operation::Extended, STEP, cx),
            answer => answer,
        }?;
        let mut texts = each::<&[u8]>(answer.payload()).map(Vec::from);
        Ok(core::iter::from_fn(|| texts.next().zip(texts.next())).collect())
    }

    fn set_extended(&self, ino: Ino, name: &[u8], value: Option<&[u8]>, cx: &mut Context) -> Result<()> {
        let operation =
            if value.is_some() { Operation::SetExtended { name } } else { Operation::RemoveExtended { name } };
        self.with_node(ino, cx, |node| node.is_new = false)?;
        let fill = |message: &mut Vec<u8>| {
            message.extend_from_slice(value.unwrap_or_default());
            Ok(())
        };
        self.ask_with(ino, operation, fill, 0, cx).map(drop)
    }
}
