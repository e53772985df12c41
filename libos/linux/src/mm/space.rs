//! A process's address space: making, changing and removing mappings.

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::Cell;
use core::ops::Range;

use linux_raw_sys::general::{PROT_EXEC, PROT_READ, PROT_WRITE, RLIMIT_AS, RLIMIT_DATA};
use solo5_abi::linux::{ARENA, CODE_ARENA, HIGH_ARENA};

use super::area::{Area, Areas, Content, Traits, overlap};
use super::evict::Recency;
use super::grant::{BLOCK, Runs, is_charged_at_once};
use super::prefetch::Prefetches;
use super::{Context, Locking, Place, code, stale, writeback};
use crate::fs::file::{Backing, OpenFile, Sharing};
use crate::memory::{PAGE, Page, USER_END, limit};
use crate::platform::{MapError, PageSource, arch};
use crate::sched::Lock;
use crate::{Errno, Result};

/// No area lies in the library OS's addresses among these.
pub const EVERYTHING: Range<u64> = ARENA.start..HIGH_ARENA.end;
pub const READ_WRITE: u32 = PROT_READ | PROT_WRITE;

#[derive(Default)]
pub struct AddressSpace {
    pub(super) areas: Lock<Areas>,
    /// Where the search for free addresses starts.
    pub floor: Cell<u64>,
    /// The start and the end of the heap of `brk`.
    pub heap: Cell<(u64, u64)>,
    pub footprint: super::footprint::Footprint,
    pub patches: code::Patches,
    pub(super) prefetches: Prefetches,
    pub(super) recency: Recency,
    pub(super) runs: Runs,
    pub(super) last_store: writeback::LastStore,
    /// As `mlockall` has asked.
    pub(super) future_locking: Cell<Option<Locking>>,
    pub(super) flips: super::flip::Flips,
    /// No host process holds it.
    pub(super) is_lost: Cell<bool>,
}

/// When anonymous memory counts against the limit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Commit {
    /// It is refused if it is more than any machine would promise.
    Checked,
    Unchecked,
    /// Even a little is charged only when it is touched: most of a stack never is.
    OnTouch,
}

pub struct Request {
    pub place: Place,
    /// Whole pages.
    pub length: u64,
    pub rights: u32,
    pub sharing: Sharing,
    pub file: Option<(Rc<OpenFile>, u64)>,
    pub commit: Commit,
    pub label: &'static str,
    pub traits: Traits,
}

impl Request {
    pub fn anonymous(place: Place, length: u64, rights: u32) -> Self {
        Self {
            place,
            length,
            rights,
            sharing: Sharing::Private,
            file: None,
            commit: Commit::Checked,
            label: "",
            traits: Traits::default(),
        }
    }
}

pub(super) fn host_map(range: &Range<u64>, rights: u32, source: PageSource, cx: &Context) -> Result<()> {
    if !cx.has_memory() {
        return Ok(());
    }
    programs_parts(range).try_for_each(|part| stale::map(part, rights, source, cx)).map_err(Errno::from)
}

/// What the program may have of the range.
pub(super) fn programs_parts(range: &Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let parts = [ARENA.start..USER_END, arch::high_arena()].map(|own| overlap(&own, range));
    parts.into_iter().filter(|part| !part.is_empty())
}

/// It makes no attempt to rewrite code that the tender refuses. All of that stays readable, and runs by a detour.
pub(super) fn protect_without_rewriting(range: &Range<u64>, rights: u32, cx: &Context) -> Result<()> {
    match cx.has_memory().then(|| stale::protect(range.clone(), rights, cx)) {
        Some(Err(MapError::Refused(error))) => Err(error),
        _ => Ok(()),
    }
}

/// Under a cgroup, Linux refuses only a mapping that is larger than the whole host, whose size a guest doesn't know.
pub(super) fn check_overcommit(length: u64, cx: &Context) -> Result<()> {
    const USUAL_HOST: u64 = 64 << 30;
    if length > (limit(cx) as u64).saturating_mul(2).max(USUAL_HOST) { Err(Errno::ENOMEM) } else { Ok(()) }
}

/// Small code has its pages from the start, since we write our stubs there without a fault.
fn is_filled_at_once(length: u64, rights: u32, cx: &Context) -> bool {
    is_charged_at_once(length, cx) || rights & (PROT_WRITE | PROT_EXEC) == PROT_EXEC && length <= 4 * BLOCK
}

/// Whether `RLIMIT_DATA` counts it.
fn is_data(area: &Area) -> bool {
    area.sharing == Sharing::Private && area.rights & PROT_WRITE != 0 && !area.traits.grows_down
}

