//! `mremap`. The tender can't move pages, so private memory that must move is copied.

use alloc::vec::Vec;
use core::ops::Range;

use linux_raw_sys::general::{__NR_openat, PROT_READ, PROT_WRITE};

use super::area::{Area, Content};
use super::fault::page_of;
use super::publish::{self, publish};
use super::space::{check_overcommit, host_map, length_of, protect_without_rewriting};
use super::{AddressSpace, Commit, Context, Place, READ_WRITE, Request, writeback};
use crate::fs::attributes::LARGEST_FILE;
use crate::fs::file::Sharing;
use crate::platform::convert::to_usize;
use crate::platform::{PageSource, arch};
use crate::{Errno, Result, memory};

/// So much at most exists twice during a move.
const STEP: u64 = 4 << 20;

#[derive(Clone, Copy)]
pub enum Move {
    Never,
    IfNeeded,
    To(u64),
    /// `MREMAP_DONTUNMAP`: the old addresses stay mapped, and private pages there are as if never touched.
    LeavingEmpty(Place),
}

impl AddressSpace {
    /// An empty `old` asks for a second mapping of shared memory.
    pub fn remap(&self, old: Range<u64>, length: u64, how: Move, cx: &mut Context) -> Result<u64> {
        // Nothing blocks until the table is whole again.
        let mut removed = Vec::new();
        let outcome = self.remap_deferring(old, length, how, &mut removed, cx);
        writeback::write_back_removed(removed, cx);
        outcome
    }

    fn remap_deferring(
        &self,
        mut old: Range<u64>,
        length: u64,
        mut how: Move,
        removed: &mut Vec<Area>,
        cx: &mut Context,
    ) -> Result<u64> {
        let first = self.parts(&page_of(old.start)).next().ok_or(Errno::EFAULT)?;
        if old.is_empty() {
            how = Move::LeavingEmpty(match how {
                _ if first.sharing == Sharing::Private => return Err(Errno::EINVAL),
                Move::Never => return Err(Errno::ENOMEM),
                Move::To(start) => Place::Replacing(start),
                _ => Place::Hint(0),
            });
            // A file gives the rest again. Anonymous memory has only the pages that are mapped.
            old = if first.file.is_some() { first.range } else { old.start..old.start.saturating_add(length) };
        }
        let kept = old.start..old.end.min(old.start.saturating_add(length));
        self.ensure_mapped(&kept, cx).or(Err(Errno::EFAULT))?;
        let more = length - length_of(&kept);
        let last = self.part_at(kept.end - 1, &page_of(kept.end - 1), cx);
        // It would reach a part of the file that may have been withheld.
        let process = cx.mm().tasks.current(cx);
        let sandbox = process.sandbox();
        let is_barred = if last.traits.hides_file { sandbox.number() != 0 } else { sandbox.denies(__NR_openat) };
        if more != 0 && last.file.is_some() && is_barred {
            return Err(Errno::EPERM);
        }
        if last.offsets().end + more > LARGEST_FILE {
            return Err(Errno::EINVAL);
        }
        if last.rights & PROT_WRITE != 0 && last.file.is_none() {
            check_overcommit(more, cx)?;
        }
        let extend = |start, cx: &mut Context| match more {
            0 => Ok(start),
            _ => self.map(
                Request {
                    sharing: last.sharing,
                    file: last.file.clone().map(|(file, offset)| (file, offset + last.len())),
                    commit: Commit::Unchecked,
                    label: last.label,
                    traits: last.traits,
                    ..Request::anonymous(Place::Exactly(start), more, last.rights)
                },
                cx,
            ),
        };
        removed.append(&mut self.take_out(&(kept.end..old.end), cx));
        let place = match how {
            Move::To(start) => Place::Replacing(start),
            Move::LeavingEmpty(place) => place,
            _ => match (extend(kept.end, cx), how) {
                (Ok(_), _) => return Ok(old.start),
                (Err(Errno::EAGAIN), _) => return Err(Errno::EAGAIN),
                (_, Move::Never) => return Err(Errno::ENOMEM),
                _ => Place::Hint(0),
            },
        };
        let start = self.choose(place, length, &last, cx)?;
        let leaves = matches!(how, Move::LeavingEmpty(_));
        if leaves {
            self.check_limits(&Area { range: start..start + length, ..last.with(Content::Reserved) }, cx)?;
        }
        let is_known = !matches!(place, Place::Hint(0));
        removed.append(&mut self.take_out(&(start..start + length), cx));
        extend(start + length - more, cx)?;
        let mut from = kept.start;
        while let Some(area) = self.parts(&(from..kept.end)).next() {
            if let Content::Unverified { .. } = area.content {
                self.verify_against_image(from, cx)?;
                continue;
            }
            let area =
                if area.has_private_pages() { area.part(&(area.range.start..area.range.start + STEP)) } else { area };
            from = area.range.end;
            self.move_area(&area, area.range.start - old.start + start, leaves, is_known, cx)?;
        }
        Ok(start)
    }

