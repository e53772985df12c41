//! Who a thread is.

use alloc::vec::Vec;

use super::Capabilities;
use crate::{Errno, Result};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ids {
    pub real: u32,
    pub effective: u32,
    pub saved: u32,
    /// What access to files is checked against.
    pub files: u32,
}

impl Ids {
    pub fn all(id: u32) -> Self {
        Self { real: id, effective: id, saved: id, files: id }
    }

    pub fn has(self, id: u32) -> bool {
        [self.real, self.effective, self.saved].contains(&id)
    }

    /// `setresuid`, where `None` leaves an id as it is.
    pub fn with_each(self, ids: [Option<u32>; 3], is_root: bool) -> Result<Self> {
        if !is_root && ids.iter().flatten().any(|&id| !self.has(id)) {
            return Err(Errno::EPERM);
        }
        let effective = ids[1].unwrap_or(self.effective);
        Ok(Self { real: ids[0].unwrap_or(self.real), effective, saved: ids[2].unwrap_or(self.saved), files: effective })
    }

    /// `setreuid`
    pub fn with_two(self, real: Option<u32>, effective: Option<u32>, is_root: bool) -> Result<Self> {
        if !is_root && real.is_some_and(|id| id != self.real && id != self.effective) {
            return Err(Errno::EPERM);
        }
        let saves = real.is_some() || effective.is_some_and(|id| id != self.real);
        self.with_each([real, effective, saves.then(|| effective.unwrap_or(self.effective))], is_root)
    }

    /// `setuid`
    pub fn with_one(self, id: Option<u32>, is_root: bool) -> Result<Self> {
        match id.ok_or(Errno::EINVAL)? {
            id if is_root => Ok(Self::all(id)),
            id if id == self.real || id == self.saved => Ok(Self { effective: id, files: id, ..self }),
            _ => Err(Errno::EPERM),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Credentials {
    pub user: Ids,
    pub group: Ids,
    pub groups: Vec<u32>,
    pub capabilities: Capabilities,
}

impl Credentials {
    /// As after a change from root.
    pub fn new(user: Ids, group: Ids, groups: Vec<u32>) -> Self {
        Self { user, group, groups, capabilities: Capabilities::default().after_change(Ids::all(0), user) }
    }

    pub fn can(&self, capability: u32) -> bool {
        self.capabilities.has(capability)
    }

    pub fn after_exec(&self) -> Self {
        let settle = |ids: Ids| Ids { saved: ids.effective, files: ids.effective, ..ids };
        let may_gain = !super::process().settings.has_no_new_privileges.get();
        let capabilities = self.capabilities.after_exec(self.user, may_gain);
        Self { user: settle(self.user), group: settle(self.group), groups: self.groups.clone(), capabilities }
    }

    pub fn is_in_group(&self, group: u32) -> bool {
        self.group.files == group || self.groups.contains(&group)
    }
}
