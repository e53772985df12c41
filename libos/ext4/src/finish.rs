//! Finishes the work of a guest that died with a volume mounted, from the records of its dirty table.
//!
//! The steps are those that the guest would have taken, in the same order, so a power cut meanwhile does no more harm.

use alloc::collections::BTreeMap;
use alloc::rc::Rc;
use alloc::vec;
use alloc::vec::Vec;
use core::sync::atomic::AtomicU8;
use core::sync::atomic::Ordering::SeqCst;

use libos_dirty::{Memory, Record};

use crate::cache::{CHUNK, CHUNK_BLOCKS, WriteMode};
use crate::disk::Disk;
use crate::file::MAX_SIZE;
use crate::inode::kind;
use crate::queue::Queue;
use crate::unsaved::Unsaved;
use crate::{BLOCK, BLOCK_BYTES, Error, Host, Ino, Result, Volume, index};

const DAMAGED: Error = Error::Damaged("guest's table of unsaved changes");
const CACHE_LIMIT: usize = 32 << 20;

/// How far [`finish`] has come. A step can be begun again, but not once the next has begun.
#[derive(Clone, Copy)]
enum Done {
    Requests = 1,
    /// From here on, a transaction in the journal is the one with the dirty blocks.
    Checkpoint,
    DirtyBlocks,
    MappedPages,
}

/// Leaves the volume clean, with every change that a call of the guest had finished. Nothing in `memory` is trusted,
/// and the records may refer to `most_bytes` of it.
///
/// `progress` starts as 0. If the caller is killed, another can go on with the same records and the same `progress`.
pub fn finish(
    host: Rc<dyn Host>,
    records: &[Record],
    memory: &dyn Memory,
    most_bytes: u64,
    progress: &AtomicU8,
) -> Result<()> {
    let is_done = |step: Done| progress.load(SeqCst) >= step as u8;
    let note = |step: Done| progress.fetch_max(step as u8, SeqCst);
    let mut unsaved: Vec<_> = records.iter().map(|it| Unsaved::decode(*it)).collect::<Option<_>>().ok_or(DAMAGED)?;
    if unsaved.iter().map(bytes_behind).fold(0, u64::saturating_add) > most_bytes {
        return Err(DAMAGED);
    }
    unsaved.sort_unstable();
    // It ends with a flush, which an earlier flusher's last writes need too.
    repeat_requests(&host, if is_done(Done::Requests) { &[] } else { &unsaved }, memory)?;
    note(Done::Requests);
    let volume = Volume::open(host, false, CACHE_LIMIT)?;
    volume.keep(
        unsaved.iter().filter_map(|it| if let Unsaved::Kept { first, last } = *it { Some(first..=last) } else { None }),
    );
    if is_done(Done::Checkpoint) && volume.has_transaction() {
        note(Done::DirtyBlocks);
    }
    volume.empty_journal()?;
    if !is_done(Done::DirtyBlocks) {
        volume.sync(false)?;
        note(Done::Checkpoint);
        volume.commit_restored(|disk| restore(disk, &unsaved, memory))?;
        note(Done::DirtyBlocks);
    }
    volume.read_orphans()?;
    let mut outcome = Ok(());
    if !is_done(Done::MappedPages) {
        for it in &unsaved {
            if let Unsaved::Mapped { ino, page, at } = *it {
                outcome = outcome.and(save_page(&volume, ino, page, &read(memory, at, BLOCK)?));
            }
        }
        // Unmounting frees the deleted files, which some of the pages may belong to.
        volume.sync(false)?;
        note(Done::MappedPages);
    }
    volume.unmount().and(outcome)
}

fn bytes_behind(it: &Unsaved) -> u64 {
    match *it {
        Unsaved::Request { length, .. } => length.into(),
        Unsaved::Chunk { .. } => CHUNK as u64,
        Unsaved::Undo { length, .. } => length.into(),
        Unsaved::Mapped { .. } => BLOCK_BYTES,
        _ => 0,
    }
}

