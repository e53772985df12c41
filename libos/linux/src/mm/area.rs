//! The table of a process's mappings. It makes no call to the platform.

use alloc::collections::BTreeMap;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::ops::Range;

use linux_raw_sys::general::{PROT_EXEC, PROT_READ, PROT_WRITE};

use super::cow::CowPages;
use super::{Context, Inheritance};
use crate::fs::file::{OpenFile, Sharing};
use crate::fs::inode::Inode;
use crate::memory::{PAGE, Page};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Content {
    /// Zeroes that nobody has touched. They aren't mapped on the host, and cost nothing.
    Reserved,
    /// Zeroes that have only been read. The host has one page for them all.
    Zeroes,
    /// A part of a file that has yet to be fetched, or lies beyond its end. Nor is that mapped on the host.
    Absent,
    /// The process's own, and charged.
    Private,
    /// The same, where the program may both write and run, and has last run. See [`super::flip`].
    Code,
    /// The root image's pages, in which the file begins at `start`. They are charged once the host lets stores through.
    Root { start: u64, charged: bool },
    /// Charged pages of the root image, whose file has changed. They are closed until the process has looked which of
    /// them it has stored to.
    Unverified { start: u64 },
    /// A charged copy of the file's bytes, which the process hasn't stored to.
    Copy,
    /// The pages of a file, or of anonymous shared memory. A file hears of the first store, so that one faults.
    Pages { pages: Vec<Page>, takes_stores: bool },
    /// The pages of a hidden file, which holds them for us. See [`super::shmem`].
    Shmem,
}

/// What the program has said about a mapping, apart from its rights.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Traits {
    pub inheritance: Inheritance,
    pub policy: super::Policy,
    pub grows_down: bool,
    pub is_locked: bool,
    /// The program takes it for anonymous, and its file is ours.
    pub hides_file: bool,
    /// No copy of that file is ever run, so its pages can be [`Content::Shmem`].
    pub is_shmem: bool,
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
    pub traits: Traits,
    /// Other processes may have these private pages too, since a fork.
    pub cow: Option<Rc<CowPages>>,
}

impl Content {
    fn is_private(&self) -> bool {
        matches!(
            self,
            Self::Private | Self::Code | Self::Copy | Self::Unverified { .. } | Self::Root { charged: true, .. }
        )
    }
}

pub fn overlap(a: &Range<u64>, b: &Range<u64>) -> Range<u64> {
    let start = a.start.max(b.start);
    start..a.end.min(b.end).max(start)
}

/// The least range that holds both.
pub fn hull(a: &Range<u64>, b: &Range<u64>) -> Range<u64> {
    match (a.is_empty(), b.is_empty()) {
        (true, _) => b.clone(),
        (_, true) => a.clone(),
        _ => a.start.min(b.start)..a.end.max(b.end),
    }
}

/// The pages that hold any of these bytes.
pub fn whole_pages(bytes: &Range<u64>) -> Range<u64> {
    bytes.start & !(PAGE - 1)..bytes.end.saturating_add(PAGE - 1) & !(PAGE - 1)
}

