//! `F_SETLEASE`: an open file's holder is told before another opens the file, and gets time to let go.

use alloc::boxed::Box;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::Cell;

use linux_raw_sys::general::CAP_LEASE;

use super::Context;
use crate::fs::Handle;
use crate::fs::attributes::Kind;
use crate::fs::inode::Inode;
use crate::sched::time::{self, Nanos, SECOND};
use crate::sched::wait::WaitQueue;
use crate::sched::{Lock, Parallel};
use crate::{Errno, Result, memory};

pub struct State {
    /// Woken when any lease is given up or weakened.
    released: WaitQueue,
    /// Linux's `lease-break-time`. With 0, an opener waits for good.
    pub break_seconds: Cell<u64>,
}

impl Default for State {
    fn default() -> Self {
        Self { released: WaitQueue::default(), break_seconds: Cell::new(45) }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Strength {
    None,
    Read,
    Write,
}

struct Lease {
    /// The [`Handle::id`] of its open file.
    holder: usize,
    strength: Cell<Strength>,
    /// What it must come down to, and when it does so by itself.
    breaking: Cell<Option<(Strength, Nanos)>>,
    tell: Box<dyn Fn(&Context)>,
}

impl Lease {
    fn target(&self) -> Strength {
        self.breaking.get().map_or(self.strength.get(), |(target, _)| target)
    }
}

/// Those of one file.
#[derive(Default)]
pub struct Leases {
    held: Lock<Vec<Rc<Lease>>>,
    /// How many open files it has, of any access.
    pub(super) openers: Cell<usize>,
}

impl Leases {
    pub(super) fn are_none(&self, cx: &Parallel) -> bool {
        self.held.peek(cx).is_empty()
    }

    /// Without those whose time has run out.
    fn current(&self, cx: &Context) -> Vec<Rc<Lease>> {
        let mut held = self.held.write(cx);
        for lease in held.iter() {
            if let Some((target, _)) = lease.breaking.get().filter(|&(_, end)| end <= time::monotonic(cx)) {
                lease.strength.set(target);
                lease.breaking.set(None);
            }
        }
        held.retain(|lease| lease.strength.get() != Strength::None);
        held.clone()
    }
}

impl Inode {
    /// Before the file is opened or truncated. `EAGAIN` if a lease is in the way and the caller won't wait.
    #[inline]
    pub fn break_leases(&self, writes: bool, waits: bool, cx: &mut Context) -> Result<()> {
        if self.leases.held.read(cx).is_empty() {
            return Ok(());
        }
        self.lower_leases(if writes { Strength::None } else { Strength::Read }, waits, cx)
    }

    #[cold]
    fn lower_leases(&self, target: Strength, waits: bool, cx: &mut Context) -> Result<()> {
        let state = &cx.fs().leases;
        let in_the_way = |cx: &Context| self.leases.current(cx).into_iter().filter(|it| it.strength.get() > target);
        loop {
            let limit = Some(state.break_seconds.get()).filter(|&seconds| seconds != 0);
            let end = limit.and_then(|seconds| time::after(seconds * SECOND, cx)).unwrap_or(Nanos::MAX);
            for lease in in_the_way(cx).filter(|lease| lease.target() > target) {
                lease.breaking.set(Some((target, end)));
                (lease.tell)(cx);
            }
            let Some(first_end) = in_the_way(cx).filter_map(|it| it.breaking.get()).map(|(_, end)| end).min() else {
                return Ok(());
            };
            if !waits {
                return Err(Errno::EAGAIN);
            }
            match state.released.watching(cx, |cx| crate::sched::sleep(Some(first_end), cx)) {
                Ok(()) | Err(Errno::ETIMEDOUT) => {}
                interrupted => return interrupted,
            }
        }
    }
}

impl Handle {
    fn own_lease(&self, cx: &Context) -> Option<Rc<Lease>> {
        self.inode().leases.current(cx).into_iter().find(|lease| lease.holder == self.id())
    }

    /// Of one that is being broken, what it must come down to.
    pub fn lease(&self, cx: &Context) -> Strength {
        self.own_lease(cx).map_or(Strength::None, |lease| lease.target())
    }

    /// `tell` is called when somebody is waiting for the lease.
    pub fn set_lease(&self, wanted: Strength, tell: Box<dyn Fn(&Context)>, cx: &Context) -> Result<()> {
        let (inode, caller, own) = (self.inode(), cx.credentials(), self.own_lease(cx));
        if caller.user.files != inode.ownership().uid && !caller.can(CAP_LEASE) {
            return Err(Errno::EACCES);
        }
        // As on a network file system: what is opened outside the guest would break no lease.
        let is_open_to_others = inode.is_in_folder() || inode.shared_volume().is_some();
        if inode.kind != Kind::Regular || is_open_to_others || inode.filesystem().is_volatile() {
            return Err(Errno::EINVAL);
        }
        let is_awaited = |lease: &Rc<Lease>| lease.breaking.get().is_some_and(|(target, _)| target < wanted);
        let is_refused = match wanted {
            Strength::None => own.is_none(),
            Strength::Read => inode.writers.get() != 0,
            Strength::Write => inode.leases.openers.get() > 1,
        };
        if is_refused || inode.leases.current(cx).iter().any(is_awaited) {
            return Err(Errno::EAGAIN);
        }
        if own.is_none() {
            memory::ensure_room(size_of::<Lease>(), cx)?;
        }
        self.give_up_lease(cx);
        if wanted != Strength::None {
            let lease = Lease { holder: self.id(), strength: Cell::new(wanted), breaking: Cell::new(None), tell };
            inode.leases.held.write(cx).push(Rc::new(lease));
        }
        Ok(())
    }

    #[inline]
    pub(super) fn give_up_lease(&self, cx: &Context) {
        let held = &self.inode().leases.held;
        if !held.read(cx).is_empty() {
            held.write(cx).retain(|lease| lease.holder != self.id());
            cx.fs().leases.released.wake(0, cx);
        }
    }
}
