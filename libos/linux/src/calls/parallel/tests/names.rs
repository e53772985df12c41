use core::ffi::CStr;

use super::*;

const HERE: u64 = AT_FDCWD.cast_unsigned() as u64;

/// With links, a file in each kind of file system, and room for drafts.
fn furnished() -> &'static mut Task {
    let task = start();
    for name in [c"/new", c"/dev/shm/new"] {
        let file = open(name, O_WRONLY | O_CREAT, task);
        ordinary(__NR_write, &[file, at(b"new"), 3], task).and(ordinary(__NR_close, &[file], task)).unwrap();
    }
    let links =
        [(c"dir/sub", c"/link"), (c"/link/../twin", c"/dev/shm/far"), (c"/dir/no", c"/lost"), (c"loop", c"/loop")];
    for (text, name) in links {
        ordinary(__NR_symlink, &[at(text), at(name)], task).unwrap();
    }
    let all: Vec<_> = (0..40).map(|_| open(c"/data", O_RDONLY, task)).collect();
    all.into_iter().for_each(|file| assert_eq!(ordinary(__NR_close, &[file], task), Ok(0)));
    crate::testing::compute(MILLISECOND, task);
    task
}

/// Makes the call both ways, and returns whether the shared mode took it. `arguments` is given a buffer's address.
fn agrees(number: u32, arguments: impl Fn(u64) -> Vec<u64>, task: &mut Task) -> bool {
    let (mut expected, mut found) = ([0u64; 32], [0u64; 32]);
    let result = ordinary(number, &arguments(expected.as_mut_ptr() as u64), task);
    let outcome = parallel(number, &arguments(found.as_mut_ptr() as u64), task);
    outcome.inspect(|&it| assert_eq!((it, found), (result, expected), "call {number}")).is_some()
}

fn stat_agrees(name: &CStr, task: &mut Task) -> bool {
    agrees(__NR_stat, |to| vec![at(name), to], task)
}

fn draft(name: &CStr, flags: u32, task: &Task) -> Option<Result<u64>> {
    parallel(__NR_openat, &[HERE, at(name), flags.into()], task)
}

fn close(descriptor: u64, task: &Task) -> bool {
    parallel(__NR_close, &[descriptor], task).inspect(|&it| assert_eq!(it, Ok(0))).is_some()
}

#[test]
fn a_cached_path_gives_what_the_ordinary_walk_does() {
    let task = furnished();
    let found = [c"/", c"/data", c"dir//./sub/", c"/new", c"/dev", c"/dev/shm/new", c"/dev/null", c"/dir/sub/../twin"];
    let linked = [c"/link", c"/link/", c"/link/leaf", c"/dev/shm/far", c"/lost"];
    for name in found.into_iter().chain(linked).chain([c"/dir/none", c"/dir/none/more", c"/dev/shm/none"]) {
        let (path, unfollowed) = (at(name), AT_SYMLINK_NOFOLLOW.into());
        let taken = [
            stat_agrees(name, task),
            agrees(__NR_lstat, |to| vec![path, to], task),
            agrees(__NR_newfstatat, |to| vec![HERE, path, to, unfollowed], task),
            agrees(__NR_statx, |to| vec![HERE, path, 0, STATX_BASIC_STATS.into(), to], task),
            agrees(__NR_access, |_| vec![path, 6], task),
            agrees(__NR_readlink, |to| vec![path, to, 5], task),
        ];
        assert_eq!(taken, [true; 6], "{name:?}");
    }
    for name in [c"", c"/data/", c"/data/more", c"/loop", c"/none", c"/proc/self", c"/dev/shm/..", c"/.."] {
        assert!(!stat_agrees(name, task), "{name:?}");
    }
    assert_eq!(parallel(__NR_access, &[at(c"/many/file-1"), 0], task), None, "it exists, but isn't cached");
    assert!(!agrees(__NR_access, |_| vec![at(c"/data"), 1], task));

    let folder = open(c"/dir", O_RDONLY, task);
    assert!(agrees(__NR_newfstatat, |to| vec![folder, at(c"sub/leaf"), to, 0], task));
    assert!(agrees(__NR_newfstatat, |to| vec![folder, at(c""), to, AT_EMPTY_PATH.into()], task));
    ordinary(__NR_chroot, &[at(c"/dir")], task).and(ordinary(__NR_chdir, &[at(c"/sub")], task)).unwrap();
    assert!(stat_agrees(c"/twin", task) && stat_agrees(c"leaf", task) && stat_agrees(c"/data", task));
    assert!(!stat_agrees(c"../../data", task));
}

