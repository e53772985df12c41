//! What the library OS asks of its keeper, the helper through which guests take turns on a volume.
//!
//! The keeper is one of the guest's block devices, with sectors of one byte. A request's offset names a [`Call`], and a
//! volume by its place among those devices. For a volume that no other guest can have, each is `INVALID`.

/// In the manifest.
pub const DEVICE: &str = "keeper";
/// The most that one guest can put on a volume's board. Only the guests know what the bytes mean.
pub const LONGEST_NOTICE: usize = 252 << 10;
/// A notice is a whole number of records of this size, so that none can change the meaning of the next.
pub const RECORD_SIZE: usize = 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Call {
    /// A discard that succeeds once it is the guest's turn, or is `INVALID` after a short while.
    Take,
    /// A discard that ends the turn.
    GiveChanged,
    GiveUnchanged,
    /// A discard that completes when another guest waits for a turn, or this one's is over.
    AwaitRival,
    /// A write of one byte, and then the notice that replaces the guest's last.
    Post,
    /// A read that brings a [`Summary`], and then the notices of the others if they fit.
    Look,
}

impl Call {
    pub fn offset(self, volume: u8) -> u64 {
        u64::from_le_bytes([self as u8, volume, 0, 0, 0, 0, 0, 0])
    }

    /// With the volume.
    pub fn at(offset: u64) -> Option<(Self, u8)> {
        use Call::*;
        let [call, volume, 0, 0, 0, 0, 0, 0] = offset.to_le_bytes() else { return None };
        [Take, GiveChanged, GiveUnchanged, AwaitRival, Post, Look].get(usize::from(call)).map(|call| (*call, volume))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    /// Goes up by one after each turn that may have changed the volume.
    pub version: u64,
    /// How many other guests have the volume.
    pub others: u64,
    /// Of all their notices.
    pub length: u64,
}

impl Summary {
    pub const SIZE: usize = 24;

    pub fn encode(self) -> [[u8; 8]; 3] {
        [self.version, self.others, self.length].map(u64::to_le_bytes)
    }

    /// With the bytes that follow it.
    pub fn decode(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (head, rest) = bytes.split_at_checked(Self::SIZE)?;
        let [version, others, length] = head.as_chunks().0.first_chunk()?.map(u64::from_le_bytes);
        Some((Self { version, others, length }, rest))
    }
}
