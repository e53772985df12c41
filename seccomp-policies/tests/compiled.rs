//! The program that libseccomp compiles allows what the rules say and nothing else, for any arguments.

use std::collections::BTreeSet;

use libseccomp::ScmpSyscall;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use seccomp_policies::{LINUX_CORES, Refusal, Rules, Subject, Test};

const X86_64: u32 = 0xc000_003e;
const I386: u32 = 0x4000_0003;
const ALLOW: u32 = 0x7fff_0000;

/// Runs as much of classic BPF as libseccomp emits.
fn program_allows(program: &[u64], architecture: u32, number: i32, arguments: [u64; 6]) -> bool {
    let head = [number.to_le_bytes(), architecture.to_le_bytes(), [0; 4], [0; 4]].concat();
    let data = [head, arguments.map(u64::to_le_bytes).concat()].concat();
    let (mut at, mut accumulator) = (0, 0);
    loop {
        let [low, high, if_true, if_false, operand @ ..] = program[at].to_le_bytes();
        let operand = u32::from_le_bytes(operand);
        let branch = |holds| usize::from(if holds { if_true } else { if_false });
        at += 1;
        match u16::from_le_bytes([low, high]) {
            0x20 => accumulator = u32::from_le_bytes(data.as_chunks().0[operand as usize / 4]),
            0x54 => accumulator &= operand,
            0x05 => at += operand as usize,
            0x15 => at += branch(accumulator == operand),
            0x25 => at += branch(accumulator > operand),
            0x35 => at += branch(accumulator >= operand),
            0x06 => return operand == ALLOW,
            other => panic!("unknown instruction {other:#x}"),
        }
    }
}

fn rules_allow(rules: &Rules, call: &str, arguments: [u64; 6]) -> bool {
    let holds = |&(index, test, value): &(u32, Test, u64)| match test {
        Test::Equal => arguments[index as usize] == value,
        Test::AtLeast => arguments[index as usize] >= value,
        Test::AtMost => arguments[index as usize] <= value,
        Test::Below => arguments[index as usize] < value,
        Test::MaskedEqual(mask) => arguments[index as usize] & mask == value,
    };
    rules.iter().any(|rule| rule.call == call && rule.conditions.iter().all(holds))
}

fn every_kind_of_subject(capacities: &[u64]) -> Vec<Subject> {
    let bounds = [("end", 104 << 40), ("code_end", 96 << 40), ("high_start", 112 << 40), ("high_end", 0x7c80 << 32)];
    let arena = &[&bounds[..], &[("length", 1 << 41), ("root", 3), ("shared", 4)]].concat()[..];
    let mut subjects = vec![
        Subject::new("arena", "", arena),
        Subject::new("rights", "", arena),
        Subject::new("writable-code", "", arena),
        Subject::new("keyed-rights", "", arena),
        Subject::new("keyed-writable-code", "", arena),
        Subject::new("eventfds", "", [("first", 100), ("last", 115)]),
        // No host has such descriptors, but the bounds differ in both halves.
        Subject::new("eventfds", "", [("first", (2 << 32) - 7), ("last", (4 << 32) + 3)]),
        Subject::new("exec", "", [("fd", 90)]),
        Subject::new("folders", "", [("kick", 91), ("wake", 92)]),
        Subject::new("watches", "", [("count", 8)]),
        Subject::new("stream", "", [("fd", 5)]),
        Subject::new("net", "", [("fd", 6)]),
        Subject::new("ring", "", [("kick", 7), ("wake", 8)]),
    ];
    for (disk, capacity) in (9..).zip(capacities) {
        let (sector, span) = (512 << (disk % 2 * 3), 256 << 10);
        let values = [
            ("fd", disk),
            ("sector", sector),
            ("last_sector", capacity - sector),
            ("span", span),
            ("last_span", capacity - span),
        ];
        subjects.extend(["direct-read", "direct-write"].map(|kind| Subject::new(kind, "", values)));
    }
    subjects
}

