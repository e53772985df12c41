//! Files in the kernel lock's shared mode. See [`crate::sched::parallel`].
//!
//! Each operation gives just what the ordinary call would, or else `None`, having changed nothing but the caller's buffer.

pub mod walk;

use core::ops::Deref;

use linux_raw_sys::general::O_NONBLOCK;

use super::Context;
use crate::sched::Parallel;
use crate::security::{Credentials, Limits};
use crate::{Errno, Result};

/// Who reads or writes, and how.
pub struct Transfer<'a> {
    pub cx: &'a Parallel<'a>,
    pub process: i32,
    pub credentials: &'a Credentials,
    pub limits: &'a Limits,
    /// The open file's, with what the call adds.
    pub flags: u32,
    /// In place of the file's own position.
    pub offset: Option<u64>,
}

impl<'a> Deref for Transfer<'a> {
    type Target = Parallel<'a>;

    #[inline]
    fn deref(&self) -> &Parallel<'a> {
        self.cx
    }
}

impl Transfer<'_> {
    /// For a file that has no position.
    #[inline]
    pub fn without_offset(&self) -> Option<()> {
        self.offset.is_none().then_some(())
    }

    /// For a file that has an inode: inotify may have to hear of it.
    #[inline]
    pub fn unwatched(&self) -> Option<()> {
        is_unwatched(self).then_some(())
    }

    /// The outcome when the file isn't ready.
    pub fn refusal(&self) -> Option<Result<usize>> {
        (self.flags & O_NONBLOCK != 0).then_some(Err(Errno::EAGAIN))
    }
}

#[inline]
pub(super) fn is_unwatched(cx: &Parallel) -> bool {
    cx.state::<Context>().own.notify.is_unused()
}

/// Calls `step` with the count so far until that reaches `length`, or a step moves nothing.
#[inline]
pub fn in_steps(length: usize, mut step: impl FnMut(usize) -> Option<usize>) -> Option<usize> {
    let mut done = 0;
    while done < length
        && let moved @ 1.. = step(done)?
    {
        done += moved;
    }
    Some(done)
}
