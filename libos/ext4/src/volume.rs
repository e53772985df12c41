//! A mounted volume: the calls, and when to commit, read ahead, write back and wait.

mod parallel;
mod turns;

use alloc::boxed::Box;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};
use core::ops::RangeInclusive;

use libos_dirty::{Entry, Table};

use crate::cache::{CHUNK, Cache, WriteMode};
use crate::directory::{self, Listed};
use crate::disk::Disk;
use crate::extended::ExtendedName;
use crate::file::MAX_SIZE;
use crate::format::{NewVolume, format};
use crate::inode::{Attributes, Change, NewNode, Node};
use crate::journal::Journal;
use crate::names::{Name, Tree};
use crate::queue::{Queue, Ticket};
use crate::transaction::Transaction;
use crate::unsaved::Unsaved;
use crate::{BLOCK_BYTES, Block, Error, Host, Ino, Loan, Result, Time};

pub use parallel::CachedFile;

const MOST_READ_AHEAD: usize = 1 << 20;
const READ_AROUND: u64 = 512 << 10;
const MOST_DIRTY: usize = 16 << 20;
/// How many sequential readers are told apart.
const READERS: usize = 64;

/// In blocks and inodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    pub blocks: u64,
    pub free_blocks: u64,
    pub inodes: u64,
    pub free_inodes: u64,
}

pub struct Volume {
    host: Rc<dyn Host>,
    table: Table,
    /// Never borrowed during a wait.
    state: RefCell<State>,
    /// The inodes that other guests have in use. The ranges are in order, and don't overlap.
    kept: RefCell<Vec<(RangeInclusive<Ino>, Entry)>>,
    /// The last request that changed the disk before this guest last took it back from them.
    change_before_turn: Cell<Ticket>,
}

struct State {
    tree: Tree,
    journal: Journal,
    /// Why it takes no changes.
    write_error: Option<Error>,
    mounted: Option<Entry>,
    readers: [Reader; READERS],
    next_reader: usize,
    writers: Vec<Option<Box<parallel::Writer>>>,
}

/// A recent read. One that starts within it, or at its end, continues it.
#[derive(Clone, Copy, Default)]
struct Reader {
    ino: Ino,
    start: u64,
    end: u64,
    fetched_to: u64,
    /// The disk has had to read for it.
    is_cold: bool,
}

impl Reader {
    fn is_continued_by(&self, ino: Ino, offset: u64) -> bool {
        self.ino == ino && self.start < offset && offset <= self.end
    }
}

impl State {
    fn cache(&mut self) -> &mut Cache {
        &mut self.tree.disk.cache
    }

    /// Damage may have been met half way through a change, which must never be committed or published.
    fn fail_on_damage<T>(&mut self, result: Result<T>) -> Result<T> {
        if let Err(error @ (Error::Device | Error::Damaged(_) | Error::Unsupported(_))) = result
            && self.write_error.is_none_or(|write_error| write_error == Error::ReadOnly)
        {
            self.write_error = Some(error);
            self.cache().queue.failed = true;
            self.cache().queue.host.report(error);
        }
        result
    }

    fn ensure_writable(&mut self) -> Result<()> {
        let checked = self.cache().check();
        self.fail_on_damage(checked)?;
        self.write_error.map_or(Ok(()), Err)
    }

    fn commit(&mut self) -> Result<()> {
        self.ensure_writable()?;
        let Self { tree: Tree { disk, .. }, journal, .. } = self;
        let mut commit = || {
            if disk.cache.dirty_bytes() > 0 {
                journal.activate(&mut disk.cache)?;
                disk.prepare_commit()?;
            }
            journal.commit(&mut disk.cache)
        };
        let result = commit();
        let result = self.fail_on_damage(result);
        self.cache().advance();
        result
    }

    /// Commits, and gives freed blocks back to the host. If there are any, it returns the ticket to wait for.
    fn discard_freed(&mut self) -> Result<Option<Ticket>> {
        if !self.cache().queue.is_discarding() && self.tree.disk.groups.has_freed() {
            self.commit()?;
            let Disk { cache, groups, .. } = &mut self.tree.disk;
            self.journal.checkpoint(cache);
            let result = groups.discard_freed(cache);
            self.fail_on_damage(result)?;
            self.cache().advance();
        }
        let queue = &self.cache().queue;
        Ok(queue.is_discarding().then_some(queue.last_discard))
    }

