//! Has the kernel hold this process to its shares, so that a fault in it leads nowhere else.
//!
//! There are two walls, and a host may lack either: mounts of our own, and Landlock.

use std::fs;
use std::io;
use std::mem::forget;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use landlock::{ABI, Access, AccessFs, PathBeneath, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetStatus};
use nabla_host::descriptors::FOLDER as DESCRIPTORS;
use nabla_host::process::succeeds_in_child;
use nabla_host::text::Shown;
use rustix::fs::{CWD, FileType, Mode, OFlags, fstat};
use rustix::io::Errno;
use rustix::mount::{OpenTreeFlags, open_tree};
use rustix::process::{self, DumpableBehavior};
use rustix::thread::{self, CapabilitySet, CapabilitySets, UnshareFlags};

use crate::Failure;

/// What root needs to act for any of the guest's users.
const KEPT: CapabilitySet = CapabilitySet::CHOWN.union(CapabilitySet::DAC_OVERRIDE).union(CapabilitySet::FOWNER);

pub struct Wanted {
    pub path: PathBuf,
    pub read_only: bool,
}

/// The part of the confinement that each worker inherits from the supervisor.
pub struct Confinement {
    has_mounts: bool,
}

/// Also returns each share's root.
pub fn enter(wanted: &[Wanted]) -> Result<(Confinement, Vec<OwnedFd>), Failure> {
    // Closing the first mount would be slow.
    let has_mounts = gain_right_to_mount().and_then(|()| detach(DESCRIPTORS.as_ref(), true)).map(forget).is_ok();
    let open = |Wanted { path, read_only }: &Wanted| {
        let root = match has_mounts {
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
    let permitted = thread::capabilities(None)?.permitted & (KEPT | CapabilitySet::FSETID | for_the_root);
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
        set_capabilities(thread::capabilities(None)?.permitted & (KEPT | CapabilitySet::FSETID), KEPT)?;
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

/// A copy of the mounts at and below `path` that is attached nowhere, so that nothing is above it.
fn detach(path: &Path, read_only: bool) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_RECURSIVE;
    let tree = open_tree(CWD, path, flags)?;
    let inert = libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV | libc::MOUNT_ATTR_NOEXEC;
    let attributes = libc::mount_attr {
        attr_set: inert | if read_only { libc::MOUNT_ATTR_RDONLY } else { 0 },
        attr_clr: 0,
        propagation: libc::MS_PRIVATE,
        userns_fd: 0,
    };
    let (at, size) = (libc::AT_EMPTY_PATH | libc::AT_RECURSIVE, size_of_val(&attributes));
    // SAFETY: the kernel only reads the path and `size` bytes.
    match unsafe { libc::syscall(libc::SYS_mount_setattr, tree.as_raw_fd(), c"".as_ptr(), at, &attributes, size) } {
        0 => Ok(tree),
        _ => Err(io::Error::last_os_error()),
    }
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

/// For a directory's set-group-ID bit. At all other times the kernel clears the set-ID bits of a file that we write.
pub fn keeping_set_id_bits(action: impl FnOnce() -> Result<(), Errno>) -> Result<(), Errno> {
    let permitted = thread::capabilities(None)?.permitted;
    set_capabilities(permitted, permitted)?;
    let outcome = action();
    set_capabilities(permitted, KEPT).expect("a capability can always be lowered");
    outcome
}
