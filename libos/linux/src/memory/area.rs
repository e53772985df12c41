//! The table of a process's mappings. It makes no call to the platform.

use alloc::collections::BTreeMap;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::ops::Range;

use super::{Inheritance, PAGE, Page};
use crate::file::{OpenFile, Sharing};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Content {
    /// Zeroes that nobody has touched. They aren't mapped on the host, and cost nothing.
    Reserved,
    /// The process's own, and charged.
    Private,
    /// The root image's pages. Charged once they have been writable.
    Root {
        charged: bool,
    },
    Pages(Vec<Page>),
    /// Beyond the end of the file, or beyond the pages that it has given so far.
    PastEnd,
}

#[derive(Clone)]
pub struct Area {
    pub range: Range<u64>,
    pub rights: u32,
    pub content: Content,
    pub sharing: Sharing,
    /// The file, and the offset of the area's start in it.
    pub file: Option<(Rc<OpenFile>, u64)>,
    pub label: &'static str,
    pub inheritance: Inheritance,
}

impl Area {
    pub fn len(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// The bytes that it holds of the account. [`Page`]s hold their own.
    pub fn charged(&self) -> u64 {
        if matches!(self.content, Content::Private | Content::Root { charged: true }) { self.len() } else { 0 }
    }

    pub fn is_on_host(&self) -> bool {
        !matches!(self.content, Content::Reserved | Content::PastEnd)
    }

    /// A copy of the part that lies in `range`.
    pub fn part(&self, range: &Range<u64>) -> Self {
        let range = range.start.max(self.range.start)..range.end.min(self.range.end);
        let index = |address| ((address - self.range.start) / PAGE) as usize;
        let content = match &self.content {
            Content::Pages(pages) => Content::Pages(pages[index(range.start)..index(range.end)].to_vec()),
            other => other.clone(),
        };
        let file = self.file.clone().map(|(file, offset)| (file, offset + (range.start - self.range.start)));
        Self { range, content, file, ..*self }
    }

    fn is_continued_by(&self, next: &Self) -> bool {
        let same_file = match (&self.file, &next.file) {
            (Some((file, offset)), Some((other, next))) => Rc::ptr_eq(file, other) && offset + self.len() == *next,
            (file, other) => file.is_none() && other.is_none(),
        };
        let same_content = !matches!(self.content, Content::Pages(_)) && self.content == next.content;
        let is_alike = (self.rights, self.sharing, self.label, self.inheritance)
            == (next.rights, next.sharing, next.label, next.inheritance);
        self.range.end == next.range.start && same_content && same_file && is_alike
    }
}

/// By their starts. No two overlap.
#[derive(Clone, Default)]
pub struct Areas(BTreeMap<u64, Area>);

impl Areas {
    pub fn at(&self, address: u64) -> Option<&Area> {
        self.0.range(..=address).next_back().map(|(_, area)| area).filter(|area| area.range.contains(&address))
    }

    pub fn overlapping(&self, range: &Range<u64>) -> impl Iterator<Item = &Area> + use<'_> {
        let first = self.at(range.start).filter(|_| !range.is_empty()).map_or(range.start, |area| area.range.start);
        self.0.range(first..range.end.max(first)).map(|(_, area)| area)
    }

    pub fn covers(&self, range: &Range<u64>) -> bool {
        let reach = |end, area: &Area| if area.range.start <= end { area.range.end } else { end };
        self.overlapping(range).fold(range.start, reach) >= range.end
    }

    /// The lowest start of `length` free bytes in `within`.
    pub fn find_free(&self, within: Range<u64>, length: u64) -> Option<u64> {
        let mut start = within.start;
        for area in self.overlapping(&within) {
            if area.range.start.saturating_sub(start) >= length {
                break;
            }
            start = area.range.end;
        }
        (within.end.saturating_sub(start) >= length).then_some(start)
    }

    /// Takes out what lies in `range`, cutting areas at its ends.
    pub fn remove(&mut self, range: &Range<u64>) -> Vec<Area> {
        let starts: Vec<u64> = self.overlapping(range).map(|area| area.range.start).collect();
        let mut removed: Vec<Area> = starts.iter().filter_map(|start| self.0.remove(start)).collect();
        for area in &mut removed {
            let outside = [area.range.start..range.start, range.end..area.range.end];
            if outside.iter().any(|part| !part.is_empty()) {
                self.0.extend(outside.iter().filter(|part| !part.is_empty()).map(|part| (part.start, area.part(part))));
                *area = area.part(range);
            }
        }
        removed
    }

    /// Its range is free.
    pub fn insert(&mut self, mut area: Area) {
        if let Some(next) = self.0.get(&area.range.end).filter(|next| area.is_continued_by(next)) {
            let start = core::mem::replace(&mut area.range.end, next.range.end);
            self.0.remove(&start);
        }
        match self.0.range_mut(..area.range.start).next_back() {
            Some((_, previous)) if previous.is_continued_by(&area) => previous.range.end = area.range.end,
            _ => drop(self.0.insert(area.range.start, area)),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn the_table_agrees_with_a_list_of_pages(
            steps in prop::collection::vec((0..32u64, 1..8u64, prop::option::of(0..2u32)), 0..40),
            wanted in 1..8u64,
        ) {
            let (mut areas, mut model) = (Areas::default(), [None; 40]);
            for (start, length, rights) in steps {
                let range = start * PAGE..(start + length) * PAGE;
                let pages = &mut model[start as usize..][..length as usize];
                prop_assert_eq!(areas.covers(&range), pages.iter().all(Option::is_some));
                let removed: u64 = areas.remove(&range).iter().map(Area::len).sum();
                prop_assert_eq!(removed, pages.iter().flatten().count() as u64 * PAGE);
                pages.fill(rights);
                if let Some(rights) = rights {
                    let (content, sharing) = (Content::Reserved, Sharing::Private);
                    areas.insert(Area { range, rights, content, sharing, file: None, label: "", inheritance: Inheritance::Copy });
                }
            }
            for (page, rights) in (0..).zip(model) {
                prop_assert_eq!(areas.at(page * PAGE).map(|area| area.rights), rights);
            }
            prop_assert_eq!(areas.0.len(), model.chunk_by(|a, b| a == b).filter(|run| run[0].is_some()).count());
            let free = model.windows(wanted as usize).position(|pages| pages.iter().all(Option::is_none));
            prop_assert_eq!(areas.find_free(0..40 * PAGE, wanted * PAGE), free.map(|page| page as u64 * PAGE));
        }
    }
}
