//! A process's mappings.

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::ops::Range;

use crate::file::OpenFile;

#[derive(Default)]
pub struct AddressSpace {}

/// A line of `/proc/self/maps`.
pub struct Mapping {
    pub range: Range<u64>,
    /// `PROT_*`
    pub rights: u32,
    pub shared: bool,
    /// The file, and the offset in it.
    pub file: Option<(Rc<OpenFile>, u64)>,
    /// `[stack]`, `[heap]` or nothing.
    pub label: &'static str,
    /// How many of its bytes count against `--mem`.
    pub charged: u64,
}

impl AddressSpace {
    pub fn mappings(&self) -> Vec<Mapping> {
        Vec::new()
    }
}
