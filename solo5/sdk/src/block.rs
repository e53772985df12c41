//! Block devices.

use alloc::ffi::CString;
use alloc::vec::Vec;
use core::pin::Pin;
use core::task::{Context, Poll};

use solo5_abi::nabla::operation;

use crate::reactor::Ticket;
use crate::{Error, Result, check, sys};

/// Offsets and lengths are multiples of [`sector_size`](Self::sector_size).
///
/// The calls that return futures are queued. Each takes its place in the queue when it is called, and all that are
/// waiting go to the device together when the tasks have nothing else to do. They complete in any order. A queued read
/// or write is at most 1 MiB; any number may be outstanding.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    handle: u64,
    info: sys::BlockInfo,
}

impl Block {
    pub fn acquire(name: &str) -> Result<Self> {
        let name = CString::new(name).map_err(|_| Error::NoDevice)?;
        let mut block = Self { handle: 0, info: sys::BlockInfo::default() };
        // SAFETY: the name is a C string.
        let result = unsafe { sys::solo5_block_acquire(name.as_ptr(), &mut block.handle, &mut block.info) };
        check(result).and(Ok(block)).or(Err(Error::NoDevice))
    }

    pub fn capacity(&self) -> u64 {
        self.info.capacity
    }

    pub fn sector_size(&self) -> usize {
        self.info.block_size
    }

    pub fn read_blocking(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        // SAFETY: the buffer is writable for its length, and the call is done with it when it returns.
        check(unsafe { sys::solo5_block_read(self.handle, offset, buffer.as_mut_ptr(), buffer.len()) })
    }

    pub fn write_blocking(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        // SAFETY: the bytes are readable for their length, and the call is done with them when it returns.
        check(unsafe { sys::solo5_block_write(self.handle, offset, bytes.as_ptr(), bytes.len()) })
    }

    /// Waits until every completed write would survive a power cut.
    pub fn flush_blocking(&self) -> Result<()> {
        check(sys::solo5_block_flush(self.handle))
    }

    /// Fills the buffer, up to its length.
    pub fn read(&self, offset: u64, buffer: Vec<u8>) -> Transfer {
        Transfer(Ticket::new(self.handle, operation::READ, offset, buffer.len() as u64, buffer))
    }

    pub fn write(&self, offset: u64, bytes: Vec<u8>) -> Transfer {
        Transfer(Ticket::new(self.handle, operation::WRITE, offset, bytes.len() as u64, bytes))
    }

    /// Covers the writes that have completed by now.
    pub fn flush(&self) -> Completion {
        Completion(Ticket::new(self.handle, operation::FLUSH, 0, 0, Vec::new()))
    }

    /// Until it is written again, the range reads as its old bytes or as zeroes.
    pub fn discard(&self, offset: u64, length: u64) -> Completion {
        Completion(Ticket::new(self.handle, operation::DISCARD, offset, length, Vec::new()))
    }
}

/// A queued read or write, which hands its buffer back whatever the result. Dropping it doesn't cancel the request:
/// the buffer is freed when the device is done with it.
#[must_use = "only awaiting a request shows whether it succeeded"]
pub struct Transfer(Ticket);

impl Future for Transfer {
    type Output = (Result<()>, Vec<u8>);

    fn poll(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Self::Output> {
        self.0.poll(context.waker())
    }
}

/// A queued flush or discard. Dropping it doesn't cancel the request.
#[must_use = "only awaiting a request shows whether it succeeded"]
pub struct Completion(Ticket);

impl Future for Completion {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Self::Output> {
        self.0.poll(context.waker()).map(|(result, _)| result)
    }
}
