//! What every open file that has an inode holds: its entry, and its part in locks.

use alloc::collections::BTreeMap;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::Cell;

use linux_raw_sys::general::{IN_CLOSE_NOWRITE, IN_CLOSE_WRITE, IN_OPEN, O_ACCMODE, O_PATH, O_RDONLY};

use super::Context;
use crate::fs::inode::Inode;
use crate::fs::locks::{FileLock, Owner};
use crate::fs::tree::Entry;
use crate::sched::time::{self, Nanos, SECOND};
use crate::sched::wait::WaitQueue;
use crate::sched::{KernelRef, Lock};
use crate::{Errno, Result, sched};

/// Neither the host nor another guest says when a lock that is in the way has gone.
const ASK_HOST_EVERY: Nanos = SECOND / 100;

/// Those who wait for a lock on any file. They are few, so one queue will do.
#[derive(Default)]
pub struct LockWaiters {
    queue: WaitQueue,
    /// For each thread that waits for a POSIX lock: its process, and the process that is in its way.
    blocked: Lock<BTreeMap<i32, (i32, i32)>>,
}

impl LockWaiters {
    fn would_deadlock(&self, waiter: i32, holder: i32, cx: &Context) -> bool {
        let blocked = self.blocked.read(cx);
        let awaited = |process: &i32| blocked.values().find(|(other, _)| other == process).map(|&(_, holder)| holder);
        core::iter::successors(Some(holder), awaited).take(blocked.len() + 1).any(|process| process == waiter)
    }
}

/// Its address identifies the open file, so it must not move once it has taken a lock.
pub struct Handle {
    pub entry: Entry,
    /// What watchers hear of the last close.
    closing: u32,
    role: Cell<Role>,
}

/// A file that is open for writing can't be executed, and one that is being executed can't be written.
#[derive(Clone, Copy)]
enum Role {
    Neither,
    Writer,
    Runner,
}

impl Handle {
    /// `flags` are `open`'s.
    pub fn new(entry: Entry, flags: u32, cx: &Context) -> Self {
        let handle = Self::unannounced(entry, flags);
        handle.announce(cx);
        handle
    }

    /// It must not be dropped before [`Self::announce`].
    #[inline]
    pub(super) fn unannounced(entry: Entry, flags: u32) -> Self {
        let closing = match flags & (O_PATH | O_ACCMODE) {
            O_PATH => 0,
            O_RDONLY => IN_CLOSE_NOWRITE,
            _ => IN_CLOSE_WRITE,
        };
        Self { entry, closing, role: Cell::new(Role::Neither) }
    }

    #[inline]
    pub(super) fn announce(&self, cx: &Context) {
        if self.closing != 0 {
            let inode = self.inode();
            inode.folder().inspect(|folder| folder.note_opening(inode.ino, self.may_write(), cx));
            inode.leases.openers.update(|count| count + 1);
            self.entry.notify(IN_OPEN, cx);
        }
    }

    pub(super) fn may_write(&self) -> bool {
        self.closing == IN_CLOSE_WRITE
    }

    /// Keeps the file from being executed, and its mount from becoming read-only.
    pub(super) fn become_writer(&self) -> Result<()> {
        self.inode().check_not_running()?;
        // The mount may have become read-only while the open waited.
        self.entry.mount.check_writable()?;
        self.writer_counts().into_iter().for_each(|writers| writers.update(|count| count + 1));
        self.role.set(Role::Writer);
        Ok(())
    }

    fn writer_counts(&self) -> [&Cell<usize>; 2] {
        [&self.inode().writers, &self.entry.mount.writers]
    }

    /// Keeps the file from being written.
    pub(super) fn become_runner(&self) -> Result<()> {
        if self.inode().writers.get() > 0 {
            return Err(Errno::ETXTBSY);
        }
        self.inode().runners.update(|count| count + 1);
        self.role.set(Role::Runner);
        Ok(())
    }

    /// It keeps nobody out any more.
    pub fn give_up_role(&self) {
        match self.role.replace(Role::Neither) {
            Role::Neither => {}
            Role::Writer => self.writer_counts().into_iter().for_each(|writers| writers.update(|count| count - 1)),
            Role::Runner => self.inode().runners.update(|count| count - 1),
        }
    }

    pub fn inode(&self) -> &Rc<Inode> {
        &self.entry.inode
    }