    /// Waiting until the commit is durable lets a busy volume use the blocks again first, and keeps short the time for
    /// which the discards hold up whoever wants them.
    fn advance(&mut self) {
        self.cache().advance();
        let Disk { cache, groups, .. } = &mut self.tree.disk;
        if groups.has_freed_much() && cache.queue.is_done(cache.queue.last_flush) && self.write_error.is_none() {
            let result = groups.discard_recently_freed(cache);
            _ = self.fail_on_damage(result);
            self.cache().advance();
        }
    }

    /// Makes sure that whatever the next call changes can be committed.
    fn take_room_in_journal(&mut self) -> Result<()> {
        let more = self.tree.disk.most_changed_at_once();
        if self.journal.take_room(&mut self.tree.disk.cache, more) == Err(Error::NoSpace) {
            self.commit()?;
            self.journal.checkpoint(&mut self.tree.disk.cache);
            self.cache().advance();
        }
        self.journal.take_room(&mut self.tree.disk.cache, more)
    }

    fn attempt<T>(&mut self, action: &mut impl FnMut(&mut Tree) -> Result<T>) -> Result<T> {
        let result = self.take_room_in_journal().and_then(|()| action(&mut self.tree));
        let result = self.fail_on_damage(result);
        self.tree.disk.publish();
        result
    }

    fn most_dirty(&mut self) -> usize {
        let cache = self.cache();
        if cache.queue.host.is_short_of_memory() { 8 * CHUNK } else { MOST_DIRTY.min(cache.limit() / 4) }
    }

    fn change<T>(&mut self, mut action: impl FnMut(&mut Tree) -> Result<T>) -> Result<T> {
        self.ensure_writable()?;
        let mut result = self.attempt(&mut action);
        if matches!(result, Err(Error::NoSpace))
            && self.tree.disk.groups.freed_blocks > 0
            && !self.cache().queue.is_discarding()
        {
            self.commit()?;
            result = self.attempt(&mut action);
        }
        let result = result?;
        let most_dirty = self.most_dirty();
        if self.cache().dirty_bytes() > most_dirty {
            self.cache().write_back();
            self.cache().advance();
        }
        if self.cache().dirty_metadata > self.journal.most_pending() || self.cache().dirty_bytes() > most_dirty {
            self.commit()?;
        }
        Ok(result)
    }

    /// Queues what this read needs, and what the next will if it continues another. Returns the block to wait for.
    fn prepare_read(&mut self, ino: Ino, offset: u64, length: usize) -> Result<(usize, Option<u64>)> {
        let follows = self.readers.iter().position(|it| it.is_continued_by(ino, offset));
        let number = follows.unwrap_or_else(|| {
            self.next_reader = (self.next_reader + 1) % READERS;
            self.readers[self.next_reader] =
                Reader { ino, start: offset, end: offset, fetched_to: offset, is_cold: false };
            self.next_reader
        });
        let reader = &mut self.readers[number];
        let block = self.tree.with(ino, |node, disk| {
            let block =
                node.extents.written(offset / BLOCK_BYTES).filter(|_| offset < node.size()).map(|it| it.physical);
            let window = MOST_READ_AHEAD.min(disk.cache.limit() / 32).max(2 * CHUNK) as u64;
            let has_room = disk.cache.queue.reading < disk.cache.limit() as u64 / 4;
            let wanted = match follows.is_some() || offset == 0 {
                true if has_room => window,
                _ => (length as u64).min(if has_room { window } else { CHUNK as u64 }),
            };
            let is_missing = block.is_some_and(|block| !disk.cache.holds(block));
            if is_missing || reader.fetched_to < offset.saturating_add(wanted / 2).min(node.size()) {
                let start = if is_missing { offset } else { reader.fetched_to.max(offset) };
                reader.fetched_to = offset.saturating_add(wanted);
                node.fetch(disk, start..reader.fetched_to);
                // A round trip costs far more than its bytes, so a file that will fit is brought in large pieces.
                if is_missing && has_room && disk.cache.has_room_for(node.size()) {
                    let start = offset - offset % READ_AROUND;
                    node.fetch(disk, start..start + READ_AROUND);
                }
                reader.is_cold |= is_missing || disk.cache.queue.reading > 0;
                disk.cache.advance();
            }
            Ok(block.filter(|_| is_missing))
        })?;
        Ok((number, block))
    }
}

