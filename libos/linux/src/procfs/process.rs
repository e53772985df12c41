//! What `/proc` says of a process and its threads.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::fmt::Write;
use core::ops::Range;

use linux_raw_sys::general::*;

use super::Item::{Directory, Jump, List, Memory, Report, Setting, Text};
use super::{Context, Destination, Row, Subject, cpu_sets, descriptors, join, memory, mounts};
use crate::memory::PAGE_SIZE;
use crate::mm::Mapping;
use crate::platform::convert::Integer;
use crate::sched::affinity::{cpu_count, cpu_of};
use crate::sched::time::CLOCK_TICK;
use crate::sched::usage::BLOCK;
use crate::security::Ids;
use crate::task::namespaces::NamespaceFile;
use crate::task::{LONGEST_NAME, oom};
use crate::{Errno, Result, task, tty};

pub(super) const ROWS: &[Row] = &[
    ("%p", Directory),
    ("%p/auxv", Report(auxiliary_vector)),
    ("%p/cgroup", Text("0::/\n")),
    ("%p/children", Report(children)),
    ("%p/cmdline", Report(|of, cx| task::title::command_line(&of.thread.process, cx))),
    ("%p/comm", Setting(|of, cx| [&of.thread.name.read(cx)[..], b"\n"].concat(), rename)),
    ("%p/cpuset", Text("/\n")),
    ("%p/cwd", Jump(|of, cx| Ok(Destination::Named(of.thread.process.directories.current().working_directory(cx))))),
    ("%p/environ", Report(|of, cx| task::title::environment(&of.thread.process, cx))),
    (
        "%p/exe",
        Jump(|of, cx| of.thread.process.program.read(cx).file.clone().map(Destination::Open).ok_or(Errno::ENOENT)),
    ),
    ("%p/fd", Directory),
    ("%p/fd/%d", Jump(|of, cx| Ok(Destination::Open(of.file(cx)?.0)))),
    ("%p/fdinfo", Directory),
    ("%p/fdinfo/%d", Report(|of, cx| descriptors::details(of, cx).unwrap_or_default().into())),
    ("%p/gid_map", Text(ALL_IDS)),
    ("%p/io", Report(transfers)),
    ("%p/limits", Report(limits)),
    ("%p/maps", List(|of, cx| join(of.thread.process.memory.mappings(cx), cx, |it, cx| mapping(&it, cx)))),
    ("%p/mem", Memory),
    ("%p/mountinfo", List(mounts::details)),
    ("%p/mounts", List(mounts::table)),
    ("%p/ns", Directory),
    ("%p/ns/cgroup", Jump(namespace::<CLONE_NEWCGROUP>)),
    ("%p/ns/ipc", Jump(namespace::<CLONE_NEWIPC>)),
    ("%p/ns/mnt", Jump(namespace::<CLONE_NEWNS>)),
    ("%p/ns/net", Jump(namespace::<CLONE_NEWNET>)),
    ("%p/ns/pid", Jump(namespace::<CLONE_NEWPID>)),
    ("%p/ns/pid_for_children", Jump(namespace::<CLONE_NEWPID>)),
    ("%p/ns/user", Jump(namespace::<CLONE_NEWUSER>)),
    ("%p/ns/uts", Jump(namespace::<CLONE_NEWUTS>)),
    ("%p/oom_score", Report(|of, cx| format!("{}\n", oom::score(&of.thread.process, cx)).into())),
    (
        "%p/oom_score_adj",
        Setting(|of, _| format!("{}\n", of.thread.process.settings.oom_adjustment.get()).into(), adjust),
    ),
    ("%p/personality", Report(|of, _| format!("{:08x}\n", of.thread.process.settings.personality.get().bits()).into())),
    ("%p/root", Jump(|of, cx| Ok(Destination::Named(of.thread.process.directories.current().root(cx))))),
    ("%p/schedstat", Report(turns)),
    ("%p/setgroups", Text("allow\n")),
    ("%p/smaps", List(memory::smaps)),
    ("%p/smaps_rollup", Report(memory::smaps_rollup)),
    ("%p/stat", Report(stat)),
    ("%p/statm", Report(memory::statm)),
    ("%p/status", Report(status)),
    ("%p/task", Directory),
    ("%p/task/%t", Directory),
    ("%p/uid_map", Text(ALL_IDS)),
    // As on a kernel without symbols.
    ("%p/wchan", Text("0")),
];

