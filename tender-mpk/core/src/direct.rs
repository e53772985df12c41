//! Direct mode: the core does a disk's I/O itself. A queued request is done before its submission returns.

use solo5_abi::nabla::{BlockCompletion, BlockRequest, QUEUE_DEPTH, operation};
use tender_plan::{DIRECT_SPAN, Device};

use crate::hypercall::{Outcome, Refusal, reply};
use crate::lease;
use crate::memory::GuestRange;
use crate::syscall::{self, index};

/// All zeroes is an empty queue.
pub struct Direct {
    /// After a failed flush the kernel has dropped the data, and the next one would succeed.
    flush_failed: bool,
    first: usize,
    count: usize,
    finished: [BlockCompletion; QUEUE_DEPTH],
}

/// Cuts a transfer into the pieces that the filter allows.
fn transfer(device: &Device, offset: u64, length: usize, mut piece: impl FnMut(Piece) -> syscall::Result) -> Outcome {
    let mut done = 0;
    while done < length {
        let at = offset + done as u64;
        let most = if device.capacity - at >= DIRECT_SPAN { DIRECT_SPAN / 2 } else { device.sector_size };
        let size = index(most).min(length - done);
        // Inside a disk, a transfer is short only when the next would fail.
        if piece((at, done..done + size)) != Ok(size as u64) {
            return Err(Refusal::Failed);
        }
        done += size;
    }
    Ok(0)
}

/// An offset on the disk, and a part of the buffer.
type Piece = (u64, core::ops::Range<usize>);

impl Direct {
    pub fn read(device: &Device, offset: u64, bytes: &mut [u8]) -> Outcome {
        let length = bytes.len();
        // A disk writes to the pages whatever their rights have become, so none may be scanned meanwhile.
        let read = |(at, part): Piece| syscall::read_at(device.descriptor, &mut bytes[part], at);
        lease::undisturbed(|| transfer(device, offset, length, read))
    }

    pub fn write(device: &Device, offset: u64, bytes: &[u8]) -> Outcome {
        transfer(device, offset, bytes.len(), |(at, part)| syscall::write_at(device.descriptor, &bytes[part], at))
    }

    pub fn flush(&mut self, device: &Device) -> Outcome {
        self.flush_failed |= device.read_only == 0 && syscall::sync_data(device.descriptor).is_err();
        if self.flush_failed { Err(Refusal::Failed) } else { Ok(0) }
    }

    /// The request has been checked.
    pub fn submit(&mut self, device: &Device, request: &BlockRequest) -> Outcome {
        if self.count == QUEUE_DEPTH {
            return Err(Refusal::Again);
        }
        let buffer = GuestRange { start: request.buffer, length: request.length };
        let outcome = match request.operation {
            operation::READ => Self::read(device, request.offset, buffer.writable()?),
            operation::WRITE => Self::write(device, request.offset, buffer.readable()?),
            operation::FLUSH => self.flush(device),
            // A discarded range may keep its bytes.
            _ => Ok(0),
        };
        let status = (reply(outcome).status & 0xff) as u32;
        self.finished[(self.first + self.count) % QUEUE_DEPTH] =
            BlockCompletion { tag: request.tag, status, reserved: 0 };
        self.count += 1;
        Ok(0)
    }

    pub fn collect(&mut self, room: usize, store: impl Fn(usize, BlockCompletion)) -> usize {
        let count = room.min(self.count);
        (0..count).for_each(|at| store(at, self.finished[(self.first + at) % QUEUE_DEPTH]));
        self.first = (self.first + count) % QUEUE_DEPTH;
        self.count -= count;
        count
    }

    pub fn is_ready(&self) -> bool {
        self.count != 0
    }
}
