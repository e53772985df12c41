//! Which calls the shared mode takes, and that it gives what the ordinary path would.

mod names;
mod waits;

use linux_raw_sys::general::*;
use linux_raw_sys::net::{AF_INET, AF_UNIX, MSG_DONTWAIT, SOCK_DGRAM, SOCK_STREAM};

use super::{Task, make, method};
use crate::platform::convert::{Integer, to_usize};
use crate::sched::Parallel;
use crate::sched::time::MILLISECOND;
use crate::sched::vcpu::kernel_lock;
use crate::{Errno, Result};

fn start() -> &'static mut Task {
    crate::testing::heap::use_arena();
    let task = Task::of_mut(crate::fs::tests::start());
    kernel_lock::pretend_to_have_others(task);
    task
}

fn six(arguments: &[u64]) -> [u64; 6] {
    core::array::from_fn(|index| arguments.get(index).copied().unwrap_or(0))
}

fn ordinary(number: u32, arguments: &[u64], task: &mut Task) -> Result<u64> {
    kernel_lock::settle(task);
    crate::calls::dispatch(number, &six(arguments), false, task)
}

fn parallel(number: u32, arguments: &[u64], task: &Task) -> Option<Result<u64>> {
    let thread = task.thread();
    thread.frame.update(|r| [r.rdi, r.rsi, r.rdx, r.r10, r.r8, r.r9] = six(arguments));
    Parallel::pretend(task, |cx| make(&thread, number, method(number)?, cx))
}

fn at<T: ?Sized>(place: &T) -> u64 {
    core::ptr::from_ref(place).cast::<u8>() as u64
}

fn write(descriptor: u64, bytes: &[u8], task: &Task) -> Option<Result<u64>> {
    parallel(__NR_write, &[descriptor, at(bytes), bytes.len() as u64], task)
}

fn read(descriptor: u64, most: usize, task: &Task) -> Option<Result<Vec<u8>>> {
    let mut bytes = [0; 16];
    let count = parallel(__NR_read, &[descriptor, bytes.as_mut_ptr() as u64, most as u64], task)?;
    Some(count.map(|count| bytes[..to_usize(count)].into()))
}

/// The end to read and the end to write. 0 makes a pipe.
fn pair(kind: u32, task: &mut Task) -> [u64; 2] {
    let mut ends = [0u32; 2];
    let place = ends.as_mut_ptr() as u64;
    match kind {
        0 => ordinary(__NR_pipe2, &[place, O_NONBLOCK.into()], task),
        _ => ordinary(__NR_socketpair, &[AF_UNIX.into(), (kind | O_NONBLOCK).into(), 0, place], task),
    }
    .unwrap();
    ends.map(u64::from)
}

/// With a spare in it.
fn used_pair(kind: u32, task: &mut Task) -> [u64; 2] {
    let [reader, writer] = pair(kind, task);
    assert_eq!(write(writer, b"first", task), None);
    ordinary(__NR_write, &[writer, at(b"first"), 5], task).unwrap();
    assert_eq!(read(reader, 9, task), Some(Ok(b"first".into())));
    [reader, writer]
}

fn open(name: &core::ffi::CStr, flags: u32, task: &mut Task) -> u64 {
    ordinary(__NR_open, &[at(name), flags.into(), 0o600], task).unwrap()
}

#[test]
fn what_a_read_has_emptied_serves_the_next_write() {
    let task = start();
    for kind in [0, SOCK_STREAM, SOCK_DGRAM] {
        let [reader, writer] = used_pair(kind, task);
        assert_eq!(write(writer, b"second", task), Some(Ok(6)));
        assert_eq!(read(reader, 2, task), Some(Ok(b"se".into())));
        if kind != SOCK_DGRAM {
            assert_eq!(read(reader, 9, task), Some(Ok(b"cond".into())));
        }
        assert_eq!(write(writer, &[1; 5000], task), None);
        assert_eq!(read(reader, 9, task), Some(Err(Errno::EAGAIN)));
        ordinary(__NR_close, &[reader], task).unwrap();
        assert_eq!(write(writer, b"late", task), None);
    }
}

#[test]
fn a_write_that_a_watcher_must_hear_of_is_left_to_the_ordinary_path() {
    let task = start();
    for kind in [0, SOCK_STREAM] {
        let ([reader, writer], event) = (used_pair(kind, task), [EPOLLIN, 0, 0]);
        let epoll = ordinary(__NR_epoll_create1, &[0], task).unwrap();
        ordinary(__NR_epoll_ctl, &[epoll, EPOLL_CTL_ADD.into(), reader, at(&event)], task).unwrap();
        assert_eq!(write(writer, b"a", task), None);
        ordinary(__NR_write, &[writer, at(b"a"), 1], task).unwrap();
        assert_eq!(read(reader, 9, task), Some(Ok(b"a".into())));
        assert_eq!(write(writer, b"b", task), Some(Ok(1)), "epoll has it on its list");
    }
}