    /// Other threads may touch the new place meanwhile if it `is_known` to the program.
    fn move_area(&self, area: &Area, start: u64, leaves: bool, is_known: bool, cx: &mut Context) -> Result<()> {
        let (old, new) = (&area.range, start..start + area.len());
        let moved = Area { range: new.clone(), cow: None, ..area.clone() };
        let vacate = |cx: &Context| match area.content {
            _ if !leaves => drop(self.take_out(old, cx)),
            Content::Reserved | Content::Absent | Content::Pages { .. } | Content::Shmem => {}
            _ => _ = self.empty(area, cx),
        };
        if area.file.is_some() {
            cx.memory().fetched_span.extend(&new);
        }
        if !matches!(area.content, Content::Private | Content::Code | Content::Root { charged: true, .. }) {
            match &area.content {
                _ if area.file.is_some() => self.record(moved.with(Content::Absent), cx)?,
                Content::Pages { pages, .. } => self.map_pages(moved, pages, cx)?,
                _ => self.record(moved.with(Content::Reserved), cx)?,
            }
            vacate(cx);
            return Ok(());
        }
        // The copy is the process's own, and it is too late to refuse.
        if area.cow.is_some() {
            while memory::ensure_room(to_usize(area.len()), cx).is_err() {
                cx.mm().tasks.kill_for_memory(cx).then_some(()).ok_or(Errno::ENOMEM)?;
            }
        }
        // Another thread's store to what has been copied would be lost.
        if area.rights == 0 || publish::is_needed(cx) {
            self.host_protect(old, PROT_READ, cx)?;
        }
        let given = copy_pages(area, &new, is_known, cx).inspect_err(|_| {
            _ = host_map(&new, 0, PageSource::Zeroes, cx);
            _ = protect_without_rewriting(old, area.host_rights(cx), cx);
        })?;
        self.footprint.note_on_host(&new, true, cx);
        vacate(cx);
        let moved = moved.with(Content::Private);
        let rights = moved.host_rights(cx);
        self.record_unchecked(moved, cx);
        if rights == given { Ok(()) } else { self.host_protect(&new, rights, cx) }
    }
}

/// Returns the rights that the new pages have on the host.
fn copy_pages(area: &Area, new: &Range<u64>, is_known: bool, cx: &Context) -> Result<u32> {
    let mut from = area.range.start;
    if is_known && publish::is_needed(cx) {
        let rights = PROT_READ | area.rights & PROT_WRITE;
        let next = |to: &mut [u8]| {
            // SAFETY: the destination is ours.
            unsafe { arch::copy_or_fault(to.as_mut_ptr() as u64, from, to.len()) };
            from += to.len() as u64;
        };
        return publish(new, rights, area.rights, cx, next).map(|_| rights);
    }
    host_map(new, READ_WRITE, PageSource::Zeroes, cx)?;
    // SAFETY: both ranges are the program's.
    _ = cx.has_memory() && unsafe { arch::copy_or_fault(new.start, from, to_usize(area.len())) };
    Ok(READ_WRITE)
}
