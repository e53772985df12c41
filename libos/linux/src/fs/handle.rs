//! What every open file that has an inode holds: its entry, and its part in locks.

use alloc::collections::BTreeMap;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};

use linux_raw_sys::general::{IN_CLOSE_NOWRITE, IN_CLOSE_WRITE, IN_OPEN, O_ACCMODE, O_PATH, O_RDONLY};

use crate::fs::inode::Inode;
use crate::fs::locks::{Lock, Owner};
use crate::fs::tree::Entry;
use crate::time::{self, Nanos, SECOND};
use crate::wait::WaitQueue;
use crate::{Errno, Result, kernel, sched, task};

/// The host doesn't say when a lock that is in the way has gone.
const ASK_HOST_EVERY: Nanos = SECOND / 100;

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
    pub fn new(entry: Rc<Entry>, flags: u32) -> Self {
        let closing = match flags & (O_PATH | O_ACCMODE) {
            O_PATH => return Self { entry, closing: 0, role: Cell::new(Role::Neither) },
            O_RDONLY => IN_CLOSE_NOWRITE,
            _ => IN_CLOSE_WRITE,
        };
        entry.inode.folder().inspect(|folder| folder.note_opening(entry.inode.ino, closing == IN_CLOSE_WRITE));
        entry.notify(IN_OPEN);
        Self { entry, closing, role: Cell::new(Role::Neither) }
    }

    /// Keeps the file from being executed.
    pub(super) fn become_writer(&self) -> Result<()> {
        self.inode().check_not_running()?;
        self.inode().writers.update(|count| count + 1);
        self.role.set(Role::Writer);
        Ok(())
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
            Role::Writer => self.inode().writers.update(|count| count - 1),
            Role::Runner => self.inode().runners.update(|count| count - 1),
        }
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
        loop {
            let former = self.lock_in_guest(lock, waits)?;
            let outcome = self.inode().lock_on_host(&lock, &former);
            // It may have replaced an exclusive lock, or been given back.
            kernel().fs.lock_waiters.queue.wake(0);
            match outcome {
                Err(Errno::EAGAIN) if waits => sched::sleep(time::after(ASK_HOST_EVERY))?,
                outcome => return outcome,
            }
        }
    }

    /// Returns what the owner held in the range before.
    fn lock_in_guest(&self, lock: Lock, waits: bool) -> Result<Vec<Lock>> {
        crate::memory::ensure_room(size_of::<Lock>()).map_err(|_| Errno::ENOLCK)?;
        let (waiters, thread) = (&kernel().fs.lock_waiters, task::thread().id.get());
        let result = waiters.queue.retry_unless(!waits, || {
            let former = self.inode().locks.borrow().held(&lock);
            let Err(obstacle) = self.inode().locks.borrow_mut().take(lock) else { return Ok(former) };
            if let (true, Owner::Process(waiter), Owner::Process(holder)) = (waits, lock.owner, obstacle.owner) {
                if waiters.would_deadlock(waiter, holder) {
                    return Err(Errno::EDEADLK);
                }
                waiters.blocked.borrow_mut().insert(thread, (waiter, holder));
            }
            Err(Errno::EAGAIN)
        });
        waiters.blocked.borrow_mut().remove(&thread);
        result
    }

    pub fn unlock(&self, range: &Lock) {
        if !self.inode().locks.borrow().held(range).is_empty() {
            self.inode().locks.borrow_mut().release(range);
            self.inode().unlock_on_host(range);
            kernel().fs.lock_waiters.queue.wake(0);
        }
    }

    pub fn unlock_all(&self, owner: Owner) {
        self.unlock(&Lock::whole(owner, false));
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.give_up_role();
        self.unlock_all(Owner::OpenFile(self.id()));
        self.unlock_all(Owner::Flock(self.id()));
        self.inode().folder().inspect(|folder| folder.note_closing(self.inode().ino, self.closing == IN_CLOSE_WRITE));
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