impl AddressSpace {
    pub fn map(&self, request: Request, cx: &mut Context) -> Result<u64> {
        let Request { place, length, rights, sharing, mut file, commit, label, mut traits } = request;
        if length > USER_END {
            return Err(Errno::ENOMEM);
        }
        if file.as_ref().map(|(file, _)| file.file.backing()).transpose()? == Some(Backing::Zeroes) {
            file = None;
        }
        traits.is_locked |= self.future_locking.get().is_some();
        let content = if file.is_some() { Content::Absent } else { Content::Reserved };
        let mut area = Area { range: 0..0, rights, content, sharing, file, label, traits, cow: None };
        let start = self.choose(place, length, &area, cx)?;
        area.range = start..start + length;
        self.check_limits(&area, cx)?;
        if (area.file.is_none() || traits.hides_file) && rights & PROT_WRITE != 0 && commit == Commit::Checked {
            check_overcommit(length, cx)?;
        }
        let replaced = self.take_out(&area.range, cx);
        self.areas.write(cx).insert(area.clone());
        let outcome = self.fill(&area, commit, cx).inspect_err(|_| self.unmap(&area.range, cx));
        writeback::write_back_removed(replaced, cx);
        if outcome.is_ok() && self.future_locking.get() == Some(Locking::AtOnce) {
            self.populate_if_room(&area.range, cx);
        }
        outcome.map(|()| start)
    }

    /// Replaces a part of a shared mapping with the bytes at another offset of its file.
    pub fn map_elsewhere_in_file(&self, range: Range<u64>, offset: u64, cx: &mut Context) -> Result<()> {
        let first = self.parts(&range).next().filter(|area| area.sharing != Sharing::Private && area.file.is_some());
        let Area { rights, sharing, file, label, traits, .. } = first.ok_or(Errno::EINVAL)?;
        let open = |file: &Option<(Rc<OpenFile>, u64)>| file.as_ref().map(|(open, _)| Rc::as_ptr(open).addr());
        let is_alike = |area: Area| (area.rights, area.sharing, open(&area.file)) == (rights, sharing, open(&file));
        if self.ensure_mapped(&range, cx).is_err() || !self.parts(&range).all(is_alike) {
            return Err(Errno::EINVAL);
        }
        let (place, length, file) = (Place::Replacing(range.start), length_of(&range), file.map(|it| (it.0, offset)));
        self.map(Request { place, length, rights, sharing, file, commit: Commit::Unchecked, label, traits }, cx)
            .map(drop)
    }

    /// Maps a range without rights, as sanitizers do with all that they have no use for. The library OS's and the
    /// tender's addresses in it stay as they are: no call takes them, and no mapping is ever put there.
    pub fn close_off(&self, range: &Range<u64>, cx: &mut Context) -> Result<()> {
        let request = |part: Range<u64>| Request::anonymous(Place::Replacing(part.start), length_of(&part), 0);
        programs_parts(range).try_for_each(|part| self.map(request(part), cx).map(drop))
    }

    /// Puts memory under a new area, unless that can wait for the first touch.
    fn fill(&self, area: &Area, commit: Commit, cx: &mut Context) -> Result<()> {
        if area.file.is_some() {
            self.begin_file(area, cx)
        } else if area.sharing == Sharing::Shared {
            let pages: Vec<Page> = (0..area.len() / PAGE).map(|_| Page::new(cx)).collect::<Result<_>>()?;
            self.map_pages(area.with(Content::Pages { pages: pages.clone(), takes_stores: true }), &pages, cx)
        } else if area.rights != 0 && commit != Commit::OnTouch && is_filled_at_once(area.len(), area.rights, cx) {
            self.map_zeroes(area, Content::Private, cx)
        } else {
            Ok(())
        }
    }

    /// The bytes of the areas that `counts`, if all of `range` were to count too.
    pub(super) fn size_with(&self, range: &Range<u64>, cx: &Context, counts: impl Fn(&Area) -> bool) -> u64 {
        let outside = |area: &Area| area.len() - length_of(&overlap(&area.range, range));
        let others: u64 = self.areas.read(cx).overlapping(&EVERYTHING).filter(|it| counts(it)).map(outside).sum();
        others.saturating_add(length_of(range))
    }

    fn check_limit(&self, resource: u32, new: &Area, cx: &Context, counts: impl Fn(&Area) -> bool) -> Result<()> {
        let limit = cx.limit(resource);
        let exceeds = limit != u64::MAX && counts(new) && self.size_with(&new.range, cx, counts) > limit;
        if exceeds { Err(Errno::ENOMEM) } else { Ok(()) }
    }