fn check(capacities: &[u64]) {
    let rules = LINUX_CORES.rules(&every_kind_of_subject(capacities)).unwrap();
    let filter: Vec<_> = rules.compile(Refusal::Trap).unwrap().instructions().collect();
    assert!(filter.len() < 4096 - 16, "the kernel takes 4096 instructions");
    let listed: Vec<_> = rules.iter().collect();
    let values: Vec<_> = listed.iter().flat_map(|rule| &rule.conditions).map(|condition| condition.2).collect();

    // Starts from arguments that one rule just allows, and moves some of them or borrows another rule's value.
    let nudge = prop::sample::select(vec![
        0,
        0,
        0,
        0,
        1,
        u64::MAX,
        1 << 31,
        1 << 32,
        u64::MAX << 32,
        1 << 43,
        1 << 45,
        1 << 63,
    ]);
    let change = (prop::option::weighted(0.2, prop::sample::select(values)), nudge);
    let cases = (0..listed.len(), 0..2usize, prop::array::uniform6(change));
    let config = Config { cases: 20_000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let outcome = TestRunner::new(config).run(&cases, |(rule, turn, changes)| {
        let (rule, mut arguments) = (listed[rule], [0; 6]);
        // Of two bounds on one argument, either may be the last.
        for &(index, test, value) in rule.conditions.iter().cycle().skip(turn).take(rule.conditions.len()) {
            arguments[index as usize] = value - u64::from(matches!(test, Test::Below));
        }
        for (argument, (borrowed, nudge)) in arguments.iter_mut().zip(changes) {
            *argument = borrowed.unwrap_or(*argument).wrapping_add(nudge);
        }
        let number = ScmpSyscall::from_name(rule.call).unwrap().as_raw_syscall();
        let allowed = program_allows(&filter, X86_64, number, arguments);
        prop_assert_eq!(allowed, rules_allow(&rules, rule.call, arguments), "{}{:x?}", rule.call, arguments);
        let other = (number + 1) % 335;
        let name = ScmpSyscall::from(other).get_name().unwrap();
        prop_assert_eq!(program_allows(&filter, X86_64, other, arguments), rules_allow(&rules, &name, arguments));
        prop_assert!(!program_allows(&filter, I386, number, arguments));
        prop_assert!(!program_allows(&filter, X86_64, number | 0x4000_0000, arguments));
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn filter_matches_the_rules() {
    check(&[]);
}

#[test]
fn filter_matches_the_rules_for_disks_on_both_sides_of_4_gib() {
    check(&[5 << 30]);
    check(&[1 << 20, 5 << 30, (4 << 30) + 4096, 4 << 30, 1 << 20, 1 << 40, 256 << 10, 5 << 30]);
}

#[test]
fn filter_matches_the_rules_for_63_large_disks() {
    check(&(1..=63).map(|number| number * (3 << 30) + (number << 20)).collect::<Vec<_>>());
}

/// These have an inequality and masks on one argument, which random cases would cover too thinly.
#[test]
fn memory_rules_hold_for_every_combination_of_values_at_their_edges() {
    let rules = LINUX_CORES.rules(&every_kind_of_subject(&[])).unwrap();
    let filter: Vec<_> = rules.compile(Refusal::Trap).unwrap().instructions().collect();
    for call in ["mmap", "mprotect", "pkey_mprotect"] {
        let number = ScmpSyscall::from_name(call).unwrap().as_raw_syscall();
        let mut cases = vec![[0; 6]];
        for index in 0..6 {
            let conditions = rules.iter().filter(|rule| rule.call == call).flat_map(|rule| &rule.conditions);
            let values = conditions.filter(|condition| condition.0 == index).map(|condition| condition.2);
            let edges: BTreeSet<_> = values.flat_map(|it| [it.wrapping_sub(1), it, it + 4, it + (1 << 32)]).collect();
            let with = |mut case: [u64; 6], edge| {
                case[index as usize] = edge;
                case
            };
            if !edges.is_empty() {
                cases = cases.iter().flat_map(|case| edges.iter().map(|edge| with(*case, *edge))).collect();
            }
        }
        assert!(cases.iter().any(|case| rules_allow(&rules, call, *case)));
        for case in cases {
            assert_eq!(
                program_allows(&filter, X86_64, number, case),
                rules_allow(&rules, call, case),
                "{call}{case:x?}"
            );
        }
    }
}