/// The end that was accepted, and the other.
fn connected(port: u8, task: &mut Task) -> [u64; 2] {
    let address = [2u8, 0, 0x20, port, 127, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0];
    let socket = |task: &mut Task| ordinary(__NR_socket, &[AF_INET.into(), SOCK_STREAM.into(), 0], task).unwrap();
    let (listener, writer) = (socket(task), socket(task));
    ordinary(__NR_bind, &[listener, at(&address), 16], task).and(ordinary(__NR_listen, &[listener, 1], task)).unwrap();
    ordinary(__NR_connect, &[writer, at(&address), 16], task).unwrap();
    [ordinary(__NR_accept, &[listener], task).unwrap(), writer]
}

#[test]
fn bytes_that_go_round_the_tcp_stack_keep_their_place_in_the_stream() {
    let task = start();
    let ([reader, writer], mut room) = (connected(1, task), [0u8; 9]);
    let mut read_slowly = |task: &mut Task| {
        let count = ordinary(__NR_read, &[reader, room.as_mut_ptr() as u64, 9], task).unwrap();
        room[..to_usize(count)].to_vec()
    };
    for (ending, expected) in [((__NR_write, [writer, at(b"d"), 1]), &b"bcd"[..]), ((__NR_close, [writer; 3]), b"bc")] {
        let rounds = (0..20).take_while(|_| {
            let is_closed = write(writer, b"ab", task).is_none();
            is_closed && ordinary(__NR_write, &[writer, at(b"x"), 1], task).is_ok() && read_slowly(task) == b"x"
        });
        assert!(rounds.count() < 20);
        assert_eq!((write(writer, b"c", task), read(reader, 1, task)), (Some(Ok(1)), Some(Ok(b"a".into()))));
        assert_eq!(write(writer, &[0; 4096], task), None);
        let mut wanted = [reader | u64::from(POLLIN) << 32];
        assert_eq!(ordinary(__NR_poll, &[wanted.as_mut_ptr() as u64, 1, 0], task), Ok(1));
        ordinary(ending.0, &ending.1, task).unwrap();
        assert_eq!((read(reader, 9, task), read_slowly(task)), (None, expected.into()));
    }
    assert_eq!(read_slowly(task), b"");
}

#[test]
fn a_connection_whose_shortcut_cannot_be_emptied_is_reset() {
    let task = start();
    let ([reader, writer], [_, other], mut room) = (connected(1, task), connected(2, task), [0u8; 9]);
    let room = [reader, room.as_mut_ptr() as u64, 9];
    for round in 0.. {
        if write(writer, b"lost", task).is_some() {
            break;
        }
        assert!(round < 20, "the shortcut doesn't open");
        ordinary(__NR_write, &[writer, at(b"x"), 1], task).and(ordinary(__NR_read, &room, task)).unwrap();
    }
    crate::testing::heap::REFUSED.set(Some(core::alloc::Layout::new::<[u8; 4096]>()));
    // The stack's spare pages.
    while ordinary(__NR_sendto, &[other, at(&[0u8; 4096]), 4096, MSG_DONTWAIT.into()], task).is_ok() {}
    ordinary(__NR_close, &[writer], task).unwrap();
    crate::testing::heap::REFUSED.set(None);
    assert_eq!(ordinary(__NR_read, &room, task), Err(Errno::ECONNRESET));
}

#[test]
fn a_stat_while_a_write_waits_for_the_disk_makes_the_next_write_set_the_times() {
    let (task, bytes) = (start(), vec![1u8; 4 << 20]);
    for (name, has_stat) in [(c"/first", false), (c"/second", true)] {
        let (file, length) = (open(name, O_RDWR | O_CREAT, task), bytes.len() as u64);
        let open = task.descriptors().get(file.low_bits(), task).unwrap();
        let sizes = alloc::rc::Rc::new(core::cell::Cell::new(None));
        let seen = sizes.clone();
        crate::sched::spawn(&*task, move |task: &mut Task| seen.set(has_stat.then(|| open.stat(task).unwrap().size)))
            .unwrap();
        assert_eq!(ordinary(__NR_write, &[file, at(&bytes[..]), length], task), Ok(length));
        assert_eq!(sizes.get().is_some_and(|size| size < length), has_stat);
        assert_eq!(parallel(__NR_pwrite64, &[file, at(b"x"), 1, length - 1], task), (!has_stat).then_some(Ok(1)));
    }
}

