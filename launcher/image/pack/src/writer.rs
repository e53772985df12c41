//! Lays an image out: the superblock, files' data in the order that it came, long folders, and the inodes.
//! The blocks of any further devices are numbered on from there.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{FallocateFlags, fallocate};

use crate::error::{Problem, fit};
use crate::metadata::{self, DEVICE_SLOT, DEVICE_TABLE, INODE, Inode, SLOT};
use crate::{BLOCK, Content, Extent, Id, Tree};

const PAGE: u64 = BLOCK as u64;
const ZEROS: [u8; BLOCK] = [0; BLOCK];
/// Programs take an inode numbered 0 for a deleted one.
const ROOT_NUMBER: u16 = 2;

/// A file outside the image that holds files' data, each at the start of a page.
pub struct Device<'a> {
    /// Up to 64 bytes that name it.
    pub tag: String,
    pub file: &'a File,
    /// In bytes, of whole pages.
    pub size: u64,
}

pub struct Writer<'a> {
    devices: Vec<Device<'a>>,
    out: BufWriter<&'a File>,
    length: u64,
}

impl<'a> Writer<'a> {
    /// It replaces what `out` holds.
    pub fn new(out: &'a File) -> io::Result<Self> {
        Self::with_devices(out, Vec::new())
    }

    pub fn with_devices(mut out: &'a File, devices: Vec<Device<'a>>) -> io::Result<Self> {
        out.set_len(0)?;
        out.seek(SeekFrom::Start(0))?;
        let head = (DEVICE_TABLE + devices.len() * DEVICE_SLOT) as u64;
        let mut writer = Self { devices, out: BufWriter::with_capacity(256 << 10, out), length: 0 };
        writer.add(io::repeat(0), head)?;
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
        let extent = Extent { device: None, offset: if size == 0 { 0 } else { self.length }, size };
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
        let file = extent.device.map_or(*self.out.get_ref(), |device| self.devices[device].file);
        file.read_exact_at(&mut bytes, extent.offset).map(|()| bytes)
    }

    /// Its own data that no file of `tree` has is erased. Returns the bytes of the root that each device holds.
    pub fn finish(mut self, tree: &Tree) -> io::Result<Vec<Range<u64>>> {
        let order = tree.reachable();
        self.erase_unused(tree)?;
        let links = count_links(tree, &order);

        // A folder names its entries' places, so all places are chosen first.
        let (mut numbers, mut end) = (vec![0; tree.0.len()], usize::from(ROOT_NUMBER) * SLOT);
        let mut in_blocks = 0;
        for &(id, parent) in &order {
            let head = INODE + metadata::extended(&tree[id].attributes)?.len();
            let data = own_data(tree, id, parent, &numbers)?.len();
            let tail = if is_inline(head, data) { data } else { 0 };
            in_blocks += (data - tail).next_multiple_of(BLOCK);
            if id != Tree::ROOT && end % BLOCK + head + tail > BLOCK {
                end = end.next_multiple_of(BLOCK);
            }
            numbers[id.0] = end / SLOT;
            end = (end + head + tail).next_multiple_of(SLOT);
        }

        let mut next = self.length + (in_blocks + end.next_multiple_of(BLOCK)) as u64;
        let place = |device: &Device| {
            next += device.size;
            next - device.size..next
        };
        let places: Vec<_> = self.devices.iter().map(place).collect();

        let mut area = Vec::with_capacity(end);
        for (&(id, parent), serial) in order.iter().zip(1..) {
            let (node, data) = (&tree[id], own_data(tree, id, parent, &numbers)?);
            let extended = metadata::extended(&node.attributes)?;
            let (extent, tail) = match node.content {
                Content::File(extent) => (Some(extent), &[][..]),
                _ if is_inline(INODE + extended.len(), data.len()) => (None, &data[..]),
                _ => (Some(self.add(&data[..], data.len() as u64)?), &[][..]),
            };
            let start = |extent: Extent| extent.device.map_or(0, |device| places[device].start) + extent.offset;
            let block = extent.map(|it| fit(start(it) / PAGE, "the root")).transpose()?;
            let size = extent.map_or(tail.len() as u64, |it| it.size);
            area.resize(numbers[id.0] * SLOT, 0);
            area.extend(Inode { node, serial, links: links[id.0], size, block, extended: &extended }.encode()?);
            area.extend(tail);
        }
        let inode_area = fit(self.add(&area[..], area.len() as u64)?.offset / PAGE, "the root")?;
        self.out.flush()?;
        let blocks = fit(self.length / PAGE, "the root")?;
        let mut head = metadata::superblock(ROOT_NUMBER, order.len() as u64, blocks, inode_area);
        let mut slots = Vec::new();
        for (device, place) in self.devices.iter().zip(&places) {
            let [first, end] = [place.start, place.end].map(|offset| fit::<u32, _>(offset / PAGE, "the root"));
            let first = first?;
            slots.push((&device.tag[..], first, end? - first));
        }
        if !slots.is_empty() {
            metadata::add_devices(&mut head, &slots)?;
        }
        self.out.get_ref().write_all_at(&head, 0).map(|()| places)
    }

    fn erase_unused(&mut self, tree: &Tree) -> io::Result<()> {
        self.out.flush()?;
        let mut used: Vec<_> = tree.extents().map(|(_, extent)| extent).filter(|it| it.device.is_none()).collect();
        used.push(Extent { device: None, offset: self.length, size: 0 });
        used.sort_by_key(|extent| extent.offset);
        let (out, mut start) = (self.out.get_ref(), PAGE);
        for Extent { offset, size, .. } in used {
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
