//! A process's personality: the flags that `setarch` and debuggers set.

use alloc::format;
use alloc::string::String;

use crate::platform::RELEASE;
use crate::{Errno, Result};

const DOMAIN: u32 = 0xff;
const LINUX32: u32 = 8;
const UNAME26: u32 = 0x2_0000;
const ADDR_NO_RANDOMIZE: u32 = 0x4_0000;
const MMAP_PAGE_ZERO: u32 = 0x10_0000;
const ADDR_COMPAT_LAYOUT: u32 = 0x20_0000;
const READ_IMPLIES_EXEC: u32 = 0x40_0000;
const STICKY_TIMEOUTS: u32 = 0x400_0000;

/// The flags that have no method here mean nothing to a 64-bit program on Linux either.
#[derive(Clone, Copy, Default)]
pub struct Personality(u32);

impl Personality {
    /// There is one layout of memory, and no data is executable unasked.
    pub fn new(bits: u32) -> Result<Self> {
        if bits & (ADDR_COMPAT_LAYOUT | READ_IMPLIES_EXEC) == 0 { Ok(Self(bits)) } else { Err(Errno::EINVAL) }
    }

    pub fn bits(self) -> u32 {
        self.0
    }

    /// What a program that gains rights keeps of its caller's.
    pub fn secured(self) -> Self {
        Self(self.0 & !(ADDR_NO_RANDOMIZE | MMAP_PAGE_ZERO))
    }

    pub fn randomizes_addresses(self) -> bool {
        self.0 & ADDR_NO_RANDOMIZE == 0
    }

    /// Whether `select` and `ppoll` leave their time limit as it is.
    pub fn has_sticky_timeouts(self) -> bool {
        self.0 & STICKY_TIMEOUTS != 0
    }

    /// These two are for `uname`.
    pub fn machine(self) -> &'static str {
        if self.0 & DOMAIN == LINUX32 { "i686" } else { "x86_64" }
    }

    pub fn release(self) -> String {
        if self.0 & UNAME26 == 0 {
            return RELEASE.into();
        }
        let minor: u32 = RELEASE.split('.').nth(1).and_then(|minor| minor.parse().ok()).unwrap_or(0);
        format!("2.6.{}{}", 60 + minor, RELEASE.trim_start_matches(|it: char| it.is_ascii_digit() || it == '.'))
    }
}
