//! What `/proc` and `/sys` say of the hardware: one processor of the host's kind, on one node, and no buses or disks.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::arch::x86_64::__cpuid;
use core::fmt::Write;

use super::Item::{Directory, Link, Report, Text};
use super::{Context, Row, Subject};
use crate::mm::{self, Use};

pub(super) const SYS: &[Row] = &[
    ("block", Directory),
    ("bus", Directory),
    ("dev", Directory),
    ("dev/block", Directory),
    ("dev/char", Directory),
    ("devices", Directory),
    ("devices/system", Directory),
    ("devices/system/cpu", Directory),
    ("devices/system/cpu/cpu0", Directory),
    ("devices/system/cpu/cpu0/node0", Link(|_, _| b"../../node/node0".into())),
    ("devices/system/cpu/cpu0/topology", Directory),
    ("devices/system/cpu/cpu0/topology/core_cpus", Text("1\n")),
    ("devices/system/cpu/cpu0/topology/core_cpus_list", Text("0\n")),
    ("devices/system/cpu/cpu0/topology/core_id", Text("0\n")),
    ("devices/system/cpu/cpu0/topology/core_siblings", Text("1\n")),
    ("devices/system/cpu/cpu0/topology/core_siblings_list", Text("0\n")),
    ("devices/system/cpu/cpu0/topology/package_cpus", Text("1\n")),
    ("devices/system/cpu/cpu0/topology/package_cpus_list", Text("0\n")),
    ("devices/system/cpu/cpu0/topology/physical_package_id", Text("0\n")),
    ("devices/system/cpu/cpu0/topology/thread_siblings", Text("1\n")),
    ("devices/system/cpu/cpu0/topology/thread_siblings_list", Text("0\n")),
    ("devices/system/cpu/isolated", Text("\n")),
    ("devices/system/cpu/kernel_max", Text("0\n")),
    ("devices/system/cpu/offline", Text("\n")),
    ("devices/system/cpu/online", Text("0\n")),
    ("devices/system/cpu/possible", Text("0\n")),
    ("devices/system/cpu/present", Text("0\n")),
    ("devices/system/node", Directory),
    ("devices/system/node/has_cpu", Text("0\n")),
    ("devices/system/node/has_memory", Text("0\n")),
    ("devices/system/node/online", Text("0\n")),
    ("devices/system/node/possible", Text("0\n")),
    ("devices/system/node/node0", Directory),
    ("devices/system/node/node0/cpu0", Link(|_, _| b"../../cpu/cpu0".into())),
    ("devices/system/node/node0/cpulist", Text("0\n")),
    ("devices/system/node/node0/cpumap", Text("1\n")),
    ("devices/system/node/node0/distance", Text("10\n")),
    ("devices/system/node/node0/meminfo", Report(node_memory)),
];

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

pub(super) fn processor(_: &Subject, _: &mut Context) -> Vec<u8> {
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
