//! Protection domains: how an image declares them, and how it calls them.
//!
//! The image's writable segment holds, in this order: its entries, a [`Table`] with its [`Domain`]s, what else domains
//! may read, each domain's data on pages of its own, and the main program's data. A program header of type [`SEGMENT`]
//! covers the table.
//!
//! An entry is two words: a function, and its [`Domain`]. [`Table::gate`] is called with the entry in `r10` and the
//! function's arguments in `rdi`, `rsi`, `r8` and `r9`. It returns the function's result in `r8` with zero in `esi`, or
//! else something other than zero there. It keeps only `rsp`, `rbp`, the flags and the FS base.

/// `p_type`
pub const SEGMENT: u32 = u32::from_be_bytes(*b"nbld");
pub const VERSION: u64 = 1;
/// The processor has 16 keys. One is common to all, the tender has two, and the main program one.
pub const MAX_DOMAINS: usize = 12;
/// Without its NUL.
pub const MAX_NAME: usize = 39;

/// The tender fills in the gate and the exchange.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Table {
    pub version: u64,
    pub gate: u64,
    /// Memory that the main program and every domain may write, through which buffers pass.
    pub exchange: u64,
    pub exchange_size: u64,
    /// The size of all that the linker found for domains, defined or not.
    pub data_size: u64,
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Domain {
    /// [`Placement::rights`], or 0 while the domain is stopped. This and the next three are the guest's to set.
    pub rights: u64,
    pub stack_top: u64,
    pub thread_pointer: u64,
    pub faults: u64,
    /// This and the next count from the start of this structure.
    pub data_start: i64,
    pub data_end: i64,
    /// The tender rounds this and the next up to whole pages.
    pub stack_size: u64,
    pub heap_size: u64,
    pub placement: Placement,
    pub name: [u8; MAX_NAME + 1],
}

/// What the tender fills in.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Placement {
    /// The key register inside the domain.
    pub rights: u64,
    pub stack: u64,
    /// Above the stack.
    pub heap: u64,
    /// The domain's data as the file has it, read-only.
    pub template: u64,
}

const _: () = assert!(size_of::<Table>() == 40 && size_of::<Domain>() == 136);
