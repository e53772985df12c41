//! Who a thread is.

use alloc::vec::Vec;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ids {
    pub real: u32,
    pub effective: u32,
    pub saved: u32,
    /// What access to files is checked against.
    pub files: u32,
}

#[derive(Clone, Debug, Default)]
pub struct Credentials {
    pub user: Ids,
    pub group: Ids,
    pub groups: Vec<u32>,
}

impl Credentials {
    /// Root has every capability, and others have none.
    pub fn is_root(&self) -> bool {
        self.user.effective == 0
    }

    pub fn is_in_group(&self, group: u32) -> bool {
        self.group.files == group || self.groups.contains(&group)
    }
}
