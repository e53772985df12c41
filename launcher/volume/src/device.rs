//! A volume's file, as the disk of the library OS's ext4. Each request is done as it is submitted.

use std::cell::RefCell;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::slice;
use std::time::{SystemTime, UNIX_EPOCH};

use libos_dirty::Table;
use libos_ext4::{BlockCompletion, BlockRequest, Error, Host, Result, Time};
use solo5_abi::nabla::{operation, status};

pub struct Device {
    file: File,
    capacity: u64,
    completed: RefCell<Vec<BlockCompletion>>,
}

impl Device {
    pub fn new(file: File) -> std::io::Result<Self> {
        Ok(Self { capacity: file.metadata()?.len(), file, completed: RefCell::default() })
    }

    /// # Safety
    /// The request's buffer is valid, and nothing else uses it.
    #[expect(clippy::cast_possible_truncation, reason = "x86-64 only, and a status is below 4")]
    unsafe fn perform(&self, request: &BlockRequest) -> BlockCompletion {
        let &BlockRequest { tag, offset, buffer, length, .. } = request;
        let (start, length) = (buffer as *mut u8, length as usize);
        let outcome = match request.operation {
            // SAFETY: the caller's promise.
            operation::READ => self.file.read_exact_at(unsafe { slice::from_raw_parts_mut(start, length) }, offset),
            // SAFETY: likewise.
            operation::WRITE => self.file.write_all_at(unsafe { slice::from_raw_parts(start, length) }, offset),
            operation::FLUSH => self.file.sync_data(),
            // A discarded range may keep its bytes.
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
        self.file.read_exact_at(buffer, offset).or(Err(Error::Device))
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
        let since = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        Time { seconds: since.as_secs().cast_signed(), nanoseconds: since.subsec_nanos() }
    }

    fn is_short_of_memory(&self) -> bool {
        false
    }

    /// The call that met the error returns it too.
    fn report(&self, _: Error) {}
}
