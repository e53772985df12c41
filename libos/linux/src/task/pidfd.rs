//! A file that stands for a process.

use alloc::rc::Rc;
use alloc::vec::Vec;

use linux_raw_sys::general::O_RDWR;

use super::Process;
use crate::file::{File, OpenFile};
use crate::ready::READABLE;
use crate::wait::{Events, WaitQueue};
use crate::{Errno, Result, descriptors};

struct ProcessFile(Rc<Process>);

pub fn open(process: Rc<Process>, flags: u32) -> Result<i32> {
    descriptors::add(OpenFile::new(ProcessFile(process), O_RDWR | flags), true)
}

pub fn process_of(open: &OpenFile) -> Result<Rc<Process>> {
    open.downcast::<ProcessFile>().map(|file| file.0.clone()).ok_or(Errno::EBADF)
}

impl File for ProcessFile {
    fn name(&self) -> Vec<u8> {
        b"anon_inode:[pidfd]".into()
    }

    fn readiness(&self) -> Events {
        if self.0.ending().is_some() { READABLE } else { 0 }
    }

    fn wait_queue(&self) -> Option<&WaitQueue> {
        Some(&self.0.family.changed)
    }
}
