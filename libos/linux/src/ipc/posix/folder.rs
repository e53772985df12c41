//! `/dev/mqueue`: the queues as files.

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::Cell;

use linux_raw_sys::general::S_IFREG;

use super::{Context, Queue, QueueFile, objects};
use crate::fs::attributes::{Attributes, Change, Kind, Usage};
use crate::fs::file::{OpenFile, Stat, Timestamp};
use crate::fs::filesystem::{FileSystem, Ino, Listed, Name, NewNode};
use crate::fs::{self, Handle};
use crate::memory::user::{Sink, Source, UserPtr};
use crate::{Errno, Result};

const MAGIC: u64 = 0x1980_0202;
const ROOT: Ino = 1;

pub struct Folder;

/// Oldest first.
fn queues(cx: &fs::Context) -> Vec<Rc<Queue>> {
    let mut all: Vec<_> = objects(Context::of(cx)).names.read(cx).values().cloned().collect();
    all.sort_unstable_by_key(|queue| queue.stat.get().inode);
    all
}

fn find(ino: Ino, cx: &fs::Context) -> Result<Rc<Queue>> {
    queues(cx).into_iter().find(|queue| queue.stat.get().inode == ino).ok_or(Errno::ENOENT)
}

impl FileSystem for Folder {
    fn type_name(&self) -> &'static str {
        "mqueue"
    }

    fn usage(&self, _: &mut fs::Context) -> Result<Usage> {
        Ok(Usage { magic: MAGIC, ..Usage::default() })
    }

    fn root(&self) -> Ino {
        ROOT
    }

    fn is_volatile(&self) -> bool {
        true
    }

    fn attributes(&self, ino: Ino, cx: &mut fs::Context) -> Result<Attributes> {
        let [accessed, modified, changed] = [Timestamp::of_start(cx); 3];
        let (kind, Stat { mode, links, uid, gid, size, accessed, modified, changed, .. }) = match ino {
            ROOT => (Kind::Directory, Stat { mode: 0o1777, links: 2, accessed, modified, changed, ..Stat::default() }),
            _ => (Kind::Regular, find(ino, cx)?.stat.get()),
        };
        let (permissions, blocks, device, created) = (mode & 0o7777, 0, 0, None);
        Ok(Attributes {
            kind,
            permissions,
            links,
            uid,
            gid,
            size,
            blocks,
            device,
            accessed,
            modified,
            changed,
            created,
        })
    }

    fn change(&self, ino: Ino, change: &Change, cx: &mut fs::Context) -> Result<()> {
        find(ino, cx).or(Err(Errno::EPERM))?.stat.update(|old| Stat {
            mode: change.permissions.map_or(old.mode, |it| S_IFREG | it),
            uid: change.uid.unwrap_or(old.uid),
            gid: change.gid.unwrap_or(old.gid),
            accessed: change.accessed.unwrap_or(old.accessed),
            modified: change.modified.unwrap_or(old.modified),
            changed: Timestamp::now(cx),
            ..old
        });
        Ok(())
    }

    fn lookup(&self, Name { name, .. }: Name, cx: &mut fs::Context) -> Result<Ino> {
        queues(cx).iter().find(|queue| queue.name == name).map(|queue| queue.stat.get().inode).ok_or(Errno::ENOENT)
    }

    fn list(&self, _: Ino, position: u64, cx: &mut fs::Context, take: &mut dyn FnMut(Listed) -> bool) -> Result<()> {
        queues(cx).iter().all(|queue| {
            let ino = queue.stat.get().inode;
            ino < position || take(Listed { name: &queue.name, ino, kind: Some(Kind::Regular), next: ino + 1 })
        });
        Ok(())
    }

    fn read_link(&self, _: Ino, _: &mut fs::Context) -> Result<Vec<u8>> {
        Err(Errno::EINVAL)
    }

    fn create(&self, Name { name, .. }: Name, node: &NewNode, cx: &mut fs::Context) -> Result<Ino> {
        if node.kind != Kind::Regular {
            return Err(Errno::EPERM);
        }
        let cx = Context::of(cx);
        let queue = Rc::new(Queue::new(name, node.permissions, UserPtr::new(0), cx)?);
        objects(cx).names.write(cx).insert(name.into(), queue.clone());
        Ok(queue.stat.get().inode)
    }

    fn remove(&self, Name { name, .. }: Name, cx: &mut fs::Context) -> Result<()> {
        let queue = objects(Context::of(cx)).names.write(cx).remove(name).ok_or(Errno::ENOENT)?;
        queue.stat.update(|stat| Stat { links: 0, ..stat });
        Ok(())
    }

    fn open_volatile(&self, handle: Handle, flags: u32, cx: &mut fs::Context) -> Result<Rc<OpenFile>> {
        let queue = find(handle.inode().ino, cx)?;
        Ok(OpenFile::new(QueueFile { queue, position: Cell::new(0), handle: Some(handle) }, flags))
    }

    fn read(&self, _: Ino, _: u64, _: &mut Sink, _: &mut fs::Context) -> Result<usize> {
        Err(Errno::EINVAL)
    }

    fn write(&self, _: Ino, _: u64, _: &mut Source, _: &mut fs::Context) -> Result<usize> {
        Err(Errno::EINVAL)
    }

    /// As on Linux, its messages stay.
    fn truncate(&self, _: Ino, _: u64, _: &mut fs::Context) -> Result<()> {
        Ok(())
    }
}
