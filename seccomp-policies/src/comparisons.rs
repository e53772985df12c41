//! Puts a rule in the terms that libseccomp compiles rightly.
//!
//! It takes one comparison for each argument. And given inequalities on two arguments, its release 2.5 merges rules
//! wrongly, and allows what none of them does. So a rule gets at most one, and its other ranges become aligned blocks,
//! each tested by a mask. `tests/compiled.rs` runs the programs against the rules.

use std::{iter, mem};

use libseccomp::{ScmpArgCompare, ScmpCompareOp};

use crate::{Rule, Test};

const ARGUMENTS: u32 = 6;

/// The rule allows a call if all the comparisons of any one of these hold.
pub fn alternatives(rule: &Rule) -> Vec<Vec<ScmpArgCompare>> {
    let mut has_inequality = false;
    let choices = (0..ARGUMENTS).filter_map(|index| choices(rule, index, &mut has_inequality));
    choices.fold(vec![Vec::new()], |so_far, choices| {
        let with = |before: &[ScmpArgCompare], choice| [before, &[choice]].concat();
        so_far.iter().flat_map(|before| choices.iter().map(|choice| with(before, *choice))).collect()
    })
}

/// The argument passes its tests if it passes any one of these. None if it has no test.
fn choices(rule: &Rule, index: u32, has_inequality: &mut bool) -> Option<Vec<ScmpArgCompare>> {
    let compare = |operator, value| ScmpArgCompare::new(index, operator, value);
    let mut bounds = None;
    for &(_, test, value) in rule.conditions.iter().filter(|condition| condition.0 == index) {
        let (least, most) = bounds.get_or_insert((0, u64::MAX));
        match test {
            Test::Equal => return Some(vec![compare(ScmpCompareOp::Equal, value)]),
            Test::MaskedEqual(mask) => return Some(vec![compare(ScmpCompareOp::MaskedEqual(mask), value)]),
            Test::AtLeast => *least = value.max(*least),
            Test::AtMost => *most = value.min(*most),
            Test::Below if value == 0 => return Some(Vec::new()),
            Test::Below => *most = (value - 1).min(*most),
        }
    }
    let (least, most) = bounds?;
    Some(if least == 0 && blocks(least, most).nth(1).is_some() && !mem::replace(has_inequality, true) {
        vec![compare(ScmpCompareOp::LessOrEqual, most)]
    } else {
        blocks(least, most).map(|(start, mask)| compare(ScmpCompareOp::MaskedEqual(mask), start)).collect()
    })
}

/// The fewest aligned blocks that make up `least..=most`, each as its start and the mask of the bits that it fixes.
fn blocks(least: u64, most: u64) -> impl Iterator<Item = (u64, u64)> {
    let mut next = Some(least);
    iter::from_fn(move || {
        let start = next.filter(|start| *start <= most)?;
        let free_bits = start.trailing_zeros().min((most - start).checked_add(1).map_or(u64::BITS, u64::ilog2));
        let mask = u64::MAX.unbounded_shl(free_bits);
        next = (start | !mask).checked_add(1);
        Some((start, mask))
    })
}

#[cfg(test)]
mod tests {
    use super::blocks;

    #[test]
    fn blocks_hold_each_value_of_the_range_once_and_no_other() {
        for base in [0, u64::MAX - 40] {
            for (least, most) in (base..=base + 40).flat_map(|least| (base..=base + 40).map(move |most| (least, most)))
            {
                for value in base..=base + 40 {
                    let holders = blocks(least, most).filter(|(start, mask)| value & mask == *start).count();
                    assert_eq!(holders, usize::from((least..=most).contains(&value)), "{value} in {least}..={most}");
                }
            }
        }
        assert_eq!(blocks(0, u64::MAX).collect::<Vec<_>>(), [(0, 0)]);
    }
}
