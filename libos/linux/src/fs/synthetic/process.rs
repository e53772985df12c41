//! What `/proc` says of a process and its threads.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::fmt::Write;
use core::ops::Range;

use linux_raw_sys::general::{CAP_SYS_RESOURCE, O_CLOEXEC, PROT_EXEC, PROT_READ, PROT_WRITE, RLIMIT_RSS, SEEK_CUR};

use super::Item::{Directory, Jump, Report, Setting, Text};
use super::{Destination, Row, Subject};
use crate::fs::inode::Mount;
use crate::memory::{Mapping, PAGE_SIZE, footprint};
use crate::sched::usage;
use crate::task::{self, Ids, LONGEST_NAME};
use crate::time::CLOCK_TICK;
use crate::{Errno, Result, fs};

pub(super) const ROWS: &[Row] = &[
    ("%p", Directory),
    ("%p/auxv", Report(auxiliary_vector)),
    ("%p/cgroup", Text("0::/\n")),
    ("%p/children", Report(children)),
    ("%p/cmdline", Report(|of| task::title::command_line(&of.thread.process))),
    ("%p/comm", Setting(|of| [&of.thread.name.borrow()[..], b"\n"].concat(), rename)),
    ("%p/cwd", Jump(|of| Ok(Destination::Named(of.thread.process.fs.working_directory())))),
    ("%p/environ", Report(|of| task::title::environment(&of.thread.process))),
    ("%p/exe", Jump(|of| of.thread.process.program.borrow().file.clone().map(Destination::Open).ok_or(Errno::ENOENT))),
    ("%p/fd", Directory),
    ("%p/fd/%d", Jump(|of| Ok(Destination::Open(of.file()?.0)))),
    ("%p/fdinfo", Directory),
    ("%p/fdinfo/%d", Report(|of| descriptor(of).unwrap_or_default().into())),
    ("%p/limits", Report(limits)),
    ("%p/maps", Report(|of| of.thread.process.memory.mappings().iter().flat_map(mapping).collect())),
    ("%p/mountinfo", Report(mount_details)),
    ("%p/mounts", Report(mounts)),
    ("%p/oom_score", Report(|of| format!("{}\n", footprint::score(&of.thread.process)).into())),
    ("%p/oom_score_adj", Setting(|of| format!("{}\n", of.thread.process.settings.oom_adjustment.get()).into(), adjust)),
    ("%p/root", Jump(|of| Ok(Destination::Named(of.thread.process.fs.root())))),
    ("%p/smaps", Report(mapping_details)),
    ("%p/stat", Report(stat)),
    ("%p/statm", Report(memory_in_pages)),
    ("%p/status", Report(status)),
    ("%p/task", Directory),
    ("%p/task/%t", Directory),
];

fn auxiliary_vector(of: &Subject) -> Vec<u8> {
    of.thread.process.program.borrow().auxiliary.iter().flatten().flat_map(|word| word.to_le_bytes()).collect()
}

fn rename(of: &Subject, name: &[u8]) -> Result<()> {
    if of.thread.process.id != task::process().id {
        return Err(Errno::EINVAL);
    }
    of.thread.name.replace(name.iter().copied().take_while(|&byte| byte != 0).take(LONGEST_NAME).collect());
    Ok(())
}

fn adjust(of: &Subject, text: &[u8]) -> Result<()> {
    let value = str::from_utf8(text).ok().and_then(|text| text.trim_matches([' ', '\n', '\0']).parse().ok());
    let value = value.filter(|it| (footprint::SPARED..=-footprint::SPARED).contains(it)).ok_or(Errno::EINVAL)?;
    let settings = &of.thread.process.settings;
    if task::credentials().can(CAP_SYS_RESOURCE) {
        settings.least_oom_adjustment.set(value);
    } else if value < settings.least_oom_adjustment.get() {
        return Err(Errno::EACCES);
    }
    settings.oom_adjustment.set(value);
    Ok(())
}

fn descriptor(of: &Subject) -> Result<String> {
    let (open, closes_on_exec) = of.file()?;
    let flags = open.flags.get() | if closes_on_exec { O_CLOEXEC } else { 0 };
    let (position, stat) = (open.file.seek(0, SEEK_CUR).unwrap_or(0), open.file.stat()?);
    Ok(format!("pos:\t{position}\nflags:\t0{flags:o}\nmnt_id:\t{}\nino:\t{}\n", stat.device, stat.inode))
}

