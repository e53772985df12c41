//! What `/proc` and `/sys` say of the hardware: the guest's CPUs, each a core of the host's kind, in one package on one
//! node, and no buses or disks.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::arch::x86_64::__cpuid;
use core::fmt::Write;

use super::Item::{Directory, Link, Report, Text};
use super::system::line;
use super::{Context, Row, Subject, cpu_sets};
use crate::mm::{self, Use};
use crate::sched::affinity::{MOST_CPUS, cpu_count};

pub(super) const SYS: &[Row] = &[
    ("block", Directory),
    ("bus", Directory),
    ("dev", Directory),
    ("dev/block", Directory),
    ("dev/char", Directory),
    ("devices", Directory),
    ("devices/system", Directory),
    ("devices/system/cpu", Directory),
    ("devices/system/cpu/cpu%c", Directory),
    ("devices/system/cpu/cpu%c/online", Text("1\n")),
    ("devices/system/cpu/cpu%c/node0", Link(|_, _| b"../../node/node0".into())),
    ("devices/system/cpu/cpu%c/topology", Directory),
    ("devices/system/cpu/cpu%c/topology/core_cpus", Report(own_mask)),
    ("devices/system/cpu/cpu%c/topology/core_cpus_list", Report(own_number)),
    ("devices/system/cpu/cpu%c/topology/core_id", Report(own_number)),
    ("devices/system/cpu/cpu%c/topology/core_siblings", Report(whole_mask)),
    ("devices/system/cpu/cpu%c/topology/core_siblings_list", Report(whole_list)),
    ("devices/system/cpu/cpu%c/topology/package_cpus", Report(whole_mask)),
    ("devices/system/cpu/cpu%c/topology/package_cpus_list", Report(whole_list)),
    ("devices/system/cpu/cpu%c/topology/physical_package_id", Text("0\n")),
    ("devices/system/cpu/cpu%c/topology/thread_siblings", Report(own_mask)),
    ("devices/system/cpu/cpu%c/topology/thread_siblings_list", Report(own_number)),
    ("devices/system/cpu/isolated", Text("\n")),
    ("devices/system/cpu/kernel_max", Report(|_, _| line(MOST_CPUS - 1))),
    ("devices/system/cpu/offline", Text("\n")),
    ("devices/system/cpu/online", Report(whole_list)),
    ("devices/system/cpu/possible", Report(whole_list)),
    ("devices/system/cpu/present", Report(whole_list)),
    ("devices/system/node", Directory),
    ("devices/system/node/has_cpu", Text("0\n")),
    ("devices/system/node/has_memory", Text("0\n")),
    ("devices/system/node/online", Text("0\n")),
    ("devices/system/node/possible", Text("0\n")),
    ("devices/system/node/node0", Directory),
    ("devices/system/node/node0/cpu%c", Link(|of, _| format!("../../cpu/cpu{}", of.descriptor).into())),
    ("devices/system/node/node0/cpulist", Report(whole_list)),
    ("devices/system/node/node0/cpumap", Report(whole_mask)),
    ("devices/system/node/node0/distance", Text("10\n")),
    ("devices/system/node/node0/meminfo", Report(node_memory)),
];

fn own_number(of: &Subject, _: &mut Context) -> Vec<u8> {
    line(of.descriptor)
}

fn own_mask(of: &Subject, cx: &mut Context) -> Vec<u8> {
    line(cpu_sets::mask([of.descriptor.cast_unsigned()], cpu_count(cx)))
}

pub(super) fn whole_list(_: &Subject, cx: &mut Context) -> Vec<u8> {
    line(cpu_sets::list(0..cpu_count(cx)))
}

fn whole_mask(_: &Subject, cx: &mut Context) -> Vec<u8> {
    line(cpu_sets::mask(0..cpu_count(cx), cpu_count(cx)))
}

fn node_memory(_: &Subject, cx: &mut Context) -> Vec<u8> {
    let Use { total, free, .. } = mm::memory_use(cx);
    let lines = [("MemTotal:", total), ("MemFree:", free), ("MemUsed:", total - free)];
    lines
        .into_iter()
        .flat_map(|(name, bytes)| format!("Node 0 {name:<16}{:>8} kB\n", bytes >> 10).into_bytes())
        .collect()
}

/// The registers `eax`, `ebx`, `ecx` and `edx`.
#[allow(unused_unsafe, reason = "the function is unsafe in older versions of Rust")]
fn cpuid(leaf: u32) -> [u32; 4] {
    // SAFETY: every x86-64 processor has the instruction.
    let registers = unsafe { __cpuid(leaf) };
    [registers.eax, registers.ebx, registers.ecx, registers.edx]
}

pub(super) fn processors(_: &Subject, cx: &mut Context) -> Vec<u8> {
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
    let (vendor, name, count) = (text(&[first, second, third]), name.trim(), cpu_count(cx));
    let mut flags = String::from("lm");
    for (leaf, register, names) in FEATURES {
        let bits = cpuid(leaf)[register];
        names.iter().filter(|(_, bit)| bits >> bit & 1 != 0).for_each(|(name, _)| _ = write!(flags, " {name}"));
    }
    let entry = |cpu| {
        format!(
            "processor\t: {cpu}\nvendor_id\t: {vendor}\ncpu family\t: {family}\nmodel\t\t: {model}\nmodel name\t: {name}\n\
             physical id\t: 0\nsiblings\t: {count}\ncore id\t\t: {cpu}\ncpu cores\t: {count}\nflags\t\t: {flags}\n\n"
        )
    };
    (0..count).map(entry).collect::<String>().into()
}
