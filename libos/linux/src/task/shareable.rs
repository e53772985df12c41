//! What a child that runs in its parent's memory may share with it besides: its descriptors, and its folders.

use alloc::rc::Rc;
use core::cell::OnceCell;
use core::ops::Deref;

use crate::{Errno, Result};

#[derive(Default)]
pub struct Shareable<T> {
    first: Rc<T>,
    is_parents: bool,
    /// What takes the place of its parent's, once it leaves that memory.
    own: OnceCell<Rc<T>>,
}

impl<T> Deref for Shareable<T> {
    type Target = Rc<T>;

    #[inline]
    fn deref(&self) -> &Rc<T> {
        self.own.get().unwrap_or(&self.first)
    }
}

impl<T: Clone> Shareable<T> {
    pub(super) fn for_child(&self, is_shared: bool) -> Self {
        let first = if is_shared { Rc::clone(self) } else { Rc::new(T::clone(self)) };
        Self { first, is_parents: is_shared, own: OnceCell::new() }
    }

    /// `unshare`. It fails if a child has this one.
    pub fn make_own(&self) -> Result<()> {
        self.unshare(T::clone);
        if Rc::strong_count(self) == 1 { Ok(()) } else { Err(Errno::EINVAL) }
    }

    /// If it is the parent's, goes on with what `own` makes of it.
    pub(super) fn unshare(&self, own: impl FnOnce(&T) -> T) {
        if self.is_parents {
            self.own.get_or_init(|| Rc::new(own(&self.first)));
        }
    }
}