fn limits(of: &Subject) -> Vec<u8> {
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
fn escaped(name: &[u8], special: &[u8]) -> Vec<u8> {
    let escape = |&byte| if special.contains(&byte) { format!("\\{byte:03o}").into() } else { alloc::vec![byte] };
    name.iter().flat_map(escape).collect()
}

fn mapping(mapping: &Mapping) -> Vec<u8> {
    let rights = [(PROT_READ, 'r'), (PROT_WRITE, 'w'), (PROT_EXEC, 'x')];
    let rights = String::from_iter(rights.map(|(bit, letter)| if mapping.rights & bit == 0 { '-' } else { letter }));
    let (stat, offset, name) = match &mapping.file {
        Some((open, offset)) => (open.file.stat().unwrap_or_default(), *offset, escaped(&open.file.name(), b"\n")),
        None => (Default::default(), 0, mapping.label.into()),
    };
    let (Range { start, end }, sharing) = (&mapping.range, if mapping.shared { 's' } else { 'p' });
    let line = format!("{start:08x}-{end:08x} {rights}{sharing} {offset:08x} 00:{:02x} {} ", stat.device, stat.inode);
    let line = if name.is_empty() { line } else { format!("{line:<73}") };
    [line.as_bytes(), &name, b"\n"].concat()
}

fn mapping_details(of: &Subject) -> Vec<u8> {
    let mut report = Vec::new();
    for one in of.thread.process.memory.mappings() {
        let (private, shared) = if one.shared { (0, one.charged) } else { (one.charged, 0) };
        report.append(&mut mapping(&one));
        for (name, bytes) in [
            ("Size:", one.range.end - one.range.start),
            ("Rss:", one.charged),
            ("Pss:", one.charged),
            ("Shared_Clean:", 0),
            ("Shared_Dirty:", shared),
            ("Private_Clean:", 0),
            ("Private_Dirty:", private),
            ("AnonHugePages:", 0),
            ("Swap:", 0),
            ("Locked:", if one.traits.is_locked { one.charged } else { 0 }),
        ] {
            report.extend(format!("{name:<16}{:>8} kB\n", bytes >> 10).bytes());
        }
    }
    report
}

/// Joins what `around` puts before and after the path of each mount that the process can reach.
fn each_mount(of: &Subject, around: impl Fn(&Mount, u64, &str) -> (String, String)) -> Vec<u8> {
    let root = of.thread.process.fs.root();
    let reachable = fs::tree().mounts().into_iter().filter(|entry| entry.is_within(&root) && !entry.is_removed());
    let lines = reachable.flat_map(|entry| {
        let mount = &entry.inode.mount;
        let options = &mount.options();
        let (before, after) = around(mount, entry.parent().inode.mount.device, options);
        [before.as_bytes(), &escaped(&entry.path(&root), b" \t\n\\"), after.as_bytes()].concat()
    });
    lines.collect()
}

fn mounts(of: &Subject) -> Vec<u8> {
    each_mount(of, |mount, _, options| {
        (format!("{} ", mount.source), format!(" {} {options} 0 0\n", mount.filesystem.type_name()))
    })
}

fn mount_details(of: &Subject) -> Vec<u8> {
    each_mount(of, |Mount { device, source, filesystem, .. }, parent, options| {
        let after = format!(" {options} - {} {source} {}\n", filesystem.type_name(), &options[..2]);
        (format!("{device} {parent} 0:{device} / "), after)
    })
}

/// In bytes: what is mapped, and what of it counts against `--mem`.
fn memory(of: &Subject) -> (u64, u64) {
    let mappings = of.thread.process.memory.mappings();
    (mappings.iter().map(|one| one.range.end - one.range.start).sum(), mappings.iter().map(|one| one.charged).sum())
}

fn memory_in_pages(of: &Subject) -> Vec<u8> {
    let (mapped, charged) = memory(of);
    format!("{} {1} 0 0 0 {1} 0\n", mapped / PAGE_SIZE as u64, charged / PAGE_SIZE as u64).into()
}

fn state(of: &Subject) -> &'static str {
    match &of.thread.process {
        process if process.ending().is_some() => "Z (zombie)",
        process if process.is_stopped() => "T (stopped)",
        _ if of.thread.context.is_asleep() => "S (sleeping)",
        _ => "R (running)",
    }
}

fn children(of: &Subject) -> Vec<u8> {
    let children = of.thread.process.children().into_iter().filter(|child| child.is_child_of(&of.thread));
    children.flat_map(|child| format!("{} ", child.id).into_bytes()).collect()
}