impl Volume {
    /// Replays the journal, and frees the files that were deleted while open. The cache holds up to `cache_limit` bytes.
    pub fn mount(host: Rc<dyn Host>, read_only: bool, cache_limit: usize) -> Result<Self> {
        let it = Self::open(host, read_only, cache_limit)?;
        // Whatever is listed before a `resume`, a flusher must not act on it.
        it.table.set_hidden(read_only);
        if !read_only {
            it.empty_journal()?;
            it.read_orphans()?;
        }
        it.free_orphans(&[]).map(|()| it)
    }

    /// Makes an empty file system on all of a disk of 16 MiB to 8 TiB, and mounts it. It reads nothing and waits for no
    /// write. After a power cut before the first sync, a disk that was blank may still hold no file system.
    pub fn format(host: Rc<dyn Host>, new: &NewVolume, cache_limit: usize) -> Result<Self> {
        let it = Self::on(format(Cache::new(Queue::new(host), cache_limit), new)?, false)?;
        it.advance();
        Ok(it)
    }

    /// Whether the journal holds a transaction.
    pub(crate) fn has_transaction(&self) -> bool {
        self.state.borrow_mut().cache().logged_blocks() > 0
    }

    /// Queues what a replay has found to its place.
    pub(crate) fn empty_journal(&self) -> Result<()> {
        let state = &mut *self.state.borrow_mut();
        if state.journal.is_active() {
            // Its writer may have died before flushing it.
            state.cache().queue.flush_anyway();
        }
        state.journal.close(&mut state.tree.disk.cache)?;
        state.cache().advance();
        Ok(())
    }

    /// Makes durable what `restore` makes dirty: first the data, and then the rest in one transaction.
    pub(crate) fn commit_restored(&self, restore: impl FnOnce(&mut Disk) -> Result<()>) -> Result<()> {
        {
            let disk = &mut self.state.borrow_mut().tree.disk;
            restore(disk)?;
            disk.cache.write_back();
            disk.cache.queue.flush();
        }
        self.sync(false)
    }

    pub(crate) fn read_orphans(&self) -> Result<()> {
        self.state.borrow_mut().tree.read_orphans()
    }

    /// Replays the journal into the cache, and writes nothing.
    pub(crate) fn open(host: Rc<dyn Host>, read_only: bool, cache_limit: usize) -> Result<Self> {
        Self::on(Disk::open(Cache::new(Queue::new(host), cache_limit))?, read_only)
    }

    fn on(mut disk: Disk, read_only: bool) -> Result<Self> {
        let ino = disk.superblock.journal_inode;
        let extents = Node::read(&mut disk, ino)?.extents;
        let (mut runs, mut length) = (Vec::new(), 0);
        while let Some(extent) = extents.written(length) {
            runs.push(extent.blocks());
            length += extent.length;
        }
        let mut journal = Journal::open(runs, &mut disk.cache)?;
        if journal.is_active() {
            journal.replay(&mut disk.cache, &disk.superblock)?;
            disk = Disk::open(disk.cache)?;
        }
        let write_error = read_only.then_some(Error::ReadOnly);
        let readers = [Reader::default(); READERS];
        let (host, table) = (disk.cache.queue.host.clone(), disk.cache.queue.table.clone());
        let mounted = (!read_only).then(|| table.add(Unsaved::Mounted.encode()));
        let state = State {
            tree: Tree::new(disk),
            journal,
            write_error,
            mounted,
            readers,
            next_reader: 0,
            writers: Vec::new(),
        };
        Ok(Self { host, table, state: RefCell::new(state), kept: RefCell::default(), change_before_turn: Cell::new(0) })
    }

    /// Frees the deleted files but those `in_use`, which is in order. Without room on the host, they are left for a later
    /// mount.
    pub fn free_orphans(&self, in_use: &[Ino]) -> Result<()> {
        let mut orphans: Vec<_> = self.state.borrow().tree.disk.orphans.iter().collect();
        orphans.retain(|ino| in_use.binary_search(ino).is_err());
        match orphans.into_iter().try_for_each(|ino| self.release(ino)) {
            Err(Error::NoSpace) => Ok(()),
            result => result,
        }
    }