    /// Fails if the process's resource limits leave no room for the area.
    pub(super) fn check_limits(&self, new: &Area, cx: &Context) -> Result<()> {
        if new.traits.is_locked {
            self.check_lock(&new.range, cx)
                .map_err(|error| if error == Errno::ENOMEM { Errno::EAGAIN } else { error })?;
        }
        self.check_limit(RLIMIT_AS, new, cx, |_| true)?;
        self.check_limit(RLIMIT_DATA, new, cx, is_data)
    }

    /// Records an area whose range isn't on the host yet, and maps these pages there.
    pub(super) fn map_pages(&self, area: Area, pages: &[Page], cx: &Context) -> Result<()> {
        let (mut start, range, rights) = (area.range.start, area.range.clone(), area.host_rights(cx));
        self.ensure_room_for(&area, cx)?;
        for run in pages.chunk_by(|page, next| page.offset() + PAGE == next.offset()) {
            let end = start + run.len() as u64 * PAGE;
            host_map(&(start..end), rights, PageSource::Shared(run[0].offset()), cx).inspect_err(|_| {
                if start != range.start && self.unmap_on_host(&(range.start..start), cx).is_err() {
                    core::mem::forget(pages.to_vec());
                }
            })?;
            start = end;
        }
        self.record_unchecked(area, cx);
        Ok(())
    }

    /// Replaces what the table has for the area's range, and settles the account.
    pub(super) fn record(&self, area: Area, cx: &Context) -> Result<()> {
        self.ensure_room_for(&area, cx).map(|()| self.record_unchecked(area, cx))
    }

    pub(super) fn record_unchecked(&self, area: Area, cx: &Context) {
        self.patches.translations.note_change(&area.range, cx);
        let mut areas = self.areas.write(cx);
        let old = areas.remove(&area.range);
        self.footprint.exchange(&old, Some(&area), cx);
        areas.insert(area);
        drop(areas);
        drop(old);
    }

    /// Puts `new` in the place of `old`, whose pages it keeps.
    pub(super) fn change(&self, old: &Area, new: Area, cx: &mut Context) -> Result<()> {
        let rights = new.host_rights(cx);
        self.record(new, cx)?;
        if rights == old.host_rights(cx) {
            return Ok(());
        }
        self.host_protect(&old.range, rights, cx).inspect_err(|_| {
            _ = self.host_protect(&old.range, old.host_rights(cx), cx);
            _ = self.record(old.clone(), cx);
        })
    }

    /// As [`Self::change`], for an area that is writable or is no code. Such an area is never rewritten, so this can't
    /// block.
    pub(super) fn change_without_rewriting(&self, old: &Area, new: Area, cx: &Context) -> Result<()> {
        let rights = new.host_rights(cx);
        self.record(new, cx)?;
        if rights == old.host_rights(cx) {
            return Ok(());
        } else if rights & PROT_EXEC != 0 {
            self.patches.note_new_code();
        }
        protect_without_rewriting(&old.range, rights, cx).inspect_err(|_| {
            _ = protect_without_rewriting(&old.range, old.host_rights(cx), cx);
            _ = self.record(old.clone(), cx);
        })
    }

    pub(super) fn host_protect(&self, range: &Range<u64>, rights: u32, cx: &mut Context) -> Result<()> {
        if rights & PROT_EXEC != 0 && cx.has_memory() {
            code::make_executable(self, range, rights, cx)
        } else {
            protect_without_rewriting(range, rights, cx)
        }
    }

