//! Global state without locks.

use core::cell::RefCell;

pub struct OneThread<T>(RefCell<T>);

// SAFETY: a guest has one thread, and nothing interrupts it. Whatever touches these globals also calls the bindings,
// so it links into nothing but a guest.
unsafe impl<T> Sync for OneThread<T> {}

impl<T> OneThread<T> {
    pub const fn new(value: T) -> Self {
        Self(RefCell::new(value))
    }

    pub fn with<R>(&self, action: impl FnOnce(&mut T) -> R) -> R {
        action(&mut self.0.borrow_mut())
    }
}
