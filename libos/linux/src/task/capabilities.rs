//! A thread's capabilities, which follow the rules of capabilities(7). No file has any.

use linux_raw_sys::general::{
    CAP_CHOWN, CAP_DAC_OVERRIDE, CAP_DAC_READ_SEARCH, CAP_FOWNER, CAP_FSETID, CAP_LAST_CAP, CAP_LINUX_IMMUTABLE,
    CAP_MAC_OVERRIDE, CAP_MKNOD, CAP_SETPCAP,
};

use super::Ids;
use crate::{Errno, Result};

/// Those that come and go with the user id for files.
const FOR_FILES: u64 = 1 << CAP_CHOWN
    | 1 << CAP_DAC_OVERRIDE
    | 1 << CAP_DAC_READ_SEARCH
    | 1 << CAP_FOWNER
    | 1 << CAP_FSETID
    | 1 << CAP_LINUX_IMMUTABLE
    | 1 << CAP_MAC_OVERRIDE
    | 1 << CAP_MKNOD;

/// Each set has a bit for each capability. The default is root's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities {
    pub effective: u64,
    pub permitted: u64,
    pub inheritable: u64,
    pub bounding: u64,
    pub ambient: u64,
    /// `PR_SET_KEEPCAPS`
    pub outlast_root: bool,
}

impl Default for Capabilities {
    fn default() -> Self {
        let all = Self::ALL;
        Self { effective: all, permitted: all, inheritable: 0, bounding: all, ambient: 0, outlast_root: false }
    }
}

impl Capabilities {
    pub const ALL: u64 = (2 << CAP_LAST_CAP) - 1;

    pub fn has(&self, capability: u32) -> bool {
        self.effective >> capability & 1 != 0
    }

    /// `capset`
    pub fn with_sets(self, sets: [u64; 3]) -> Result<Self> {
        let [effective, permitted, inheritable] = sets.map(|set| set & Self::ALL);
        let at_hand = if self.has(CAP_SETPCAP) { Self::ALL } else { self.permitted };
        let may_inherit = self.inheritable | at_hand & self.bounding;
        if permitted & !self.permitted != 0 || effective & !permitted != 0 || inheritable & !may_inherit != 0 {
            return Err(Errno::EPERM);
        }
        Ok(Self { effective, permitted, inheritable, ambient: self.ambient & permitted & inheritable, ..self })
    }

    pub fn after_change(mut self, old: Ids, new: Ids) -> Self {
        if old.has(0) && !new.has(0) {
            self.ambient = 0;
            if !self.outlast_root {
                (self.permitted, self.effective) = (0, 0);
            }
        }
        self.effective = match [old.effective, new.effective, old.files, new.files].map(|id| id == 0) {
            [true, false, ..] => 0,
            [false, true, ..] => self.permitted,
            [.., true, false] => self.effective & !FOR_FILES,
            [.., false, true] => self.effective | self.permitted & FOR_FILES,
            _ => self.effective,
        };
        self
    }

    pub fn after_exec(self, user: Ids, may_gain: bool) -> Self {
        let roots = if user.real == 0 || user.effective == 0 { self.bounding | self.inheritable } else { 0 };
        let permitted = roots & if may_gain { Self::ALL } else { self.permitted } | self.ambient;
        let effective = if user.effective == 0 { permitted } else { self.ambient };
        Self { effective, permitted, outlast_root: false, ..self }
    }
}
