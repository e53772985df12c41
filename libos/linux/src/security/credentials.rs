//! Who a thread is.

use alloc::rc::Rc;

use super::{Capabilities, FileCapabilities, SecureBit};
use crate::security::Filter;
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

/// What a program's file gives to whoever executes it.
#[derive(Clone, Copy, Default)]
pub struct Grant {
    pub user: Option<u32>,
    pub group: Option<u32>,
    pub capabilities: Option<FileCapabilities>,
}

#[derive(Clone, Default)]
pub struct Credentials {
    pub user: Ids,
    pub group: Ids,
    pub groups: Rc<[u32]>,
    pub capabilities: Capabilities,
    pub no_new_privileges: bool,
    pub filter: Option<Rc<Filter>>,
    /// `AT_SECURE`: its program started with more rights than whoever chose its environment has.
    pub is_secure: bool,
}

impl Credentials {
    pub fn can(&self, capability: u32) -> bool {
        self.capabilities.has(capability)
    }

    /// One of `SECCOMP_MODE_*`.
    pub fn seccomp_mode(&self) -> u32 {
        self.filter.as_ref().map_or(0, |filter| filter.mode())
    }

    /// What `execve` makes of them.
    pub fn for_program(&self, grant: Grant) -> Result<Self> {
        let settle = |ids: Ids, effective| Ids { real: ids.real, ..Ids::all(effective) };
        let granted =
            |ids: Ids, id: Option<u32>| settle(ids, id.filter(|_| !self.no_new_privileges).unwrap_or(ids.effective));
        let (mut user, mut group) = (granted(self.user, grant.user), granted(self.group, grant.group));
        let changes_id = user.effective != self.user.effective || !self.is_in_group(group.effective);

        let old = self.capabilities;
        let (mut permitted, is_effective) = old.earned(grant.capabilities, user)?;
        if self.no_new_privileges && (changes_id || permitted & !old.permitted != 0) {
            (user, group) = (Ids::all(user.real), Ids::all(group.real));
            permitted &= old.permitted;
        }
        let ambient = if changes_id || grant.capabilities.is_some() { 0 } else { old.ambient };
        permitted |= ambient;
        let effective = if is_effective { permitted } else { ambient };
        let secure_bits = old.secure_bits & !(SecureBit::KeepCaps as u8);
        let capabilities = Capabilities { effective, permitted, ambient, secure_bits, ..old };

        let is_raised = user.real != 0 && (is_effective || permitted != ambient);
        let is_secure = changes_id || is_raised || user.real != user.effective || group.real != group.effective;
        Ok(Self { user, group, capabilities, is_secure, ..self.clone() })
    }

    /// The same under a tracer that may not have more rights than these.
    pub fn for_traced_program(&self, grant: Grant) -> Result<Self> {
        let new = Self { no_new_privileges: true, ..self.clone() }.for_program(grant)?;
        Ok(Self { no_new_privileges: self.no_new_privileges, ..new })
    }

    pub fn is_in_group(&self, group: u32) -> bool {
        self.group.files == group || self.groups.contains(&group)
    }

    /// Whether its real, effective and saved ids are all these.
    pub fn is_wholly(&self, user: u32, group: u32) -> bool {
        [(self.user, user), (self.group, group)]
            .iter()
            .all(|(ids, id)| [ids.real, ids.effective, ids.saved] == [*id; 3])
    }
}
