//! Reads the loader's plan, and keeps it.

use tender_plan::{DESCRIPTOR, MAGIC, MAX_SIZE, Plan, Span};

use crate::{fatal, syscall};

#[unsafe(link_section = ".bss.plan")]
static mut STORE: [u64; MAX_SIZE / 8] = [0; MAX_SIZE / 8];

pub fn read() -> &'static Plan {
    // SAFETY: nothing refers to the store yet.
    let bytes = unsafe { core::slice::from_raw_parts_mut((&raw mut STORE).cast(), MAX_SIZE) };
    if syscall::read_at(DESCRIPTOR.unsigned_abs(), bytes, 0).is_err() || get().magic != MAGIC {
        fatal::refuse_start("the tender's core runs only under the `solo5-nabla` that it was installed with");
    }
    for offset in array(get().pointers) {
        // SAFETY: the loader names only aligned words of the arrays, to which nothing refers yet.
        unsafe { *locate(Span::<u64>::new(*offset, 1)) += &raw const STORE as u64 };
    }
    get()
}

#[inline]
pub fn get() -> &'static Plan {
    // SAFETY: a plan is all integers, and isn't written after `read`.
    unsafe { &*(&raw const STORE).cast() }
}

/// The address of an array in the plan.
pub fn locate<T>(span: Span<T>) -> *mut T {
    (&raw mut STORE).wrapping_byte_add(span.offset as usize).cast()
}

pub fn array<T>(span: Span<T>) -> &'static [T] {
    // SAFETY: the loader, which is trusted, put that many aligned values there.
    unsafe { core::slice::from_raw_parts(locate(span), span.count as usize) }
}
