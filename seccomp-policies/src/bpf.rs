//! Turns rules into a classic BPF program.
//!
//! libseccomp would take a tenth of a guest's start for this, and its release 2.5 merges rules with ranges wrongly.
//! `tests/compiled.rs` runs the programs against the rules.

use libc::{BPF_ABS, BPF_ALU, BPF_AND, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JGT, BPF_JMP, BPF_LD, BPF_RET, BPF_W};

use crate::{Rule, Rules, Test};

/// Offsets in `struct seccomp_data`.
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;
const ARGUMENTS: u32 = 16;
const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;

/// A test of the 32 bits at an offset, which is all that BPF can compare.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Check {
    Masked { offset: u32, mask: u32, value: u32 },
    AtLeast { offset: u32, value: u32 },
    AtMost { offset: u32, value: u32 },
}

/// A call is allowed if all the checks of any one of its ways hold.
type Way = Vec<Check>;

fn halves(value: u64) -> [u32; 2] {
    [(value >> 32) as u32, (value & 0xffff_ffff) as u32]
}

fn equal(offset: u32, value: u32) -> Check {
    Check::Masked { offset, mask: u32::MAX, value }
}

/// The ways in which an argument can pass a test.
fn ways_to_pass(index: u32, test: Test, value: u64) -> Vec<Way> {
    let (low, high, [upper, lower]) = (ARGUMENTS + 8 * index, ARGUMENTS + 8 * index + 4, halves(value));
    let at_most = |offset, value| Check::AtMost { offset, value };
    let at_least = |offset, value| Check::AtLeast { offset, value };
    match test {
        Test::Equal => vec![vec![equal(high, upper), equal(low, lower)]],
        Test::MaskedEqual(mask) => {
            let parts = [high, low].into_iter().zip(halves(mask)).zip([upper, lower]);
            let parts = parts.filter(|&((_, mask), value)| mask | value != 0);
            vec![parts.map(|((offset, mask), value)| Check::Masked { offset, mask, value }).collect()]
        }
        Test::Below => value.checked_sub(1).map_or_else(Vec::new, |most| ways_to_pass(index, Test::AtMost, most)),
        Test::AtMost if lower == u32::MAX => vec![vec![at_most(high, upper)]],
        Test::AtMost => {
            let less = upper.checked_sub(1).map(|upper| vec![at_most(high, upper)]);
            [vec![equal(high, upper), at_most(low, lower)]].into_iter().chain(less).collect()
        }
        Test::AtLeast if lower == 0 => vec![vec![at_least(high, upper)]],
        Test::AtLeast => {
            let more = upper.checked_add(1).map(|upper| vec![at_least(high, upper)]);
            [vec![equal(high, upper), at_least(low, lower)]].into_iter().chain(more).collect()
        }
    }
}

fn ways_of(rule: &Rule) -> Vec<Way> {
    let mut ways = vec![Way::new()];
    for &(index, test, value) in &rule.conditions {
        let choices = ways_to_pass(index, test, value);
        ways = ways.iter().flat_map(|way| choices.iter().map(|choice| [&way[..], choice].concat())).collect();
    }
    // A lower and an upper bound on one argument make ways that no value can take.
    let excludes = |way: &Way, check: &Check| {
        match *check {
        Check::AtLeast { offset, value: least } => (way.iter()).any(|other| {
            matches!(*other, Check::Masked { offset: at, mask: u32::MAX, value } if at == offset && value < least)
        }),
        _ => false,
    }
    };
    ways.retain(|way| !way.iter().any(|check| excludes(way, check)));
    ways
}

/// An instruction's place, counted from the program's end.
type Label = usize;

/// Jumps go only forwards, so it is written from its end, and each target is known before the jump to it.
struct Program(Vec<u64>);

impl Program {
    fn add(&mut self, code: u32, operand: u32) -> Label {
        self.0.push(u64::from(code) | u64::from(operand) << 32);
        self.0.len() - 1
    }

    /// How many instructions the next one must skip to get there.
    fn distance(&self, target: Label) -> u32 {
        u32::try_from(self.0.len() - 1 - target).unwrap_or(u32::MAX)
    }

