//! The lock that can't be held while blocking.

#![expect(clippy::disallowed_types, reason = "this is the wrapper that the rest of the crate uses in its place")]

use core::cell::{Ref, RefCell, RefMut};

use super::Context;
use super::parallel::{Parallel, assert_exclusive};

/// Shared state, with many readers or one writer. A guard borrows the context, and whatever may block needs that
/// exclusively. So this compiles:
///
/// ```
/// use libos::sched::{Context, Lock, yield_now};
///
/// fn count(turns: &Lock<u32>, cx: &mut Context) {
///     let mut turns = turns.write(cx);
///     *turns += 1;
///     drop(turns);
///     yield_now(cx);
/// }
/// ```
///
/// And this doesn't:
///
/// ```compile_fail,E0502
/// use libos::sched::{Context, Lock, yield_now};
///
/// fn count(turns: &Lock<u32>, cx: &mut Context) {
///     let mut turns = turns.write(cx);
///     *turns += 1;
///     yield_now(cx);
/// }
/// ```
///
/// The methods that take no context let go of the lock before they return, and run nothing that could block meanwhile.
///
/// All but [`Self::peek`] are for the kernel lock's exclusive mode. So only reentry can find it taken, which is a bug and
/// panics.
#[derive(Clone, Default)]
pub struct Lock<T>(RefCell<T>);

impl<T> Lock<T> {
    pub const fn new(value: T) -> Self {
        Self(RefCell::new(value))
    }

    #[inline]
    #[track_caller]
    pub fn read<'a>(&'a self, _: &'a Context) -> Ref<'a, T> {
        self.0.borrow()
    }

    #[inline]
    #[track_caller]
    pub fn write<'a>(&'a self, _: &'a Context) -> RefMut<'a, T> {
        self.0.borrow_mut()
    }

    /// For the shared mode, in which nothing changes it.
    #[inline]
    pub fn peek<'a>(&'a self, _: &'a Parallel) -> &'a T {
        // SAFETY: whatever borrows it needs the exclusive mode, which nobody has while a `Parallel` lives.
        unsafe { &*self.0.as_ptr() }
    }

    pub(super) fn as_ptr(&self) -> *mut T {
        self.0.as_ptr()
    }

    /// For what may be called while the lock is held, such as a cache's way to free memory.
    #[inline]
    pub fn try_write<'a>(&'a self, _: &'a Context) -> Option<RefMut<'a, T>> {
        self.0.try_borrow_mut().ok()
    }

    /// Being `'static`, `look` can't have captured a context to block with.
    #[inline]
    #[track_caller]
    pub fn inspect<R>(&self, look: impl FnOnce(&T) -> R + 'static) -> R {
        assert_exclusive();
        look(&self.0.borrow())
    }

    /// As [`Self::inspect`], for a change.
    #[inline]
    #[track_caller]
    pub fn update<R>(&self, change: impl FnOnce(&mut T) -> R + 'static) -> R {
        assert_exclusive();
        change(&mut self.0.borrow_mut())
    }

    /// A clone of the value.
    #[inline]
    #[track_caller]
    pub fn get(&self) -> T
    where
        T: Clone,
    {
        assert_exclusive();
        self.0.borrow().clone()
    }

    #[inline]
    #[track_caller]
    pub fn replace(&self, value: T) -> T {
        assert_exclusive();
        self.0.replace(value)
    }

    #[inline]
    #[track_caller]
    pub fn take(&self) -> T
    where
        T: Default,
    {
        assert_exclusive();
        self.0.take()
    }
}
