//! Takes from a process the memory that its sandbox doesn't give it.

use core::ops::Range;

use linux_raw_sys::general::PROT_WRITE;

use super::area::{Area, whole_pages};
use super::space::host_map;
use super::{AddressSpace, Commit, Context, EVERYTHING, Place, READ_WRITE, Request};
use crate::fs::file::{OpenFile, Sharing};
use crate::memory::PAGE;
use crate::memory::user::{Sink, UserPtr};
use crate::platform::PageSource;
use crate::platform::convert::to_usize;
use crate::{Errno, Result};

/// What becomes of a range. Private memory that none names is kept, and shared memory that none names is not.
pub enum Portion {
    Copy(Range<u64>),
    Share(Range<u64>),
    Zeroes(Range<u64>),
    Nothing(Range<u64>),
}

fn is_shared(area: &Area) -> bool {
    area.sharing != Sharing::Private
}

impl AddressSpace {
    /// The ranges end below [`super::USER_END`].
    pub fn check_portions(&self, portions: &[Portion], cx: &Context) -> Result<()> {
        portions.iter().try_for_each(|portion| {
            let (range, is_fit): (_, fn(&Area) -> bool) = match portion {
                Portion::Copy(range) => (range, |area| !is_shared(area)),
                Portion::Zeroes(range) => (range, |area| !is_shared(area) && area.rights & PROT_WRITE != 0),
                Portion::Share(range) | Portion::Nothing(range) if range.start % PAGE != 0 => {
                    return Err(Errno::EINVAL);
                }
                Portion::Share(range) => (range, is_shared),
                Portion::Nothing(range) => (range, |_| true),
            };
            self.ensure_mapped(range, cx)?;
            self.areas.read(cx).overlapping(range).all(is_fit).then_some(()).ok_or(Errno::EINVAL)
        })
    }

    /// They have been [checked](Self::check_portions).
    pub fn keep_portions(&self, portions: &[Portion], cx: &mut Context) -> Result<()> {
        let mut unnamed = super::area::Areas::default();
        self.areas
            .read(cx)
            .overlapping(&EVERYTHING)
            .filter(|it| is_shared(it))
            .for_each(|it| unnamed.insert(it.clone()));
        for portion in portions {
            match portion {
                Portion::Copy(_) => {}
                Portion::Share(range) => drop(unnamed.remove(&whole_pages(range))),
                Portion::Zeroes(range) => self.wipe(range, cx)?,
                Portion::Nothing(range) => self.withhold(&whole_pages(range), cx)?,
            }
        }
        unnamed.overlapping(&EVERYTHING).try_for_each(|area| self.withhold(&area.range, cx))
    }

    /// `is_withheld` is told whether a mapping is shared, and its file.
    pub fn withhold_where(
        &self,
        cx: &mut Context,
        is_withheld: impl Fn(bool, Option<&OpenFile>, &Context) -> bool,
    ) -> Result<()> {
        for area in self.parts(&EVERYTHING) {
            if is_withheld(is_shared(&area), area.file.as_ref().map(|(file, _)| &**file), cx) {
                self.withhold(&area.range, cx)?;
            }
        }
        Ok(())
    }

    /// Unlike `unmap`, it fails if the host keeps the pages.
    fn withhold(&self, range: &Range<u64>, cx: &mut Context) -> Result<()> {
        if !range.is_empty() {
            host_map(range, 0, PageSource::Zeroes, cx)?;
            self.unmap(range, cx);
        }
        Ok(())
    }

    /// Zeroes any bytes of private memory. Whole pages are replaced, so that none is copied for it.
    pub fn wipe(&self, range: &Range<u64>, cx: &mut Context) -> Result<()> {
        let start = range.start.next_multiple_of(PAGE).min(range.end);
        let end = (range.end & !(PAGE - 1)).max(start);
        for edge in [range.start..start, end..range.end].into_iter().filter(|edge| !edge.is_empty()) {
            let length = to_usize(edge.end - edge.start);
            Sink::user(UserPtr::new(edge.start), length, cx)?.write_zeroes(length)?;
        }
        if start < end {
            self.withhold(&(start..end), cx)?;
            let request = Request::anonymous(Place::Replacing(start), end - start, READ_WRITE);
            self.map(Request { commit: Commit::OnTouch, ..request }, cx)?;
        }
        Ok(())
    }
}