impl Area {
    pub fn len(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// Whether it has private pages, which may be copy-on-write.
    pub fn has_private_pages(&self) -> bool {
        self.content.is_private()
    }

    /// Whether it has pages that its process alone is charged for.
    pub fn is_own(&self) -> bool {
        self.has_private_pages() && self.cow.is_none()
    }

    /// What its process alone is charged for. [`Page`]s, [`CowPages`] and page tables have their own charges.
    pub fn own_bytes(&self) -> u64 {
        if self.is_own() { self.len() } else { 0 }
    }

    pub fn resident_bytes(&self) -> u64 {
        if self.has_private_pages() || self.has_pages() { self.len() } else { 0 }
    }

    pub fn is_resident(&self) -> bool {
        self.is_on_host() && self.content != Content::Zeroes
    }

    pub fn is_on_host(&self) -> bool {
        !matches!(self.content, Content::Reserved | Content::Absent)
    }

    /// Whether it shows a file's bytes as they were, and so must go when they change.
    pub fn is_copy(&self) -> bool {
        matches!(self.content, Content::Copy | Content::Root { .. })
    }

    /// Whether we may have changed its bytes, as we do only in private code.
    pub fn may_be_patched(&self) -> bool {
        self.rights & PROT_EXEC != 0 && self.sharing == Sharing::Private
    }

    pub fn has_pages(&self) -> bool {
        matches!(self.content, Content::Pages { .. } | Content::Shmem)
    }

    pub fn takes_stores(&self) -> bool {
        matches!(self.content, Content::Pages { takes_stores: true, .. })
    }

    /// The program's rights, less those whose use we must hear of.
    pub fn host_rights(&self, cx: &Context) -> u32 {
        let withheld = match self.content {
            Content::Reserved | Content::Absent | Content::Unverified { .. } => return 0,
            Content::Zeroes | Content::Pages { takes_stores: false, .. } => PROT_WRITE | PROT_EXEC,
            Content::Pages { .. } | Content::Shmem => PROT_EXEC,
            Content::Code | Content::Copy | Content::Root { charged: false, .. } => PROT_WRITE,
            _ if self.rights & PROT_WRITE != 0 && !cx.machine().writable_code => PROT_EXEC,
            _ => 0,
        };
        let withheld = if self.cow.is_some() { withheld | PROT_WRITE } else { withheld };
        if self.rights & withheld == 0 { self.rights } else { self.rights & !withheld | PROT_READ }
    }

    pub fn inode(&self) -> Option<&Rc<Inode>> {
        self.file.as_ref()?.0.file.handle().map(|handle| handle.inode())
    }

    /// The bytes of its file that it maps.
    pub fn offsets(&self) -> Range<u64> {
        self.file.as_ref().map_or(0..0, |(_, offset)| *offset..offset + self.len())
    }

    /// Where it maps any of these bytes of its file.
    pub fn addresses_of(&self, offsets: &Range<u64>) -> Range<u64> {
        let own = self.offsets();
        let part = overlap(&own, offsets);
        if part.is_empty() {
            return self.range.start..self.range.start;
        }
        self.range.start + (part.start - own.start)..self.range.start + (part.end - own.start)
    }

    pub fn with(&self, content: Content) -> Self {
        let cow = self.cow.clone().filter(|_| content.is_private());
        Self { range: self.range.clone(), content, file: self.file.clone(), cow, ..*self }
    }

    /// A copy of the part that lies in `range`.
    pub fn part(&self, range: &Range<u64>) -> Self {
        let range = overlap(range, &self.range);
        let index = |address| ((address - self.range.start) / PAGE) as usize;
        let content = match self.content {
            Content::Pages { ref pages, takes_stores } => {
                Content::Pages { pages: pages[index(range.start)..index(range.end)].to_vec(), takes_stores }
            }
            ref other => other.clone(),
        };
        let file = self.file.clone().map(|(file, offset)| (file, offset + (range.start - self.range.start)));
        Self { range, content, file, cow: self.cow.clone(), ..*self }
    }

    /// Whether the program sees the two as one mapping.
    pub fn is_one_with(&self, next: &Self) -> bool {
        let same_file = match (&self.file, &next.file) {
            (Some((file, offset)), Some((other, next))) => Rc::ptr_eq(file, other) && offset + self.len() == *next,
            (file, other) => file.is_none() && other.is_none(),
        };
        self.range.end == next.range.start
            && same_file
            && (self.rights, self.sharing, self.traits) == (next.rights, next.sharing, next.traits)
            && self.label == next.label
    }

    fn is_continued_by(&self, next: &Self) -> bool {
        !matches!(self.content, Content::Pages { .. })
            && self.content == next.content
            && self.cow.as_ref().map(Rc::as_ptr) == next.cow.as_ref().map(Rc::as_ptr)
            && self.is_one_with(next)
    }
}

/// By their starts. No two overlap.
#[derive(Clone, Default)]
pub struct Areas(BTreeMap<u64, Area>);

impl Areas {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn at(&self, address: u64) -> Option<&Area> {
        self.0.range(..=address).next_back().map(|(_, area)| area).filter(|area| area.range.contains(&address))
    }

    pub fn overlapping(&self, range: &Range<u64>) -> impl Iterator<Item = &Area> + use<'_> {
        let first = self.at(range.start).filter(|_| !range.is_empty()).map_or(range.start, |area| area.range.start);
        self.0.range(first..range.end.max(first)).map(|(_, area)| area)
    }

    /// The nearest areas on either side of an address that none holds.
    pub fn around(&self, address: u64) -> (Option<&Area>, Option<&Area>) {
        (self.0.range(..address).next_back().map(|(_, it)| it), self.0.range(address..).next().map(|(_, it)| it))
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
    use crate::platform::convert::to_usize;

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
                let pages = &mut model[to_usize(start)..][..to_usize(length)];
                prop_assert_eq!(areas.covers(&range), pages.iter().all(Option::is_some));
                let removed: u64 = areas.remove(&range).iter().map(Area::len).sum();
                prop_assert_eq!(removed, pages.iter().flatten().count() as u64 * PAGE);
                pages.fill(rights);
                if let Some(rights) = rights {
                    let (content, sharing) = (Content::Reserved, Sharing::Private);
                    let (file, label, traits, cow) = Default::default();
                    areas.insert(Area { range, rights, content, sharing, file, label, traits, cow });
                }
            }
            for (page, rights) in (0..).zip(model) {
                prop_assert_eq!(areas.at(page * PAGE).map(|area| area.rights), rights);
            }
            prop_assert_eq!(areas.0.len(), model.chunk_by(|a, b| a == b).filter(|run| run[0].is_some()).count());
            let free = model.windows(to_usize(wanted)).position(|pages| pages.iter().all(Option::is_none));
            prop_assert_eq!(areas.find_free(0..40 * PAGE, wanted * PAGE), free.map(|page| page as u64 * PAGE));
        }
    }
}
