//! `/proc/sys`. A setting that can be written takes effect. The others say what always holds, and can only be read.

use alloc::format;
use alloc::vec::Vec;
use core::cell::Cell;
use core::ops::RangeInclusive;

use linux_raw_sys::general::CAP_SYS_ADMIN;

use super::Item::{Directory, Report, Setting, Text};
use super::system::line;
use super::{Context, Row, Subject};
use crate::fs::{aio, notify};
use crate::ipc::{self, Tunable};
use crate::memory::{self, PAGE_SIZE};
use crate::platform::convert::{Integer, to_usize};
use crate::platform::{RELEASE, VERSION};
use crate::{Errno, Result, fs, task};

macro_rules! tunable {
    ($($name:ident),*) => {
        Setting(|_, cx| show(&[$(Tunable::$name),*], cx), |_, text, cx| tune(&[$(Tunable::$name),*], text, cx))
    };
}

pub(super) const ROWS: &[Row] = &[
    ("sys", Directory),
    ("sys/fs", Directory),
    ("sys/fs/aio-max-nr", Report(|_, _| line(aio::MOST_REQUESTS))),
    ("sys/fs/aio-nr", Report(|_, cx| line(cx.fs().aio_requests.get()))),
    ("sys/fs/epoll", Directory),
    ("sys/fs/epoll/max_user_watches", Text(ONLY_MEMORY_LIMITS)),
    ("sys/fs/file-max", Text("9223372036854775807\n")),
    ("sys/fs/file-nr", Report(open_files)),
    ("sys/fs/inotify", Directory),
    ("sys/fs/inotify/max_queued_events", Report(|_, _| line(notify::MOST_QUEUED))),
    ("sys/fs/inotify/max_user_instances", Text(ONLY_MEMORY_LIMITS)),
    ("sys/fs/inotify/max_user_watches", Text(ONLY_MEMORY_LIMITS)),
    (
        "sys/fs/lease-break-time",
        Setting(
            |_, cx| line(cx.fs().leases.break_seconds.get()),
            |_, text, cx| number(text, 0..=i32::MAX as u64, cx).map(|it| cx.fs().leases.break_seconds.set(it)),
        ),
    ),
    ("sys/fs/leases-enable", Text("1\n")),
    ("sys/fs/mqueue", Directory),
    ("sys/fs/mqueue/msg_default", tunable!(UsualPosixMessages)),
    ("sys/fs/mqueue/msg_max", tunable!(MostPosixMessages)),
    ("sys/fs/mqueue/msgsize_default", tunable!(UsualPosixLength)),
    ("sys/fs/mqueue/msgsize_max", tunable!(LongestPosixMessage)),
    ("sys/fs/mqueue/queues_max", tunable!(MostPosixQueues)),
    ("sys/fs/nr_open", Text("1048576\n")),
    ("sys/fs/overflowgid", Text("65534\n")),
    ("sys/fs/overflowuid", Text("65534\n")),
    ("sys/fs/pipe-max-size", Setting(|_, cx| line(cx.fs().largest_pipe.get()), set_largest_pipe)),
    ("sys/fs/pipe-user-pages-hard", Text("0\n")),
    ("sys/fs/pipe-user-pages-soft", Text("0\n")),
    ("sys/fs/suid_dumpable", Text("0\n")),
    ("sys/kernel", Directory),
    ("sys/kernel/cap_last_cap", Text("40\n")),
    // With these two, Linux dumps no core either.
    ("sys/kernel/core_pattern", Text("\n")),
    ("sys/kernel/core_uses_pid", Text("0\n")),
    ("sys/kernel/dmesg_restrict", Text("0\n")),
    (
        "sys/kernel/domainname",
        Setting(
            |_, cx| [cx.uts().domain_name.get().as_deref().unwrap_or(b"(none)"), b"\n"].concat(),
            |_, text, cx| name(text, cx).map(|name| drop(cx.uts().domain_name.replace(Some(name)))),
        ),
    ),
    (
        "sys/kernel/hostname",
        Setting(
            |_, cx| [&cx.uts().host_name.get()[..], b"\n"].concat(),
            |_, text, cx| name(text, cx).map(|name| drop(cx.uts().host_name.replace(name))),
        ),
    ),
    ("sys/kernel/keys", Directory),
    ("sys/kernel/keys/maxbytes", Report(|_, _| line(task::keys::QUOTA[1]))),
    ("sys/kernel/keys/maxkeys", Report(|_, _| line(task::keys::QUOTA[0]))),
    ("sys/kernel/keys/root_maxbytes", Report(|_, _| line(task::keys::ROOTS_QUOTA[1]))),
    ("sys/kernel/keys/root_maxkeys", Report(|_, _| line(task::keys::ROOTS_QUOTA[0]))),
    ("sys/kernel/msgmax", tunable!(LongestMessage)),
    ("sys/kernel/msgmnb", tunable!(QueueCapacity)),
    ("sys/kernel/msgmni", tunable!(MostQueues)),
    ("sys/kernel/ngroups_max", Text("65536\n")),
    ("sys/kernel/ns_last_pid", Report(|_, cx| line(task::last_id(cx)))),
    ("sys/kernel/osrelease", Report(|_, _| line(RELEASE))),
    ("sys/kernel/ostype", Text("Linux\n")),
    ("sys/kernel/overflowgid", Text("65534\n")),
    ("sys/kernel/overflowuid", Text("65534\n")),
    (
        "sys/kernel/pid_max",
        Setting(
            |_, cx| line(task::id_limit(cx)),
            |_, text, cx| {
                number(text, 301..=task::MOST_IDS.saturate(), cx).map(|it| task::set_id_limit(it.saturate(), cx))
            },
        ),
    ),
    (
        "sys/kernel/printk",
        Setting(
            |_, cx| line(format_args!("{}\t4\t1\t7", cx.procfs().console.level())),
            |_, text, cx| cx.procfs().console.set_level(number(text, 1..=8, cx)?.saturate()),
        ),
    ),
    ("sys/kernel/random", Directory),
    ("sys/kernel/random/boot_id", Report(|_, cx| cx.procfs().boot_id.get_or_init(|| new_uuid(cx)).clone())),
    ("sys/kernel/random/entropy_avail", Report(|_, _| line(fs::devices::POOL_BITS))),
    ("sys/kernel/random/poolsize", Report(|_, _| line(fs::devices::POOL_BITS))),
    ("sys/kernel/random/uuid", Report(|_, cx| new_uuid(cx))),
    ("sys/kernel/randomize_va_space", Text("1\n")),
    ("sys/kernel/sem", tunable!(MostInASet, MostSemaphores, MostOperations, MostSets)),
    ("sys/kernel/shmall", tunable!(MostSegmentPages)),
    ("sys/kernel/shmmax", tunable!(LargestSegment)),
    ("sys/kernel/shmmni", tunable!(MostSegments)),
    ("sys/kernel/tainted", Text("0\n")),
    ("sys/kernel/threads-max", Text("4194304\n")),
    ("sys/kernel/version", Report(|_, _| line(VERSION))),
    ("sys/net", Directory),
    ("sys/net/core", Directory),
    ("sys/net/core/somaxconn", Report(|_, cx| line(crate::net::longest_backlog(cx)))),
    ("sys/user", Directory),
    ("sys/user/max_user_namespaces", Text("0\n")),
    ("sys/vm", Directory),
    ("sys/vm/drop_caches", Setting(|_, _| line(0), drop_caches)),
    ("sys/vm/max_map_count", Text("65530\n")),
    ("sys/vm/min_free_kbytes", Text("0\n")),
    ("sys/vm/mmap_min_addr", Text("65536\n")),
    // A reservation costs nothing until it is used.
    ("sys/vm/overcommit_memory", Text("1\n")),
    ("sys/vm/overcommit_ratio", Text("50\n")),
    ("sys/vm/swappiness", Text("0\n")),
];

