//! Tells inotify of what other guests have changed, by comparing what is watched with how this guest left it.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::rc::Rc;
use alloc::vec::Vec;

use linux_raw_sys::general::{
    IN_ATTRIB, IN_CLOSE_WRITE, IN_CREATE, IN_DELETE, IN_DELETE_SELF, IN_ISDIR, IN_MODIFY, IN_MOVED_FROM, IN_MOVED_TO,
};

use crate::fs::attributes::{Attributes, Kind};
use crate::fs::filesystem::{FileSystem, Ino, Listed};
use crate::fs::inode::Inode;
use crate::fs::volume::Ext4;
use crate::fs::{Context, notify};
use crate::{Result, memory};

type Names = BTreeMap<Vec<u8>, (Ino, Attributes)>;

struct Seen {
    own: Attributes,
    names: Names,
}

/// By inode. `None` where there was no room for it.
#[derive(Default)]
pub struct Watched(BTreeMap<Ino, Option<Seen>>);

fn see(inode: &Inode, ext4: &Ext4, cx: &mut Context) -> Result<Seen> {
    let (own, mut listed) = (ext4.attributes(inode.ino, cx)?, Vec::new());
    if inode.is_directory() && own.links != 0 {
        // A name takes at least 12 bytes on the disk, and about 200 here.
        memory::ensure_room(usize::try_from(own.size).unwrap_or(usize::MAX).saturating_mul(16), cx)?;
        ext4.list(inode.ino, 0, cx, &mut |Listed { name, ino, .. }| {
            listed.extend((!matches!(name, b"." | b"..")).then(|| (name.to_vec(), ino)));
            true
        })?;
    }
    let names = listed.into_iter().map(|(name, ino)| Ok((name, (ino, ext4.attributes(ino, cx)?))));
    Ok(Seen { own, names: names.collect::<Result<_>>()? })
}

/// A new file may have the number of one that was deleted.
fn identity((ino, attributes): &(Ino, Attributes)) -> impl Ord + use<> {
    (*ino, attributes.created)
}

/// The names that `other` lacks, or has for another file.
fn only_in<'a>(names: &'a Names, other: &'a Names) -> impl Iterator<Item = (&'a Vec<u8>, &'a (Ino, Attributes))> {
    names.iter().filter(|(name, file)| other.get(*name).map(identity) != Some(identity(file)))
}

/// Without `old`, the file is new.
fn events(old: Option<&Attributes>, new: &Attributes) -> impl Iterator<Item = u32> + use<> {
    let is_written =
        new.kind == Kind::Regular && old.is_none_or(|it| (it.modified, it.size) != (new.modified, new.size));
    let status =
        |it: &Attributes| (it.permissions, it.uid, it.gid, if it.kind == Kind::Directory { 0 } else { it.links });
    let is_changed = old.is_some_and(|old| status(old) != status(new));
    let all = [(is_written, IN_MODIFY), (is_written, IN_CLOSE_WRITE), (is_changed, IN_ATTRIB)];
    all.into_iter().filter_map(|(happened, event)| happened.then_some(event))
}

fn about(file: &Attributes, event: u32) -> u32 {
    if file.kind == Kind::Directory { event | IN_ISDIR } else { event }
}

impl Watched {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// At the end of a turn, which `has_changed` the volume or not.
    pub fn remember(mut self, in_use: &[Rc<Inode>], has_changed: bool, ext4: &Ext4, cx: &mut Context) -> Self {
        let mut seen = |inode: &Inode| {
            self.0.remove(&inode.ino).filter(|_| !has_changed).unwrap_or_else(|| see(inode, ext4, cx).ok())
        };
        Self(in_use.iter().filter(|inode| inode.is_watched()).map(|inode| (inode.ino, seen(inode))).collect())
    }

    /// At the start of a turn, after another guest's changes.
    pub fn report(self, in_use: &[Rc<Inode>], ext4: &Ext4, cx: &mut Context) -> Self {
        let (now, mut pairs) = (Self::default().remember(in_use, true, ext4, cx), Vec::new());
        for inode in in_use {
            match (self.0.get(&inode.ino), now.0.get(&inode.ino)) {
                (Some(Some(old)), Some(Some(new))) => pairs.push((inode, old, new)),
                (Some(_), Some(_)) => inode.notify_of_loss(cx),
                _ => {}
            }
        }
        let arrived: BTreeSet<_> =
            pairs.iter().flat_map(|(_, old, new)| only_in(&new.names, &old.names)).map(|it| identity(it.1)).collect();
        let mut moved = BTreeMap::new();
        for (inode, old, new) in &pairs {
            for (name, file) in only_in(&old.names, &new.names) {
                if arrived.contains(&identity(file)) {
                    let cookie = notify::new_cookie(cx);
                    moved.insert(identity(file), (cookie, file.1));
                    inode.notify(about(&file.1, IN_MOVED_FROM), cookie, name, cx);
                } else if !new.names.contains_key(name) {
                    inode.notify(about(&file.1, IN_DELETE), 0, name, cx);
                }
            }
        }
        for (inode, old, new) in pairs {
            for (name, file @ (_, attributes)) in &new.names {
                let tell = |event, cookie| inode.notify(about(attributes, event), cookie, name, cx);
                let before = match (old.names.get(name), moved.get(&identity(file))) {
                    (Some(same), _) if identity(same) == identity(file) => Some(&same.1),
                    (_, Some((cookie, before))) => Some(before).inspect(|_| tell(IN_MOVED_TO, *cookie)),
                    // A program that waits for a new file in an old one's place may expect either event.
                    (replaced, None) => replaced.inspect(|_| tell(IN_MOVED_TO, notify::new_cookie(cx))).and(None),
                };
                before.is_none().then(|| tell(IN_CREATE, 0));
                events(before, attributes).for_each(|event| tell(event, 0));
            }
            events(Some(&old.own), &new.own).for_each(|event| inode.notify(inode.mask(event), 0, b"", cx));
            if old.own.links != 0 && new.own.links == 0 {
                inode.notify(IN_DELETE_SELF, 0, b"", cx);
            }
        }
        now
    }
}
