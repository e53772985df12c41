//! What `/proc` and the cgroup's files say of memory. All of it comes from the one account against `--mem`.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use linux_raw_sys::general::{PROT_EXEC, PROT_WRITE};

use super::process::mapping;
use super::{Context, Subject, join};
use crate::Result;
use crate::memory::{self, PAGE};
use crate::mm::{self, Mapping, Resident, Use};
use crate::task::{self, oom};

fn in_kilobytes<'a>(lines: impl IntoIterator<Item = (&'a str, u64)>) -> Vec<u8> {
    lines.into_iter().flat_map(|(name, bytes)| format!("{name:<16}{:>8} kB\n", bytes >> 10).into_bytes()).collect()
}

fn in_numbers<'a>(lines: impl IntoIterator<Item = (&'a str, u64)>) -> Vec<u8> {
    lines.into_iter().flat_map(|(name, number)| format!("{name} {number}\n").into_bytes()).collect()
}

pub(super) fn meminfo(_: &Subject, cx: &mut Context) -> Vec<u8> {
    let Use { total, free, anonymous, shmem, cache, kernel } = mm::memory_use(cx);
    let promised = task::processes(cx).iter().map(|it| size_of_all(&it.memory.mappings(cx), is_promised)).sum();
    in_kilobytes([
        ("MemTotal:", total),
        ("MemFree:", free),
        ("MemAvailable:", total.min(free + cache)),
        ("Buffers:", 0),
        ("Cached:", cache + shmem),
        ("SwapCached:", 0),
        ("Active:", anonymous + shmem),
        ("Inactive:", cache),
        ("Active(anon):", anonymous + shmem),
        ("Inactive(anon):", 0),
        ("Active(file):", 0),
        ("Inactive(file):", cache),
        ("SwapTotal:", 0),
        ("SwapFree:", 0),
        ("AnonPages:", anonymous),
        ("Shmem:", shmem),
        ("Slab:", kernel),
        ("SReclaimable:", 0),
        ("SUnreclaim:", kernel),
        ("CommitLimit:", total / 2),
        ("Committed_AS:", promised),
        ("AnonHugePages:", 0),
    ])
}

/// The cgroup's `memory.stat`.
pub(super) fn cgroup_statistics(_: &Subject, cx: &mut Context) -> Vec<u8> {
    let Use { anonymous, shmem, cache, kernel, .. } = mm::memory_use(cx);
    in_numbers([
        ("anon", anonymous),
        ("file", cache + shmem),
        ("kernel", kernel),
        ("shmem", shmem),
        ("inactive_anon", 0),
        ("active_anon", anonymous + shmem),
        ("inactive_file", cache),
        ("active_file", 0),
    ])
}

/// The cgroup's `memory.events`.
pub(super) fn cgroup_events(_: &Subject, cx: &mut Context) -> Vec<u8> {
    let kills = oom::kills(cx);
    in_numbers([("low", 0), ("high", 0), ("max", kills), ("oom", kills), ("oom_kill", kills)])
}

pub(super) fn cgroup_peak(_: &Subject, cx: &mut Context) -> Vec<u8> {
    format!("{}\n", memory::peak(cx)).into()
}

fn size_of_all(mappings: &[Mapping], counts: fn(&Mapping) -> bool) -> u64 {
    mappings.iter().filter(|one| counts(one)).map(|one| one.range.end - one.range.start).sum()
}

fn is_promised(mapping: &Mapping) -> bool {
    !mapping.shared && mapping.rights & PROT_WRITE != 0
}

fn is_text(mapping: &Mapping) -> bool {
    mapping.rights & (PROT_WRITE | PROT_EXEC) == PROT_EXEC
}

fn resident(mappings: &[Mapping]) -> Resident {
    mappings.iter().map(|one| one.resident).sum()
}

/// In bytes: what a process has mapped, and what of it is resident.
pub(super) fn sizes(of: &Subject, cx: &Context) -> (u64, u64) {
    let space = &of.thread.process.memory;
    (size_of_all(&space.mappings(cx), |_| true), space.footprint.resident())
}

pub(super) fn statm(of: &Subject, cx: &mut Context) -> Vec<u8> {
    let mappings = of.thread.process.memory.mappings(cx);
    let (size_of, resident) = (|counts| size_of_all(&mappings, counts), resident(&mappings));
    let [size, all, shared, text, data] =
        [size_of(|_| true), resident.total(), resident.file + resident.shmem, size_of(is_text), size_of(is_promised)]
            .map(|bytes| bytes / PAGE);
    format!("{size} {all} {shared} {text} 0 {data} 0\n").into()
}

/// Those of `/proc/PID/status`.
pub(super) fn status_lines(of: &Subject, cx: &Context) -> [(&'static str, String); 10] {
    let space = &of.thread.process.memory;
    let mappings = space.mappings(cx);
    let (size_of, resident) = (|counts| size_of_all(&mappings, counts), resident(&mappings));
    [
        ("VmSize", size_of(|_| true)),
        ("VmLck", size_of(|one| one.traits.is_locked)),
        ("VmHWM", space.footprint.peak()),
        ("VmRSS", resident.total()),
        ("RssAnon", resident.anonymous),
        ("RssFile", resident.file),
        ("RssShmem", resident.shmem),
        ("VmData", size_of(|one| is_promised(one) && !one.traits.grows_down)),
        ("VmStk", size_of(|one| one.traits.grows_down)),
        ("VmSwap", 0),
    ]
    .map(|(name, bytes)| (name, format!("{:>8} kB", bytes >> 10)))
}

fn details(mappings: &[Mapping]) -> Vec<u8> {
    let all = resident(mappings);
    let locked = mappings.iter().filter(|one| one.traits.is_locked).map(|one| one.resident.proportional).sum();
    in_kilobytes([
        ("Rss:", all.total()),
        ("Pss:", all.proportional),
        ("Shared_Clean:", 0),
        ("Shared_Dirty:", all.copy_on_write + all.shmem),
        ("Private_Clean:", all.total().saturating_sub(all.copy_on_write.max(all.anonymous) + all.shmem)),
        ("Private_Dirty:", all.anonymous.saturating_sub(all.copy_on_write)),
        ("Referenced:", all.total()),
        ("Anonymous:", all.anonymous),
        ("AnonHugePages:", 0),
        ("Swap:", 0),
        ("Locked:", locked),
    ])
}

pub(super) fn smaps(of: &Subject, cx: &mut Context) -> Result<Vec<u8>> {
    join(of.thread.process.memory.mappings(cx), cx, |one, cx| {
        let sizes = [("Size:", one.range.end - one.range.start), ("KernelPageSize:", PAGE), ("MMUPageSize:", PAGE)];
        [mapping(&one, cx), in_kilobytes(sizes), details(&[one])].concat()
    })
}

pub(super) fn smaps_rollup(of: &Subject, cx: &mut Context) -> Vec<u8> {
    let mappings = of.thread.process.memory.mappings(cx);
    let Some((first, last)) = mappings.first().zip(mappings.last()) else { return Vec::new() };
    let head = format!("{:08x}-{:08x} ---p 00000000 00:00 0", first.range.start, last.range.end);
    [format!("{head:<73}[rollup]\n").into_bytes(), details(&mappings)].concat()
}
