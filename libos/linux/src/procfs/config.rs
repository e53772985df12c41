//! `/proc/config.gz`: the options that a Linux with our features would have been built with.

use alloc::format;
use alloc::vec::Vec;

use crate::platform::convert::Integer;

const OPTIONS: &str = "64BIT ADVISE_SYSCALLS AIO BINFMT_ELF BINFMT_SCRIPT CROSS_MEMORY_ATTACH EPOLL EVENTFD EXT4_FS \
    FILE_LOCKING FUTEX HIGH_RES_TIMERS IKCONFIG IKCONFIG_PROC INET INOTIFY_USER IPC_NS IPV6 KCMP KEYS MEMBARRIER \
    MEMFD_CREATE MMU MULTIUSER NAMESPACES NET NUMA POSIX_MQUEUE POSIX_TIMERS PROC_CHILDREN PROC_FS PROC_SYSCTL SECCOMP \
    SECCOMP_FILTER SHMEM SIGNALFD SMP SYSFS SYSFS_SYSCALL SYSVIPC TIMERFD TMPFS TMPFS_XATTR TTY UNIX UNIX98_PTYS UTS_NS \
    X86 X86_64";

fn crc32(bytes: &[u8]) -> u32 {
    const POLYNOMIAL: u32 = 0xedb8_8320;
    let add = |sum: u32, byte: &u8| (0..8).fold(sum ^ u32::from(*byte), |it, _| (it >> 1) ^ ((it & 1) * POLYNOMIAL));
    !bytes.iter().fold(u32::MAX, add)
}

/// A gzip file of one stored block.
pub(super) fn compressed() -> Vec<u8> {
    const HEAD: [u8; 11] = [0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 3, 1];
    let text: Vec<u8> = OPTIONS.split(' ').flat_map(|name| format!("CONFIG_{name}=y\n").into_bytes()).collect();
    let length = text.len().saturate::<u16>();
    let (lengths, tail) =
        ([length, !length].map(u16::to_le_bytes), [crc32(&text), length.into()].map(u32::to_le_bytes));
    [&HEAD[..], lengths.as_flattened(), &text, tail.as_flattened()].concat()
}
