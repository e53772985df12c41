//! A file system in memory.

mod content;
mod directory;
mod filling;
pub mod mounting;
mod node;

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::collections::btree_map::Entry;
use alloc::vec::Vec;
use core::cell::Cell;
use core::ops::Range;

use self::content::{Content, PAGE};
use self::node::{Body, Node};
use super::Context;
use crate::fs::attributes::{Attributes, Change, Kind, Times, Usage};
use crate::fs::file::Timestamp;
use crate::fs::filesystem::{Allocation, FileSystem, Ino, Listed, Loan, Name, NewNode};
use crate::fs::transfer::in_steps;
use crate::memory::user::{Sink, Source};
use crate::memory::{PAGE_SIZE, Page};
use crate::platform::convert::to_usize;
use crate::sched::{Lock, Parallel};
use crate::{Errno, Result, memory};

const TMPFS_MAGIC: u64 = 0x0102_1994;
/// All of one file's extended attributes, names and values.
const EXTENDED_BYTES: usize = 128 << 10;

/// Files leave this much of the memory limit alone, so that a program that has filled them can still run, and say so.
const SPARED: usize = 512 << 10;

/// Names and inodes take memory too, and ask for no bytes.
fn check_room(bytes: usize, cx: &Context) -> Result<()> {
    memory::ensure_room(bytes.saturating_add(SPARED), cx).map_err(|_| Errno::ENOSPC)
}

pub struct MemoryFs {
    root: Ino,
    nodes: Lock<BTreeMap<Ino, Box<Node>>>,
    last_ino: Cell<Ino>,
    /// How many pages its files may hold, if it has a limit of its own.
    most_pages: Option<u64>,
    pages: Cell<u64>,
}

impl MemoryFs {
    pub fn empty(permissions: u32, cx: &Context) -> Self {
        let root = NewNode { kind: Kind::Directory, permissions, uid: 0, gid: 0, device: 0, target: &[] };
        let nodes = BTreeMap::from([(1, Box::new(Node::new(&root, 2, Timestamp::now(cx))))]);
        Self { root: 1, nodes: Lock::new(nodes), last_ino: Cell::new(1), most_pages: None, pages: Cell::new(0) }
    }

    fn inspect<T>(&self, ino: Ino, cx: &Context, look: impl FnOnce(&Node) -> Result<T>) -> Result<T> {
        look(self.nodes.read(cx).get(&ino).ok_or(Errno::ESTALE)?)
    }

    fn inspect_content<T>(&self, ino: Ino, cx: &Context, look: impl FnOnce(&Content) -> Result<T>) -> Result<T> {
        self.inspect(
            ino,
            cx,
            |node| if let Body::File(content) = &node.body { look(content) } else { Err(Errno::EINVAL) },
        )
    }

    fn peek_content<'a>(&'a self, ino: Ino, cx: &'a Parallel) -> Option<&'a Content> {
        if let Body::File(content) = &self.nodes.peek(cx).get(&ino)?.body { Some(content) } else { None }
    }

    fn edit<T>(&self, ino: Ino, cx: &Context, change: impl FnOnce(&mut Node) -> Result<T>) -> Result<T> {
        let mut nodes = self.nodes.write(cx);
        let node = nodes.get_mut(&ino).ok_or(Errno::ESTALE)?;
        let before = node.pages();
        let outcome = change(node);
        self.pages.set(self.pages.get() + node.pages() - before);
        outcome
    }

    fn pages_left(&self) -> u64 {
        self.most_pages.map_or(u64::MAX, |most| most.saturating_sub(self.pages.get()))
    }

    fn check_size(&self, content: &Content, pages: Range<u64>) -> Result<()> {
        if self.most_pages.is_some() && content.missing(pages) > self.pages_left() {
            Err(Errno::ENOSPC)
        } else {
            Ok(())
        }
    }

