//! Moves bytes between a socket and the journal, so that no kill can hide how many have moved.
//!
//! `sendmmsg` and `recvmmsg` store their count in memory before they return. Here that memory is the journal's.

use std::cell::UnsafeCell;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::null_mut;

use rustix::io::{Errno, Result};

use super::{Area, Entry, Kept, Side};

const NO_COUNT: u32 = u32::MAX;

#[repr(C)]
pub struct Transfer {
    /// One more than the record, or 0 between calls.
    record: Kept<usize>,
    /// Twice the side, plus 1 if it is a lane's end that moves and not its start.
    position: Kept<usize>,
    before: Kept<usize>,
    header: UnsafeCell<libc::mmsghdr>,
}

impl Area {
    fn position(&self, record: usize, position: usize) -> Option<&Kept<usize>> {
        let lane = self.records.get(record)?.lanes.get(position / 2)?;
        Some([&lane.start, &lane.end][position % 2])
    }

    /// Adds the count to the position. It can be repeated.
    fn conclude(&self) -> Option<usize> {
        let Transfer { record, position, before, header } = &self.transfer;
        // SAFETY: no call is under way.
        let count = unsafe { (&raw const (*header.get()).msg_len).read_volatile() };
        let position = record.get().checked_sub(1).and_then(|record| self.position(record, position.get()));
        let count = (count != NO_COUNT).then_some(count as usize);
        position.zip(count).inspect(|(position, count)| position.set(before.get().saturating_add(*count)));
        record.set(0);
        count
    }

    /// Returns the record of a call that moved nothing, and so may have taken its socket's error with it.
    pub fn conclude_last_transfer(&self) -> Option<usize> {
        let record = self.transfer.record.get().checked_sub(1);
        record.filter(|_| self.conclude().is_none())
    }
}

impl Entry {
    fn transfer(
        &self,
        position: usize,
        mut bytes: libc::iovec,
        call: impl FnOnce(*mut libc::mmsghdr),
    ) -> Result<usize> {
        let transfer = &self.area.transfer;
        // SAFETY: all zeroes is a header, and no other reference to it exists.
        unsafe {
            let message = libc::msghdr { msg_iov: &raw mut bytes, msg_iovlen: 1, ..std::mem::zeroed() };
            transfer.header.get().write_volatile(libc::mmsghdr { msg_hdr: message, msg_len: NO_COUNT });
        }
        transfer.position.set(position);
        transfer.before.set(self.area.position(self.place, position).expect("it is a lane's").get());
        transfer.record.set(self.place + 1);
        call(transfer.header.get());
        let errno = Errno::from_io_error(&std::io::Error::last_os_error());
        // SAFETY: the call is over.
        if unsafe { (*transfer.header.get()).msg_len } == NO_COUNT && errno != Some(Errno::AGAIN) {
            // The record stays named until the next call, by when the error is in its marks.
            return Err(errno.unwrap_or(Errno::IO));
        }
        self.area.conclude().ok_or(Errno::AGAIN)
    }

    /// Moves the lane's start on by what the socket takes.
    pub fn send(&self, side: Side, socket: BorrowedFd, bytes: &[u8], is_urgent: bool) -> Result<usize> {
        let flags = libc::MSG_NOSIGNAL | if is_urgent { libc::MSG_OOB } else { 0 };
        let bytes = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
        self.transfer(2 * side as usize, bytes, |header| {
            // SAFETY: it reads `bytes`, and writes only the header.
            unsafe { libc::sendmmsg(socket.as_raw_fd(), header, 1, flags) };
        })
    }

    /// Moves the lane's end on by what the socket gives.
    pub fn receive(&self, side: Side, socket: BorrowedFd, room: &mut [u8]) -> Result<usize> {
        let room = libc::iovec { iov_base: room.as_mut_ptr().cast(), iov_len: room.len() };
        self.transfer(2 * side as usize + 1, room, |header| {
            // SAFETY: it writes only `room` and the header.
            unsafe { libc::recvmmsg(socket.as_raw_fd(), header, 1, 0, null_mut()) };
        })
    }
}
