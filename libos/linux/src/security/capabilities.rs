//! A thread's capabilities, which follow the rules of capabilities(7).

use libos_launch::Privileges;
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

/// Linux's `SECBIT_*`. The bit above each is its lock.
#[derive(Clone, Copy)]
pub enum SecureBit {
    NoRoot = 1,
    NoSetuidFixup = 1 << 2,
    KeepCaps = 1 << 4,
    NoAmbientRaise = 1 << 6,
}
const LOCKS: u8 = 0xaa;

/// Each set has a bit for each capability. The default is the library OS's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities {
    pub effective: u64,
    pub permitted: u64,
    pub inheritable: u64,
    pub bounding: u64,
    pub ambient: u64,
    pub secure_bits: u8,
}

/// Those of a program's file.
#[derive(Clone, Copy, Default)]
pub struct FileCapabilities {
    pub permitted: u64,
    pub inheritable: u64,
    pub is_effective: bool,
}

impl Default for Capabilities {
    fn default() -> Self {
        let all = Self::ALL;
        Self { effective: all, permitted: all, inheritable: 0, bounding: all, ambient: 0, secure_bits: 0 }
    }
}

impl From<&Privileges> for Capabilities {
    /// Without what Linux would refuse to raise.
    fn from(&Privileges { bounding, effective, permitted, inheritable, ambient, .. }: &Privileges) -> Self {
        let (effective, ambient) = (effective & permitted, ambient & permitted & inheritable);
        Self { effective, permitted, inheritable, bounding, ambient, secure_bits: 0 }
    }
}

impl Capabilities {
    pub const ALL: u64 = (2 << CAP_LAST_CAP) - 1;

    pub fn has(&self, capability: u32) -> bool {
        self.effective >> capability & 1 != 0
    }

    pub fn is_set(&self, bit: SecureBit) -> bool {
        self.secure_bits & bit as u8 != 0
    }

    /// Fails if that would change a locked bit, or take a lock away.
    pub fn with_secure_bits(self, secure_bits: u8) -> Result<Self> {
        let locks = self.secure_bits & LOCKS;
        let is_allowed = (self.secure_bits ^ secure_bits) & (locks | locks >> 1) == 0;
        if is_allowed { Ok(Self { secure_bits, ..self }) } else { Err(Errno::EPERM) }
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
        if self.is_set(SecureBit::NoSetuidFixup) {
            return self;
        }
        if old.has(0) && !new.has(0) {
            self.ambient = 0;
            if !self.is_set(SecureBit::KeepCaps) {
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

    /// Those that `access` goes by, for a thread with this real user id.
    pub fn of_real_user(&self, user: u32) -> u64 {
        match user {
            _ if self.is_set(SecureBit::NoSetuidFixup) => self.effective,
            0 => self.permitted,
            _ => 0,
        }
    }

    /// The permitted set that a program's file and its user earn, and whether it is effective at once.
    pub(super) fn earned(&self, file: Option<FileCapabilities>, user: Ids) -> Result<(u64, bool)> {
        let FileCapabilities { permitted: forced, inheritable, is_effective } = file.unwrap_or_default();
        let permitted = self.bounding & forced | self.inheritable & inheritable;
        // Such a program doesn't check what it has got.
        if is_effective && forced & !permitted != 0 {
            return Err(Errno::EPERM);
        }
        // A set-user-ID-root file that has capabilities gives only those.
        let is_root = user.real == 0 || user.effective == 0 && file.is_none();
        Ok(match is_root && !self.is_set(SecureBit::NoRoot) {
            true => (self.bounding | self.inheritable, is_effective || user.effective == 0),
            false => (permitted, is_effective),
        })
    }
}