    /// Makes the page if there is none.
    fn page(&self, ino: Ino, index: u64, cx: &Context) -> Result<Page> {
        self.edit(ino, cx, |node| match &mut node.body {
            Body::File(content) => {
                self.check_size(content, index..index + 1).and_then(|()| content.page(index, cx).cloned())
            }
            _ => Err(Errno::ENODEV),
        })
    }

    fn edit_content<T>(&self, ino: Ino, cx: &Context, change: impl FnOnce(&mut Content) -> Result<T>) -> Result<T> {
        self.edit(ino, cx, |node| {
            let Body::File(content) = &mut node.body else { return Err(Errno::EINVAL) };
            let outcome = change(content)?;
            node.mark_modified(Timestamp::now(cx));
            Ok(outcome)
        })
    }

    /// Makes `name` refer to `file`, or to nothing.
    fn set_entry(&self, name: Name, file: Option<(Ino, Kind)>, cx: &Context) -> Result<()> {
        self.edit(name.directory, cx, |node| {
            let Body::Directory(entries) = &mut node.body else { return Err(Errno::ENOTDIR) };
            match file {
                Some((ino, kind)) => entries.set(name.name, ino, Some(kind)),
                None => entries.remove(name.name),
            }
            node.mark_modified(Timestamp::now(cx));
            Ok(())
        })
    }

    fn add_links(&self, ino: Ino, count: i32, cx: &Context) -> Result<()> {
        self.edit(ino, cx, |node| {
            node.add_links(count, Timestamp::now(cx));
            Ok(())
        })
    }

    fn file_at(&self, name: Name, cx: &mut Context) -> Result<(Ino, Kind)> {
        let ino = self.lookup(name, cx)?;
        Ok((ino, self.attributes(ino, cx)?.kind))
    }

    /// Makes `to` refer to the file that is leaving the directory `from`.
    fn move_in(&self, file: (Ino, Kind), from: Ino, to: Name, cx: &Context) -> Result<()> {
        self.set_entry(to, Some(file), cx)?;
        if file.1 == Kind::Directory {
            self.add_links(to.directory, 1, cx)?;
            self.add_links(from, -1, cx)?;
        }
        self.add_links(file.0, 0, cx)
    }

    fn add_node(&self, new: &NewNode, links: u32, cx: &Context) -> Ino {
        let ino = self.last_ino.get() + 1;
        self.last_ino.set(ino);
        self.nodes.write(cx).insert(ino, Box::new(Node::new(new, links, Timestamp::now(cx))));
        ino
    }
}

