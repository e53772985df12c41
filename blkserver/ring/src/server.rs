//! The server's end. The client may rewrite any byte of the ring at any moment.

use core::sync::atomic::Ordering::Relaxed;

use solo5_abi::nabla::{MAX_QUEUED_LENGTH, operation};

use crate::cache;
use crate::client::to_usize;
use crate::layout::{ALLOCATE, Control, DATA_SIZE, DATA_START, PAGE, SLOTS, Slot, Stamp};

/// What a client may do. It is the server's own knowledge, never read from the ring.
#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    pub capacity: u64,
    /// A power of two.
    pub sector_size: u32,
    pub read_only: bool,
}

/// A checked request: its range is whole sectors of the volume, and `data` has room for it inside the ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    Read { offset: u64, length: usize, data: *mut u8 },
    Write { offset: u64, length: usize, data: *mut u8 },
    Discard { offset: u64, length: u64 },
    Allocate { offset: u64, length: u64 },
    Flush,
    Ping,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BadRequest;

/// Names a request that was taken, for [`Server::complete`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Ticket {
    pub sequence: u64,
    slot: u8,
    /// An earlier server may have begun it.
    pub replayed: bool,
}

/// How a request ended, numbered as [`solo5_abi::nabla::status`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Outcome {
    Done = 0,
    /// Only for [`Request::Allocate`].
    NoSpace = 1,
    Invalid = 2,
    Failed = 3,
}

pub struct Server {
    ring: *mut u8,
    bounds: Bounds,
    /// The newest request taken, which names the slot of the next.
    newest: Stamp,
    /// The slots that an earlier server left pending, newest first.
    backlog: [u8; SLOTS],
    backlog_count: usize,
}

impl Server {
    /// Takes over a ring, fresh or abandoned. The caller has fenced the earlier server's I/O, and rings the client
    /// whatever its flag says: that server may have died between clearing the flag and ringing.
    ///
    /// # Safety
    /// `ring` is a page-aligned mapping of [`RING_SIZE`](crate::RING_SIZE) bytes that outlives the result.
    pub unsafe fn resume(ring: *mut u8, bounds: Bounds) -> Self {
        let mut server = Self { ring, bounds, newest: Stamp(0), backlog: [0; SLOTS], backlog_count: 0 };
        let control = server.control();
        // The client goes on publishing. Only a second pass is sure to see all that precedes the first one's newest.
        let newest = control.newest();
        let mut pending = [Stamp(0); SLOTS];
        let mut count = 0;
        for index in 0..=u8::MAX {
            let slot = control.slot(index);
            let sequence = Stamp::load(&slot.request).sequence();
            if sequence <= newest.sequence() && sequence != Stamp::load(&slot.reply).sequence() {
                pending[count] = Stamp::new(sequence, index);
                count += 1;
            }
        }
        pending[..count].sort_unstable_by(|a, b| b.cmp(a));
        (server.newest, server.backlog, server.backlog_count) = (newest, pending.map(Stamp::byte), count);
        server
    }

    pub fn control(&self) -> &Control {
        // SAFETY: `resume` was promised a ring, and `Control` holds only atomics.
        unsafe { &*self.ring.cast() }
    }

    pub fn has_request(&self) -> bool {
        self.backlog_count != 0 || self.successor().is_some()
    }

    /// The oldest request not yet taken.
    pub fn take(&mut self) -> Option<(Ticket, Result<Request, BadRequest>)> {
        let ticket = if self.backlog_count != 0 {
            self.backlog_count -= 1;
            let slot = self.backlog[self.backlog_count];
            Ticket { sequence: Stamp::load(&self.control().slot(slot).request).sequence(), slot, replayed: true }
        } else {
            let slot = self.newest.byte();
            self.newest = self.successor()?;
            // The requests after this one are most likely in the slots after it.
            cache::will_read(core::ptr::from_ref(self.control().slot(self.newest.byte())).cast(), usize::MAX);
            Ticket { sequence: self.newest.sequence(), slot, replayed: false }
        };
        Some((ticket, self.check(self.control().slot(ticket.slot))))
    }

    /// After a batch of these, ring the client if it [needs waking](crate::layout::Presence::needs_waking).
    pub fn complete(&self, ticket: Ticket, outcome: Outcome) {
        Stamp::new(ticket.sequence, outcome as u8).publish(&self.control().slot(ticket.slot).reply);
    }

    fn successor(&self) -> Option<Stamp> {
        let stamp = Stamp::load(&self.control().slot(self.newest.byte()).request);
        (stamp.sequence() == self.newest.sequence() + 1).then_some(stamp)
    }

    /// Reads each field once, and checks and uses only that copy.
    fn check(&self, slot: &Slot) -> Result<Request, BadRequest> {
        let (offset, length) = (slot.offset.load(Relaxed), slot.length.load(Relaxed));
        let (operation, start) = (slot.operation.load(Relaxed), slot.page.load(Relaxed) as usize * PAGE);
        let Bounds { capacity, sector_size, read_only } = self.bounds;
        let on_volume = (1..=capacity).contains(&length)
            && offset <= capacity - length
            && (offset | length) & (u64::from(sector_size) - 1) == 0;
        let transferable = on_volume && length <= MAX_QUEUED_LENGTH && start + to_usize(length) <= DATA_SIZE;
        let data = self.ring.wrapping_add(DATA_START + start);
        match operation {
            operation::READ if transferable => Ok(Request::Read { offset, length: to_usize(length), data }),
            operation::WRITE if transferable && !read_only => {
                Ok(Request::Write { offset, length: to_usize(length), data })
            }
            operation::DISCARD if on_volume && !read_only => Ok(Request::Discard { offset, length }),
            ALLOCATE if on_volume && !read_only => Ok(Request::Allocate { offset, length }),
            operation::FLUSH => Ok(Request::Flush),
            operation::PING => Ok(Request::Ping),
            _ => Err(BadRequest),
        }
    }
}
