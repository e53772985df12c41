//! Gives a new tmpfs a copy of a folder, for `tmpcopyup`.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use linux_raw_sys::general::{O_DIRECTORY, O_NOATIME};

use super::MemoryFs;
use crate::fs::Context;
use crate::fs::attributes::{Attributes, Change, Kind};
use crate::fs::filesystem::{FileSystem, Ino, Name, NewNode};
use crate::fs::listing::Listing;
use crate::fs::tree::Entry;
use crate::fs::walk::Caller;
use crate::memory::user::{Sink, Source};
use crate::{Errno, Result};

const STEP: usize = 64 << 10;

fn names_in(folder: &Entry, cx: &mut Context) -> Result<Vec<Vec<u8>>> {
    let (open, mut names) =
        (Caller::system(cx).open_found(folder.clone(), O_DIRECTORY | O_NOATIME, 0, cx)?, Vec::new());
    open.downcast::<Listing>().ok_or(Errno::ENOTDIR)?.list(&open, cx, |listed| {
        names.extend((!matches!(listed.name, b"." | b"..")).then(|| listed.name.to_vec()));
        true
    })?;
    Ok(names)
}

impl MemoryFs {
    /// Its root gets the folder's own attributes too.
    pub fn fill_from(&self, folder: Entry, cx: &mut Context) -> Result<()> {
        let (mut folders, mut linked) = (alloc::vec![(folder, self.root)], BTreeMap::new());
        while let Some((folder, directory)) = folders.pop() {
            for name in names_in(&folder, cx)? {
                let (file, name) = (Caller::system(cx).step(&folder, &name, cx)?, Name { directory, name: &name });
                let identity = (file.inode.superblock.device, file.inode.ino);
                if let Some((copy, _)) = linked.get(&identity) {
                    self.link(name, *copy, cx)?;
                    continue;
                }
                let Attributes { kind, permissions, uid, gid, device, links, .. } = file.inode.attributes(cx)?;
                let target = (kind == Kind::Symlink).then(|| file.inode.filesystem().read_link(file.inode.ino, cx));
                let target = &target.transpose()?.unwrap_or_default();
                let copy = self.create(name, &NewNode { kind, permissions, uid, gid, device, target }, cx)?;
                if kind == Kind::Directory {
                    folders.push((file, copy));
                    continue;
                } else if kind == Kind::Regular {
                    self.copy_contents(&file, copy, cx)?;
                }
                self.copy_attributes(&file, copy, cx)?;
                // A file keeps its number only while it is held.
                linked.extend((links > 1).then_some((identity, (copy, file))));
            }
            self.copy_attributes(&folder, directory, cx)?;
        }
        Ok(())
    }

    fn copy_contents(&self, file: &Entry, copy: Ino, cx: &mut Context) -> Result<()> {
        let open = Caller::system(cx).open_found(file.clone(), O_NOATIME, 0, cx)?;
        let (mut buffer, mut done) = (alloc::vec![0; STEP], 0);
        while let count @ 1.. = open.file.read_at(&open, &mut Sink::slice(&mut buffer), done, cx)? {
            done += self.write(copy, done, &mut Source::slice(&buffer[..count]), cx)? as u64;
        }
        Ok(())
    }

    fn copy_attributes(&self, file: &Entry, copy: Ino, cx: &mut Context) -> Result<()> {
        let extended = match file.inode.filesystem().extended(file.inode.ino, cx) {
            Err(Errno::EOPNOTSUPP) => Vec::new(),
            all => all?,
        };
        extended.iter().try_for_each(|(name, value)| self.set_extended(copy, name, Some(value), cx))?;
        let it = file.inode.attributes(cx)?;
        let [permissions, uid, gid] = [it.permissions, it.uid, it.gid].map(Some);
        let [accessed, modified] = [it.accessed, it.modified].map(Some);
        self.change(copy, &Change { permissions, uid, gid, accessed, modified, is_touch: false }, cx)
    }
}
