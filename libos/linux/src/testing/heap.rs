//! The allocator of unit tests. It catches what the compiler can't in the kernel lock's shared mode: any use of the heap,
//! and any store to it while no latch is held, such as to a `Cell` or to the count of an `Rc`.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Addresses only. Nothing in an arena is ever freed.
const ARENA: usize = 1 << 30;
const MOST_ARENAS: usize = 64;
static ARENAS: OnceLock<usize> = OnceLock::new();

thread_local! {
    /// The start and the end of what this thread has used of its arena, if it has one.
    static USED: Cell<Option<(usize, usize)>> = const { Cell::new(None) };
    static IS_WATCHED: Cell<bool> = const { Cell::new(false) };
    static PERMITS: Cell<usize> = const { Cell::new(0) };
    /// The layout of which an arena has run out.
    pub static REFUSED: Cell<Option<Layout>> = const { Cell::new(None) };
    /// Neither an allocator nor a signal's handler may panic.
    static COMPLAINT: Cell<Option<&'static str>> = const { Cell::new(None) };
}

/// From now on, what the calling test allocates can be made read-only.
pub fn use_arena() {
    static TAKEN: AtomicUsize = AtomicUsize::new(0);
    // SAFETY: the mapping is new, and the handler does only what is safe in one.
    let all = ARENAS.get_or_init(|| unsafe {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        let all = libc::mmap(core::ptr::null_mut(), MOST_ARENAS * ARENA, libc::PROT_NONE, flags, -1, 0);
        assert_ne!(all, libc::MAP_FAILED);
        libc::signal(libc::SIGSEGV, on_fault as *const () as usize);
        all as usize
    });
    let number = TAKEN.fetch_add(1, Relaxed);
    assert!(number < MOST_ARENAS);
    USED.set(Some((all + number * ARENA, all + number * ARENA)));
    set_writable(true);
}

fn set_writable(is_writable: bool) {
    let Some((start, _)) = USED.get() else { return };
    // SAFETY: it is this thread's arena.
    unsafe { libc::mprotect(start as _, ARENA, libc::PROT_READ | if is_writable { libc::PROT_WRITE } else { 0 }) };
}

/// The instruction is tried again. If it wasn't the arena that stopped it, the tests end then.
extern "C" fn on_fault(signal: i32) {
    if IS_WATCHED.replace(false) {
        COMPLAINT.set(COMPLAINT.get().or(Some("a store in the shared mode needs a latch")));
        set_writable(true);
    } else {
        // SAFETY: it takes no pointer.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
}

pub fn watch<T>(call: impl FnOnce() -> T) -> T {
    IS_WATCHED.set(true);
    set_writable(false);
    let outcome = call();
    IS_WATCHED.set(false);
    set_writable(true);
    COMPLAINT.take().inspect(|complaint| panic!("{complaint}"));
    outcome
}

/// Allows stores, until it has been called as often with `false`.
pub fn permit(begins: bool) {
    PERMITS.set(if begins { PERMITS.get() + 1 } else { PERMITS.get() - 1 });
    if IS_WATCHED.get() {
        set_writable(PERMITS.get() > 0);
    }
}

fn note_use() {
    if IS_WATCHED.get() {
        COMPLAINT.set(Some("the heap needs the kernel lock's exclusive mode"));
    }
}

/// Zeroes, if this thread has an arena.
fn take(layout: Layout) -> Option<*mut u8> {
    note_use();
    let (start, end) = USED.get()?;
    let block = end.next_multiple_of(layout.align());
    USED.set(Some((start, block + layout.size())));
    let has_room = block + layout.size() <= start + ARENA && REFUSED.get() != Some(layout);
    Some(if has_room { block as *mut u8 } else { core::ptr::null_mut() })
}

struct Watchful;

#[global_allocator]
static ALLOCATOR: Watchful = Watchful;

// SAFETY: an arena gives each address once, and every other call goes unchanged to an allocator.
unsafe impl GlobalAlloc for Watchful {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the same contract.
        take(layout).unwrap_or_else(|| unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the same contract.
        take(layout).unwrap_or_else(|| unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        note_use();
        if ARENAS.get().is_none_or(|&all| block.addr().wrapping_sub(all) >= MOST_ARENAS * ARENA) {
            // SAFETY: the same contract.
            unsafe { System.dealloc(block, layout) }
        }
    }
}
