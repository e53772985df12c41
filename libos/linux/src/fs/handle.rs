//! What every open file that has an inode holds: its entry, and its part in locks.

use alloc::collections::BTreeMap;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::RefCell;

use linux_raw_sys::general::{IN_CLOSE_NOWRITE, IN_CLOSE_WRITE, IN_OPEN, O_ACCMODE, O_PATH, O_RDONLY};

use crate::fs::inode::Inode;
use crate::fs::locks::{Lock, Owner};
use crate::fs::tree::Entry;
use crate::wait::WaitQueue;
use crate::{Errno, Result, kernel, task};

/// Those who wait for a lock on any file. They are few, so one queue will do.
#[derive(Default)]
pub struct LockWaiters {
    queue: WaitQueue,
    /// For each thread that waits for a POSIX lock: its process, and the process that is in its way.
    blocked: RefCell<BTreeMap<i32, (i32, i32)>>,
}

impl LockWaiters {
    fn would_deadlock(&self, waiter: i32, holder: i32) -> bool {
        let blocked = self.blocked.borrow();
        let awaited = |process: &i32| blocked.values().find(|(other, _)| other == process).map(|&(_, holder)| holder);
        core::iter::successors(Some(holder), awaited).take(blocked.len() + 1).any(|process| process == waiter)
    }
}

/// Its address identifies the open file, so it must not move once it has taken a lock.
pub struct Handle {
    pub entry: Rc<Entry>,
    /// What watchers hear of the last close.
    closing: u32,
}

impl Handle {
    /// `flags` are `open`'s.
    pub fn new(entry: Rc<Entry>, flags: u32) -> Self {
        let closing = match flags & (O_PATH | O_ACCMODE) {
            O_PATH => return Self { entry, closing: 0 },
            O_RDONLY => IN_CLOSE_NOWRITE,
            _ => IN_CLOSE_WRITE,
        };
        entry.notify(IN_OPEN);
        Self { entry, closing }
    }

    pub fn inode(&self) -> &Rc<Inode> {
        &self.entry.inode
    }

    /// The path that `/proc/self/fd` shows.
    pub fn name(&self) -> Vec<u8> {
        self.entry.shown_path(&task::process().fs.root())
    }

    pub fn id(&self) -> usize {
        core::ptr::from_ref(self).addr()
    }

    pub fn lock(&self, lock: Lock, waits: bool) -> Result<()> {
        crate::memory::ensure_room(size_of::<Lock>()).map_err(|_| Errno::ENOLCK)?;
        let (waiters, thread) = (&kernel().fs.lock_waiters, task::thread().id.get());
        let result = waiters.queue.retry_unless(!waits, || {
            let Err(obstacle) = self.inode().locks.borrow_mut().take(lock) else { return Ok(()) };
            if let (true, Owner::Process(waiter), Owner::Process(holder)) = (waits, lock.owner, obstacle.owner) {
                if waiters.would_deadlock(waiter, holder) {
                    return Err(Errno::EDEADLK);
                }
                waiters.blocked.borrow_mut().insert(thread, (waiter, holder));
            }
            Err(Errno::EAGAIN)
        });
        waiters.blocked.borrow_mut().remove(&thread);
        // It may have replaced an exclusive lock.
        result.inspect(|()| waiters.queue.wake(0))
    }

    pub fn unlock(&self, range: &Lock) {
        let mut locks = self.inode().locks.borrow_mut();
        if !locks.is_empty() {
            locks.release(range);
            kernel().fs.lock_waiters.queue.wake(0);
        }
    }

    pub fn unlock_all(&self, owner: Owner) {
        self.unlock(&Lock::whole(owner, false));
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.unlock_all(Owner::OpenFile(self.id()));
        self.unlock_all(Owner::Flock(self.id()));
        self.entry.notify(self.closing);
    }
}

/// The methods of [`File`](crate::file::File) that follow from a field `handle`.
macro_rules! by_handle {
    () => {
        fn handle(&self) -> Option<&$crate::fs::Handle> {
            Some(&self.handle)
        }

        fn stat(&self) -> $crate::Result<$crate::file::Stat> {
            self.handle.inode().stat()
        }

        fn name(&self) -> alloc::vec::Vec<u8> {
            self.handle.name()
        }

        fn descriptor_closed(&self, process: i32) {
            self.handle.unlock_all($crate::fs::locks::Owner::Process(process));
        }
    };
}
pub(super) use by_handle;
