//! `mlock`. Locked pages are fetched and never dropped. As under any hypervisor, the host may still swap them.

use core::ops::Range;

use linux_raw_sys::general::{CAP_IPC_LOCK, RLIMIT_MEMLOCK};

use super::area::{Area, Traits};
use super::fault::access_to_populate;
use super::{AddressSpace, Context, EVERYTHING, Fault};
use crate::{Errno, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Locking {
    AtOnce,
    OnFault,
}

/// Fails unless the process may have that many bytes locked.
fn check_size(size: impl FnOnce() -> u64, cx: &Context) -> Result<()> {
    match cx.limit(RLIMIT_MEMLOCK) {
        _ if cx.credentials().can(CAP_IPC_LOCK) => Ok(()),
        0 => Err(Errno::EPERM),
        limit if limit != u64::MAX && size() > limit => Err(Errno::ENOMEM),
        _ => Ok(()),
    }
}

impl AddressSpace {
    pub(super) fn check_lock(&self, range: &Range<u64>, cx: &Context) -> Result<()> {
        check_size(|| self.size_with(range, cx, |area| area.traits.is_locked), cx)
    }

    pub fn has_locked(&self, range: &Range<u64>, cx: &Context) -> bool {
        self.areas.read(cx).overlapping(range).any(|area| area.traits.is_locked)
    }

    fn set_locked(&self, range: &Range<u64>, is_locked: bool, cx: &Context) -> Result<()> {
        let mut changed = self.parts(range).filter(|area| area.traits.is_locked != is_locked);
        changed.try_for_each(|area| self.record(Area { traits: Traits { is_locked, ..area.traits }, ..area }, cx))
    }

    pub fn lock(&self, range: &Range<u64>, how: Locking, cx: &mut Context) -> Result<()> {
        self.check_lock(range, cx)?;
        self.ensure_mapped(range, cx)?;
        self.set_locked(range, true, cx)?;
        let touched = self.touch(range, cx, |area| (how == Locking::AtOnce).then(|| access_to_populate(area)));
        touched.map_err(|fault| if fault == Fault::OutOfMemory { Errno::EAGAIN } else { Errno::ENOMEM })
    }

    pub fn unlock(&self, range: &Range<u64>, cx: &Context) -> Result<()> {
        self.set_locked(range, false, cx)?;
        self.ensure_mapped(range, cx)
    }

    /// `mlockall`, of the present mappings and of those to come.
    pub fn lock_all(&self, present: Option<Locking>, future: Option<Locking>, cx: &mut Context) -> Result<()> {
        check_size(|| if present.is_some() { self.size_with(&(0..0), cx, |_| true) } else { 0 }, cx)?;
        self.future_locking.set(future);
        if present.is_some() {
            self.set_locked(&EVERYTHING, true, cx)?;
        }
        if present == Some(Locking::AtOnce) {
            self.mappings(cx).iter().for_each(|mapping| self.populate_if_room(&mapping.range, cx));
        }
        Ok(())
    }

    pub fn unlock_all(&self, cx: &Context) -> Result<()> {
        self.future_locking.take();
        self.set_locked(&EVERYTHING, false, cx)
    }
}
