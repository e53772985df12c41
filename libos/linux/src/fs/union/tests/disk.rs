//! A disk in memory, which remembers what it held at each flush.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::os::unix::fs::FileExt;
use std::process::Command;
use std::rc::Rc;

use solo5_abi::nabla::{operation, status};

use crate::Result;
use crate::fs::volume::Disk;
use crate::memory::PAGE_SIZE;
use crate::platform::convert::{Integer, to_usize};
use crate::platform::{BlockCompletion, BlockDevice, BlockRequest, RequestQueue};
use crate::sched::Lock;
use crate::testing::DISK_HANDLE;

const CAPACITY: u64 = 16 << 20;

/// By byte offset. Those that are missing are zeroes.
pub type Blocks = BTreeMap<u64, Rc<[u8]>>;

#[derive(Default)]
pub struct MemoryDisk {
    pub blocks: Lock<Blocks>,
    /// Only while it is `Some`.
    pub flushed: Lock<Option<Vec<Blocks>>>,
    pub requests: Cell<usize>,
    finished: Lock<Vec<u64>>,
}

impl MemoryDisk {
    pub fn with(blocks: Blocks) -> Rc<Self> {
        Rc::new(Self { blocks: Lock::new(blocks), ..Self::default() })
    }

    /// With the smallest cache.
    pub fn attach(self: &Rc<Self>) -> Disk {
        Disk { block: self.clone(), name: "the layer".into(), cache_size: 0, host_free: None, is_temporary: false }
    }
}

/// `e2fsck` replays the journal and frees the orphans, and then has nothing to ask.
pub fn assert_clean(blocks: &Blocks) {
    let file = tempfile::NamedTempFile::new_in("/dev/shm").or_else(|_| tempfile::NamedTempFile::new()).unwrap();
    file.as_file().set_len(CAPACITY).unwrap();
    blocks.iter().for_each(|(offset, bytes)| file.as_file().write_all_at(bytes, *offset).unwrap());
    for options in ["-p", "-fn"] {
        let output = Command::new("e2fsck").env("PATH", "/usr/sbin:/sbin").arg(options).arg(file.path()).output();
        let output = output.expect("e2fsprogs is installed");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
    }
}

impl BlockDevice for MemoryDisk {
    fn name(&self) -> &str {
        "layer"
    }

    fn capacity(&self) -> u64 {
        CAPACITY
    }

    fn sector_size(&self) -> usize {
        PAGE_SIZE
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.requests.update(|count| count + 1);
        for (offset, block) in (offset..).step_by(PAGE_SIZE).zip(buffer.chunks_mut(PAGE_SIZE)) {
            let found = self.blocks.inspect(move |blocks| blocks.get(&offset).cloned());
            block.copy_from_slice(found.as_deref().unwrap_or(&[0; PAGE_SIZE]));
        }
        Ok(())
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.requests.update(|count| count + 1);
        let new: Vec<_> = (offset..).step_by(PAGE_SIZE).zip(bytes.chunks(PAGE_SIZE).map(Rc::from)).collect();
        self.blocks.update(move |blocks| blocks.extend(new));
        Ok(())
    }

    fn flush(&self) -> Result<()> {
        let now = self.flushed.inspect(Option::is_some).then(|| self.blocks.get());
        self.flushed.update(move |flushed| flushed.as_mut().map(|flushed| flushed.extend(now)));
        Ok(())
    }

    fn allocate(&self, _: u64, _: u64) -> Result<()> {
        self.requests.update(|count| count + 1);
        Ok(())
    }
}

impl RequestQueue for MemoryDisk {
    fn handle(&self) -> u32 {
        DISK_HANDLE
    }

    unsafe fn submit(&self, requests: &[BlockRequest]) -> Result<usize> {
        for &BlockRequest { tag, offset, buffer, length, operation, .. } in requests {
            let bytes = std::ptr::slice_from_raw_parts_mut(buffer as *mut u8, to_usize(length));
            match operation {
                // SAFETY: the caller's promise.
                operation::READ => self.read(offset, unsafe { &mut *bytes })?,
                // SAFETY: as above.
                operation::WRITE => self.write(offset, unsafe { &*bytes })?,
                operation::DISCARD => {
                    self.blocks.update(move |all| all.retain(|at, _| !(offset..offset + length).contains(at)))
                }
                _ => self.flush()?,
            }
            self.finished.update(move |finished| finished.push(tag));
        }
        Ok(requests.len())
    }

    /// One at a time, so that a writer outruns the disk and has to wait.
    fn collect(&self, completions: &mut [BlockCompletion]) -> usize {
        let tag = self.finished.update(|finished| (!finished.is_empty()).then(|| finished.remove(0)));
        tag.map(|tag| completions[0] = BlockCompletion { tag, status: status::OK.low_bits(), reserved: 0 })
            .iter()
            .count()
    }
}
