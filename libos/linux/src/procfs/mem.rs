//! `/proc/PID/mem`, in which an offset is an address.

use core::cell::Cell;

use linux_raw_sys::general::{SEEK_CUR, SEEK_SET};

use crate::fs::Context;
use crate::fs::file::{File, OpenFile};
use crate::fs::handle::{Handle, by_handle};
use crate::fs::transfer::in_steps;
use crate::memory::user::{Sink, Source};
use crate::task::{Thread, remote};
use crate::{Errno, Result};

pub struct MemoryFile {
    handle: Handle,
    memory: remote::Memory,
    position: Cell<u64>,
}

impl MemoryFile {
    pub(super) fn open(handle: Handle, of: &Thread, cx: &super::Context) -> Result<Self> {
        if !of.process.is_open_to_caller(cx) {
            return Err(Errno::EACCES);
        }
        Ok(Self { handle, memory: remote::Memory::of(&of.process, true, cx)?, position: Cell::new(0) })
    }
}

/// Memory that is gone is an empty file, and a page that isn't mapped is an error.
fn in_pieces(length: usize, start: u64, mut step: impl FnMut(u64, usize) -> Result<usize>) -> Result<usize> {
    in_steps(length, |done| match step(start.wrapping_add(done as u64), length - done) {
        Ok(0) => Err(Errno::EIO),
        Err(Errno::ESRCH) => Ok(0),
        outcome => outcome,
    })
}

impl File for MemoryFile {
    by_handle!();

    fn read(&self, open: &OpenFile, to: &mut Sink, cx: &mut Context) -> Result<usize> {
        self.read_at(open, to, self.position.get(), cx)
            .inspect(|&count| self.position.update(|it| it.wrapping_add(count as u64)))
    }

    fn write(&self, open: &OpenFile, from: &mut Source, cx: &mut Context) -> Result<usize> {
        self.write_at(open, from, self.position.get(), cx)
            .inspect(|&count| self.position.update(|it| it.wrapping_add(count as u64)))
    }

    fn read_at(&self, _: &OpenFile, to: &mut Sink, offset: u64, cx: &mut Context) -> Result<usize> {
        let cx = super::Context::of_mut(cx);
        in_pieces(to.remaining(), offset, |at, length| to.write(&self.memory.read(at, length, cx)?))
    }

    fn write_at(&self, _: &OpenFile, from: &mut Source, offset: u64, cx: &mut Context) -> Result<usize> {
        let cx = super::Context::of_mut(cx);
        in_pieces(from.remaining(), offset, |at, length| {
            self.memory.write(at, from, length, cx).inspect(|&it| from.skip(it))
        })
    }

    fn seek(&self, offset: i64, whence: u32, _: &mut Context) -> Result<u64> {
        self.position.set(match whence {
            SEEK_SET => offset.cast_unsigned(),
            SEEK_CUR => self.position.get().wrapping_add_signed(offset),
            _ => return Err(Errno::EINVAL),
        });
        Ok(self.position.get())
    }
}
