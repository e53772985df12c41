//! NUMA policies. A guest has one node, so each is met wherever a page lies.

use core::ops::Range;

use super::area::Area;
use super::{AddressSpace, Context, Traits};
use crate::{Errno, Result};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Policy {
    /// One of `MPOL_*`, with its flags.
    pub mode: u16,
}

impl AddressSpace {
    pub fn policy_at(&self, address: u64, cx: &Context) -> Result<Policy> {
        self.areas.read(cx).at(address).map(|area| area.traits.policy).ok_or(Errno::EFAULT)
    }

    pub fn set_policy(&self, range: &Range<u64>, policy: Policy, cx: &Context) -> Result<()> {
        self.ensure_mapped(range, cx).or(Err(Errno::EFAULT))?;
        self.parts(range)
            .try_for_each(|area| self.record(Area { traits: Traits { policy, ..area.traits }, ..area }, cx))
    }
}
