//! A sparse file that the launcher has opened for one guest, such as its writable layer.

use std::fs::File;
use std::os::fd::OwnedFd;

use crate::Error;
use crate::backing::SMALLEST_SECTOR;
use crate::control::PrivateDisk;

/// It is locked already, or has no name by which another could open it.
#[derive(Debug)]
pub struct SparseFile {
    pub file: File,
    /// What messages call it.
    pub label: String,
    pub capacity: u64,
    /// The file is empty, and gets its length when a server is started for it.
    pub is_blank: bool,
    /// It ends with the guest, so nothing need be made durable.
    pub is_temporary: bool,
}

impl SparseFile {
    /// What a private server is given.
    pub(crate) fn for_server(&self, read_only: bool) -> Result<(PrivateDisk, OwnedFd), Error> {
        let Self { ref file, ref label, capacity, is_blank, is_temporary } = *self;
        let failed = |cause| Error::Prepare { label: label.clone(), cause };
        if is_blank {
            file.set_len(capacity).map_err(failed)?;
        }
        let disk =
            PrivateDisk { label: label.clone(), capacity, sector_size: SMALLEST_SECTOR, read_only, is_temporary };
        Ok((disk, file.try_clone().map_err(failed)?.into()))
    }
}
