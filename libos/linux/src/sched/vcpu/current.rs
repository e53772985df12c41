//! Which thread a virtual processor runs.

use alloc::rc::Rc;
use core::cell::Cell;
use core::ptr::NonNull;

use crate::sched::{Lock, Thread};

#[derive(Default)]
pub struct Current {
    thread: Lock<Option<Rc<Thread>>>,
    /// Every system call needs it, and finding it from `thread` takes that one's table of methods.
    address: Cell<Option<NonNull<()>>>,
}

impl Current {
    pub fn get(&self) -> Option<Rc<Thread>> {
        self.thread.get()
    }

    /// As `Rc::as_ptr` gives it. It stays valid until the next [`Self::replace`].
    #[inline]
    pub fn address(&self) -> Option<NonNull<()>> {
        self.address.get()
    }

    pub fn replace(&self, thread: Option<Rc<Thread>>) -> Option<Rc<Thread>> {
        self.address.set(thread.as_ref().and_then(|it| NonNull::new(Rc::as_ptr(it).cast_mut().cast())));
        self.thread.replace(thread)
    }
}