#[test]
fn a_thread_with_a_signal_a_sandbox_or_inotify_takes_the_ordinary_path() {
    let task = start();
    let zero = open(c"/dev/zero", O_RDONLY, task);
    assert_eq!(read(zero, 2, task), Some(Ok(vec![0; 2])));
    let inotify = ordinary(__NR_inotify_init1, &[0], task).unwrap();
    assert_eq!(read(zero, 2, task), None);
    ordinary(__NR_close, &[inotify], task).unwrap();

    assert_eq!(parallel(__NR_getuid, &[], task), Some(Ok(0)));
    let mut denied = libos_launch::CallSet::default();
    assert!(denied.apply("getuid").is_ok());
    task.process().sandbox.enter(1, &denied, task);
    assert_eq!((parallel(__NR_getuid, &[], task), parallel(__NR_getpid, &[], task)), (None, Some(Ok(1))));
    task.thread().signals.ask_for_attention();
    assert_eq!(parallel(__NR_getpid, &[], task), None);
}

#[test]
fn a_file_is_overwritten_in_parallel_only_while_its_times_hold() {
    let task = start();
    for name in [c"/new", c"/dev/shm/new", c"/data"] {
        let (file, old, mut status) = (open(name, O_RDWR | O_CREAT, task), [b'.'; 10_000], [0u64; 18]);
        let prepare = |task: &mut Task| {
            ordinary(__NR_pwrite64, &[file, at(&old), 10_000, 0], task).unwrap();
            ordinary(__NR_pread64, &[file, 0, 1, 10_000], task).unwrap();
        };
        let seek = |to, task: &Task| assert_eq!(parallel(__NR_lseek, &[file, to, 0], task), Some(Ok(to)));
        prepare(task);
        seek(4094, task);
        assert_eq!(write(file, b"across", task), Some(Ok(6)), "{name:?}");
        assert_eq!(read(file, 1, task), Some(Ok(b".".into())));
        seek(4093, task);
        assert_eq!(read(file, 8, task), Some(Ok(b".across.".into())));
        seek(9998, task);
        assert_eq!(write(file, &[0; 4096], task), None);
        assert_eq!(read(file, 8, task), Some(Ok(b"..".into())));

        seek(0, task);
        ordinary(__NR_fstat, &[file, status.as_mut_ptr() as u64], task).unwrap();
        assert_eq!(write(file, b"x", task), None, "its times have been seen");
        prepare(task);
        crate::testing::compute(MILLISECOND, task);
        assert_eq!(write(file, b"x", task), None, "its times are old");
        prepare(task);
        task.process().limits.impose(RLIMIT_FSIZE, crate::security::Limit { current: 1, maximum: u64::MAX });
        assert_eq!((write(file, b"x", task), write(file, b"x", task)), (Some(Ok(1)), None));
        task.process().limits.impose(RLIMIT_FSIZE, crate::security::Limit { current: u64::MAX, maximum: u64::MAX });
    }
}

#[test]
fn a_file_in_memory_grows_in_parallel_to_the_end_of_its_page() {
    let task = start();
    for (name, grows) in [(c"/dev/shm/log", true), (c"/log", false)] {
        let files = [O_APPEND, 0].map(|flag| open(name, O_RDWR | O_CREAT | flag, task));
        ordinary(__NR_write, &[files[1], at(&[b'.'; 4090]), 4090], task).unwrap();
        assert_eq!([write(files[1], b"ab", task), write(files[0], b"cd", task)], [grows.then_some(Ok(2)); 2]);
        assert_eq!(write(files[0], b"efg", task), None);
        let (end, mut bytes) = (if grows { 4094 } else { 4090 }, [0u8; 6]);
        assert_eq!(ordinary(__NR_lseek, &[files[0], 0, SEEK_CUR.into()], task), Ok(if grows { end } else { 0 }));
        assert_eq!(ordinary(__NR_pread64, &[files[0], bytes.as_mut_ptr() as u64, 6, 4090], task), Ok(end - 4090));
        assert_eq!(&bytes, if grows { b"abcd\0\0" } else { &[0; 6] });
    }
    let sealed = ordinary(__NR_memfd_create, &[at(c""), MFD_ALLOW_SEALING.into()], task).unwrap();
    ordinary(__NR_write, &[sealed, at(b"a"), 1], task).unwrap();
    assert_eq!(write(sealed, b"b", task), Some(Ok(1)));
    ordinary(__NR_fcntl, &[sealed, F_ADD_SEALS.into(), F_SEAL_GROW.into()], task).unwrap();
    assert_eq!(write(sealed, b"c", task), None);
}

#[test]
fn the_image_is_read_in_parallel_and_the_calls_are_counted() {
    let task = start();
    let file = open(c"/dir/sub/leaf", O_RDONLY | O_NOATIME, task);
    assert_eq!([read(file, 3, task), read(file, 3, task)], [Some(Ok(b"lea".into())), Some(Ok(b"f".into()))]);
    assert_eq!(write(file, b"x", task), None);
    super::book(task);
    let reads = &task.process().reads;
    assert_eq!((reads.calls.get(), reads.bytes.get().low_bits::<u32>()), (2, 4));
}
