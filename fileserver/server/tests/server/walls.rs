//! What the kernel refuses a confined process that has stopped following the server's own checks.

use std::os::unix::fs::PermissionsExt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use nabla_host::process::succeeds_in_child;
use rustix::fs::{CWD, FileType, Mode, OFlags, mknodat, openat};
use rustix::process::{DumpableBehavior, Uid};

use crate::client::{Host, LANDLOCK_CALLS, MOUNT_CALLS, take_away};
use crate::confinement::{self, Wanted};

fn in_child(action: impl FnOnce() -> bool) -> bool {
    // The tests have other threads, but glibc leaves its heap usable in the child, which takes no other lock.
    succeeds_in_child(|| catch_unwind(AssertUnwindSafe(action)).unwrap_or(false))
}

fn is_held() -> bool {
    let host = Host::new();
    in_child(|| {
        let wanted = [("rw", false), ("ro", true)].map(|(path, read_only)| Wanted {
            path: host.path(path),
            read_only,
            is_container_root: false,
        });
        let (confinement, roots) = confinement::enter(&wanted).unwrap();
        let _root = confinement.complete().unwrap();
        let opens = |share: usize, path, flags| openat(&roots[share], path, flags, Mode::empty()).is_ok();
        assert!(opens(0, "file", OFlags::RDWR) && opens(1, "file", OFlags::RDONLY));
        let escapes = [
            opens(0, "../outside/file", OFlags::RDONLY),
            opens(0, "link", OFlags::RDONLY),
            opens(0, "way-out/file", OFlags::RDONLY),
            opens(1, "file", OFlags::WRONLY),
            openat(CWD, "../status", OFlags::RDONLY, Mode::empty()).is_ok(),
            mknodat(&roots[0], "null", FileType::CharacterDevice, Mode::RUSR, 0x103).is_ok(),
        ];
        escapes == [false; 6]
    })
}

#[test]
fn mounts_alone_hold_it() {
    take_away(LANDLOCK_CALLS);
    // SAFETY: the child has one thread.
    let may_mount =
        in_child(|| unsafe { libc::unshare(libc::CLONE_NEWNS) == 0 || libc::unshare(libc::CLONE_NEWUSER) == 0 });
    if may_mount { assert!(is_held()) } else { eprintln!("skipped: this host allows no mount namespace") }
}

#[test]
fn landlock_alone_holds_it() {
    take_away(MOUNT_CALLS);
    // SAFETY: this only asks for the version.
    let version = unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0usize, 0usize, 1usize) };
    if version > 0 { assert!(is_held()) } else { eprintln!("skipped: this kernel has no Landlock") }
}

#[test]
fn without_either_it_is_not_held() {
    take_away(&[MOUNT_CALLS, LANDLOCK_CALLS].concat());
    assert!(!is_held());
}

#[test]
fn a_user_whose_ids_cannot_be_mapped_stays_outside_a_namespace() {
    let host = Host::new();
    for folder in ["", "rw"] {
        std::fs::set_permissions(host.path(folder), PermissionsExt::from_mode(0o777)).unwrap();
    }
    assert!(in_child(|| {
        // It fails for a user who isn't root already.
        _ = rustix::thread::set_thread_uid(Uid::from_raw(4001));
        // From now on, only root can write our maps.
        rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable).unwrap();
        let (_, roots) =
            confinement::enter(&[Wanted { path: host.path("rw"), read_only: false, is_container_root: false }])
                .unwrap();
        let made = openat(&roots[0], "new", OFlags::CREATE | OFlags::WRONLY, Mode::RUSR).unwrap();
        rustix::fs::fstat(made).unwrap().st_uid != 65534
    }));
}
