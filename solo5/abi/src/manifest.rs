//! The list of a guest's devices: a [`Header`], then its entries.
//!
//! An entry's index is the device's handle. The image declares names and kinds; the tender hands the guest a copy
//! with the rest filled in.

use core::mem::offset_of;

pub const VERSION: u32 = 1;
/// Entry 0 is reserved, which leaves 63 devices.
pub const MAX_ENTRIES: usize = 64;
/// Names are 1 to this many characters of `[A-Za-z0-9]`.
pub const MAX_NAME: usize = 67;

pub const KIND_BLOCK: u32 = 1;
pub const KIND_NET: u32 = 2;
/// The kind of entry 0. This kind and those above it need no attachment.
pub const KIND_RESERVED: u32 = 0x4000_0000;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Header {
    pub version: u32,
    pub entries: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Entry {
    /// Ends with a NUL.
    pub name: [u8; MAX_NAME + 1],
    pub kind: u32,
    pub properties: Properties,
    /// What an spt guest passes as the descriptor. It is the handle, never a descriptor of the host.
    pub token: i32,
    pub reserved: u32,
    pub attached: u8,
    pub padding: [u8; 7],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub union Properties {
    pub block: Block,
    pub net: Net,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Block {
    pub capacity: u64,
    pub block_size: u16,
    pub padding: [u8; 6],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Net {
    pub mac: [u8; 6],
    pub mtu: u16,
    pub padding: [u8; 8],
}

const _: () = {
    assert!(size_of::<Header>() == 8);
    assert!(size_of::<Entry>() == 104);
    assert!(offset_of!(Entry, kind) == 68);
    assert!(offset_of!(Entry, properties) == 72);
    assert!(offset_of!(Entry, token) == 88);
    assert!(offset_of!(Entry, attached) == 96);
};