    /// Copies of the parts of areas that lie in `range`. Each is read only when its turn comes, since blocking and
    /// taking memory both change the table.
    pub(super) fn parts(&self, range: &Range<u64>) -> impl Iterator<Item = Area> + use<'_> {
        let mut rest = range.clone();
        core::iter::from_fn(move || {
            let wanted = rest.clone();
            let area = self.areas.inspect(move |areas| Some(areas.overlapping(&wanted).next()?.part(&wanted)))?;
            rest.start = area.range.end;
            Some(area)
        })
    }

    pub fn unmap(&self, range: &Range<u64>, cx: &mut Context) {
        let removed = self.take_out(range, cx);
        if *range == EVERYTHING {
            self.prefetches.clear();
            self.future_locking.take();
            self.runs.clear();
            self.footprint.forget_fork(cx);
            if cx.has_memory() {
                cx.memory().fetched_span.clear();
            }
        }
        writeback::write_back_removed(removed, cx);
    }

    /// The half of [`Self::unmap`] that doesn't block. [`writeback::write_back_removed`] is the other.
    pub(super) fn take_out(&self, range: &Range<u64>, cx: &Context) -> Vec<Area> {
        let removed = self.areas.write(cx).remove(range);
        self.footprint.exchange(&removed, None, cx);
        let on_host = removed.iter().filter(|area| area.is_on_host()).map(|area| area.range.clone());
        if let Some(span) = on_host.reduce(|first, last| first.start..last.end) {
            self.patches.forget(&span, cx);
            // It fails only when the host's count of mappings is used up, and then the pages stay until they are
            // replaced. The program could reach whatever they were used for next, so they are never used again.
            if self.unmap_on_host(&span, cx).is_err() {
                removed.iter().filter(|area| area.has_pages()).for_each(|area| core::mem::forget(area.clone()));
            }
        }
        removed
    }

    fn unmap_on_host(&self, range: &Range<u64>, cx: &Context) -> Result<()> {
        // The wider range may be too much for the host's `ulimit -v`.
        let unmap = |range| host_map(range, 0, PageSource::Zeroes, cx);
        unmap(&self.footprint.with_gaps(range, cx)).or_else(|_| unmap(range))
    }

    pub fn protect(&self, range: &Range<u64>, rights: u32, cx: &mut Context) -> Result<()> {
        self.ensure_mapped(range, cx)?;
        for area in self.parts(range).filter(|area| area.rights != rights) {
            let mut new = Area { rights, ..area.clone() };
            if (rights & PROT_WRITE != 0 && area.sharing == Sharing::SharedReadOnly)
                || (rights & PROT_EXEC != 0 && area.sharing == Sharing::Private && area.range.end > CODE_ARENA.end)
                || (rights & PROT_EXEC != 0 && area.file.as_ref().is_some_and(|(file, _)| file.is_on_noexec_mount()))
            {
                return Err(Errno::EACCES);
            }
            if !is_data(&area) {
                self.check_limit(RLIMIT_DATA, &new, cx, is_data)?;
            }
            match area.content {
                Content::Reserved if area.rights == 0 && is_filled_at_once(length_of(range), rights, cx) => {
                    self.map_zeroes(&new, Content::Private, cx)?;
                    continue;
                }
                Content::Root { start, charged: false } => new.content = super::file::root_content(&new, start, cx),
                // Our patches would be lost with a copy that is no longer code, and so can be dropped.
                Content::Copy if area.may_be_patched() => new.content = Content::Private,
                Content::Code => new.content = Content::Private,
                _ => {}
            }
            self.change(&area, new, cx)?;
        }
        Ok(())
    }

    /// Whether an end of `range` lies inside an area.
    pub fn is_cut_by(&self, range: &Range<u64>, cx: &Context) -> bool {
        [range.start, range.end].iter().any(|&at| self.areas.read(cx).at(at).is_some_and(|it| it.range.start != at))
    }

    pub fn ensure_mapped(&self, range: &Range<u64>, cx: &Context) -> Result<()> {
        if self.areas.read(cx).covers(range) { Ok(()) } else { Err(Errno::ENOMEM) }
    }

    /// `MADV_DONTNEED`: private memory goes back to zeroes, or to its file's bytes.
    pub fn discard(&self, range: &Range<u64>, cx: &Context) -> Result<()> {
        for area in self.parts(range).filter(|area| area.sharing == Sharing::Private && area.is_on_host()) {
            if area.file.is_none() && area.rights != 0 && area.is_own() && self.is_worth_keeping(area.len(), cx) {
                // The next touch would charge for it again, and split the table for little.
                host_map(&area.range, area.host_rights(cx), PageSource::Zeroes, cx)?;
                self.patches.forget(&area.range, cx);
            } else {
                self.empty(&area, cx)?;
            }
        }
        self.ensure_mapped(range, cx)
    }

    fn is_worth_keeping(&self, length: u64, cx: &Context) -> bool {
        length < self.least_grant(cx) || length < BLOCK && super::grant::is_far_from_limit(0, cx)
    }

    /// Takes the memory from under an area of the current process's.
    pub(super) fn empty(&self, area: &Area, cx: &Context) -> Result<()> {
        self.unmap_on_host(&area.range, cx)?;
        self.patches.forget(&area.range, cx);
        self.record(area.with(if area.file.is_some() { Content::Absent } else { Content::Reserved }), cx)
    }

    /// Moves the end of the heap if it can, and returns where the end is.
    pub fn set_break(&self, wanted: u64, cx: &mut Context) -> u64 {
        let (start, end) = self.heap.get();
        if !(start..USER_END).contains(&wanted) {
            return end;
        }
        let (old, new) = (end.next_multiple_of(PAGE), wanted.next_multiple_of(PAGE));
        if new > old {
            let request = Request::anonymous(Place::Exactly(old), new - old, READ_WRITE);
            if self.map(Request { label: "[heap]", ..request }, cx).is_err() {
                return end;
            }
        }
        self.unmap(&(new..old.max(new)), cx);
        self.heap.set((start, wanted));
        wanted
    }
}

pub(super) fn length_of(range: &Range<u64>) -> u64 {
    range.end - range.start
}