/// Each id stands for itself.
const ALL_IDS: &str = "         0          0 4294967295\n";

fn namespace<const KIND: u32>(of: &Subject, cx: &mut Context) -> Result<Destination> {
    let is_alive = of.thread.process.ending().is_none();
    is_alive.then(|| Destination::Open(NamespaceFile::open(&of.thread, KIND, cx))).ok_or(Errno::ENOENT)
}

fn auxiliary_vector(of: &Subject, cx: &mut Context) -> Vec<u8> {
    of.thread.process.program.read(cx).auxiliary.iter().flatten().flat_map(|word| word.to_le_bytes()).collect()
}

fn rename(of: &Subject, name: &[u8], cx: &mut Context) -> Result<()> {
    if of.thread.process.id != cx.process_id() {
        return Err(Errno::EINVAL);
    }
    of.thread.name.replace(name.iter().copied().take_while(|&byte| byte != 0).take(LONGEST_NAME).collect());
    Ok(())
}

fn adjust(of: &Subject, text: &[u8], cx: &mut Context) -> Result<()> {
    let value = str::from_utf8(text).ok().and_then(|text| text.trim_matches([' ', '\n', '\0']).parse().ok());
    let value = value.filter(|it| (oom::SPARED..=-oom::SPARED).contains(it)).ok_or(Errno::EINVAL)?;
    let settings = &of.thread.process.settings;
    if cx.credentials().can(CAP_SYS_RESOURCE) {
        settings.least_oom_adjustment.set(value);
    } else if value < settings.least_oom_adjustment.get() {
        return Err(Errno::EACCES);
    }
    settings.oom_adjustment.set(value);
    Ok(())
}

fn transfers(of: &Subject, cx: &mut Context) -> Vec<u8> {
    let (process, used) = (&of.thread.process, of.thread.process.current_usage(cx));
    let lines = [
        ("rchar", process.reads.bytes.get()),
        ("wchar", process.writes.bytes.get()),
        ("syscr", process.reads.calls.get()),
        ("syscw", process.writes.calls.get()),
        ("read_bytes", used.blocks_read * BLOCK),
        ("write_bytes", used.blocks_written * BLOCK),
        ("cancelled_write_bytes", 0),
    ];
    lines.into_iter().flat_map(|(name, count)| format!("{name}: {count}\n").into_bytes()).collect()
}

/// How long it has run, how long it has waited to (which nobody measures), and how many turns it has had.
fn turns(of: &Subject, cx: &mut Context) -> Vec<u8> {
    let used = of.thread.current_usage(cx);
    format!("{} 0 {}\n", used.total(), used.waits + used.preemptions + 1).into()
}

fn limits(of: &Subject, _: &mut Context) -> Vec<u8> {
    const NAMES: &str = "cpu time:seconds,file size:bytes,data size:bytes,stack size:bytes,core file size:bytes,\
        resident set:bytes,processes:processes,open files:files,locked memory:bytes,address space:bytes,\
        file locks:locks,pending signals:signals,msgqueue size:bytes,nice priority:,realtime priority:,\
        realtime timeout:us";
    let mut report = format!("{:<25} {:<20} {:<20} {:<10}\n", "Limit", "Soft Limit", "Hard Limit", "Units");
    let shown = |value| if value == u64::MAX { "unlimited".into() } else { format!("{value}") };
    for (resource, (name, unit)) in (0..).zip(NAMES.split(',').filter_map(|row| row.split_once(':'))) {
        if let Ok(limit) = of.thread.process.limits.get(resource) {
            _ = writeln!(report, "Max {name:<21} {:<20} {:<20} {unit:<10}", shown(limit.current), shown(limit.maximum));
        }
    }
    report.into()
}