impl FileSystem for MemoryFs {
    fn type_name(&self) -> &'static str {
        "tmpfs"
    }

    fn usage(&self, cx: &mut Context) -> Result<Usage> {
        let (pages, free) =
            (memory::limit(cx) as u64 / PAGE, memory::available(cx).saturating_sub(SPARED) as u64 / PAGE);
        let (pages, free) = (pages.min(self.most_pages.unwrap_or(pages)), free.min(self.pages_left()));
        Ok(Usage { magic: TMPFS_MAGIC, blocks: pages, free_blocks: free, inodes: pages, free_inodes: free })
    }

    fn root(&self) -> Ino {
        self.root
    }

    fn attributes(&self, ino: Ino, cx: &mut Context) -> Result<Attributes> {
        self.inspect(ino, cx, |node| Ok(node.attributes()))
    }

    fn attributes_in_parallel(&self, ino: Ino, cx: &Parallel) -> Option<Attributes> {
        Some(self.nodes.peek(cx).get(&ino)?.attributes())
    }

    fn change(&self, ino: Ino, change: &Change, cx: &mut Context) -> Result<()> {
        self.edit(ino, cx, |Node { attributes: old, .. }| {
            *old = Attributes {
                permissions: change.permissions.unwrap_or(old.permissions),
                uid: change.uid.unwrap_or(old.uid),
                gid: change.gid.unwrap_or(old.gid),
                accessed: change.accessed.unwrap_or(old.accessed),
                modified: change.modified.unwrap_or(old.modified),
                changed: change.modified.filter(|_| change.is_touch).unwrap_or_else(|| Timestamp::now(cx)),
                ..*old
            };
            Ok(())
        })
    }

    fn set_times(&self, ino: Ino, times: Times, cx: &mut Context) -> Result<()> {
        self.edit(ino, cx, |Node { attributes: it, .. }| {
            it.accessed = times.accessed.unwrap_or(it.accessed);
            it.modified = times.modified.unwrap_or(it.modified);
            it.changed = times.changed.unwrap_or(it.changed);
            Ok(())
        })
    }

    fn release(&self, ino: Ino, cx: &Context) {
        if let Entry::Occupied(entry) = self.nodes.write(cx).entry(ino)
            && entry.get().attributes.links == 0
        {
            self.pages.set(self.pages.get() - entry.remove().pages());
        }
    }

    fn lookup(&self, Name { directory, name }: Name, cx: &mut Context) -> Result<Ino> {
        self.inspect(directory, cx, |node| node.entries()?.get(name).ok_or(Errno::ENOENT))
    }

    fn is_sure_to_lack(&self, Name { directory, name }: Name, cx: &Parallel) -> bool {
        self.nodes.peek(cx).get(&directory).is_some_and(|node| node.entries().is_ok_and(|it| it.get(name).is_none()))
    }

    fn list(
        &self,
        directory: Ino,
        position: u64,
        cx: &mut Context,
        take: &mut dyn FnMut(Listed) -> bool,
    ) -> Result<()> {
        self.inspect(directory, cx, |node| node.entries().map(|entries| entries.list(position, take)))
    }

    fn read_link(&self, ino: Ino, cx: &mut Context) -> Result<Vec<u8>> {
        self.inspect(
            ino,
            cx,
            |node| if let Body::Link(target) = &node.body { Ok(target.clone()) } else { Err(Errno::EINVAL) },
        )
    }

    fn create(&self, name: Name, new: &NewNode, cx: &mut Context) -> Result<Ino> {
        check_room(0, cx)?;
        self.set_entry(name, Some((self.last_ino.get() + 1, new.kind)), cx)?;
        if new.kind != Kind::Directory {
            return Ok(self.add_node(new, 1, cx));
        }
        self.add_links(name.directory, 1, cx)?;
        Ok(self.add_node(new, 2, cx))
    }

    fn create_unnamed(&self, new: &NewNode, cx: &mut Context) -> Result<Ino> {
        check_room(0, cx)?;
        Ok(self.add_node(new, 0, cx))
    }

    fn link(&self, name: Name, ino: Ino, cx: &mut Context) -> Result<()> {
        check_room(0, cx)?;
        self.set_entry(name, Some((ino, self.attributes(ino, cx)?.kind)), cx)?;
        self.add_links(ino, 1, cx)
    }

    fn remove(&self, name: Name, cx: &mut Context) -> Result<()> {
        let (ino, kind) = self.file_at(name, cx)?;
        if kind != Kind::Directory {
            self.set_entry(name, None, cx)?;
            return self.add_links(ino, -1, cx);
        }
        let mut is_empty = true;
        self.list(ino, 0, cx, &mut |_| {
            is_empty = false;
            false
        })?;
        if !is_empty {
            return Err(Errno::ENOTEMPTY);
        }
        self.set_entry(name, None, cx)?;
        self.add_links(name.directory, -1, cx)?;
        self.add_links(ino, i32::MIN, cx)
    }

    fn rename(&self, from: Name, to: Name, cx: &mut Context) -> Result<()> {
        let file = self.file_at(from, cx)?;
        if self.lookup(to, cx).is_ok() {
            self.remove(to, cx)?;
        }
        self.move_in(file, from.directory, to, cx)?;
        self.set_entry(from, None, cx)
    }

    fn exchange(&self, first: Name, second: Name, cx: &mut Context) -> Result<()> {
        let files = (self.file_at(first, cx)?, self.file_at(second, cx)?);
        self.move_in(files.0, first.directory, second, cx)?;
        self.move_in(files.1, second.directory, first, cx)
    }

    // The copies are made with no lock held: a fault in a mapping of a file comes back here.
    fn read(&self, ino: Ino, offset: u64, to: &mut Sink, cx: &mut Context) -> Result<usize> {
        in_steps(to.remaining(), |done| to.write(self.lend(ino, offset + done as u64, to.remaining(), cx)?.bytes()))
    }

    fn lend(&self, ino: Ino, offset: u64, length: usize, cx: &mut Context) -> Result<Loan> {
        self.inspect_content(ino, cx, |content| Ok(content.lend(offset, length)))
    }

    fn write(&self, ino: Ino, offset: u64, from: &mut Source, cx: &mut Context) -> Result<usize> {
        let written = in_steps(from.remaining(), |done| {
            let position = offset + done as u64;
            let (page, start) = (self.page(ino, position / PAGE, cx)?, to_usize(position) % PAGE_SIZE);
            // The bytes before a fault are still written.
            page.write(start..PAGE_SIZE, from)
                .or_else(|_| page.write(start..PAGE_SIZE.min(start + from.rest_of_page()), from))
        })?;
        self.edit_content(ino, cx, |content| {
            content.set_size(content.size().max(offset + written as u64));
            Ok(written)
        })
    }

    fn read_in_parallel(&self, ino: Ino, offset: u64, to: &mut Sink, cx: &Parallel) -> Option<usize> {
        self.peek_content(ino, cx)?.read(offset, to)
    }

    fn write_in_parallel(&self, ino: Ino, offset: u64, from: &mut Source, cx: &Parallel) -> Option<()> {
        self.peek_content(ino, cx)?.write_in_place(offset, from)
    }

    fn truncate(&self, ino: Ino, size: u64, cx: &mut Context) -> Result<()> {
        self.edit_content(ino, cx, |content| {
            content.truncate(size);
            Ok(())
        })
    }

    fn allocate(&self, ino: Ino, offset: u64, length: u64, how: Allocation, cx: &mut Context) -> Result<()> {
        self.edit_content(ino, cx, |content| match how {
            Allocation::Reserve => self
                .check_size(content, offset / PAGE..(offset + length).div_ceil(PAGE))
                .and_then(|()| content.reserve(offset, offset + length, cx)),
            Allocation::PunchHole => {
                content.clear(offset, offset + length);
                Ok(())
            }
        })
    }

    fn next_data(&self, ino: Ino, offset: u64, cx: &mut Context) -> Result<Option<u64>> {
        self.inspect_content(ino, cx, |content| Ok(content.next_data(offset)))
    }

    fn next_hole(&self, ino: Ino, offset: u64, cx: &mut Context) -> Result<u64> {
        self.inspect_content(ino, cx, |content| Ok(content.next_hole(offset)))
    }

    fn is_in_memory(&self) -> bool {
        true
    }

    fn share(&self, ino: Ino, pages: Range<u64>, cx: &mut Context) -> Result<Vec<Page>> {
        pages.map(|index| self.page(ino, index, cx)).collect()
    }

    fn extended(&self, ino: Ino, cx: &mut Context) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
        self.inspect(ino, cx, |node| Ok(node.extended.clone()))
    }

    fn set_extended(&self, ino: Ino, name: &[u8], value: Option<&[u8]>, cx: &mut Context) -> Result<()> {
        self.edit(ino, cx, |node| {
            if let Some(value) = value {
                check_room(0, cx)?;
                let others = node.extended.iter().filter(|(other, _)| other != name);
                if others.map(|(name, value)| name.len() + value.len()).sum::<usize>() + value.len() > EXTENDED_BYTES {
                    return Err(Errno::ENOSPC);
                }
            }
            node.extended.retain(|(other, _)| other != name);
            node.extended.extend(value.map(|value| (name.into(), value.into())));
            node.attributes.changed = Timestamp::now(cx);
            Ok(())
        })
    }
}
