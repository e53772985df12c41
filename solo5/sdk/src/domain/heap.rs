//! Inside a domain, the global allocator is the domain's heap, which the bindings manage.

use core::alloc::{GlobalAlloc, Layout};
use core::ops::Deref;

use super::Domain;
use crate::runtime::Heap;

unsafe extern "C" {
    safe fn solo5_domain_current() -> *const Domain;
    safe fn solo5_domain_aligned_alloc(alignment: usize, size: usize) -> *mut u8;
    fn solo5_domain_free(memory: *mut u8);
}

pub fn is_in_use() -> bool {
    !solo5_domain_current().is_null()
}

/// Holds the main program's heap.
pub struct Heaps(Heap);

impl Heaps {
    /// # Safety
    /// As [`Heap::empty`].
    pub const unsafe fn empty() -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { Heap::empty() })
    }
}

impl Deref for Heaps {
    type Target = Heap;

    fn deref(&self) -> &Heap {
        &self.0
    }
}

// SAFETY: no allocation crosses the gate, so each block goes back to the heap that it came from.
unsafe impl GlobalAlloc for Heaps {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the same contract.
        unsafe {
            if is_in_use() { solo5_domain_aligned_alloc(layout.align(), layout.size()) } else { self.0.alloc(layout) }
        }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the same contract.
        unsafe { if is_in_use() { solo5_domain_free(pointer) } else { self.0.dealloc(pointer, layout) } }
    }

    unsafe fn realloc(&self, old: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        if !is_in_use() {
            // SAFETY: the same contract.
            return unsafe { self.0.realloc(old, layout, size) };
        }
        let new = solo5_domain_aligned_alloc(layout.align(), size);
        if !new.is_null() {
            // SAFETY: both blocks are that long, and the caller gives the old one up.
            unsafe {
                new.copy_from_nonoverlapping(old, layout.size().min(size));
                solo5_domain_free(old);
            }
        }
        new
    }
}