/// Writes each of `special` as a backslash and three octal digits, so that a name stays one field.
pub(super) fn escaped(name: &[u8], special: &[u8]) -> Vec<u8> {
    let escape = |&byte| if special.contains(&byte) { format!("\\{byte:03o}").into() } else { alloc::vec![byte] };
    name.iter().flat_map(escape).collect()
}

pub(super) fn mapping(mapping: &Mapping, cx: &mut Context) -> Vec<u8> {
    let rights = [(PROT_READ, 'r'), (PROT_WRITE, 'w'), (PROT_EXEC, 'x')];
    let rights = String::from_iter(rights.map(|(bit, letter)| if mapping.rights & bit == 0 { '-' } else { letter }));
    let (stat, offset, name) = match &mapping.file {
        Some((open, offset)) => (open.file.stat(cx).unwrap_or_default(), *offset, escaped(&open.file.name(cx), b"\n")),
        None => (Default::default(), 0, mapping.label.into()),
    };
    let (Range { start, end }, sharing) = (&mapping.range, if mapping.shared { 's' } else { 'p' });
    let line = format!("{start:08x}-{end:08x} {rights}{sharing} {offset:08x} 00:{:02x} {} ", stat.device, stat.inode);
    let line = if name.is_empty() { line } else { format!("{line:<73}") };
    [line.as_bytes(), &name, b"\n"].concat()
}

fn state(of: &Subject) -> &'static str {
    match &of.thread.process {
        process if process.ending().is_some() => "Z (zombie)",
        _ if of.thread.is_in_tracing_stop() => "t (tracing stop)",
        process if process.is_stopped() && !of.thread.is_traced() => "T (stopped)",
        _ if of.thread.sched.is_asleep() => "S (sleeping)",
        _ => "R (running)",
    }
}

fn children(of: &Subject, _: &mut Context) -> Vec<u8> {
    let children = of.thread.process.children().into_iter().filter(|child| child.is_child_of(&of.thread));
    children.flat_map(|child| format!("{} ", child.id).into_bytes()).collect()
}

fn stat(of: &Subject, cx: &mut Context) -> Vec<u8> {
    let (process, (mapped, resident)) = (&of.thread.process, memory::sizes(of, cx));
    let (program, priority) = (process.program.read(cx), of.thread.sched.priority.get());
    let own = if of.thread.id.get() == process.id { process.current_usage(cx) } else { of.thread.current_usage(cx) };
    let (children, [ignored, caught]) = (process.family.children_usage.get(), process.signals.ignored_and_caught(cx));
    let (terminal, foreground) = tty::of_process(process, cx).unwrap_or((0, -1));
    // By their numbers in proc(5).
    let mut fields = [0; 53];
    for (number, value) in [
        (4, process.parent_id().saturate::<u64>()),
        (5, process.group().saturate::<u64>()),
        (6, process.session().saturate::<u64>()),
        (7, terminal),
        (8, foreground.low_bits::<u64>()),
        (10, own.minor_faults),
        (11, children.minor_faults),
        (12, own.major_faults),
        (13, children.major_faults),
        (14, own.user / CLOCK_TICK),
        (15, own.system / CLOCK_TICK),
        (16, children.user / CLOCK_TICK),
        (17, children.system / CLOCK_TICK),
        (18, (20 + priority.nice).saturate::<u64>()),
        (19, priority.nice.low_bits::<u64>()),
        (20, process.threads.read(cx).len() as u64),
        (22, process.started / CLOCK_TICK),
        (23, mapped),
        (24, resident / PAGE_SIZE as u64),
        (25, process.limits.current(RLIMIT_RSS)),
        (28, program.arguments.start),
        (31, of.thread.signals.pending()),
        (32, of.thread.signals.blocked()),
        (33, ignored),
        (34, caught),
        (38, process.family.exit_signal.get().into()),
        (39, cpu_of(&*of.thread, cx).into()),
        (41, priority.policy.into()),
        (47, process.memory.heap.get().0),
        (48, program.arguments.start),
        (49, program.arguments.end),
        (50, program.environment.start),
        (51, program.environment.end),
        (52, process.ending().map_or(0, |ending| task::Change::Ended(ending).status().into())),
    ] {
        fields[number] = value;
    }
    // They would tell where a program with more rights lies.
    if !process.is_open_to_caller(cx) {
        [28, 47, 48, 49, 50, 51].into_iter().for_each(|number| fields[number] = 0);
    }
    let mut rest = format!(") {}", &state(of)[..1]);
    for (number, value) in fields.into_iter().enumerate().skip(4) {
        _ = if matches!(number, 8 | 19) { write!(rest, " {}", value.cast_signed()) } else { write!(rest, " {value}") };
    }
    [format!("{} (", of.thread.id.get()).as_bytes(), &of.thread.name.read(cx), rest.as_bytes(), b"\n"].concat()
}