#[test]
fn the_shared_mode_grants_no_right_that_the_ordinary_path_refuses() {
    let task = furnished();
    ordinary(__NR_chmod, &[at(c"/dir/sub"), 0o700], task)
        .and(ordinary(__NR_chmod, &[at(c"/data"), 0o644], task))
        .unwrap();
    ordinary(__NR_mount, &[0, at(c"/dev/shm"), 0, (MS_REMOUNT | MS_BIND | MS_RDONLY).into(), 0], task).unwrap();
    assert!(stat_agrees(c"/dir/sub/leaf", task) && stat_agrees(c"/dev/shm/new", task));
    assert_eq!(draft(c"/dev/shm/new", O_WRONLY, task), None);
    let program = crate::fs::open_executable(AT_FDCWD, b"/new", 0, {
        ordinary(__NR_chmod, &[at(c"/new"), 0o700], task).unwrap();
        task
    });
    assert_eq!((program.is_ok(), draft(c"/new", O_RDWR, task)), (true, None));

    ordinary(__NR_setresuid, &[54321, 0, 0], task).unwrap();
    assert!(!agrees(__NR_access, |_| vec![at(c"/dir/sub/leaf"), 0], task));
    assert!(agrees(__NR_faccessat2, |_| vec![HERE, at(c"/dir/sub/leaf"), 0, AT_EACCESS.into()], task));
    ordinary(__NR_setuid, &[54321], task).unwrap();
    assert!(!stat_agrees(c"/dir/sub/leaf", task) && !stat_agrees(c"/dir/sub/none", task));
    assert_eq!([draft(c"/new", O_RDONLY, task), draft(c"/data", O_WRONLY, task)], [None; 2]);
    assert_eq!(draft(c"/data", O_RDONLY, task), Some(Ok(0)));
}

#[test]
fn a_file_that_was_opened_in_parallel_becomes_an_ordinary_one() {
    let task = furnished();
    for (name, text) in [(c"/dir/sub/leaf", b"lea"), (c"/new", b"new"), (c"/dev/shm/new", b"new")] {
        let (kept, mut rest) = (open(name, O_RDONLY, task), [0u8; 2]);
        ordinary(__NR_read, &[kept, rest.as_mut_ptr() as u64, 1], task).unwrap();
        let dentry = task.descriptors().get(0, task).unwrap().file.handle().unwrap().entry.dentry.clone();
        let count = alloc::rc::Rc::strong_count(&dentry);

        assert_eq!(draft(name, O_RDONLY | O_CLOEXEC | O_NONBLOCK, task), Some(Ok(1)));
        assert_eq!(read(1, 1, task), Some(Ok(text[..1].into())));
        let controls = [F_GETFD, F_GETFL].map(|it| (it, parallel(__NR_fcntl, &[1, it.into()], task)));
        assert_eq!(parallel(__NR_fstat, &[1, [0u64; 18].as_mut_ptr() as u64], task), Some(Ok(0)));
        controls.iter().for_each(|&(it, found)| assert_eq!(found, Some(ordinary(__NR_fcntl, &[1, it.into()], task))));
        assert_eq!(ordinary(__NR_read, &[1, rest.as_mut_ptr() as u64, 2], task), Ok(2));
        assert_eq!((&rest[..], alloc::rc::Rc::strong_count(&dentry)), (&text[1..], count + 1));

        assert!(close(1, task) && !close(1, task) && read(1, 1, task).is_none());
        assert_eq!(ordinary(__NR_close, &[1], task), Err(Errno::EBADF));
        assert_eq!(alloc::rc::Rc::strong_count(&dentry), count);
        ordinary(__NR_close, &[kept], task).unwrap();
    }
    let read_only = [0, at(c"/dev/shm"), 0, (MS_REMOUNT | MS_BIND | MS_RDONLY).into(), 0];
    assert_eq!(draft(c"/dev/shm/new", O_WRONLY | O_CREAT | O_APPEND, task), Some(Ok(0)));
    assert_eq!(ordinary(__NR_mount, &read_only, task), Err(Errno::EBUSY));
    assert!(close(0, task));
    assert_eq!(ordinary(__NR_mount, &read_only, task), Ok(0));
}

