//! What `clone` may share between processes: their descriptors, their folders and their signal handlers.

use alloc::rc::Rc;

use crate::sched::{Lock, Parallel};

#[derive(Default)]
pub struct Shareable<T> {
    value: Lock<Rc<T>>,
    /// Its count is that of the processes. The value's own includes every call that is using it.
    sharers: Lock<Rc<()>>,
}

impl<T: Clone> Shareable<T> {
    #[inline]
    pub fn current(&self) -> Rc<T> {
        self.value.get()
    }

    #[inline]
    pub fn peek<'a>(&'a self, cx: &'a Parallel) -> &'a T {
        self.value.peek(cx)
    }

    pub(super) fn for_child(&self, is_shared: bool) -> Self {
        if is_shared {
            Self { value: self.value.clone(), sharers: self.sharers.clone() }
        } else {
            Self { value: Lock::new(Rc::new(T::clone(&self.current()))), sharers: Lock::default() }
        }
    }

    pub fn is_shared(&self) -> bool {
        self.sharers.inspect(Rc::strong_count) > 1
    }

    /// If another process has it too, goes on with a copy.
    pub fn unshare(&self) {
        if self.is_shared() {
            self.sharers.take();
            self.value.replace(Rc::new(T::clone(&self.current())));
        }
    }
}