    /// Leaves the volume durable and clean. It takes no changes afterwards.
    pub fn unmount(&self) -> Result<()> {
        if self.state.borrow().write_error == Some(Error::ReadOnly) {
            return Ok(());
        }
        self.free_orphans(&[]).and_then(|()| self.close())
    }

    fn close(&self) -> Result<()> {
        let ticket = {
            let state = &mut *self.state.borrow_mut();
            state.commit()?;
            state.write_error = Some(Error::ReadOnly);
            let Disk { cache, groups, .. } = &mut state.tree.disk;
            let closed = state.journal.close(cache).and_then(|()| groups.discard_freed(cache));
            state.fail_on_damage(closed)?;
            state.mounted = None;
            state.cache().queue.flush().max(state.cache().queue.last_discard)
        };
        self.wait_for(ticket)?;
        self.advance();
        Ok(())
    }

    /// Whether a failure has kept changes from the disk that calls had accepted.
    pub fn has_lost_changes(&self) -> bool {
        let mut state = self.state.borrow_mut();
        state.cache().queue.failed && (state.cache().dirty_bytes() > 0 || state.cache().queue.has_changes())
    }

    /// For as long as the result lives, the guest's death makes `bytes` the contents of that page of the file. They must
    /// stay valid that long, and the inode must not be released.
    pub fn note_mapped(&self, ino: Ino, page: u64, bytes: *const Block) -> Entry {
        self.table.add_at_once(Unsaved::Mapped { ino, page, at: self.table.offset_of(bytes) }.encode())
    }

    /// To be called when the disk has finished a request.
    pub fn advance(&self) {
        self.state.borrow_mut().advance();
    }

    /// Whether the disk has requests.
    pub fn is_busy(&self) -> bool {
        self.state.borrow_mut().cache().queue.is_busy()
    }

    /// Whether [`Self::start_commit`] has anything to do.
    pub fn is_dirty(&self) -> bool {
        let mut state = self.state.borrow_mut();
        state.write_error.is_none() && state.cache().dirty_bytes() > 0
    }

    /// Sends all changes on their way, without waiting. A failure is reported to the host.
    pub fn start_commit(&self) {
        _ = self.state.borrow_mut().commit();
    }

    /// Frees about this many bytes of the cache, unless the volume is in use.
    pub fn shrink(&self, bytes: usize) {
        if let Ok(mut state) = self.state.try_borrow_mut() {
            state.cache().shrink(bytes);
        }
    }

    pub fn cached_bytes(&self) -> usize {
        self.state.try_borrow_mut().map_or(0, |mut state| state.cache().bytes())
    }

    fn wait_until(&self, mut is_over: impl FnMut(&mut State) -> bool) {
        while !is_over(&mut self.state.borrow_mut()) {
            self.advance();
            if !is_over(&mut self.state.borrow_mut()) {
                self.host.wait();
            }
        }
    }

    fn wait_for(&self, ticket: Ticket) -> Result<()> {
        self.wait_until(|state| state.cache().queue.is_done(ticket) || state.cache().queue.failed);
        let mut state = self.state.borrow_mut();
        let result = if state.cache().queue.is_done(ticket) { Ok(()) } else { Err(Error::Device) };
        state.fail_on_damage(result)
    }

    /// Makes every change so far durable; with `data_only`, all but times.
    pub fn sync(&self, data_only: bool) -> Result<()> {
        if self.state.borrow().write_error == Some(Error::ReadOnly) {
            return Ok(());
        }
        // Those who come during a flush share the next one.
        let running = self.state.borrow_mut().cache().queue.last_flush;
        self.wait_for(running)?;
        let ticket = {
            let mut state = self.state.borrow_mut();
            state.ensure_writable()?;
            if !data_only || state.cache().structure_changed || !state.cache().write_back() {
                state.commit()?;
            }
            state.cache().queue.flush()
        };
        self.wait_for(ticket)
    }