#[test]
fn both_modes_give_the_lowest_free_descriptor() {
    let (task, mut is_open, mut taken) = (furnished(), [false; 24], 0);
    for _ in 0..3000 {
        let mut drawn = [0; 3];
        task.platform().entropy(&mut drawn);
        let (number, is_tried) = (usize::from(drawn[0]) % is_open.len(), drawn[1] % 8 != 0);
        let (call, arguments, expected) = match is_open.iter().position(|it| !it).filter(|_| drawn[2] % 3 == 0) {
            Some(free) => (__NR_open, [at(c"/data"), 0], (is_open[free] = true, Ok(free as u64)).1),
            None if core::mem::take(&mut is_open[number]) => (__NR_close, [number as u64, 0], Ok(0)),
            None => (__NR_close, [number as u64, 0], Err(Errno::EBADF)),
        };
        let outcome = is_tried.then(|| parallel(call, &arguments, task)).flatten().inspect(|_| taken += 1);
        assert_eq!(outcome.unwrap_or_else(|| ordinary(call, &arguments, task)), expected);
    }
    assert!(taken > 1000, "{taken}");
}

#[test]
fn an_open_or_a_close_that_has_further_effects_is_left_to_the_ordinary_path() {
    let task = furnished();
    assert_eq!(draft(c"/dev/shm/none", O_RDONLY, task), Some(Err(Errno::ENOENT)));
    let others = [(c"/dev/shm/none", O_CREAT), (c"/new", O_TRUNC), (c"/new", O_CREAT | O_EXCL), (c"/dev/null", 0)];
    for (name, flags) in others.into_iter().chain([(c"/dir", 0), (c"/dev/shm/far", O_NOFOLLOW)]) {
        assert!(stat_agrees(name, task) && draft(name, flags, task).is_none(), "{name:?}");
    }

    let file = open(c"/new", O_RDONLY, task);
    ordinary(__NR_flock, &[file, LOCK_SH.into()], task).unwrap();
    assert!(!close(file, task));
    ordinary(__NR_flock, &[file, LOCK_UN.into()], task).unwrap();
    ordinary(__NR_fcntl, &[file, F_SETLEASE.into(), F_RDLCK.into()], task).unwrap();
    assert_eq!(draft(c"/new", O_WRONLY, task), None);
    ordinary(__NR_close, &[file], task).unwrap();

    let (file, inotify) = (open(c"/new", O_RDONLY, task), ordinary(__NR_inotify_init1, &[0], task).unwrap());
    assert!(!close(file, task) && draft(c"/new", O_RDONLY, task).is_none());
    ordinary(__NR_close, &[inotify], task).and(ordinary(__NR_unlink, &[at(c"/new")], task)).unwrap();
    assert!(!close(file, task), "it would free the file");
    assert!(agrees(__NR_fstat, |to| vec![file, to], task));

    task.process().limits.impose(RLIMIT_NOFILE, crate::security::Limit { current: 1, maximum: 1 });
    assert_eq!([draft(c"/data", O_RDONLY, task), draft(c"/dev/shm/none", O_RDONLY, task)], [None; 2]);
}

#[test]
fn a_stat_ends_the_time_in_which_writes_set_no_times() {
    let task = furnished();
    let file = open(c"/dev/shm/new", O_WRONLY, task);
    ordinary(__NR_write, &[file, at(b"x"), 1], task).unwrap();
    assert_eq!(parallel(__NR_fstat, &[file, [0u64; 18].as_mut_ptr() as u64], task), None);
    crate::testing::compute(MILLISECOND, task);
    assert_eq!(parallel(__NR_fstat, &[file, [0u64; 18].as_mut_ptr() as u64], task), Some(Ok(0)));
}