fn read(memory: &dyn Memory, at: u64, length: usize) -> Result<Vec<u8>> {
    let mut bytes = vec![0; length];
    memory.read(at, &mut bytes).map(|()| bytes).or(Err(DAMAGED))
}

/// Some may have been done already, which does no harm.
fn repeat_requests(host: &Rc<dyn Host>, unsaved: &[Unsaved], memory: &dyn Memory) -> Result<()> {
    let mut queue = Queue::new(host.clone());
    for it in unsaved {
        match *it {
            Unsaved::Request { length: 0, .. } => drop(queue.flush_anyway()),
            Unsaved::Request { offset, at, length, .. } => {
                let is_whole = (offset | u64::from(length)).is_multiple_of(BLOCK_BYTES);
                if !is_whole || offset.saturating_add(length.into()) > host.capacity() {
                    return Err(DAMAGED);
                }
                let bytes = read(memory, at, length as usize)?;
                queue.write(offset / BLOCK_BYTES, &bytes.into(), 0..length as usize);
            }
            _ => {}
        }
    }
    // New data that the guest wrote in place must be durable before the commit that makes it part of a file.
    let last = queue.flush_anyway();
    loop {
        queue.collect(|_, _| {});
        queue.submit(|_, _| {});
        match queue.failed {
            true => return Err(Error::Device),
            false if queue.is_done(last) => return Ok(()),
            false => host.wait(),
        }
    }
}

/// Makes dirty what was dirty in the guest.
fn restore(disk: &mut Disk, unsaved: &[Unsaved], memory: &dyn Memory) -> Result<()> {
    let mut undo = BTreeMap::<_, Vec<_>>::new();
    for it in unsaved.iter().rev() {
        if let Unsaved::Undo { block, skip, length, at, .. } = *it {
            undo.entry(block).or_default().push((usize::from(skip)..usize::from(skip) + usize::from(length), at));
        }
    }
    disk.orphans.last = disk.superblock.last_orphan;
    for it in unsaved {
        match *it {
            Unsaved::Chunk { number, at, dirty, new_data, metadata } => {
                for bit in (0..CHUNK_BLOCKS).filter(|bit| dirty >> bit & 1 != 0) {
                    let block = number.saturating_mul(CHUNK_BLOCKS).saturating_add(bit);
                    if block >= disk.groups.blocks {
                        return Err(DAMAGED);
                    }
                    let mode = match (metadata >> bit & 1, new_data >> bit & 1) {
                        (1, _) => WriteMode::Metadata,
                        (_, 1) => WriteMode::NewData,
                        _ => WriteMode::Data,
                    };
                    let bytes = disk.cache.replace(block, mode);
                    memory.read(at.wrapping_add(bit * BLOCK_BYTES), bytes).or(Err(DAMAGED))?;
                    for (part, at) in undo.remove(&block).unwrap_or_default() {
                        memory.read(at, bytes.get_mut(part).ok_or(DAMAGED)?).or(Err(DAMAGED))?;
                    }
                }
            }
            Unsaved::Group { number, counts } => disk.groups.restore(index(number), counts).ok_or(DAMAGED)?,
            Unsaved::Freed { start, end } if start < end && disk.groups.contains(&(start..end)) => {
                disk.free(start..end);
            }
            Unsaved::Freed { .. } => return Err(DAMAGED),
            Unsaved::LastOrphan(ino) => disk.orphans.last = ino,
            Unsaved::Mounted
            | Unsaved::Request { .. }
            | Unsaved::Undo { .. }
            | Unsaved::Mapped { .. }
            | Unsaved::Kept { .. } => {}
        }
    }
    Ok(())
}

fn save_page(volume: &Volume, ino: Ino, page: u64, bytes: &[u8]) -> Result<()> {
    if volume.attributes(ino)?.mode >> 12 != kind::FILE {
        return Err(DAMAGED);
    }
    let offset = page.saturating_mul(BLOCK_BYTES).min(MAX_SIZE);
    let saved = volume.read(ino, offset, BLOCK)?;
    let bytes = &bytes[..saved.range.len()];
    if *bytes == saved.buffer[saved.range] { Ok(()) } else { volume.write(ino, offset, bytes).map(drop) }
}
