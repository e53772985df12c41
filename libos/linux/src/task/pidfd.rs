//! A file that stands for a process.

use alloc::format;
use alloc::rc::Rc;
use alloc::string::String;
use alloc::vec::Vec;

use linux_raw_sys::general::O_RDWR;

use super::{Context, Process};
use crate::fs::file::{File, OpenFile};
use crate::sched::wait::{Events, READABLE, WaitQueue};
use crate::{Errno, Result, fs};

struct ProcessFile(Rc<Process>);

pub fn open(process: Rc<Process>, flags: u32, cx: &Context) -> Result<i32> {
    cx.descriptors().add(OpenFile::new(ProcessFile(process), O_RDWR | flags), true, cx)
}

pub fn process_of(open: &OpenFile) -> Result<Rc<Process>> {
    open.downcast::<ProcessFile>().map(|file| file.0.clone()).ok_or(Errno::EBADF)
}

impl File for ProcessFile {
    fn name(&self, _: &fs::Context) -> Vec<u8> {
        b"anon_inode:[pidfd]".into()
    }

    fn details(&self, cx: &fs::Context) -> String {
        let id = self.0.leader(Context::of(cx)).map_or(-1, |_| self.0.id);
        format!("Pid:\t{id}\nNSpid:\t{id}\n")
    }

    fn readiness(&self, _: &fs::Context) -> Events {
        if self.0.ending().is_some() { READABLE } else { 0 }
    }

    fn wait_queue(&self) -> Option<&WaitQueue> {
        Some(&self.0.family.changed)
    }
}
