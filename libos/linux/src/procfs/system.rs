//! What `/proc` and `/sys` say of the machine: the guest's CPUs, and `--mem` of memory.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use super::Item::{Directory, Link, Report, Text};
use super::{Context, Row, Subject};
use crate::ipc::{messages, segments, semaphores};
use crate::platform::{RELEASE, VERSION};
use crate::sched::affinity::cpu_count;
use crate::sched::time::{self, CLOCK_TICK, SECOND};
use crate::sched::{load, usage};
use crate::{memory, task};

/// Those that can be mounted, or may have been. The last alone needs a device.
pub const FILE_SYSTEMS: [&str; 7] = ["sysfs", "tmpfs", "proc", "devpts", "mqueue", "overlay", "ext4"];

const TERMINAL_DRIVERS: &str = "\
/dev/tty             /dev/tty        5       0 system:/dev/tty
/dev/console         /dev/console    5       1 system:console
/dev/ptmx            /dev/ptmx       5       2 system
pty_slave            /dev/pts      136 0-1048575 pty:slave
pty_master           /dev/ptm      128 0-1048575 pty:master
";

pub(super) const PROC: &[Row] = &[
    ("", Directory),
    ("self", Link(|of, _| format!("{}", of.thread.process.id).into())),
    ("thread-self", Link(|of, _| format!("{}/task/{}", of.thread.process.id, of.thread.id.get()).into())),
    ("mounts", Link(|_, _| b"self/mounts".into())),
    (
        "cgroups",
        Text(
            "#subsys_name\thierarchy\tnum_cgroups\tenabled\ncpuset\t0\t1\t1\ncpu\t0\t1\t1\nmemory\t0\t1\t1\npids\t0\t1\t1\n",
        ),
    ),
    ("cmdline", Text("\n")),
    ("config.gz", Report(|_, _| super::config::compressed())),
    ("cpuinfo", Report(super::hardware::processors)),
    // A volume is no device that a program could open.
    (
        "devices",
        Text("Character devices:\n  1 mem\n  5 /dev/tty\n  5 /dev/console\n  5 /dev/ptmx\n136 pts\n\nBlock devices:\n"),
    ),
    ("diskstats", Text("")),
    ("partitions", Text("major minor  #blocks  name\n\n")),
    ("swaps", Text("Filename\t\t\t\tType\t\tSize\t\tUsed\t\tPriority\n")),
    ("modules", Text("")),
    ("filesystems", Report(file_systems)),
    ("locks", Report(super::descriptors::locks)),
    ("tty", Directory),
    ("tty/drivers", Text(TERMINAL_DRIVERS)),
    ("loadavg", Report(load_averages)),
    ("meminfo", Report(super::memory::meminfo)),
    ("stat", Report(statistics)),
    ("uptime", Report(uptime)),
    ("version", Report(|_, _| format!("Linux version {RELEASE} {VERSION}\n").into())),
    ("vmstat", Report(paging)),
    ("sysvipc", Directory),
    ("sysvipc/msg", Report(|_, cx| messages::report(cx).into())),
    ("sysvipc/sem", Report(|_, cx| semaphores::report(cx).into())),
    ("sysvipc/shm", Report(|_, cx| segments::report(cx).into())),
];

pub(super) const SYS: &[Row] = &[
    ("", Directory),
    ("fs", Directory),
    ("fs/cgroup", Directory),
    ("fs/cgroup/cgroup.controllers", Text("cpuset cpu memory pids\n")),
    ("fs/cgroup/cgroup.procs", Report(members)),
    ("fs/cgroup/cpu.max", Report(processor_limit)),
    ("fs/cgroup/cpu.stat", Report(processor_use)),
    ("fs/cgroup/cpu.weight", Text("100\n")),
    ("fs/cgroup/cpuset.cpus.effective", Report(super::hardware::whole_list)),
    ("fs/cgroup/cpuset.mems.effective", Text("0\n")),
    ("fs/cgroup/pids.current", Report(|_, cx| line(task::processes(cx).len()))),
    ("fs/cgroup/pids.max", Report(|_, cx| line(cx.platform().forking().map_or(1, |forking| forking.limit())))),
    ("fs/cgroup/memory.current", Report(|_, cx| format!("{}\n", memory::used(cx)).into())),
    ("fs/cgroup/memory.events", Report(super::memory::cgroup_events)),
    ("fs/cgroup/memory.high", Text("max\n")),
    ("fs/cgroup/memory.max", Report(|_, cx| format!("{}\n", memory::limit(cx)).into())),
    ("fs/cgroup/memory.peak", Report(super::memory::cgroup_peak)),
    ("fs/cgroup/memory.stat", Report(super::memory::cgroup_statistics)),
    ("fs/cgroup/memory.swap.current", Text("0\n")),
    ("fs/cgroup/memory.swap.max", Text("0\n")),
    ("kernel", Directory),
    ("kernel/mm", Directory),
    ("kernel/mm/transparent_hugepage", Directory),
    ("kernel/mm/transparent_hugepage/enabled", Text("always madvise [never]\n")),
];

