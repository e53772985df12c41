//! A process's resource limits.

use core::cell::Cell;

use linux_raw_sys::general::{
    RLIM_NLIMITS, RLIMIT_CORE, RLIMIT_MEMLOCK, RLIMIT_MSGQUEUE, RLIMIT_NICE, RLIMIT_NOFILE, RLIMIT_RTPRIO,
    RLIMIT_SIGPENDING, RLIMIT_STACK,
};

use crate::platform::convert::Integer;
use crate::platform::plain;
use crate::{Errno, Result};

const UNLIMITED: u64 = u64::MAX;
/// Linux's `fs.nr_open`.
const MOST_DESCRIPTORS: u64 = 1 << 20;

/// Linux's `struct rlimit`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Limit {
    pub current: u64,
    pub maximum: u64,
}
plain!(Limit);

#[derive(Clone)]
pub struct Limits([Cell<Limit>; RLIM_NLIMITS as usize]);

impl Default for Limits {
    fn default() -> Self {
        Self(core::array::from_fn(|resource| {
            let (current, maximum) = match resource.saturate::<u32>() {
                RLIMIT_STACK => (8 << 20, UNLIMITED),
                RLIMIT_CORE => (0, UNLIMITED),
                RLIMIT_MEMLOCK => (8 << 20, 8 << 20),
                RLIMIT_MSGQUEUE => (819_200, 819_200),
                RLIMIT_NICE | RLIMIT_RTPRIO => (0, 0),
                RLIMIT_NOFILE => (1 << 16, MOST_DESCRIPTORS),
                RLIMIT_SIGPENDING => (1 << 14, 1 << 14),
                _ => (UNLIMITED, UNLIMITED),
            };
            Cell::new(Limit { current, maximum })
        }))
    }
}

impl Limits {
    /// The soft limit on one of `RLIMIT_*`.
    pub fn current(&self, resource: u32) -> u64 {
        self.0[resource as usize].get().current
    }

    pub fn get(&self, resource: u32) -> Result<Limit> {
        self.0.get(resource as usize).map(Cell::get).ok_or(Errno::EINVAL)
    }

    /// For the host's own choice, which is cut down to what is possible.
    pub fn impose(&self, resource: u32, limit: Limit) {
        let maximum = limit.maximum.min(if resource == RLIMIT_NOFILE { MOST_DESCRIPTORS } else { UNLIMITED });
        _ = self.set(resource, Limit { current: limit.current.min(maximum), maximum }, true);
    }

    pub fn set(&self, resource: u32, limit: Limit, may_raise: bool) -> Result<()> {
        let old = self.get(resource)?;
        if limit.current > limit.maximum {
            return Err(Errno::EINVAL);
        }
        if (limit.maximum > old.maximum && !may_raise)
            || (resource == RLIMIT_NOFILE && limit.maximum > MOST_DESCRIPTORS)
        {
            return Err(Errno::EPERM);
        }
        self.0[resource as usize].set(limit);
        Ok(())
    }
}
