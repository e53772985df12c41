//! What `/proc` and `/sys` say of the machine: one processor, and `--mem` of memory.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::arch::x86_64::__cpuid;
use core::fmt::Write;

use super::Item::{Directory, Link, Report, Text};
use super::{Context, Row, Subject};
use crate::ipc::{messages, posix, segments, semaphores};
use crate::platform::{RELEASE, VERSION};
use crate::sched::time::{self, CLOCK_TICK, SECOND};
use crate::sched::{load, usage};
use crate::{memory, task};

pub(super) const PROC: &[Row] = &[
    ("", Directory),
    ("self", Link(|of, _| format!("{}", of.thread.process.id).into())),
    ("thread-self", Link(|of, _| format!("{}/task/{}", of.thread.process.id, of.thread.id.get()).into())),
    ("mounts", Link(|_, _| b"self/mounts".into())),
    ("cpuinfo", Report(processor)),
    (
        "filesystems",
        Text("nodev\tsysfs\nnodev\ttmpfs\nnodev\tproc\nnodev\tdevpts\nnodev\tmqueue\nnodev\toverlay\n\text4\n"),
    ),
    ("loadavg", Report(load_averages)),
    ("meminfo", Report(memory_use)),
    ("stat", Report(statistics)),
    ("uptime", Report(uptime)),
    ("version", Report(|_, _| format!("Linux version {RELEASE} {VERSION}\n").into())),
    ("sys", Directory),
    ("sys/fs", Directory),
    ("sys/fs/file-max", Text("9223372036854775807\n")),
    ("sys/fs/mqueue", Directory),
    ("sys/fs/mqueue/msg_default", Report(|_, _| line(posix::MOST_MESSAGES))),
    ("sys/fs/mqueue/msg_max", Report(|_, _| line(posix::MOST_MESSAGES))),
    ("sys/fs/mqueue/msgsize_default", Report(|_, _| line(posix::LONGEST))),
    ("sys/fs/mqueue/msgsize_max", Report(|_, _| line(posix::LONGEST))),
    ("sys/fs/mqueue/queues_max", Report(|_, _| line(posix::MOST_QUEUES))),
    ("sys/fs/nr_open", Text("1048576\n")),
    ("sys/fs/pipe-max-size", Report(|_, _| format!("{}\n", crate::fs::pipe::MOST_BYTES).into())),
    ("sys/kernel", Directory),
    ("sys/kernel/cap_last_cap", Text("40\n")),
    // With these two, Linux dumps no core either.
    ("sys/kernel/core_pattern", Text("\n")),
    ("sys/kernel/core_uses_pid", Text("0\n")),
    ("sys/kernel/hostname", Report(|_, cx| [&cx.uts().host_name.get()[..], b"\n"].concat())),
    ("sys/kernel/msgmax", Report(|_, _| line(messages::LONGEST))),
    ("sys/kernel/msgmnb", Report(|_, _| line(messages::USUAL_CAPACITY))),
    ("sys/kernel/msgmni", Report(|_, _| line(messages::MOST_QUEUES))),
    ("sys/kernel/ngroups_max", Text("65536\n")),
    ("sys/kernel/osrelease", Report(|_, _| format!("{RELEASE}\n").into())),
    ("sys/kernel/ostype", Text("Linux\n")),
    ("sys/kernel/pid_max", Text("4194304\n")),
    ("sys/kernel/random", Directory),
    ("sys/kernel/random/boot_id", Report(|_, cx| cx.procfs().boot_id.get_or_init(|| new_uuid(cx)).clone())),
    ("sys/kernel/random/entropy_avail", Text("256\n")),
    ("sys/kernel/random/uuid", Report(|_, cx| new_uuid(cx))),
    ("sys/kernel/sem", Report(|_, _| line(semaphores::LIMITS.map(|limit| format!("{limit}")).join("\t")))),
    ("sys/kernel/shmall", Report(|_, _| line(segments::LARGEST))),
    ("sys/kernel/shmmax", Report(|_, _| line(segments::LARGEST))),
    ("sys/kernel/shmmni", Report(|_, _| line(segments::MOST_SEGMENTS))),
    ("sys/net", Directory),
    ("sys/net/core", Directory),
    ("sys/net/core/somaxconn", Report(|_, cx| line(crate::net::longest_backlog(cx)))),
    ("sys/vm", Directory),
    ("sys/vm/max_map_count", Text("65530\n")),
    ("sys/vm/mmap_min_addr", Text("65536\n")),
    // A reservation costs nothing until it is used.
    ("sys/vm/overcommit_memory", Text("1\n")),
    ("sysvipc", Directory),
    ("sysvipc/msg", Report(|_, cx| messages::report(cx).into())),
    ("sysvipc/sem", Report(|_, cx| semaphores::report(cx).into())),
    ("sysvipc/shm", Report(|_, cx| segments::report(cx).into())),
];

