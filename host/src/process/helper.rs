//! A process that serves a guest from outside it, under a filter.

use std::ffi::CStr;
use std::io;
use std::os::fd::RawFd;

use rustix::process::{DumpableBehavior, set_dumpable_behavior, setsid};
use rustix::thread::CapabilitySet;
use seccomp_policies::{Filter, Policy, Refusal};

use super::{Pid, fork};
use crate::{descriptors, privileges};

/// One entry of [`crate::helpers`].
pub struct Helper {
    /// What `ps` shows, in at most 15 bytes.
    pub name: &'static CStr,
    pub policy: &'static Policy,
}

#[derive(Debug, thiserror::Error)]
pub enum ConfineError {
    #[error(transparent)]
    Privileges(#[from] privileges::Error),
    #[error("can't keep other processes out of its memory: {0}")]
    Dumpable(io::Error),
    #[error(transparent)]
    Filter(#[from] seccomp_policies::Error),
}

impl Helper {
    /// Runs `work` in a child that has this helper's name and a session of its own, out of reach of the terminal's
    /// signals.
    ///
    /// Only the descriptors in `kept` stay open there, since a pipe or a lock that a helper held would seem to be the
    /// guest's still. So `work` must own and use no other.
    pub fn fork(&self, kept: &[RawFd], work: impl FnOnce() -> u8) -> io::Result<Pid> {
        fork_named(self.name, kept, work)
    }

    pub fn take_name(&self) {
        // It fails only for a bad pointer.
        _ = rustix::thread::set_name(self.name);
    }

    /// Gives up root and every capability, keeps debuggers out, and installs the filter. There must be one thread.
    pub fn confine(&self) -> Result<(), ConfineError> {
        self.confine_keeping(CapabilitySet::empty())
    }

    pub fn confine_keeping(&self, capabilities: CapabilitySet) -> Result<(), ConfineError> {
        privileges::give_up_but(capabilities, None)?;
        set_dumpable_behavior(DumpableBehavior::NotDumpable).map_err(|errno| ConfineError::Dumpable(errno.into()))?;
        Ok(self.filter()?.install()?)
    }

    /// The filter alone, for a helper that has several threads or needs to keep a privilege.
    pub fn filter(&self) -> Result<Filter, seccomp_policies::Error> {
        self.policy.rules(&[])?.compile(Refusal::Kill)
    }
}

pub(super) fn fork_named(name: &CStr, kept: &[RawFd], work: impl FnOnce() -> u8) -> io::Result<Pid> {
    fork(|| {
        // Neither can fail in a new child.
        _ = setsid();
        _ = rustix::thread::set_name(name);
        // SAFETY: the child never returns to the owners of the others.
        unsafe { descriptors::close_all_but(kept) };
        work()
    })
}
