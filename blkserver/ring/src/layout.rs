//! What lies where in a ring's memory.

use core::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};

pub const VERSION: u32 = 1;
/// The first bytes of every ring, written by whoever creates it. The rest starts as zeroes.
pub const SIGNATURE: [u8; 8] = {
    let [a, b, c, d] = VERSION.to_le_bytes();
    [b'S', b'5', b'B', b'R', a, b, c, d]
};

pub const PAGE: usize = 4096;
/// Any `u8` names a slot.
pub const SLOTS: usize = 256;
/// The data area's first pages hold queued requests.
pub const QUEUE_PAGES: usize = 1024;
/// The rest is split into lanes, for the calls that wait and for read-ahead.
pub const LANES: usize = 4;
pub const LANE_PAGES: usize = 32;
pub const DATA_SIZE: usize = (QUEUE_PAGES + LANES * LANE_PAGES) * PAGE;
pub const DATA_START: usize = size_of::<Control>();
/// The size of the memfd, which both ends map shared and writable.
pub const RING_SIZE: usize = DATA_START + DATA_SIZE;

/// The operation after those that a guest can queue. It sets room aside for a range of a sparse file.
pub const ALLOCATE: u32 = 5;

/// All that precedes the data area.
#[repr(C)]
pub struct Control {
    pub signature: AtomicU64,
    pub server: Presence,
    pub client: Presence,
    pub slots: Slots,
}

#[repr(C, align(4096))]
pub struct Slots(pub [Slot; SLOTS]);

/// What one end tells the other about itself. Processors fetch cache lines in pairs, hence the alignment.
#[repr(C, align(128))]
pub struct Presence {
    /// Not zero: ring my doorbell when you have published something.
    pub asleep: AtomicU32,
    /// One more than the number of the processor that this end last ran on. Only a hint.
    pub processor: AtomicU32,
}

/// A request, pending while the sequence numbers in `request` and `reply` differ.
#[repr(C, align(64))]
pub struct Slot {
    /// The client's last store: a [`Stamp`] whose byte names the slot that the next request will use.
    pub request: AtomicU64,
    pub offset: AtomicU64,
    pub length: AtomicU64,
    pub operation: AtomicU32,
    /// Where the bytes are, counted in pages from the start of the data area.
    pub page: AtomicU32,
    /// The server's only store: a [`Stamp`] whose byte is the status.
    pub reply: AtomicU64,
}

/// A 56-bit sequence number above one byte, so that one store publishes both.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stamp(pub u64);

impl Stamp {
    pub fn new(sequence: u64, byte: u8) -> Self {
        Self(sequence << 8 | u64::from(byte))
    }

    pub fn load(word: &AtomicU64) -> Self {
        Self(word.load(Ordering::Acquire))
    }

    pub fn publish(self, word: &AtomicU64) {
        word.store(self.0, Ordering::Release);
    }

    pub fn sequence(self) -> u64 {
        self.0 >> 8
    }

    pub fn byte(self) -> u8 {
        self.0.to_le_bytes()[0]
    }
}

impl Control {
    pub fn is_this_version(&self) -> bool {
        self.signature.load(Ordering::Relaxed) == u64::from_le_bytes(SIGNATURE)
    }

    /// Whether a request awaits its reply.
    pub fn has_pending(&self) -> bool {
        self.slots.0.iter().any(|slot| Stamp::load(&slot.request).sequence() != Stamp::load(&slot.reply).sequence())
    }

    /// The latest request, which names the slot of the next.
    pub fn newest(&self) -> Stamp {
        self.slots.0.iter().map(|slot| Stamp::load(&slot.request)).max().unwrap_or(Stamp(0))
    }

    pub fn slot(&self, index: u8) -> &Slot {
        &self.slots.0[usize::from(index)]
    }
}

// Each end stores and then loads what the other stores. Without both fences, both loads can miss.
impl Presence {
    /// The owner must look for work once more after this, before it blocks.
    pub fn announce_sleep(&self) {
        self.asleep.store(1, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    pub fn announce_waking(&self) {
        self.asleep.store(0, Ordering::Relaxed);
    }

    /// For the other end, after it has published: true if it must ring the owner's doorbell.
    pub fn needs_waking(&self) -> bool {
        fence(Ordering::SeqCst);
        self.asleep.load(Ordering::Relaxed) != 0 && self.asleep.swap(0, Ordering::Relaxed) != 0
    }

    /// Notes where the owner runs. True if `other` last ran there too, so that spinning would only keep it waiting.
    pub fn shares_processor_with(&self, other: &Self) -> bool {
        let here = crate::pace::processor();
        if self.processor.load(Ordering::Relaxed) != here {
            self.processor.store(here, Ordering::Relaxed);
        }
        here != 0 && other.processor.load(Ordering::Relaxed) == here
    }
}

const _: () = {
    assert!(core::mem::offset_of!(Control, server) == 128);
    assert!(core::mem::offset_of!(Control, client) == 256);
    assert!(core::mem::offset_of!(Control, slots) == PAGE);
    assert!(core::mem::offset_of!(Slot, reply) == 32);
    assert!(size_of::<Slot>() == 64);
    assert!(DATA_START == 5 * PAGE);
    assert!(SLOTS > solo5_abi::nabla::QUEUE_DEPTH + LANES + 1);
};
