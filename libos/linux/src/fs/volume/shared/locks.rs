//! Locks that hold between guests.
//!
//! A guest takes a lock only in its turn, and posts its locks before the turn ends. So it knows all that could be in
//! the way, and one that has the volume to itself asks nobody. A posted lock is taken back as soon as it is let go.

use super::SharedVolume;
use crate::fs::Context;
use crate::fs::inode::Inode;
use crate::fs::locks::{FileLock, Owner};
use crate::fs::volume::number;
use crate::{Errno, Result, sched};

impl SharedVolume {
    /// The first lock of another guest's that is in the way. If there is none, it is this guest's turn until the caller
    /// blocks.
    pub fn conflict(&self, inode: &Inode, wanted: &FileLock, cx: &mut Context) -> Result<Option<FileLock>> {
        // Whoever only waits for a lock must not keep taking the volume from its holder.
        if !self.is_here() && self.look(cx).is_ok() && self.known_conflict(inode, wanted, cx).is_some() {
            return Ok(self.known_conflict(inode, wanted, cx));
        }
        let (_call, _step) = (self.hold(cx), self.step(cx)?);
        if self.known_conflict(inode, wanted, cx).is_some() {
            self.look(cx)?;
        }
        Ok(self.known_conflict(inode, wanted, cx))
    }

    fn known_conflict(&self, inode: &Inode, wanted: &FileLock, cx: &Context) -> Option<FileLock> {
        self.others.read(cx).conflict(number(inode.ino), wanted)
    }

    /// For a lock that has just been taken in the guest.
    pub fn confirm_lock(&self, inode: &Inode, lock: &FileLock, cx: &mut Context) -> Result<()> {
        // Readers have their turns together, and only with `flock` can one keep another out.
        if !(self.read_only && matches!(lock.owner, Owner::Flock(_))) {
            // It may have replaced an exclusive one.
            self.note_unlock(inode, lock, cx);
            return Ok(());
        }
        self.posted.write(cx).restate(inode, cx);
        self.post(cx)?;
        self.look(cx)?;
        self.known_conflict(inode, lock, cx).map_or(Ok(()), |_| Err(Errno::EAGAIN))
    }

    pub fn note_unlock(&self, inode: &Inode, range: &FileLock, cx: &Context) {
        if self.posted.read(cx).has_lock_in(number(inode.ino), range) {
            self.posted.write(cx).restate(inode, cx);
            self.post_soon(cx);
        }
    }

    /// Before the current system call returns.
    pub(super) fn post_soon(&self, cx: &Context) {
        if let Some(this) = self.this.upgrade().filter(|_| !self.is_post_due.replace(true)) {
            sched::defer(cx, move |cx: &mut Context| _ = this.post(cx));
        }
    }
}