pub(super) fn line(value: impl core::fmt::Display) -> Vec<u8> {
    format!("{value}\n").into()
}

fn file_systems(_: &Subject, _: &mut Context) -> Vec<u8> {
    let device = |name: &str| if name == "ext4" { "" } else { "nodev" };
    FILE_SYSTEMS.iter().flat_map(|name| line(format_args!("{}\t{name}", device(name)))).collect()
}

fn members(_: &Subject, cx: &mut Context) -> Vec<u8> {
    let all = task::processes(cx).into_iter().filter(|it| cx.process().sandbox.reaches(&it.sandbox));
    all.filter(|it| it.ending().is_none()).flat_map(|process| line(process.id)).collect()
}

fn processor_limit(_: &Subject, cx: &mut Context) -> Vec<u8> {
    match u64::from(cx.machine().launch.cpu_quota) {
        0 => line("max 100000"),
        thousandths => line(format_args!("{} 100000", 100 * thousandths)),
    }
}

fn processor_use(_: &Subject, cx: &mut Context) -> Vec<u8> {
    let used = usage::of_guest(cx);
    let [all, user, system] = [used.total(), used.user, used.system].map(|it| it / time::MICROSECOND);
    line(format_args!("usage_usec {all}\nuser_usec {user}\nsystem_usec {system}"))
}

/// `/proc/vmstat`
fn paging(_: &Subject, cx: &mut Context) -> Vec<u8> {
    let used = usage::of_guest(cx);
    let counts = [
        ("nr_free_pages", memory::available(cx) as u64 / memory::PAGE),
        ("pgpgin", (used.blocks_read * usage::BLOCK) >> 10),
        ("pgpgout", (used.blocks_written * usage::BLOCK) >> 10),
        ("pswpin", 0),
        ("pswpout", 0),
        ("pgfault", used.minor_faults + used.major_faults),
        ("pgmajfault", used.major_faults),
    ];
    counts.into_iter().flat_map(|(name, count)| line(format_args!("{name} {count}"))).collect()
}

fn running_threads(cx: &Context) -> usize {
    task::threads(cx).iter().filter(|thread| !thread.sched.is_asleep()).count()
}

fn load_averages(_: &Subject, cx: &mut Context) -> Vec<u8> {
    let hundredths = load::averages(cx).map(|average| (average * 100 + load::ONE / 2) / load::ONE);
    let averages = hundredths.map(|it| format!("{}.{:02}", it / 100, it % 100)).join(" ");
    line(format_args!("{averages} {}/{} {}", running_threads(cx), task::threads(cx).len(), task::last_id(cx)))
}

fn uptime(_: &Subject, cx: &mut Context) -> Vec<u8> {
    let (up, idle) = (time::monotonic(cx) / CLOCK_TICK, idle_ticks(cx));
    format!("{}.{:02} {}.{:02}\n", up / 100, up % 100, idle / 100, idle % 100).into()
}

fn idle_ticks(cx: &Context) -> u64 {
    (time::monotonic(cx) / CLOCK_TICK * u64::from(cpu_count(cx)))
        .saturating_sub(usage::of_guest(cx).total() / CLOCK_TICK)
}

fn statistics(_: &Subject, cx: &mut Context) -> Vec<u8> {
    let used = usage::of_guest(cx);
    let (all, count) = ([used.user / CLOCK_TICK, used.system / CLOCK_TICK, idle_ticks(cx)], u64::from(cpu_count(cx)));
    let times = |[user, system, idle]: [u64; 3]| format!("{user} 0 {system} {idle} 0 0 0 0 0 0");
    // The host chooses where a thread really runs, so each CPU gets an even share.
    let share = |cpu| format!("cpu{cpu} {}\n", times(all.map(|ticks| (ticks + cpu) / count)));
    let (whole, shares) = (times(all), (0..count).map(share).collect::<String>());
    let booted = time::wall(cx).saturating_sub(time::monotonic(cx)) / SECOND;
    let (switches, made, running) = (used.waits + used.preemptions, task::last_id(cx), running_threads(cx));
    let counts =
        format!("intr 0\nctxt {switches}\nbtime {booted}\nprocesses {made}\nprocs_running {running}\nprocs_blocked 0");
    line(format_args!("cpu  {whole}\n{shares}{counts}\nsoftirq 0 0 0 0 0 0 0 0 0 0 0"))
}