fn stat(of: &Subject) -> Vec<u8> {
    let (process, (mapped, charged)) = (&of.thread.process, memory(of));
    let (program, priority) = (process.program.borrow(), of.thread.context.priority.get());
    let own = if of.thread.id.get() == process.id { usage::of_process(process) } else { usage::of_thread(&of.thread) };
    let (children, [ignored, caught]) = (process.family.children_usage.get(), process.signals.ignored_and_caught());
    let (terminal, foreground) = process.terminal().unwrap_or((0, -1));
    // By their numbers in proc(5).
    let mut fields = [0; 53];
    for (number, value) in [
        (4, process.parent_id() as u64),
        (5, process.group() as u64),
        (6, process.session() as u64),
        (7, terminal),
        (8, foreground as u64),
        (14, own.user / CLOCK_TICK),
        (15, own.system / CLOCK_TICK),
        (16, children.user / CLOCK_TICK),
        (17, children.system / CLOCK_TICK),
        (18, (20 + priority.nice) as u64),
        (19, priority.nice as u64),
        (20, process.threads.borrow().len() as u64),
        (22, process.born.0 / CLOCK_TICK),
        (23, mapped),
        (24, charged / PAGE_SIZE as u64),
        (25, process.limits.current(RLIMIT_RSS)),
        (28, program.arguments.start),
        (31, of.thread.signals.pending()),
        (32, of.thread.signals.blocked()),
        (33, ignored),
        (34, caught),
        (38, process.family.exit_signal.get().into()),
        (41, priority.policy.into()),
        (48, program.arguments.start),
        (49, program.arguments.end),
        (50, program.environment.start),
        (51, program.environment.end),
    ] {
        fields[number] = value;
    }
    let mut rest = format!(") {}", &state(of)[..1]);
    for (number, value) in fields.into_iter().enumerate().skip(4) {
        _ = if matches!(number, 8 | 19) { write!(rest, " {}", value as i64) } else { write!(rest, " {value}") };
    }
    [format!("{} (", of.thread.id.get()).as_bytes(), &of.thread.name.borrow(), rest.as_bytes(), b"\n"].concat()
}

fn status(of: &Subject) -> Vec<u8> {
    let (thread, process, (mapped, charged)) = (&of.thread, &of.thread.process, memory(of));
    let credentials = thread.credentials.borrow();
    let ids = |Ids { real, effective, saved, files }| format!("{real}\t{effective}\t{saved}\t{files}");
    let size = |bytes: u64| format!("{:>8} kB", bytes >> 10);
    let mappings = process.memory.mappings();
    let size_of_all = |counts: fn(&&Mapping) -> bool| {
        size(mappings.iter().filter(counts).map(|one| one.range.end - one.range.start).sum())
    };
    let (capabilities, set) = (credentials.capabilities, |bits: u64| format!("{bits:016x}"));
    let [ignored, caught] = process.signals.ignored_and_caught();
    let used = usage::of_thread(thread);
    let lines = [
        ("Name", format!("{}", thread.name.borrow().escape_ascii())),
        ("Umask", format!("{:04o}", process.fs.umask.get())),
        ("State", state(of).into()),
        ("Tgid", format!("{}", process.id)),
        ("Pid", format!("{}", thread.id.get())),
        ("PPid", format!("{}", process.parent_id())),
        ("TracerPid", "0".into()),
        ("Uid", ids(credentials.user)),
        ("Gid", ids(credentials.group)),
        ("Groups", credentials.groups.iter().map(|group| format!("{group}")).collect::<Vec<_>>().join(" ")),
        ("VmSize", size(mapped)),
        ("VmLck", size_of_all(|one| one.traits.is_locked)),
        ("VmHWM", size(used.peak.max(charged))),
        ("VmRSS", size(charged)),
        ("VmData", size_of_all(|one| !one.shared && one.rights & PROT_WRITE != 0 && !one.traits.grows_down)),
        ("VmStk", size_of_all(|one| one.traits.grows_down)),
        ("VmSwap", size(0)),
        ("Threads", format!("{}", process.threads.borrow().len())),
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
        ("Cpus_allowed", "1".into()),
        ("Cpus_allowed_list", "0".into()),
        ("voluntary_ctxt_switches", format!("{}", used.waits)),
        ("nonvoluntary_ctxt_switches", format!("{}", used.preemptions)),
    ];
    lines.into_iter().flat_map(|(name, value)| format!("{name}:\t{value}\n").into_bytes()).collect()
}