const ONLY_MEMORY_LIMITS: &str = "2147483647\n";

/// Which of the kernel's messages would reach the console.
#[derive(Default)]
pub struct Console {
    level: Cell<Option<i32>>,
    pub is_off: Cell<bool>,
}

impl Console {
    fn level(&self) -> i32 {
        if self.is_off.get() { 1 } else { self.level.get().unwrap_or(7) }
    }

    pub fn set_level(&self, level: i32) -> Result<()> {
        self.level.set(Some((1..=8).contains(&level).then_some(level).ok_or(Errno::EINVAL)?));
        self.is_off.set(false);
        Ok(())
    }
}

/// Docker mounts `/proc/sys` read-only, which takes this capability to undo. It is checked at each write, so that a
/// descriptor that root has opened gives no right.
fn check_writer(cx: &Context) -> Result<()> {
    match cx.credentials() {
        caller if caller.user.effective != 0 => Err(Errno::EPERM),
        caller if !caller.can(CAP_SYS_ADMIN) => Err(Errno::EROFS),
        _ => Ok(()),
    }
}

fn name(text: &[u8], cx: &Context) -> Result<Vec<u8>> {
    const LONGEST: usize = 64;
    check_writer(cx).map(|()| text.iter().copied().take_while(|byte| !b"\n\0".contains(byte)).take(LONGEST).collect())
}

