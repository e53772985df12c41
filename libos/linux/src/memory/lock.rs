//! `mlock`. Locked pages are fetched and never dropped. As under any hypervisor, the host may still swap them.

use core::ops::Range;

use linux_raw_sys::general::{CAP_IPC_LOCK, RLIMIT_MEMLOCK};

use super::area::{Area, Traits};
use super::{Access, AddressSpace, EVERYTHING, Fault};
use crate::{Errno, Result, task};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Locking {
    AtOnce,
    OnFault,
}

/// Fails unless the process may have that many bytes locked.
fn check_size(size: impl FnOnce() -> u64) -> Result<()> {
    match task::process().limits.current(RLIMIT_MEMLOCK) {
        _ if task::credentials().can(CAP_IPC_LOCK) => Ok(()),
        0 => Err(Errno::EPERM),
        limit if limit != u64::MAX && size() > limit => Err(Errno::ENOMEM),
        _ => Ok(()),
    }
}

impl AddressSpace {
    pub(super) fn check_lock(&self, range: &Range<u64>) -> Result<()> {
        check_size(|| self.size_with(range, |area| area.traits.is_locked))
    }

    pub fn has_locked(&self, range: &Range<u64>) -> bool {
        self.areas.borrow().overlapping(range).any(|area| area.traits.is_locked)
    }

    fn set_locked(&self, range: &Range<u64>, is_locked: bool) -> Result<()> {
        let mut changed = self.parts(range).filter(|area| area.traits.is_locked != is_locked);
        changed.try_for_each(|area| self.record(Area { traits: Traits { is_locked, ..area.traits }, ..area }))
    }

    pub fn lock(&self, range: &Range<u64>, how: Locking) -> Result<()> {
        self.check_lock(range)?;
        self.ensure_mapped(range)?;
        self.set_locked(range, true)?;
        let touched = self.touch(range, |_| (how == Locking::AtOnce).then_some(Access::Read));
        touched.map_err(|fault| if fault == Fault::OutOfMemory { Errno::EAGAIN } else { Errno::ENOMEM })
    }

    pub fn unlock(&self, range: &Range<u64>) -> Result<()> {
        self.set_locked(range, false)?;
        self.ensure_mapped(range)
    }

    /// `mlockall`, of the present mappings and of those to come.
    pub fn lock_all(&self, present: Option<Locking>, future: Option<Locking>) -> Result<()> {
        check_size(|| if present.is_some() { self.size_with(&(0..0), |_| true) } else { 0 })?;
        self.future_locking.set(future);
        if present.is_some() {
            self.set_locked(&EVERYTHING, true)?;
        }
        if present == Some(Locking::AtOnce) {
            self.mappings().iter().for_each(|mapping| self.populate_if_room(&mapping.range));
        }
        Ok(())
    }

    pub fn unlock_all(&self) -> Result<()> {
        self.future_locking.take();
        self.set_locked(&EVERYTHING, false)
    }
}
