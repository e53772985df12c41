//! Another process's memory. Only its own host process has that, so a thread is sent there.

use alloc::rc::{Rc, Weak};
use alloc::vec::Vec;
use core::cell::Cell;

use linux_raw_sys::general::PROT_READ;

use super::{Context, Process, Thread, owner_of};
use crate::memory::user::{Source, UserPtr};
use crate::memory::{self, Access, PAGE, PAGE_SIZE};
use crate::mm::READ_WRITE;
use crate::platform::arch;
use crate::platform::convert::to_usize;
use crate::sched::{self, Stack};
use crate::{Errno, Result};

/// The most that one visit should move.
pub const PIECE: usize = 256 << 10;

/// The memory of one program. It is gone when its owner ends or executes another, which may have more rights.
#[derive(Clone)]
pub struct Memory {
    owner: Weak<Process>,
    programs: u64,
    /// As for a debugger, private pages are read and written whatever their rights.
    is_forced: bool,
}

impl Memory {
    /// The caller checks that it may have it.
    pub fn of(process: &Process, is_forced: bool, cx: &Context) -> Result<Self> {
        let vcpu = process.threads.read(cx).first().map(|thread| thread.sched.vcpu());
        let owner =
            vcpu.and_then(|it| owner_of(&it.host)).filter(|it| it.memory.identity() == process.memory.identity());
        let owner = owner.ok_or(Errno::ESRCH)?;
        Ok(Self { owner: Rc::downgrade(&owner), programs: owner.programs.get(), is_forced })
    }

    fn owner(&self) -> Result<Rc<Process>> {
        let is_current = |it: &Rc<Process>| it.programs.get() == self.programs && it.memory.is_on_a_host();
        self.owner.upgrade().filter(is_current).ok_or(Errno::ESRCH)
    }

    /// Runs `work` where this memory is the current thread's.
    pub(super) fn visit<T: 'static>(
        &self,
        cx: &mut Context,
        work: impl FnOnce(&Self, &mut Context) -> T + 'static,
    ) -> Result<T> {
        let (caller, owner) = (cx.thread(), self.owner()?);
        if caller.process.memory.identity() == owner.memory.identity() {
            return Ok(work(self, cx));
        }
        let vcpu = owner.threads.read(cx).first().ok_or(Errno::ESRCH)?.sched.vcpu();
        let outcome = Rc::new(Cell::new(None));
        let (memory, waiter, to) = (self.clone(), caller.clone(), outcome.clone());
        sched::start(Thread::new(0, owner, Rc::default()), Stack::take(cx)?, vcpu, cx, move |cx: &mut Context| {
            to.set(Some(memory.owner().map(|_| work(&memory, cx))));
            cx.process().memory.end_attempt(cx);
            sched::wake(&*waiter, cx);
        });
        loop {
            match outcome.take() {
                Some(outcome) => return outcome,
                None if caller.signals.is_ending() => return Err(Errno::EINTR),
                None => sched::sleep_uninterruptibly(None, cx),
            }
        }
    }

    /// Copies to or from one page. Each step may block, and meanwhile the program may be replaced.
    fn copy(&self, address: u64, access: Access, bytes: &mut [u8], cx: &mut Context) -> Result<()> {
        let (owner, start) = (self.owner()?, address & !(PAGE - 1));
        if start == arch::vdso() && access == Access::Read {
            bytes.copy_from_slice(&arch::vdso_page()[to_usize(address - start)..][..bytes.len()]);
            return Ok(());
        }
        let (space, page) = (&owner.memory, start..start.checked_add(PAGE).ok_or(Errno::EFAULT)?);
        let closed = space.private_rights(address, cx).filter(|&it| self.is_forced && !access.is_allowed_by(it));
        if let Some(rights) = closed {
            space.protect(&page, rights | if access == Access::Write { READ_WRITE } else { PROT_READ }, cx)?;
        }
        let outcome = self.owner().and_then(|_| space.populate(&page, access, cx));
        self.owner()?;
        let outcome = outcome.and_then(|()| match access {
            Access::Write => UserPtr::new(address).write_slice(bytes, cx),
            _ => UserPtr::new(address).read_slice(bytes, cx),
        });
        closed.map_or(Ok(()), |rights| space.protect(&page, rights, cx)).and(outcome)
    }

    /// Returns the bytes, cut off at the first page that fails.
    fn transfer(&self, address: u64, access: Access, mut bytes: Vec<u8>, cx: &mut Context) -> Result<Vec<u8>> {
        self.visit(cx, move |memory, cx| {
            let mut done = 0;
            while done < bytes.len() {
                let at = address.wrapping_add(done as u64);
                let end = bytes.len().min(done + PAGE_SIZE - to_usize(at % PAGE));
                match memory.copy(at, access, &mut bytes[done..end], cx) {
                    Ok(()) => done = end,
                    Err(_) => bytes.truncate(done),
                }
            }
            bytes
        })
    }

    /// Up to a [`PIECE`], and up to the first page that can't be read. `ESRCH` if the memory is gone.
    pub fn read(&self, address: u64, length: usize, cx: &mut Context) -> Result<Vec<u8>> {
        memory::ensure_room_for_records(length.min(PIECE), cx)?;
        self.transfer(address, Access::Read, alloc::vec![0; length.min(PIECE)], cx)
    }

    /// The same for the next bytes of `from`, which stays where it is. Returns how many it wrote.
    pub fn write(&self, address: u64, from: &Source, length: usize, cx: &mut Context) -> Result<usize> {
        memory::ensure_room_for_records(length.min(PIECE), cx)?;
        let mut bytes = alloc::vec![0; length.min(PIECE)];
        let length = from.clone().read_until_fault(&mut bytes)?;
        bytes.truncate(length);
        self.transfer(address, Access::Write, bytes, cx).map(|written| written.len())
    }
}
