//! A Linux guest's shared memory, for the helpers that read its dirty tables after its death.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;

use libos_dirty::{Damaged, Memory};
use nabla_host::channel::Channel;
use nabla_host::descriptors;

pub struct GuestMemory {
    pub file: File,
    /// The most of it that the tables may refer to.
    pub most_bytes: u64,
}

impl GuestMemory {
    /// Opens it anew, only for reading, and without the locks of `memory`.
    pub fn open(memory: BorrowedFd, most_bytes: u64) -> io::Result<Self> {
        File::open(descriptors::path(&memory)).map(|file| Self { file, most_bytes })
    }

    pub fn send(&self, helper: &Channel) -> io::Result<()> {
        helper.send(&self.most_bytes, &[self.file.as_fd()])
    }

    /// `None` if the parent has closed the channel without sending one.
    pub fn receive(parent: &Channel) -> io::Result<Option<Self>> {
        let Some((most_bytes, descriptors)) = parent.receive()? else { return Ok(None) };
        let [file] = descriptors.try_into().map_err(|_| io::ErrorKind::InvalidData)?;
        Ok(Some(Self { file: file.into(), most_bytes }))
    }
}

impl Memory for GuestMemory {
    fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<(), Damaged> {
        self.file.read_exact_at(bytes, offset).or(Err(Damaged))
    }
}
