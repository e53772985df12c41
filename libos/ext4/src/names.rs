//! The changes that involve several inodes. Each makes sure of its room first, so that it is done wholly or not at all.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::collections::btree_map::Entry;
use core::mem;

use crate::cache::WriteMode;
use crate::directory::Target;
use crate::disk::Disk;
use crate::inode::{NewNode, Node, kind};
use crate::orphans::{Neighbours, Orphans};
use crate::{BLOCK, Error, Ino, Result};

const MAX_LINKS: u16 = 65000;
/// After this many more inodes have been read, those that went unused meanwhile are dropped.
const SWEEP_AFTER: usize = 1024;
const DAMAGED_ORPHANS: Error = Error::Damaged("list of deleted files");

#[derive(Clone, Copy, Debug)]
pub struct Name<'a> {
    pub directory: Ino,
    pub name: &'a [u8],
}

pub struct Tree {
    pub disk: Disk,
    nodes: BTreeMap<Ino, Box<Node>>,
    next_sweep: usize,
}

impl Tree {
    pub fn new(disk: Disk) -> Self {
        Self { disk, nodes: BTreeMap::new(), next_sweep: SWEEP_AFTER }
    }

    pub fn with<T>(&mut self, ino: Ino, action: impl FnOnce(&mut Node, &mut Disk) -> Result<T>) -> Result<T> {
        if self.nodes.len() >= self.next_sweep {
            self.nodes.retain(|_, node| mem::take(&mut node.referenced));
            self.next_sweep = self.nodes.len() + SWEEP_AFTER;
        }
        let node = match self.nodes.entry(ino) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Box::new(Node::read(&mut self.disk, ino)?)),
        };
        node.referenced = true;
        action(node, &mut self.disk)
    }

    /// If it is here, and needs no new mark of use to stay.
    #[inline]
    pub fn cached(&self, ino: Ino) -> Option<&Node> {
        self.nodes.get(&ino).map(|node| &**node).filter(|node| node.referenced)
    }

    pub fn lookup(&mut self, name: Name) -> Result<Ino> {
        self.with(name.directory, |directory, disk| directory.find(disk, name.name))
    }

    fn target(&mut self, name: Name) -> Result<Target> {
        let ino = self.lookup(name)?;
        self.with(ino, |node, _| Ok((ino, node.kind())))
    }

    fn ensure_linkable(&mut self, ino: Ino) -> Result<()> {
        self.with(ino, |node, _| if node.raw.links < MAX_LINKS { Ok(()) } else { Err(Error::TooManyLinks) })
    }

    fn ensure_removable(&mut self, (ino, kind): Target) -> Result<()> {
        if kind != kind::DIRECTORY || self.with(ino, Node::is_empty)? { Ok(()) } else { Err(Error::NotEmpty) }
    }

    /// After this, [`Self::set_name`] can't fail for want of room. Returns what has the name now.
    fn prepare_name(&mut self, name: Name) -> Result<Option<Target>> {
        match self.target(name) {
            Ok(replaced) => self.ensure_removable(replaced).map(|()| Some(replaced)),
            Err(Error::NotFound) => self.with(name.directory, |directory, disk| match directory.raw.links {
                0 => Err(Error::NotFound),
                _ => directory.make_room(disk, name.name).map(|_| None),
            }),
            Err(error) => Err(error),
        }
    }

    fn set_name(&mut self, name: Name, target: Target, replaced: Option<Target>) -> Result<()> {
        match replaced {
            Some(replaced) => self.redirect(name, target).and_then(|()| self.drop_link(name.directory, replaced)),
            None => self.with(name.directory, |directory, disk| directory.add(disk, name.name, target)),
        }
    }

    fn count_subdirectory(&mut self, directory: Ino, change: i16) -> Result<()> {
        self.with(directory, |directory, disk| {
            // Linux's 1 stands for too many to count.
            if directory.raw.links != 1 {
                directory.raw.links = directory.raw.links.saturating_add_signed(change);
            }
            directory.write(disk, WriteMode::Metadata)
        })
    }

    /// Without a name, it is an orphan from the start.
    pub fn create(&mut self, name: Option<Name>, new: &NewNode) -> Result<Ino> {
        let is_directory = new.mode >> 12 == kind::DIRECTORY;
        if new.target.len() >= BLOCK {
            return Err(Error::NameTooLong);
        }
        name.filter(|_| is_directory).map(|name| self.ensure_linkable(name.directory)).transpose()?;
        let replaced = name.map(|name| self.prepare_name(name)).transpose()?.flatten();
        if new.needs_block() {
            self.disk.ensure_room_for_block()?;
        }
        let mut node = Box::new(Node::create(&mut self.disk, new)?);
        let target @ (ino, _) = (node.ino, node.kind());
        node.raw.links = u16::from(name.is_some()) + u16::from(is_directory);
        if let Some(name) = name.filter(|_| is_directory) {
            node.add(&mut self.disk, b".", target)?;
            node.add(&mut self.disk, b"..", (name.directory, kind::DIRECTORY))?;
            self.count_subdirectory(name.directory, 1)?;
        }
        node.write_changed(&mut self.disk)?;
        self.nodes.insert(ino, node);
        match name {
            Some(name) => self.set_name(name, target, replaced)?,
            None => self.add_orphan(ino)?,
        }
        Ok(ino)
    }

    pub fn link(&mut self, name: Name, ino: Ino) -> Result<()> {
        self.ensure_linkable(ino)?;
        let replaced = self.prepare_name(name)?;
        self.remove_orphan(ino)?;
        let kind = self.with(ino, |node, disk| {
            node.raw.links += 1;
            node.write_changed(disk).map(|()| node.kind())
        })?;
        self.set_name(name, (ino, kind), replaced)
    }

    pub fn remove(&mut self, name: Name) -> Result<()> {
        let target = self.target(name)?;
        self.ensure_removable(target)?;
        self.with(name.directory, |directory, disk| directory.remove(disk, name.name))?;
        self.drop_link(name.directory, target)
    }

    fn drop_link(&mut self, directory: Ino, (ino, kind): Target) -> Result<()> {
        if kind == kind::DIRECTORY {
            self.count_subdirectory(directory, -1)?;
        }
        let links = self.with(ino, |node, disk| {
            node.raw.links = if node.is_directory() { 0 } else { node.raw.links.saturating_sub(1) };
            node.write_changed(disk).map(|()| node.raw.links)
        })?;
        if links == 0 { self.add_orphan(ino) } else { Ok(()) }
    }

    fn redirect(&mut self, name: Name, target: Target) -> Result<()> {
        self.with(name.directory, |directory, disk| {
            directory.redirect(disk, name.name, target)?;
            directory.write_modified(disk, WriteMode::Metadata)
        })
    }

    /// What a move changes besides the two names.
    fn note_move(&mut self, (ino, kind): Target, from: Ino, to: Ino) -> Result<()> {
        if kind == kind::DIRECTORY && from != to {
            self.with(ino, |node, disk| node.redirect(disk, b"..", (to, kind::DIRECTORY)))?;
            self.count_subdirectory(from, -1)?;
            self.count_subdirectory(to, 1)?;
        }
        self.with(ino, Node::write_changed)
    }

    /// The caller gives it a name. It is the last step of a call that can fail for want of room.
    fn create_whiteout(&mut self) -> Result<Target> {
        let mut node = Node::create(&mut self.disk, &NewNode::WHITEOUT)?;
        node.raw.links = 1;
        node.write_changed(&mut self.disk).map(|()| (node.ino, node.kind()))
    }

    pub fn rename(&mut self, from: Name, to: Name, leaves_whiteout: bool) -> Result<()> {
        let moved = self.target(from)?;
        let replaced = self.prepare_name(to)?;
        let replaces_directory = replaced.is_some_and(|(_, kind)| kind == kind::DIRECTORY);
        if moved.1 == kind::DIRECTORY && from.directory != to.directory && !replaces_directory {
            self.ensure_linkable(to.directory)?;
        }
        let whiteout = leaves_whiteout.then(|| self.create_whiteout()).transpose()?;
        self.set_name(to, moved, replaced)?;
        match whiteout {
            Some(whiteout) => self.redirect(from, whiteout),
            None => self.with(from.directory, |directory, disk| directory.remove(disk, from.name)),
        }?;
        self.note_move(moved, from.directory, to.directory)
    }

    pub fn exchange(&mut self, first: Name, second: Name) -> Result<()> {
        let moves = [(self.target(first)?, first, second), (self.target(second)?, second, first)];
        for (moved, from, to) in moves {
            if moved.1 == kind::DIRECTORY && moves[0].0.1 != moves[1].0.1 && from.directory != to.directory {
                self.ensure_linkable(to.directory)?;
            }
        }
        moves.into_iter().try_for_each(|(moved, from, to)| {
            self.redirect(to, moved)?;
            self.note_move(moved, from.directory, to.directory)
        })
    }

    fn set_next_orphan(&mut self, ino: Ino, next: Ino) -> Result<()> {
        self.with(ino, |node, disk| {
            node.raw.deleted = next;
            node.write(disk, WriteMode::Metadata)
        })
    }

    fn add_orphan(&mut self, ino: Ino) -> Result<()> {
        // On a damaged volume, a name may lead to one.
        if self.disk.orphans.contains(ino) {
            return Err(DAMAGED_ORPHANS);
        }
        let earlier = self.disk.orphans.last;
        self.set_next_orphan(ino, earlier)?;
        self.disk.orphans.insert(ino, Neighbours { earlier, later: 0 });
        Ok(())
    }

    fn remove_orphan(&mut self, ino: Ino) -> Result<()> {
        let Some(Neighbours { earlier, later }) = self.disk.orphans.remove(ino) else { return Ok(()) };
        if later != 0 {
            self.set_next_orphan(later, earlier)?;
        }
        self.set_next_orphan(ino, 0)
    }

    /// Reads the list of those that a crash left.
    pub fn read_orphans(&mut self) -> Result<()> {
        let (mut ino, mut later) = (self.disk.superblock.last_orphan, 0);
        self.disk.orphans = Orphans::default();
        while ino != 0 {
            if self.disk.orphans.contains(ino) || self.with(ino, |node, _| Ok(node.raw.links))? != 0 {
                return Err(DAMAGED_ORPHANS);
            }
            self.disk.orphans.insert(ino, Neighbours { earlier: 0, later });
            (ino, later) = (self.with(ino, |node, _| Ok(node.raw.deleted))?, ino);
        }
        Ok(())
    }

    pub fn destroy_orphan(&mut self, ino: Ino) -> Result<()> {
        self.remove_orphan(ino)?;
        self.nodes.remove(&ino).map_or(Ok(()), |node| node.destroy(&mut self.disk))
    }
}