    /// The path that `/proc/self/fd` shows.
    pub fn name(&self, cx: &Context) -> Vec<u8> {
        self.entry.shown_path(&cx.directories().root(cx))
    }

    pub fn id(&self) -> usize {
        core::ptr::from_ref(self).addr()
    }

    /// For the destructor of the file that holds it.
    pub fn kernel_ref(&self) -> KernelRef {
        self.inode().superblock.kernel
    }

    pub fn lock(&self, lock: FileLock, waits: bool, cx: &mut Context) -> Result<()> {
        loop {
            let former = self.lock_in_guest(lock, waits, cx)?.ok_or(Errno::EAGAIN);
            let outcome = former.and_then(|former| self.inode().lock_on_host(&lock, &former, cx));
            // It may have replaced an exclusive lock, or been given back.
            cx.fs().lock_waiters.queue.wake(0, cx);
            match outcome {
                Err(Errno::EAGAIN) if waits => sched::sleep(time::after(ASK_HOST_EVERY, cx), cx)?,
                outcome => return outcome,
            }
        }
    }

    /// Returns what the owner held in the range before, or `None` if another guest's lock is in the way.
    fn lock_in_guest(&self, lock: FileLock, waits: bool, cx: &mut Context) -> Result<Option<Vec<FileLock>>> {
        crate::memory::ensure_room(size_of::<FileLock>(), cx).map_err(|_| Errno::ENOLCK)?;
        let (waiters, thread) = (&cx.fs().lock_waiters, cx.thread_id());
        let result = waiters.queue.retry_unless(!waits, cx, |cx| {
            if let Some(volume) = self.inode().shared_volume()
                && volume.conflict(self.inode(), &lock, cx)?.is_some()
            {
                return Ok(None);
            }
            let former = self.inode().locks.read(cx).held(&lock);
            let Err(conflict) = self.inode().locks.write(cx).take(lock) else { return Ok(Some(former)) };
            if let (true, Owner::Process(waiter), Owner::Process(holder)) = (waits, lock.owner, conflict.owner) {
                if waiters.would_deadlock(waiter, holder, cx) {
                    return Err(Errno::EDEADLK);
                }
                waiters.blocked.write(cx).insert(thread, (waiter, holder));
            }
            Err(Errno::EAGAIN)
        });
        waiters.blocked.write(cx).remove(&thread);
        result
    }

    pub fn unlock(&self, range: &FileLock, cx: &Context) {
        if !self.inode().locks.read(cx).held(range).is_empty() {
            self.inode().locks.write(cx).release(range);
            self.inode().unlock_on_host(range, cx);
            cx.fs().lock_waiters.queue.wake(0, cx);
        }
    }

    pub fn unlock_all(&self, owner: Owner, cx: &Context) {
        self.unlock(&FileLock::whole(owner, false), cx);
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.kernel_ref().enter(&*self, |handle, cx: &Context| {
            handle.give_up_role();
            handle.unlock_all(Owner::OpenFile(handle.id()), cx);
            handle.unlock_all(Owner::Flock(handle.id()), cx);
            handle.give_up_lease(cx);
            let inode = handle.inode();
            inode.leases.openers.update(|count| count - usize::from(handle.closing != 0));
            inode.folder().inspect(|it| it.note_closing(inode.ino, handle.id(), handle.may_write(), cx));
            handle.entry.notify(handle.closing, cx);
        });
    }
}

/// The methods of [`File`](crate::fs::file::File) that follow from a field `handle`.
macro_rules! by_handle {
    () => {
        fn handle(&self) -> Option<&$crate::fs::Handle> {
            Some(&self.handle)
        }

        fn stat(&self, cx: &mut $crate::fs::Context) -> $crate::Result<$crate::fs::file::Stat> {
            self.handle.inode().stat(cx)
        }

        fn stat_in_parallel(&self, cx: &$crate::sched::Parallel) -> Option<$crate::fs::file::Stat> {
            self.handle.inode().stat_in_parallel(cx)
        }

        fn name(&self, cx: &$crate::fs::Context) -> alloc::vec::Vec<u8> {
            self.handle.name(cx)
        }

        fn descriptor_closed(&self, process: i32, cx: &$crate::fs::Context) {
            self.handle.unlock_all($crate::fs::locks::Owner::Process(process), cx);
        }
    };
}
pub(crate) use by_handle;