/// At least one.
fn numbers(text: &[u8], cx: &Context) -> Result<Vec<u64>> {
    check_writer(cx)?;
    let words = str::from_utf8(text).or(Err(Errno::EINVAL))?.trim_end_matches('\0').split_ascii_whitespace();
    words.map(|word| word.parse().ok()).collect::<Option<Vec<_>>>().filter(|all| !all.is_empty()).ok_or(Errno::EINVAL)
}

fn number(text: &[u8], range: RangeInclusive<u64>, cx: &Context) -> Result<u64> {
    Some(numbers(text, cx)?[0]).filter(|value| range.contains(value)).ok_or(Errno::EINVAL)
}

fn show(tunables: &[Tunable], cx: &Context) -> Vec<u8> {
    line(tunables.iter().map(|&it| format!("{}", ipc::limit::<u64>(it, cx))).collect::<Vec<_>>().join("\t"))
}

fn tune(tunables: &[Tunable], text: &[u8], cx: &Context) -> Result<()> {
    ipc::tune(tunables, &numbers(text, cx)?, cx)
}

fn set_largest_pipe(_: &Subject, text: &[u8], cx: &mut Context) -> Result<()> {
    cx.fs().largest_pipe.set(to_usize(number(text, 0..=1 << 31, cx)?).max(PAGE_SIZE).next_power_of_two());
    Ok(())
}

fn drop_caches(_: &Subject, text: &[u8], cx: &mut Context) -> Result<()> {
    number(text, 1..=4, cx)?;
    memory::shrink_caches(memory::used(cx), cx);
    fs::invalidate_host_cache(cx);
    Ok(())
}

fn open_files(_: &Subject, cx: &mut Context) -> Vec<u8> {
    let count: usize = task::processes(cx).iter().map(|process| process.descriptors.current().all(cx).len()).sum();
    line(format_args!("{count}\t0\t{}", i64::MAX))
}

fn new_uuid(cx: &Context) -> Vec<u8> {
    let mut bytes = [0; 16];
    cx.platform().entropy(&mut bytes);
    (bytes[6], bytes[8]) = (bytes[6] & 0x0f | 0x40, bytes[8] & 0x3f | 0x80);
    let digits = format!("{:032x}", u128::from_be_bytes(bytes));
    format!("{}-{}-{}-{}-{}\n", &digits[..8], &digits[8..12], &digits[12..16], &digits[16..20], &digits[20..]).into()
}
