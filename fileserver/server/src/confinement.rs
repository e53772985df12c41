//! Has the kernel hold this process to its shares, so that a fault in it leads nowhere else.
//!
//! There are two walls, and a host may lack either: mounts of our own, and Landlock.

use std::fs;
use std::io;
use std::mem::forget;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use landlock::{ABI, Access, AccessFs, PathBeneath, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetStatus};
use nabla_host::descriptors::FOLDER as DESCRIPTORS;
use nabla_host::mounts::{detach, detach_alone};
use nabla_host::process::succeeds_in_child;
use nabla_host::text::Shown;
use rustix::fs::{FileType, Mode, OFlags, fstat};
use rustix::io::Errno;
use rustix::process::{self, DumpableBehavior};
use rustix::thread::{self, CapabilitySet, CapabilitySets, UnshareFlags};

use crate::Failure;

/// What root needs to act for any of the guest's users.
const KEPT: CapabilitySet = CapabilitySet::CHOWN.union(CapabilitySet::DAC_OVERRIDE).union(CapabilitySet::FOWNER);

/// These are raised only for the call that needs them.
const RAISED: CapabilitySet = CapabilitySet::FSETID.union(CapabilitySet::SETFCAP);

pub struct Wanted {
    pub path: PathBuf,
    pub read_only: bool,
    /// Only there can files have capabilities. What the host has mounted inside is no part of it.
    pub is_container_root: bool,
}

/// The part of the confinement that each worker inherits from the supervisor.
pub struct Confinement {
    has_mounts: bool,
}

/// Also returns each share's root.
pub fn enter(wanted: &[Wanted]) -> Result<(Confinement, Vec<OwnedFd>), Failure> {
    // Closing the first mount would be slow.
    let try_mount = |()| detach(DESCRIPTORS.as_ref(), true).map(forget);
    // The root of a container's user namespace may still be among the host's mounts, over which it has no rights.
    // SAFETY: the flag touches no descriptor, and there is one thread.
    let in_own = |_| try_mount(unsafe { thread::unshare_unsafe(UnshareFlags::NEWNS) }?);
    let has_mounts = gain_right_to_mount().and_then(|()| try_mount(()).or_else(in_own)).is_ok();
    let open = |Wanted { path, read_only, is_container_root }: &Wanted| {
        let root = match has_mounts {
            true if *is_container_root => detach_alone(path, *read_only).or_else(|_| detach(path, *read_only)),
            true => detach(path, *read_only),
            false => rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).map_err(Into::into),
        };
        root.map_err(|cause| format!("can't open {}: {cause}", Shown(path)))
    };
    let roots = wanted.iter().map(open).collect::<Result<Vec<_>, _>>()?;
    process::chdir("/")?;
    if !restrict_paths(wanted, &roots)? && !has_mounts {
        eprintln!(
            "solo5-nabla: this host allows neither Landlock nor a mount namespace, \
             so only the file server's own checks hold it to the shared folders"
        );
    }
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    let for_the_root = CapabilitySet::SYS_ADMIN | CapabilitySet::SYS_CHROOT;
    let raised = if wanted.iter().any(|it| it.is_container_root) { RAISED } else { CapabilitySet::FSETID };
    let permitted = thread::capabilities(None)?.permitted & (KEPT | raised | for_the_root);
    set_capabilities(permitted, permitted)?;
    Ok((Confinement { has_mounts }, roots))
}

impl Confinement {
    /// The rest, for a worker: its root becomes a mount of nothing but its descriptors. Closing the result would take
    /// that mount down.
    pub fn complete(self) -> Result<Option<OwnedFd>, Failure> {
        let descriptors = self.has_mounts.then(|| detach(DESCRIPTORS.as_ref(), true)).transpose()?;
        match &descriptors {
            Some(descriptors) => process::fchdir(descriptors).and_then(|()| process::chroot("."))?,
            None => process::chdir(DESCRIPTORS).map_err(|cause| format!("{DESCRIPTORS}: {cause}; mount /proc"))?,
        }
        set_capabilities(thread::capabilities(None)?.permitted & (KEPT | RAISED), KEPT)?;
        Ok(descriptors)
    }
}

fn gain_right_to_mount() -> io::Result<()> {
    if !process::geteuid().is_root() {
        // There is no way back from a namespace whose ids can't be mapped, as under Ubuntu's AppArmor rules.
        if !succeeds_in_child(|| enter_user_namespace().is_ok()) {
            return Err(Errno::PERM.into());
        }
        enter_user_namespace()?;
    }
    if thread::capabilities(None)?.effective.contains(CapabilitySet::SYS_CHROOT) {
        Ok(())
    } else {
        Err(Errno::PERM.into())
    }
}

fn enter_user_namespace() -> io::Result<()> {
    let (uid, gid) = (process::geteuid().as_raw(), process::getegid().as_raw());
    // SAFETY: neither flag touches descriptors, and there is one thread.
    unsafe { thread::unshare_unsafe(UnshareFlags::NEWUSER | UnshareFlags::NEWNS) }?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("{uid} {uid} 1"))?;
    fs::write("/proc/self/gid_map", format!("{gid} {gid} 1"))
}

/// False if the kernel has no Landlock.
fn restrict_paths(wanted: &[Wanted], roots: &[OwnedFd]) -> Result<bool, Failure> {
    let all = AccessFs::from_all(ABI::V3);
    let mut rules = Ruleset::default().handle_access(all)?.create()?;
    for (Wanted { read_only, .. }, root) in wanted.iter().zip(roots) {
        let mut rights = if *read_only { AccessFs::from_read(ABI::V3) } else { all };
        rights.remove(AccessFs::Execute | AccessFs::MakeChar | AccessFs::MakeBlock);
        if FileType::from_raw_mode(fstat(root)?.st_mode) != FileType::Directory {
            rights &= AccessFs::from_file(ABI::V3);
        }
        rules = rules.add_rule(PathBeneath::new(root, rights))?;
    }
    Ok(rules.restrict_self()?.ruleset != RulesetStatus::NotEnforced)
}

fn set_capabilities(permitted: CapabilitySet, effective: CapabilitySet) -> Result<(), Errno> {
    let (effective, inheritable) = (effective & permitted, CapabilitySet::empty());
    thread::set_capabilities(None, CapabilitySets { effective, permitted, inheritable })
}

/// At all other times the kernel clears the set-ID bits of a file that we write, and lets us set no capabilities.
pub fn with_privileges<T>(action: impl FnOnce() -> Result<T, Errno>) -> Result<T, Errno> {
    let permitted = thread::capabilities(None)?.permitted;
    set_capabilities(permitted, permitted)?;
    let outcome = action();
    set_capabilities(permitted, KEPT).expect("a capability can always be lowered");
    outcome
}
