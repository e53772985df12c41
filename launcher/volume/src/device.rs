//! A volume's file, as the disk of the library OS's ext4. Each request is done as it is submitted.
//!
//! The first block, without which nobody can mount the volume, stays in memory until all else has been written.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::UNIX_EPOCH;
use std::{io, slice};

use libos_dirty::Table;
use libos_ext4::{BLOCK, BlockCompletion, BlockRequest, Error, Host, Result, Time};
use solo5_abi::nabla::{operation, status};

use crate::ext4;

pub struct Device {
    file: File,
    capacity: u64,
    /// Whether the file has a name, under which it could be found after a power cut.
    is_named: bool,
    first_block: RefCell<[u8; BLOCK]>,
    completed: RefCell<Vec<BlockCompletion>>,
    failure: Cell<Option<io::Error>>,
}

impl Device {
    pub fn new(file: File, is_named: bool) -> io::Result<Self> {
        let (capacity, first_block) = (file.metadata()?.len(), ext4::first_block(&file)?.into());
        Ok(Self { file, capacity, is_named, first_block, completed: RefCell::default(), failure: Cell::new(None) })
    }

    /// From now until [`Self::finish`], the volume is known to hold nothing.
    pub fn begin(&self) -> io::Result<()> {
        self.file.write_all_at(&ext4::unfinished(), 0).and_then(|()| self.sync())
    }

    pub fn finish(&self) -> io::Result<()> {
        self.sync()?;
        self.file.write_all_at(&*self.first_block.borrow(), 0).and_then(|()| self.sync())
    }

    /// Why the last request that failed did.
    pub fn failure(&self) -> Option<io::Error> {
        self.failure.take()
    }

    fn sync(&self) -> io::Result<()> {
        if self.is_named { self.file.sync_data() } else { Ok(()) }
    }

    fn note(&self, outcome: io::Result<()>) -> Result<()> {
        outcome.map_err(|cause| self.failure.set(Some(cause))).or(Err(Error::Device))
    }

    /// Requests are whole blocks.
    fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.note(match bytes.split_first_chunk() {
            Some((first, rest)) if offset == 0 => {
                self.first_block.replace(*first);
                self.file.write_all_at(rest, BLOCK as u64)
            }
            _ => self.file.write_all_at(bytes, offset),
        })
    }

    /// # Safety
    /// The request's buffer is valid, and nothing else uses it.
    #[expect(clippy::cast_possible_truncation, reason = "x86-64 only, and a status is below 4")]
    unsafe fn perform(&self, request: &BlockRequest) -> BlockCompletion {
        let &BlockRequest { tag, offset, buffer, length, .. } = request;
        let (start, length) = (buffer as *mut u8, length as usize);
        let outcome = match request.operation {
            // SAFETY: the caller's promise.
            operation::READ => self.read(offset, unsafe { slice::from_raw_parts_mut(start, length) }),
            // SAFETY: likewise.
            operation::WRITE => self.write(offset, unsafe { slice::from_raw_parts(start, length) }),
            // Nothing counts before `finish`, and a discarded range may keep its bytes.
            _ => Ok(()),
        };
        BlockCompletion { tag, status: outcome.map_or(status::FAILED, |()| status::OK) as u32, reserved: 0 }
    }
}

impl Host for Device {
    fn capacity(&self) -> u64 {
        self.capacity
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.note(self.file.read_exact_at(buffer, offset))?;
        if let Some(first) = buffer.first_chunk_mut().filter(|_| offset == 0) {
            *first = *self.first_block.borrow();
        }
        Ok(())
    }

    /// No program has been promised anything, so a full disk may show only at the write.
    fn allocate(&self, _: u64, _: u64) -> Result<()> {
        Ok(())
    }

    fn dirty_table(&self) -> Table {
        Table::unlisted()
    }

    unsafe fn submit(&self, requests: &[BlockRequest]) -> Result<usize> {
        // SAFETY: the caller's promise is the same.
        self.completed.borrow_mut().extend(requests.iter().map(|request| unsafe { self.perform(request) }));
        Ok(requests.len())
    }

    fn collect(&self, completions: &mut [BlockCompletion]) -> usize {
        let mut completed = self.completed.borrow_mut();
        let count = completed.len().min(completions.len());
        completions[..count].copy_from_slice(completed.drain(..count).as_slice());
        count
    }

    fn wait(&self) {}

    fn wake(&self) {}

    fn now(&self) -> Time {
        UNIX_EPOCH.elapsed().unwrap_or_default().into()
    }

    fn is_short_of_memory(&self) -> bool {
        false
    }

    /// The call that met the error returns it too.
    fn report(&self, _: Error) {}
}