pub(super) const SYS: &[Row] = &[
    ("", Directory),
    ("devices", Directory),
    ("devices/system", Directory),
    ("devices/system/cpu", Directory),
    ("devices/system/cpu/cpu0", Directory),
    ("devices/system/cpu/online", Text("0\n")),
    ("devices/system/cpu/possible", Text("0\n")),
    ("devices/system/cpu/present", Text("0\n")),
    ("fs", Directory),
    ("fs/cgroup", Directory),
    ("fs/cgroup/cgroup.controllers", Text("cpu memory\n")),
    ("fs/cgroup/cpu.max", Text("max 100000\n")),
    ("fs/cgroup/memory.current", Report(|_, cx| format!("{}\n", memory::used(cx)).into())),
    ("fs/cgroup/memory.high", Text("max\n")),
    ("fs/cgroup/memory.max", Report(|_, cx| format!("{}\n", memory::limit(cx)).into())),
    ("kernel", Directory),
    ("kernel/mm", Directory),
    ("kernel/mm/transparent_hugepage", Directory),
    ("kernel/mm/transparent_hugepage/enabled", Text("always madvise [never]\n")),
];

fn line(value: impl core::fmt::Display) -> Vec<u8> {
    format!("{value}\n").into()
}

fn running_threads(cx: &Context) -> usize {
    task::threads(cx).iter().filter(|thread| !thread.sched.is_asleep()).count()
}

fn load_averages(_: &Subject, cx: &mut Context) -> Vec<u8> {
    let hundredths = load::averages(cx).map(|average| (average * 100 + load::ONE / 2) / load::ONE);
    let averages = hundredths.map(|it| format!("{}.{:02}", it / 100, it % 100)).join(" ");
    line(format_args!("{averages} {}/{} {}", running_threads(cx), task::threads(cx).len(), task::last_id(cx)))
}

fn memory_use(_: &Subject, cx: &mut Context) -> Vec<u8> {
    let (total, free) = (memory::limit(cx), memory::available(cx));
    let absent = ["Buffers:", "Cached:", "SwapCached:", "Shmem:", "SwapTotal:", "SwapFree:"].map(|name| (name, 0));
    let lines = [("MemTotal:", total), ("MemFree:", free), ("MemAvailable:", free)].into_iter().chain(absent);
    lines.flat_map(|(name, bytes)| format!("{name:<16}{:>8} kB\n", bytes >> 10).into_bytes()).collect()
}

fn uptime(_: &Subject, cx: &mut Context) -> Vec<u8> {
    let (up, idle) = (time::monotonic(cx) / CLOCK_TICK, idle_ticks(cx));
    format!("{}.{:02} {}.{:02}\n", up / 100, up % 100, idle / 100, idle % 100).into()
}

fn idle_ticks(cx: &Context) -> u64 {
    time::monotonic(cx).saturating_sub(usage::of_guest(cx).total()) / CLOCK_TICK
}