    fn branch(&mut self, comparison: u32, operand: u32, targets: [Label; 2]) -> Label {
        // A branch skips at most 255 instructions, and each of its targets may put one more in the way of the other.
        let [if_true, if_false] = targets.map(|target| match self.distance(target) {
            far @ 254.. => self.add(BPF_JMP | BPF_JA, far),
            _ => target,
        });
        self.add(BPF_JMP | comparison | self.distance(if_true) << 16 | self.distance(if_false) << 24, operand)
    }

    fn load(&mut self, offset: u32) -> Label {
        self.add(BPF_LD | BPF_W | BPF_ABS, offset)
    }

    fn check(&mut self, check: Check, pass: Label, fail: Label) -> Label {
        let (Check::Masked { offset, .. } | Check::AtLeast { offset, .. } | Check::AtMost { offset, .. }) = check;
        match check {
            Check::AtLeast { value, .. } => self.branch(BPF_JGE, value, [pass, fail]),
            Check::AtMost { value, .. } => self.branch(BPF_JGT, value, [fail, pass]),
            Check::Masked { mask: u32::MAX, value, .. } => self.branch(BPF_JEQ, value, [pass, fail]),
            Check::Masked { mask, value, .. } => {
                self.branch(BPF_JEQ, value, [pass, fail]);
                self.add(BPF_ALU | BPF_AND, mask)
            }
        };
        self.load(offset)
    }

    /// Goes on at the label of whichever value the word has.
    fn switch(&mut self, offset: u32, cases: &[(u32, Label)], otherwise: Label) -> Label {
        cases.iter().rfold(otherwise, |next, &(value, target)| self.branch(BPF_JEQ, value, [target, next]));
        if cases.is_empty() { otherwise } else { self.load(offset) }
    }

    /// A check that several ways have is made once.
    fn any_of(&mut self, ways: Vec<Way>, pass: Label, fail: Label) -> Label {
        if ways.iter().any(Way::is_empty) {
            return pass;
        }
        let Some(first) = ways.first() else { return fail };
        if let [Check::Masked { offset, .. }] = first[..] {
            let case = |way: &Way| match way[..] {
                [Check::Masked { offset: at, mask: u32::MAX, value }] if at == offset => Some((value, pass)),
                _ => None,
            };
            if let Some(cases) = ways.iter().map(case).collect::<Option<Vec<_>>>() {
                return self.switch(offset, &cases, fail);
            }
        }
        let commonest = first.iter().rev().max_by_key(|check| ways.iter().filter(|way| way.contains(check)).count());
        let check = *commonest.expect("no way is empty");
        let (mut with, without): (Vec<_>, Vec<_>) = ways.into_iter().partition(|way| way.contains(&check));
        with.iter_mut().for_each(|way| way.retain(|other| *other != check));
        let otherwise = self.any_of(without, pass, fail);
        let rest = self.any_of(with, pass, otherwise);
        self.check(check, rest, otherwise)
    }
}

/// Each word is a `struct sock_filter`. `refusal` is the answer for whatever no rule allows.
pub fn compile(rules: &Rules, refusal: u32) -> Vec<u64> {
    let mut program = Program(Vec::with_capacity(128));
    let (refuse, allow) = (program.add(BPF_RET, refusal), program.add(BPF_RET, libc::SECCOMP_RET_ALLOW));
    let mut calls: Vec<(u32, Label)> = Vec::new();
    for number in rules.iter().map(|rule| rule.number) {
        // In order of number, which tries `read` and `write` first.
        let at = calls.partition_point(|(other, _)| *other < number);
        if calls.get(at).is_none_or(|(other, _)| *other != number) {
            let ways = rules.iter().filter(|rule| rule.number == number).flat_map(ways_of).collect();
            calls.insert(at, (number, program.any_of(ways, allow, refuse)));
        }
    }
    let by_number = program.switch(NUMBER, &calls, refuse);
    program.check(equal(ARCHITECTURE, AUDIT_ARCH_X86_64), by_number, refuse);
    program.0.reverse();
    program.0
}
