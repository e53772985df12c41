//! Lays an image out: the superblock, files' data in the order that it came, long folders, and the inodes.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;

use rustix::fs::{FallocateFlags, fallocate};

use crate::error::{Problem, fit};
use crate::metadata::{self, INODE, Inode, SLOT};
use crate::{BLOCK, Content, Extent, Id, Tree};

const PAGE: u64 = BLOCK as u64;
const ZEROS: [u8; BLOCK] = [0; BLOCK];
/// Programs take an inode numbered 0 for a deleted one.
const ROOT_NUMBER: u16 = 2;

pub struct Writer<'a> {
    out: BufWriter<&'a File>,
    length: u64,
}

impl<'a> Writer<'a> {
    /// It replaces what `out` holds.
    pub fn new(mut out: &'a File) -> io::Result<Self> {
        out.set_len(0)?;
        out.seek(SeekFrom::Start(0))?;
        let mut writer = Self { out: BufWriter::with_capacity(256 << 10, out), length: 0 };
        writer.add(&ZEROS[..], PAGE)?;
        Ok(writer)
    }

    /// The bytes written so far.
    pub fn length(&self) -> u64 {
        self.length
    }

    /// Stores `size` bytes of `data`.
    pub fn add(&mut self, data: impl Read, size: u64) -> io::Result<Extent> {
        let extent = Some(self.add_all(data.take(size))?).filter(|extent| extent.size == size);
        extent.ok_or_else(|| io::Error::new(io::ErrorKind::UnexpectedEof, Problem::ShortFile))
    }

    /// Stores `data` up to its end.
    pub fn add_all(&mut self, mut data: impl Read) -> io::Result<Extent> {
        let size = io::copy(&mut data, &mut self.out)?;
        self.out.write_all(&ZEROS[..fit(size.next_multiple_of(PAGE) - size, "padding")?])?;
        let extent = Extent { offset: if size == 0 { 0 } else { self.length }, size };
        self.length += size.next_multiple_of(PAGE);
        Ok(extent)
    }

    /// Makes all that was stored readable from the file.
    pub fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }

    /// What was stored at `extent`, up to `most` bytes of it.
    pub fn read(&mut self, extent: Extent, most: u64) -> io::Result<Vec<u8>> {
        self.out.flush()?;
        let mut bytes = vec![0; fit(extent.size.min(most), "a file")?];
        self.out.get_ref().read_exact_at(&mut bytes, extent.offset).map(|()| bytes)
    }

    /// Data that no file of `tree` has is erased: a layer may have deleted a secret.
    pub fn finish(mut self, tree: &Tree) -> io::Result<()> {
        let order = tree.reachable();
        self.erase_unused(tree, &order)?;
        let links = count_links(tree, &order);

        // A folder names its entries' places, so all places are chosen first.
        let (mut numbers, mut end) = (vec![0; tree.0.len()], usize::from(ROOT_NUMBER) * SLOT);
        for &(id, parent) in &order {
            let head = INODE + metadata::extended(&tree[id].attributes)?.len();
            let tail = Some(own_data(tree, id, parent, &numbers)?.len()).filter(|it| is_inline(head, *it)).unwrap_or(0);
            if id != Tree::ROOT && end % BLOCK + head + tail > BLOCK {
                end = end.next_multiple_of(BLOCK);
            }
            numbers[id.0] = end / SLOT;
            end = (end + head + tail).next_multiple_of(SLOT);
        }

        let mut area = Vec::with_capacity(end);
        for (&(id, parent), serial) in order.iter().zip(1..) {
            let (node, data) = (&tree[id], own_data(tree, id, parent, &numbers)?);
            let extended = metadata::extended(&node.attributes)?;
            let (extent, tail) = match node.content {
                Content::File(extent) => (Some(extent), &[][..]),
                _ if is_inline(INODE + extended.len(), data.len()) => (None, &data[..]),
                _ => (Some(self.add(&data[..], data.len() as u64)?), &[][..]),
            };
            let block = extent.map(|it| fit(it.offset / PAGE, "the root")).transpose()?;
            let size = extent.map_or(tail.len() as u64, |it| it.size);
            area.resize(numbers[id.0] * SLOT, 0);
            area.extend(Inode { node, serial, links: links[id.0], size, block, extended: &extended }.encode()?);
            area.extend(tail);
        }
        let inode_area = fit(self.add(&area[..], area.len() as u64)?.offset / PAGE, "the root")?;
        self.out.flush()?;
        let blocks = fit(self.length / PAGE, "the root")?;
        self.out.get_ref().write_all_at(&metadata::superblock(ROOT_NUMBER, order.len() as u64, blocks, inode_area), 0)
    }

    fn erase_unused(&mut self, tree: &Tree, order: &[(Id, Id)]) -> io::Result<()> {
        self.out.flush()?;
        let extent =
            |&(id, _): &(Id, Id)| if let Content::File(extent) = tree[id].content { Some(extent) } else { None };
        let mut used: Vec<_> = order.iter().filter_map(extent).collect();
        used.push(Extent { offset: self.length, size: 0 });
        used.sort_by_key(|extent| extent.offset);
        let (out, mut start) = (self.out.get_ref(), PAGE);
        for Extent { offset, size } in used {
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            if offset > start && fallocate(out, hole, start, offset - start).is_err() {
                (start..offset).step_by(BLOCK).try_for_each(|at| out.write_all_at(&ZEROS, at))?;
            }
            start = start.max(offset + size.next_multiple_of(PAGE));
        }
        Ok(())
    }
}

/// Inline data may not cross a block's end, not even the root's, which doesn't start one.
fn is_inline(head: usize, data: usize) -> bool {
    data > 0 && usize::from(ROOT_NUMBER) * SLOT + head + data <= BLOCK
}

fn count_links(tree: &Tree, order: &[(Id, Id)]) -> Vec<u32> {
    let mut links = vec![0; tree.0.len()];
    for &(id, parent) in order {
        let Some(entries) = tree.entries(id) else { continue };
        entries.values().chain([&id, &parent]).for_each(|named| links[named.0] += 1);
    }
    links
}

/// A folder's entries, or a link's target.
fn own_data(tree: &Tree, id: Id, parent: Id, numbers: &[usize]) -> io::Result<Vec<u8>> {
    match &tree[id].content {
        Content::Link(target) => Ok(target.clone()),
        Content::Folder(entries) => {
            let all = entries.iter().map(|(name, id)| (&name[..], *id)).chain([(&b"."[..], id), (b"..", parent)]);
            metadata::listing(all.map(|(name, id)| (name, numbers[id.0] as u64, tree[id].content.kind().1)).collect())
        }
        _ => Ok(Vec::new()),
    }
}
