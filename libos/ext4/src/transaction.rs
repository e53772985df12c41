//! Several changes that neither a kill nor a power cut can part.

use crate::cache::WriteMode;
use crate::extended::ExtendedName;
use crate::inode::{Attributes, Change, NewNode, Node};
use crate::names::{Name, Tree};
use crate::{Ino, Result, Time};

/// Its steps are those of [`Volume`](crate::Volume), and each is done wholly or not at all. Nothing undoes the steps
/// before one that fails. So those that need room come first, and the rest, which can't fail on a sound volume, last.
pub struct Transaction<'a>(pub(crate) &'a mut Tree);

impl Transaction<'_> {
    pub fn lookup(&mut self, name: Name) -> Result<Ino> {
        self.0.lookup(name)
    }

    pub fn attributes(&mut self, ino: Ino) -> Result<Attributes> {
        self.0.with(ino, |node, _| Ok(node.attributes()))
    }

    /// It needs room, and replaces whatever has the name.
    pub fn create(&mut self, name: Name, new: &NewNode) -> Result<Ino> {
        self.0.create(Some(name), new)
    }

    /// It needs room, and replaces whatever has the name.
    pub fn link(&mut self, name: Name, ino: Ino) -> Result<()> {
        self.0.link(name, ino)
    }

    pub fn remove(&mut self, name: Name) -> Result<()> {
        self.0.remove(name)
    }

    /// It needs room. A [whiteout](NewNode::WHITEOUT) may take the old name, and a directory may replace one.
    pub fn rename(&mut self, from: Name, to: Name, leaves_whiteout: bool) -> Result<()> {
        self.0.rename(from, to, leaves_whiteout)
    }

    pub fn exchange(&mut self, first: Name, second: Name) -> Result<()> {
        self.0.exchange(first, second)
    }

    pub fn release(&mut self, ino: Ino) -> Result<()> {
        if self.0.disk.orphans.contains(ino) { self.0.destroy_orphan(ino) } else { Ok(()) }
    }

    /// It needs room.
    pub fn set_extended(&mut self, ino: Ino, name: ExtendedName, value: &[u8]) -> Result<()> {
        self.0.with(ino, |node, disk| node.set_extended(disk, name, Some(value)))
    }

    pub fn set_times(&mut self, ino: Ino, accessed: Time, modified: Time, changed: Time) -> Result<()> {
        self.0.with(ino, |node, disk| {
            node.apply(&Change { accessed: Some(accessed), modified: Some(modified), ..Change::default() });
            node.write_times(disk, Some(changed))
        })
    }

    /// Sets the time of its last change to the present.
    pub fn mark_changed(&mut self, ino: Ino) -> Result<()> {
        self.0.with(ino, Node::write_changed)
    }

    /// Sets [`Attributes::tag`], and no time.
    pub fn set_tag(&mut self, ino: Ino, tag: u32) -> Result<()> {
        self.0.with(ino, |node, disk| {
            node.raw.version = tag;
            node.write(disk, WriteMode::Metadata)
        })
    }

    /// It needs room, and writes at least one of the bytes.
    pub fn write_some(&mut self, ino: Ino, offset: u64, bytes: &[u8]) -> Result<usize> {
        self.0.with(ino, |node, disk| node.write_some(disk, offset, bytes))
    }

    /// It needs room, unless `size` is 0.
    pub fn truncate(&mut self, ino: Ino, size: u64) -> Result<()> {
        self.0.with(ino, |node, disk| node.truncate(disk, size))
    }
}