    fn inspect<T>(&self, ino: Ino, action: impl FnOnce(&mut Node, &mut Disk) -> Result<T>) -> Result<T> {
        let mut state = self.state.borrow_mut();
        let result = state.tree.with(ino, action);
        state.fail_on_damage(result)
    }

    /// `action` is tried again if room can be freed for it, here or on the host. Whoever outruns the disk waits here.
    fn change<T>(&self, mut action: impl FnMut(&mut Tree) -> Result<T>) -> Result<T> {
        let mut result = self.state.borrow_mut().change(&mut action);
        while matches!(result, Err(Error::NoSpace)) {
            let Some(ticket) = self.state.borrow_mut().discard_freed()? else { break };
            self.wait_for(ticket)?;
            result = self.state.borrow_mut().change(&mut action);
        }
        self.wait_until(|state| state.cache().queue.writing <= state.most_dirty() as u64 || state.cache().queue.failed);
        result
    }

    fn change_node<T>(&self, ino: Ino, mut action: impl FnMut(&mut Node, &mut Disk) -> Result<T>) -> Result<T> {
        self.change(|tree| tree.with(ino, &mut action))
    }

    /// `steps` is run again if it fails with `NoSpace` and room can be freed. It may change up to about 50 blocks, and
    /// must not use the volume.
    pub fn transaction<T>(&self, mut steps: impl FnMut(&mut Transaction) -> Result<T>) -> Result<T> {
        self.change(|tree| steps(&mut Transaction(tree)))
    }

    pub fn usage(&self) -> Usage {
        let disk = &self.state.borrow().tree.disk;
        let groups = &disk.groups;
        let free_blocks = disk.available() + groups.freed_blocks;
        Usage { blocks: groups.blocks, free_blocks, inodes: groups.inodes.into(), free_inodes: groups.free_inodes() }
    }

    pub fn attributes(&self, ino: Ino) -> Result<Attributes> {
        self.inspect(ino, |node, _| Ok(node.attributes()))
    }

    pub fn set_attributes(&self, ino: Ino, change: &Change) -> Result<()> {
        self.change_node(ino, |node, disk| {
            node.apply(change);
            node.write_changed(disk)
        })
    }

    /// Sets the times in `change`, and the time of the last change only if it is given.
    pub fn set_times(&self, ino: Ino, change: &Change, changed: Option<Time>) -> Result<()> {
        self.change_node(ino, |node, disk| {
            node.apply(change);
            node.write_times(disk, changed)
        })
    }

    /// `NotFound` if it has none of that name.
    pub fn extended(&self, ino: Ino, name: ExtendedName) -> Result<Vec<u8>> {
        self.inspect(ino, |node, disk| node.extended(disk, name))
    }

    /// The names, with their prefixes.
    pub fn list_extended(&self, ino: Ino) -> Result<Vec<Vec<u8>>> {
        self.inspect(ino, Node::list_extended)
    }

    /// `NoSpace` also if the inode's attributes would outgrow it and one block.
    pub fn set_extended(&self, ino: Ino, name: ExtendedName, value: &[u8]) -> Result<()> {
        self.change_node(ino, |node, disk| node.set_extended(disk, name, Some(value)))
    }

    pub fn remove_extended(&self, ino: Ino, name: ExtendedName) -> Result<()> {
        self.change_node(ino, |node, disk| node.set_extended(disk, name, None))
    }

    pub fn lookup(&self, name: Name) -> Result<Ino> {
        self.inspect(name.directory, |directory, disk| directory.find(disk, name.name))
    }

    /// Hands over the names from `position`, which is 0 at first, until `take` returns false. `take` may use the volume.
    pub fn list(&self, ino: Ino, mut position: u64, take: &mut dyn FnMut(Listed) -> bool) -> Result<()> {
        while position < self.attributes(ino)?.size {
            let block =
                self.inspect(ino, |node, disk| node.directory_block(disk, position / BLOCK_BYTES).map(Vec::from))?;
            if !block.first_chunk().is_some_and(|block| directory::list(block, position, take)) {
                break;
            }
            position = (position + 1).next_multiple_of(BLOCK_BYTES);
        }
        Ok(())
    }

    pub fn read_link(&self, ino: Ino) -> Result<Vec<u8>> {
        self.inspect(ino, |node, disk| node.target(disk))
    }

