//! The global allocator. It lies in the shared memory, with what it hands out.

use core::alloc::{GlobalAlloc, Layout};
use core::cell::Cell;
use core::ops::Range;
use core::sync::atomic::{AtomicBool, AtomicPtr, Ordering::Relaxed};

use libos::platform::convert::to_usize;

struct Counted {
    heap: solo5::runtime::Heap,
    used: Cell<usize>,
    /// The address above all that has ever been handed out.
    top: Cell<usize>,
    /// About how many bytes hold memory on the host.
    touched: Cell<usize>,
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
        let (used, top, touched) = (Cell::new(0), Cell::new(counted.addr()), Cell::new(0));
        counted.write(Counted { heap: solo5::runtime::Heap::empty(), used, top, touched });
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

pub fn idle() -> usize {
    HEAP.count(0, 0).touched.get().saturating_sub(used())
}

/// The start of a block that [`with_free_pages`] has taken.
struct Taken {
    next: *mut Taken,
    layout: Layout,
}

/// Lends the addresses of the larger runs of free pages. The allocator has no list of them, so they are taken from it.
pub fn with_free_pages(work: impl FnOnce(&mut dyn Iterator<Item = Range<u64>>)) {
    const PAGE: u64 = 4096;
    let Counted { heap, top, touched, .. } = HEAP.count(0, 0);
    let (mut first, mut size) = (core::ptr::null_mut::<Taken>(), 64 << 20);
    // SAFETY: each block has room for a `Taken`, and is ours until it is freed with its own layout.
    unsafe {
        while size >= 16 << 10 {
            let layout = Layout::from_size_align_unchecked(size, align_of::<Taken>());
            let block = heap.alloc(layout);
            if !block.is_null() && block.addr() + size <= top.get() {
                block.cast::<Taken>().write(Taken { next: first, layout });
                first = block.cast();
            } else {
                (!block.is_null()).then(|| heap.dealloc(block, layout));
                size /= 4;
            }
        }
        let pages_of = |block: &Taken| {
            let start = core::ptr::from_ref(block) as u64;
            (start + size_of::<Taken>() as u64).next_multiple_of(PAGE)
                ..(start + block.layout.size() as u64) & !(PAGE - 1)
        };
        work(&mut core::iter::successors(first.as_ref(), |block| block.next.as_ref()).map(pages_of));
        while !first.is_null() {
            let Taken { next, layout } = first.read();
            heap.dealloc(core::mem::replace(&mut first, next).cast(), layout);
        }
    }
    touched.set(used());
}

impl SharedHeap {
    fn count(&self, taken: usize, returned: usize) -> &Counted {
        libos::sched::parallel::assert_exclusive();
        // SAFETY: `create` came first, and the kernel's lock keeps others out.
        let counted = unsafe { &*self.0.load(Relaxed) };
        counted.used.set(counted.used.get() + taken - returned);
        counted
    }

    fn check(&self, block: *mut u8, size: usize) -> *mut u8 {
        if block.is_null() {
            self.count(0, size);
            IS_EXHAUSTED.store(true, Relaxed);
            return block;
        }
        let Counted { used, top, touched, .. } = self.count(0, 0);
        let growth = (block.addr() + size).saturating_sub(top.get());
        top.update(|top| top + growth);
        touched.update(|bytes| (bytes + growth).max(used.get()));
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