fn status(of: &Subject, cx: &mut Context) -> Vec<u8> {
    let (thread, process) = (&of.thread, &of.thread.process);
    let credentials = thread.credentials.read(cx);
    let ids = |Ids { real, effective, saved, files }| format!("{real}\t{effective}\t{saved}\t{files}");
    let (capabilities, set) = (credentials.capabilities, |bits: u64| format!("{bits:016x}"));
    let [ignored, caught] = process.signals.ignored_and_caught(cx);
    let (used, cpus) = (thread.current_usage(cx), thread.sched.affinity.get().cpus(cx));
    let lines = [
        ("Name", format!("{}", thread.name.read(cx).escape_ascii())),
        ("Umask", format!("{:04o}", process.directories.current().umask.get())),
        ("State", state(of).into()),
        ("Tgid", format!("{}", process.id)),
        ("Ngid", "0".into()),
        ("Pid", format!("{}", thread.id.get())),
        ("PPid", format!("{}", process.parent_id())),
        ("TracerPid", format!("{}", thread.tracer().map_or(0, |tracer| tracer.id))),
        ("Uid", ids(credentials.user)),
        ("Gid", ids(credentials.group)),
        ("FDSize", format!("{}", process.descriptors.current().capacity(cx))),
        ("Groups", credentials.groups.iter().map(|group| format!("{group}")).collect::<Vec<_>>().join(" ")),
        ("NStgid", format!("{}", process.id)),
        ("NSpid", format!("{}", thread.id.get())),
        ("NSpgid", format!("{}", process.group())),
        ("NSsid", format!("{}", process.session())),
    ];
    let later_lines = [
        ("Threads", format!("{}", process.threads.read(cx).len())),
        ("SigPnd", set(thread.signals.pending())),
        ("ShdPnd", set(process.signals.pending())),
        ("SigBlk", format!("{:016x}", thread.signals.blocked())),
        ("SigIgn", format!("{ignored:016x}")),
        ("SigCgt", format!("{caught:016x}")),
        ("CapInh", set(capabilities.inheritable)),
        ("CapPrm", set(capabilities.permitted)),
        ("CapEff", set(capabilities.effective)),
        ("CapBnd", set(capabilities.bounding)),
        ("CapAmb", set(capabilities.ambient)),
        ("NoNewPrivs", format!("{}", u8::from(credentials.no_new_privileges))),
        ("Seccomp", format!("{}", credentials.seccomp_mode())),
        ("Seccomp_filters", format!("{}", credentials.filter.as_ref().map_or(0, |it| it.chain().count()))),
        ("Cpus_allowed", cpu_sets::mask(cpus.clone(), cpu_count(cx))),
        ("Cpus_allowed_list", cpu_sets::list(cpus)),
        ("Mems_allowed", "1".into()),
        ("Mems_allowed_list", "0".into()),
        ("voluntary_ctxt_switches", format!("{}", used.waits)),
        ("nonvoluntary_ctxt_switches", format!("{}", used.preemptions)),
    ];
    let lines = lines.into_iter().chain(memory::status_lines(of, cx)).chain(later_lines);
    lines.flat_map(|(name, value)| format!("{name}:\t{value}\n").into_bytes()).collect()
}
