//! Joins a volume to the ring that was the guest's.

use std::cell::RefCell;
use std::io::ErrorKind;
use std::time::UNIX_EPOCH;

use blk_client::Session;
use libos_dirty::Table;
use libos_ext4::{BlockCompletion, BlockRequest, Error, Host, Result, Time};

pub struct Device {
    session: RefCell<Session>,
    capacity: u64,
    /// Taken from the ring, and not yet by the volume.
    completed: RefCell<Vec<BlockCompletion>>,
}

impl Device {
    pub fn new(session: Session, capacity: u64) -> Self {
        Self { session: session.into(), capacity, completed: RefCell::default() }
    }
}

impl Host for Device {
    fn capacity(&self) -> u64 {
        self.capacity
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.session.borrow_mut().read(offset, buffer).or(Err(Error::Device))
    }

    fn allocate(&self, offset: u64, length: u64) -> Result<()> {
        match self.session.borrow_mut().allocate(offset, length).map_err(|error| error.kind()) {
            Ok(()) => Ok(()),
            Err(ErrorKind::StorageFull) => Err(Error::NoSpace),
            Err(_) => Err(Error::Device),
        }
    }

    fn dirty_table(&self) -> Table {
        Table::unlisted()
    }

    unsafe fn submit(&self, requests: &[BlockRequest]) -> Result<usize> {
        // SAFETY: the caller's promise is the same.
        Ok(unsafe { self.session.borrow_mut().submit(requests) })
    }

    fn collect(&self, completions: &mut [BlockCompletion]) -> usize {
        let completed = &mut self.completed.borrow_mut();
        self.session.borrow_mut().collect(completed, false);
        completions.iter_mut().map_while(|slot| completed.pop().map(|completion| *slot = completion)).count()
    }

    fn wait(&self) {
        self.session.borrow_mut().collect(&mut self.completed.borrow_mut(), true);
    }

    fn wake(&self) {}

    fn now(&self) -> Time {
        UNIX_EPOCH.elapsed().unwrap_or_default().into()
    }

    fn is_short_of_memory(&self) -> bool {
        false
    }

    /// The same error ends the work, and is reported then.
    fn report(&self, _: Error) {}
}