    /// Only a regular file may be without a name.
    pub fn create(&self, name: Option<Name>, new: &NewNode) -> Result<Ino> {
        self.change(|tree| tree.create(name, new))
    }

    pub fn link(&self, name: Name, ino: Ino) -> Result<()> {
        self.change(|tree| tree.link(name, ino))
    }

    /// An inode that loses its last name lives on until [`Self::release`].
    pub fn remove(&self, name: Name) -> Result<()> {
        self.change(|tree| tree.remove(name))
    }

    pub fn rename(&self, from: Name, to: Name) -> Result<()> {
        self.change(|tree| tree.rename(from, to, false))
    }

    pub fn exchange(&self, first: Name, second: Name) -> Result<()> {
        self.change(|tree| tree.exchange(first, second))
    }

    /// Nothing refers to `ino` any more. It never waits.
    pub fn release(&self, ino: Ino) -> Result<()> {
        let mut state = self.state.borrow_mut();
        if state.tree.disk.orphans.contains(ino) && !self.is_kept(ino) {
            state.change(|tree| tree.destroy_orphan(ino))
        } else {
            Ok(())
        }
    }

    /// Up to `length` bytes from `offset`; none only at the end of the file.
    pub fn read(&self, ino: Ino, offset: u64, length: usize) -> Result<Loan> {
        let prepared = self.state.borrow_mut().prepare_read(ino, offset, length);
        let (reader, missing) = self.state.borrow_mut().fail_on_damage(prepared)?;
        if let Some(block) = missing {
            self.wait_until(|state| !state.cache().expects(block));
        }
        // The file may have changed meanwhile, so it is looked at again.
        let loan = self.inspect(ino, |node, disk| node.lend(disk, offset, length))?;
        let reader = &mut self.state.borrow_mut().readers[reader];
        (reader.start, reader.end) = (offset, offset + loan.range.len() as u64);
        Ok(loan)
    }

    /// Short only if there is no room for the rest.
    pub fn write(&self, ino: Ino, offset: u64, bytes: &[u8]) -> Result<usize> {
        let mut done = 0;
        while done < bytes.len() {
            match self.write_some(ino, offset + done as u64, || &bytes[done..]) {
                Ok(count) => done += count,
                Err(Error::NoSpace | Error::FileTooLarge) if done > 0 => break,
                Err(error) => return Err(error),
            }
        }
        Ok(done)
    }

    /// Writes the start of what `bytes` gives, and nothing if that is empty. No wait comes between a call of `bytes` and
    /// the last use of its result, so they may be bytes that a wait could take away. It must not use the volume.
    pub fn write_some<'a>(&self, ino: Ino, offset: u64, bytes: impl Fn() -> &'a [u8]) -> Result<usize> {
        self.change_node(ino, |node, disk| match bytes() {
            [] => Ok(0),
            bytes => node.write_some(disk, offset, bytes),
        })
    }

    pub fn truncate(&self, ino: Ino, size: u64) -> Result<()> {
        self.change_node(ino, |node, disk| node.truncate(disk, size))
    }

    /// Sets room aside, and leaves the size as it is.
    pub fn reserve(&self, ino: Ino, offset: u64, length: u64) -> Result<()> {
        let end = offset.checked_add(length).filter(|end| *end <= MAX_SIZE).ok_or(Error::FileTooLarge)?;
        let mut blocks = offset / BLOCK_BYTES..end.div_ceil(BLOCK_BYTES);
        while !blocks.is_empty() {
            blocks.start += self.change_node(ino, |node, disk| node.reserve_some(disk, blocks.clone()))?;
        }
        self.change_node(ino, |node, disk| node.write_modified(disk, WriteMode::Times))
    }

    pub fn punch(&self, ino: Ino, offset: u64, length: u64) -> Result<()> {
        self.change_node(ino, |node, disk| node.punch(disk, offset..offset.saturating_add(length)))
    }

    /// The first offset from `offset` that holds data, or that lies in a hole; none if the file ends first.
    pub fn seek(&self, ino: Ino, offset: u64, data: bool) -> Result<Option<u64>> {
        self.inspect(ino, |node, _| Ok(node.seek(offset, data)))
    }
}