fn statistics(_: &Subject, cx: &mut Context) -> Vec<u8> {
    let used = usage::of_guest(cx);
    let times = format!("{} 0 {} {} 0 0 0 0 0 0", used.user / CLOCK_TICK, used.system / CLOCK_TICK, idle_ticks(cx));
    let booted = time::wall(cx).saturating_sub(time::monotonic(cx)) / SECOND;
    let (switches, made, running) = (used.waits + used.preemptions, task::last_id(cx), running_threads(cx));
    let counts = format!("ctxt {switches}\nbtime {booted}\nprocesses {made}\nprocs_running {running}\nprocs_blocked 0");
    line(format_args!("cpu  {times}\ncpu0 {times}\n{counts}"))
}

fn new_uuid(cx: &Context) -> Vec<u8> {
    let mut bytes = [0; 16];
    cx.platform().entropy(&mut bytes);
    (bytes[6], bytes[8]) = (bytes[6] & 0x0f | 0x40, bytes[8] & 0x3f | 0x80);
    let digits = format!("{:032x}", u128::from_be_bytes(bytes));
    format!("{}-{}-{}-{}-{}\n", &digits[..8], &digits[8..12], &digits[12..16], &digits[16..20], &digits[20..]).into()
}

/// The registers `eax`, `ebx`, `ecx` and `edx`.
#[allow(unused_unsafe, reason = "the function is unsafe in older versions of Rust")]
fn cpuid(leaf: u32) -> [u32; 4] {
    // SAFETY: every x86-64 processor has the instruction.
    let registers = unsafe { __cpuid(leaf) };
    [registers.eax, registers.ebx, registers.ecx, registers.edx]
}

fn processor(_: &Subject, _: &mut Context) -> Vec<u8> {
    type Bits = &'static [(&'static str, u32)];
    /// The features that programs choose their code by: leaf, register, and each name with its bit.
    const FEATURES: [(u32, usize, Bits); 4] = [
        (
            1,
            3,
            &[("fpu", 0), ("tsc", 4), ("cx8", 8), ("cmov", 15), ("mmx", 23), ("fxsr", 24), ("sse", 25), ("sse2", 26)],
        ),
        (
            1,
            2,
            &[("pni", 0), ("pclmulqdq", 1), ("ssse3", 9), ("fma", 12), ("cx16", 13), ("sse4_1", 19), ("sse4_2", 20)],
        ),
        (1, 2, &[("movbe", 22), ("popcnt", 23), ("aes", 25), ("xsave", 26), ("avx", 28), ("f16c", 29), ("rdrand", 30)]),
        (7, 1, &[("bmi1", 3), ("avx2", 5), ("bmi2", 8), ("erms", 9), ("avx512f", 16), ("adx", 19), ("sha_ni", 29)]),
    ];
    let text = |words: &[u32]| -> String {
        words.iter().flat_map(|word| word.to_le_bytes()).take_while(|&byte| byte != 0).map(char::from).collect()
    };
    let ([_, first, third, second], [version, ..]) = (cpuid(0), cpuid(1));
    let (family, model) = ((version >> 8 & 0xf) + (version >> 20 & 0xff), version >> 4 & 0xf | version >> 12 & 0xf0);
    let name = text([0x8000_0002, 0x8000_0003, 0x8000_0004].map(cpuid).as_flattened());
    let mut report = format!(
        "processor\t: 0\nvendor_id\t: {}\ncpu family\t: {family}\nmodel\t\t: {model}\nmodel name\t: {}\n\
         physical id\t: 0\nsiblings\t: 1\ncore id\t\t: 0\ncpu cores\t: 1\nflags\t\t: lm",
        text(&[first, second, third]),
        name.trim()
    );
    for (leaf, register, names) in FEATURES {
        let bits = cpuid(leaf)[register];
        names.iter().filter(|(_, bit)| bits >> bit & 1 != 0).for_each(|(name, _)| _ = write!(report, " {name}"));
    }
    (report + "\n\n").into()
}
