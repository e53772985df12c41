//! The host's page tables for an address space. A page that lies alone takes twice its own size in them.

use alloc::collections::BTreeMap;
use core::ops::Range;

use solo5_abi::linux::LONGEST_RANGE;

use super::area::{hull, overlap};
use super::space::programs_parts;
use crate::memory::PAGE;

/// What one table covers, at each of the two levels that can have many.
const COVERED: [u64; 2] = [2 << 20, 1 << 30];

#[derive(Clone, Default)]
pub struct PageTables {
    /// The ends of the ranges that have pages on the host, by their starts. No two of them touch.
    mapped: BTreeMap<u64, u64>,
    count: u64,
}

impl PageTables {
    pub fn bytes(&self) -> u64 {
        self.count * PAGE
    }

    /// Where the nearest mapped pages on either side of the range end and start.
    fn neighbours(&self, range: &Range<u64>) -> (Option<u64>, Option<u64>) {
        let before = self.mapped.range(..range.start).next_back().map(|(_, &end)| end.min(range.start));
        let is_crossed = self.mapped.range(..range.end).next_back().is_some_and(|(_, &end)| end > range.end);
        (before, if is_crossed { Some(range.end) } else { self.mapped.range(range.end..).next().map(|it| *it.0) })
    }

    /// How many tables the range needs that no other does.
    fn needed_only_by(&self, range: &Range<u64>) -> u64 {
        let (before, after) = self.neighbours(range);
        let at_level = |covered: u64| {
            let (first, last) = (range.start / covered, (range.end - 1) / covered);
            let shared =
                [before.map(|end| (end - 1) / covered) == Some(first), after.map(|it| it / covered) == Some(last)];
            (last - first + 1).saturating_sub(shared.into_iter().map(u64::from).sum())
        };
        COVERED.into_iter().map(at_level).sum()
    }

    pub fn set(&mut self, range: &Range<u64>, is_mapped: bool) {
        let last_touching = |mapped: &BTreeMap<u64, u64>| {
            mapped.range(..=range.end).next_back().map(|(&start, &end)| start..end).filter(|it| it.end >= range.start)
        };
        if is_mapped && last_touching(&self.mapped).is_some_and(|it| overlap(&it, range) == *range) {
            return;
        }
        let mut all = range.clone();
        while let Some(old) = last_touching(&self.mapped) {
            self.mapped.remove(&old.start);
            self.count -= self.needed_only_by(&old);
            all = hull(&all, &old);
        }
        let kept = if is_mapped { [all, 0..0] } else { [all.start..range.start, range.end..all.end] };
        for new in kept.into_iter().filter(|it| !it.is_empty()) {
            self.count += self.needed_only_by(&new);
            self.mapped.insert(new.start, new.end);
        }
    }

    /// The range with the empty addresses around it, as far as one call reaches. Linux frees a table only when all of
    /// its addresses are replaced at once, and joins the mappings there.
    pub fn with_gaps(&self, range: &Range<u64>) -> Range<u64> {
        let (before, after) = self.neighbours(range);
        let reach = range.start & !(LONGEST_RANGE - 1)..range.end.next_multiple_of(LONGEST_RANGE);
        let wide = overlap(&reach, &(before.unwrap_or(0)..after.unwrap_or(u64::MAX)));
        programs_parts(&wide).fold(range.clone(), |all, part| hull(&all, &part))
    }
}

#[cfg(test)]
mod tests {
    use alloc::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    /// Four of these fill a table, and the 16th is the first of another gibibyte.
    fn place(number: u64) -> u64 {
        LONGEST_RANGE + COVERED[1] - 4 * COVERED[0] + number * (COVERED[0] / 4)
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn the_count_and_the_gaps_agree_with_a_list_of_places(
            steps in prop::collection::vec((0..32u64, 1..10u64, any::<bool>()), 0..30),
        ) {
            let (mut tables, mut model) = (PageTables::default(), BTreeSet::new());
            for (first, length, is_mapped) in steps {
                let range = place(first)..place(first + length);
                let gap_start = model.range(..range.start).next_back().map_or(LONGEST_RANGE, |it| it + COVERED[0] / 4);
                let gap_end = model.range(range.end..).next().map_or(2 * LONGEST_RANGE, |it| *it);
                prop_assert_eq!(tables.with_gaps(&range), gap_start..gap_end);
                tables.set(&range, is_mapped);
                model.retain(|it| !range.contains(it));
                model.extend((first..first + length).filter(|_| is_mapped).map(place));
                let at_level = |covered| model.iter().map(|it| it / covered).collect::<BTreeSet<u64>>().len() as u64;
                prop_assert_eq!(tables.count, COVERED.into_iter().map(at_level).sum::<u64>());
            }
        }
    }
}
