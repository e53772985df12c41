//! The global allocator. It lies in the shared memory, with what it hands out.

use core::alloc::{GlobalAlloc, Layout};
use core::cell::Cell;
use core::ops::Range;
use core::sync::atomic::{AtomicBool, AtomicPtr, Ordering::Relaxed};

use libos::platform::convert::to_usize;

struct Counted {
    heap: solo5::runtime::Heap,
    used: Cell<usize>,
}

struct SharedHeap(AtomicPtr<Counted>);

#[global_allocator]
static HEAP: SharedHeap = SharedHeap(AtomicPtr::new(core::ptr::null_mut()));

/// # Safety
/// Called before the first allocation, with aligned memory that nothing else uses.
pub unsafe fn create(memory: Range<u64>) {
    let counted = memory.start as *mut Counted;
    // SAFETY: the caller's promise.
    unsafe {
        counted.write(Counted { heap: solo5::runtime::Heap::empty(), used: Cell::new(0) });
        (*counted).heap.add(counted.add(1).cast(), to_usize(memory.end - memory.start) - size_of::<Counted>());
    }
    HEAP.0.store(counted, Relaxed);
}

static IS_EXHAUSTED: AtomicBool = AtomicBool::new(false);

/// Whether an allocation has failed. The heap is larger than `--mem`, so the guest is then far beyond its limit.
#[cfg(not(test))]
pub fn is_exhausted() -> bool {
    IS_EXHAUSTED.load(Relaxed)
}

pub fn used() -> usize {
    HEAP.count(0, 0).used.get()
}

impl SharedHeap {
    fn count(&self, taken: usize, returned: usize) -> &Counted {
        // SAFETY: `create` came first, and the kernel's lock keeps others out.
        let counted = unsafe { &*self.0.load(Relaxed) };
        counted.used.set(counted.used.get() + taken - returned);
        counted
    }

    fn check(&self, block: *mut u8, size: usize) -> *mut u8 {
        if block.is_null() {
            self.count(0, size);
            IS_EXHAUSTED.store(true, Relaxed);
        }
        block
    }
}

// SAFETY: each call goes unchanged to an allocator.
unsafe impl GlobalAlloc for SharedHeap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the same contract.
        self.check(unsafe { self.count(layout.size(), 0).heap.alloc(layout) }, layout.size())
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the same contract.
        unsafe { self.count(0, layout.size()).heap.dealloc(block, layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the same contract.
        let moved = unsafe { self.count(size, 0).heap.realloc(block, layout, size) };
        self.count(0, if moved.is_null() { 0 } else { layout.size() });
        self.check(moved, size)
    }
}
