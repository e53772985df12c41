//! One heap for Rust, C and OCaml. `libc/shim.h` declares these functions.

use core::alloc::{GlobalAlloc, Layout};
use core::ptr::null_mut;
use core::sync::atomic::{AtomicUsize, Ordering};

use solo5::runtime::Heap;

#[cfg_attr(not(test), global_allocator)]
// SAFETY: this library is linked only into guests.
static HEAP: Heap = unsafe { Heap::empty() };
static SIZE: AtomicUsize = AtomicUsize::new(0);

pub fn size() -> usize {
    SIZE.load(Ordering::Relaxed)
}

/// Rust's allocators want a block's layout back, and `free` isn't told it. So it is stored just before what C gets,
/// in a lead as long as the alignment.
fn layout_with_lead(size: usize, alignment: usize) -> Option<Layout> {
    let alignment = alignment.max(size_of::<Layout>());
    Layout::from_size_align(size.checked_add(alignment)?, alignment).ok()
}

/// # Safety
/// `start` is null, or was allocated with `layout`, which came from [`layout_with_lead`].
unsafe fn hand_out(start: *mut u8, layout: Layout) -> *mut u8 {
    if start.is_null() {
        return start;
    }
    // SAFETY: the lead is part of the allocation, and is large and aligned enough for a layout.
    unsafe {
        let block = start.add(layout.align());
        block.cast::<Layout>().sub(1).write(layout);
        block
    }
}

/// # Safety
/// `block` came from [`hand_out`], and hasn't been freed.
unsafe fn take_back(block: *mut u8) -> (*mut u8, Layout) {
    // SAFETY: this undoes `hand_out`.
    unsafe {
        let layout = block.cast::<Layout>().sub(1).read();
        (block.sub(layout.align()), layout)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn native_give_heap(start: *mut u8, size: usize) {
    SIZE.store(size, Ordering::Relaxed);
    // SAFETY: the caller passes the guest's heap, once.
    unsafe { HEAP.add(start, size) }
}

#[unsafe(no_mangle)]
extern "C" fn native_allocate(size: usize, alignment: usize, zeroed: bool) -> *mut u8 {
    let Some(layout) = layout_with_lead(size, alignment) else { return null_mut() };
    // SAFETY: with its lead, a layout is never empty.
    unsafe { hand_out(if zeroed { HEAP.alloc_zeroed(layout) } else { HEAP.alloc(layout) }, layout) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn native_resize(block: *mut u8, size: usize) -> *mut u8 {
    // SAFETY: as for `realloc`, the caller passes a live block.
    unsafe {
        let (start, old) = take_back(block);
        layout_with_lead(size, old.align())
            .map_or(null_mut(), |new| hand_out(HEAP.realloc(start, old, new.size()), new))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn native_free(block: *mut u8) {
    // SAFETY: as for `free`, the caller passes a live block.
    unsafe {
        let (start, layout) = take_back(block);
        HEAP.dealloc(start, layout);
    }
}
