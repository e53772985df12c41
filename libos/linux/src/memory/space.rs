//! A process's address space: making, changing and removing mappings.

use alloc::format;
use alloc::rc::Rc;
use alloc::string::String;
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};
use core::ops::Range;

use linux_raw_sys::general::{PROT_EXEC, PROT_READ, PROT_WRITE, RLIMIT_AS};
use solo5_abi::linux::{ARENA, CODE_ARENA};

use super::area::{Area, Areas, Content};
use super::{Inheritance, PAGE, Page, USER_END, charge, ensure_room, refund};
use crate::file::{Backing, OpenFile, Sharing};
use crate::platform::PageSource;
use crate::user::{Sink, UserPtr};
use crate::{Errno, Result, code, kernel, log, task};

pub const EVERYTHING: Range<u64> = ARENA.start..USER_END;
pub const READ_WRITE: u32 = PROT_READ | PROT_WRITE;
/// Anonymous memory up to this size is charged when it is asked for, which saves a trap. More is charged as it is used.
const CHARGED_AT_ONCE: u64 = 2 << 20;

/// How much of a shared mapping a file is asked for at a time: the whole may be larger than memory.
pub(super) const PAGES_AT_ONCE: u64 = 256 << 10;

#[derive(Default)]
pub struct AddressSpace {
    pub(super) areas: RefCell<Areas>,
    /// Where the search for free addresses starts.
    pub floor: Cell<u64>,
    /// The start and the end of the heap of `brk`.
    pub heap: Cell<(u64, u64)>,
    pub patches: code::Patches,
    /// An address at which a copy of ours needed a page that a file has yet to be asked for.
    pub(super) missed: Cell<Option<u64>>,
    pub(super) explained_writable_code: Cell<bool>,
    /// No host process holds it.
    pub(super) is_lost: Cell<bool>,
}

#[derive(Clone, Copy)]
pub enum Place {
    /// Here if that is free, and else anywhere.
    Hint(u64),
    Replacing(u64),
    /// Here, or `EEXIST`.
    Exactly(u64),
}

/// When anonymous memory counts against the limit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Commit {
    /// It must fit now.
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
    pub inheritance: Inheritance,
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
            inheritance: Inheritance::Copy,
        }
    }
}

/// A line of `/proc/self/maps`.
pub struct Mapping {
    pub range: Range<u64>,
    /// `PROT_*`
    pub rights: u32,
    pub shared: bool,
    /// The file, and the offset in it.
    pub file: Option<(Rc<OpenFile>, u64)>,
    /// `[stack]`, `[heap]` or nothing.
    pub label: &'static str,
    /// How many of its bytes count against `--mem`.
    pub charged: u64,
}

pub(super) fn host_map(range: &Range<u64>, rights: u32, source: PageSource) -> Result<()> {
    if !super::is_here() {
        return Ok(());
    }
    kernel().platform.map(range.clone(), rights, source).map_err(Errno::from)
}

impl AddressSpace {
    pub fn map(&self, mut request: Request) -> Result<u64> {
        let Request { length, rights, sharing, .. } = request;
        if length > USER_END {
            return Err(Errno::ENOMEM);
        }
        self.check_rights(rights)?;
        self.check_size(length)?;
        let backing = match &request.file {
            Some((file, offset)) if sharing == Sharing::Private => file.file.backing(*offset, length, sharing)?,
            Some((file, offset)) => file.file.backing(*offset, length.min(PAGES_AT_ONCE), sharing)?,
            None => Backing::Zeroes,
        };
        let backing = match backing {
            Backing::Zeroes if sharing == Sharing::Shared => {
                ensure_room(length as usize)?;
                request.file = None;
                Backing::Pages((0..length / PAGE).map(|_| Page::new()).collect::<Result<_>>()?)
            }
            Backing::Zeroes => {
                request.file = None;
                if rights & PROT_WRITE != 0 && request.commit == Commit::Checked {
                    ensure_room(length as usize)?;
                }
                Backing::Zeroes
            }
            other => other,
        };
        let is_shared = matches!(backing, Backing::Pages(_));
        if is_shared && rights & PROT_EXEC != 0 {
            return Err(Errno::EPERM);
        }
        let start = self.choose(request.place, length, is_shared, rights)?;
        let range = start..start + length;
        let Request { file, label, commit, inheritance, .. } = request;
        let area = Area { range: range.clone(), rights, content: Content::Reserved, sharing, file, label, inheritance };
        self.unmap(&range);
        self.areas.borrow_mut().insert(area.clone());
        self.fill(area, backing, commit).inspect_err(|_| self.unmap(&range))?;
        if is_shared {
            self.fetch_ahead(&range);
        }
        Ok(start)
    }

    fn check_rights(&self, rights: u32) -> Result<()> {
        if rights & PROT_WRITE == 0 || rights & PROT_EXEC == 0 || kernel().machine.writable_code {
            return Ok(());
        }
        if !self.explained_writable_code.replace(true) {
            log!("the program was refused memory that is both writable and executable; a JIT needs --x-exec-heap");
        }
        Err(Errno::EACCES)
    }

    fn check_size(&self, more: u64) -> Result<()> {
        let limit = task::process().limits.current(RLIMIT_AS);
        let size = || self.areas.borrow().overlapping(&EVERYTHING).map(Area::len).sum::<u64>();
        if limit != u64::MAX && size() + more > limit { Err(Errno::ENOMEM) } else { Ok(()) }
    }

    /// Where no code can be, the tender needn't keep track of shared memory.
    pub(super) fn choose(&self, place: Place, length: u64, is_shared: bool, rights: u32) -> Result<u64> {
        let allowed = match () {
            () if is_shared && matches!(place, Place::Hint(_)) => CODE_ARENA.end..USER_END,
            () if rights & PROT_EXEC != 0 => CODE_ARENA,
            () => EVERYTHING,
        };
        let areas = self.areas.borrow();
        let (Place::Hint(start) | Place::Replacing(start) | Place::Exactly(start)) = place;
        let wanted = start..start.saturating_add(length);
        let is_allowed = allowed.start <= start && wanted.end <= allowed.end;
        let is_free = || areas.overlapping(&wanted).next().is_none();
        match place {
            // Private memory may be made code later, so a hint that would rule that out is passed over.
            Place::Hint(_) if is_allowed && (is_shared || wanted.end <= CODE_ARENA.end) && is_free() => Ok(start),
            Place::Hint(_) => {
                areas.find_free(self.floor.get().max(allowed.start)..allowed.end, length).ok_or(Errno::ENOMEM)
            }
            _ if start < EVERYTHING.start => Err(Errno::EPERM),
            _ if !is_allowed => Err(Errno::ENOMEM),
            Place::Exactly(_) if !is_free() => Err(Errno::EEXIST),
            _ => Ok(start),
        }
    }

    /// Puts the backing under an area that is in the table, and not yet on the host.
    pub(super) fn fill(&self, area: Area, backing: Backing, commit: Commit) -> Result<()> {
        let (start, rights) = (area.range.start, area.rights);
        let size = match &backing {
            Backing::Zeroes if rights == 0 || area.len() > CHARGED_AT_ONCE || commit == Commit::OnTouch => {
                return Ok(());
            }
            Backing::Zeroes => return self.commit(area),
            Backing::Root { length, .. } => *length,
            Backing::Pages(pages) => pages.len() as u64 * PAGE,
            Backing::Copy => {
                area.file.as_ref().map_or(Ok(0), |(file, at)| file.file.stat().map(|it| it.size.saturating_sub(*at)))?
            }
        };
        let end = start + size.min(area.len()).next_multiple_of(PAGE);
        if end < area.range.end {
            self.record(Area { content: Content::PastEnd, ..area.part(&(end..area.range.end)) })?;
        }
        if end == start {
            return Ok(());
        }
        let area = area.part(&(start..end));
        match backing {
            Backing::Root { offset, .. } => {
                self.record(Area { content: Content::Root { charged: rights & PROT_WRITE != 0 }, ..area })?;
                let data_rights = if rights & PROT_EXEC != 0 { PROT_READ } else { rights };
                host_map(&(start..end), data_rights, PageSource::Root(offset))?;
                if rights == data_rights {
                    return Ok(());
                }
            }
            Backing::Pages(mut pages) => {
                pages.truncate(((end - start) / PAGE) as usize);
                return self.map_pages(Area { content: Content::Pages(pages), ..area });
            }
            _ => {
                let file = area.file.clone();
                self.commit(Area { rights: READ_WRITE, ..area.clone() })?;
                self.record(Area { content: Content::Private, ..area })?;
                let mut to = Sink::user(UserPtr::new(start), (end - start) as usize)?;
                let (file, mut offset) = file.ok_or(Errno::ENODEV)?;
                while let read @ 1.. = file.file.read_at(&file, &mut to, offset)? {
                    offset += read as u64;
                }
            }
        }
        self.host_protect(&(start..end), rights)
    }

    pub(super) fn map_pages(&self, area: Area) -> Result<()> {
        if let Content::Pages(pages) = &area.content {
            let mut start = area.range.start;
            for run in pages.chunk_by(|page, next| page.offset() + PAGE == next.offset()) {
                let end = start + run.len() as u64 * PAGE;
                host_map(&(start..end), area.rights, PageSource::Shared(run[0].offset()))?;
                start = end;
            }
        }
        self.record(area)
    }

    /// Charges for an area's zeroes, and maps them.
    pub(super) fn commit(&self, area: Area) -> Result<()> {
        let (range, rights) = (area.range.clone(), area.rights);
        self.record(Area { content: Content::Private, ..area.clone() })?;
        host_map(&range, rights, PageSource::Zeroes).inspect_err(|_| _ = self.record(area))
    }

    /// Replaces what the table has for the area's range, and settles the account.
    pub(super) fn record(&self, area: Area) -> Result<()> {
        let part =
            |old: &Area| old.charged().min(old.range.end.min(area.range.end) - old.range.start.max(area.range.start));
        let held: u64 = self.areas.borrow().overlapping(&area.range).map(part).sum();
        match area.charged().checked_sub(held) {
            Some(0) => {}
            Some(more) => charge(more as usize)?,
            None => refund((held - area.charged()) as usize),
        }
        let mut areas = self.areas.borrow_mut();
        let old = areas.remove(&area.range);
        areas.insert(area);
        drop(areas);
        drop(old);
        Ok(())
    }

    pub(super) fn host_protect(&self, range: &Range<u64>, rights: u32) -> Result<()> {
        if !super::is_here() {
            return Ok(());
        } else if rights & PROT_EXEC != 0 {
            return code::make_executable(self, range, rights);
        }
        kernel().platform.protect(range.clone(), rights).map_err(Errno::from)
    }

    /// Copies of the parts of areas that lie in `range`.
    pub(super) fn parts(&self, range: &Range<u64>) -> Vec<Area> {
        self.areas.borrow().overlapping(range).map(|area| area.part(range)).collect()
    }

    pub fn unmap(&self, range: &Range<u64>) {
        let removed = self.areas.borrow_mut().remove(range);
        refund(removed.iter().map(Area::charged).sum::<u64>() as usize);
        let on_host = removed.iter().filter(|area| area.is_on_host()).map(|area| area.range.clone());
        if let Some(span) = on_host.reduce(|first, last| first.start..last.end) {
            self.patches.forget(&span);
            // It fails only when the host's count of mappings is used up, and then the pages stay until they are replaced.
            // The program could reach whatever they were used for next, so they are never used again.
            if host_map(&span, 0, PageSource::Zeroes).is_err() {
                removed.iter().for_each(|area| core::mem::forget(area.content.clone()));
            }
        }
        for area in &removed {
            _ = write_back(area, false);
        }
    }

    pub fn protect(&self, range: &Range<u64>, rights: u32) -> Result<()> {
        self.check_rights(rights)?;
        self.ensure_mapped(range)?;
        for area in self.parts(range) {
            let is_shared = matches!(area.content, Content::Pages(_));
            if (rights & PROT_WRITE != 0 && area.sharing == Sharing::SharedReadOnly)
                || (rights & PROT_EXEC != 0 && (is_shared || area.range.end > CODE_ARENA.end))
            {
                return Err(Errno::EACCES);
            }
            let mut new = Area { rights, ..area.clone() };
            if let Content::Root { charged } = &mut new.content {
                *charged |= rights & PROT_WRITE != 0;
            }
            let is_small = range.end - range.start <= CHARGED_AT_ONCE;
            if area.content == Content::Reserved && area.rights == 0 && rights != 0 && is_small {
                self.commit(new)?;
            } else if area.rights != rights {
                self.record(new)?;
                if area.is_on_host() {
                    self.host_protect(&area.range, rights).inspect_err(|_| {
                        _ = self.host_protect(&area.range, area.rights);
                        _ = self.record(area.clone());
                    })?;
                }
            }
        }
        Ok(())
    }

    /// Whether an end of `range` lies inside an area.
    pub fn is_cut_by(&self, range: &Range<u64>) -> bool {
        [range.start, range.end].iter().any(|&at| self.areas.borrow().at(at).is_some_and(|it| it.range.start != at))
    }

    pub fn ensure_mapped(&self, range: &Range<u64>) -> Result<()> {
        if self.areas.borrow().covers(range) { Ok(()) } else { Err(Errno::ENOMEM) }
    }

    /// `MADV_DONTNEED`: private memory goes back to zeroes, or to its file's bytes.
    pub fn discard(&self, range: &Range<u64>) -> Result<()> {
        for area in self.parts(range).into_iter().filter(|area| area.sharing == Sharing::Private && area.is_on_host()) {
            let Area { range, rights, file, label, inheritance, .. } = area;
            let request = Request::anonymous(Place::Replacing(range.start), range.end - range.start, rights);
            if file.is_none() && rights != 0 && request.length < super::fault::least_grant() {
                // The next touch would charge for it again, and split the table for little.
                host_map(&range, rights, PageSource::Zeroes)?;
            } else {
                self.map(Request { file, label, inheritance, commit: Commit::OnTouch, ..request })?;
            }
        }
        self.ensure_mapped(range)
    }

    pub fn sync(&self, range: &Range<u64>, wait: bool) -> Result<()> {
        self.parts(range).iter().try_for_each(|area| write_back(area, wait))?;
        self.ensure_mapped(range)
    }

    pub fn write_back_all(&self) {
        _ = self.sync(&EVERYTHING, false);
    }

    /// Moves the end of the heap if it can, and returns where the end is.
    pub fn set_break(&self, wanted: u64) -> u64 {
        let (start, end) = self.heap.get();
        if !(start..USER_END).contains(&wanted) {
            return end;
        }
        let (old, new) = (end.next_multiple_of(PAGE), wanted.next_multiple_of(PAGE));
        if new > old {
            let request = Request::anonymous(Place::Exactly(old), new - old, READ_WRITE);
            if self.map(Request { label: "[heap]", ..request }).is_err() {
                return end;
            }
        }
        self.unmap(&(new..old.max(new)));
        self.heap.set((start, wanted));
        wanted
    }

    /// Where the address lies in the shared memory, if it does.
    pub fn shared_offset(&self, address: u64) -> Result<Option<u64>> {
        let areas = self.areas.borrow();
        let area = areas.at(address).ok_or(Errno::EFAULT)?;
        let Content::Pages(pages) = &area.content else { return Ok(None) };
        Ok(Some(pages[((address - area.range.start) / PAGE) as usize].offset() + address % PAGE))
    }

    /// The whole mapping around the address, and its rights, if it is a private one of a file's bytes.
    pub fn file_mapping(&self, address: u64) -> Option<(Range<u64>, u32)> {
        let areas = self.areas.borrow();
        let area =
            areas.at(address).filter(|it| it.file.is_some() && it.sharing == Sharing::Private && it.is_on_host())?;
        Some((area.range.clone(), area.rights))
    }

    pub fn find_free(&self, within: Range<u64>, length: u64) -> Option<u64> {
        self.areas.borrow().find_free(within, length)
    }

    /// For each page, whether it is backed by memory.
    pub fn is_resident(&self, address: u64) -> bool {
        self.areas.borrow().at(address).is_some_and(Area::is_on_host)
    }

    /// The file that is mapped at the address, and the offset in it.
    pub fn file_at(&self, address: u64) -> Option<(Rc<OpenFile>, u64)> {
        let areas = self.areas.borrow();
        let area = areas.at(address)?;
        area.file.clone().map(|(file, offset)| (file, offset + (address - area.range.start)))
    }

    /// An address for a message: as a file and an offset, if it has them.
    pub fn describe(&self, address: u64) -> String {
        match self.file_at(address) {
            Some((file, offset)) => format!("{}, offset {offset:#x}", file.file.name().escape_ascii()),
            None => format!("address {address:#x}"),
        }
    }

    pub fn mappings(&self) -> Vec<Mapping> {
        let mut mappings: Vec<Mapping> = Vec::new();
        for area in self.areas.borrow().overlapping(&EVERYTHING) {
            let (rights, shared, label) = (area.rights, area.sharing != Sharing::Private, area.label);
            let charged = if matches!(area.content, Content::Pages(_)) { area.len() } else { area.charged() };
            let is_continued = |last: &Mapping| {
                (last.range.end, last.rights, last.label) == (area.range.start, rights, label)
                    && !(last.shared || shared || last.file.is_some() || area.file.is_some())
            };
            // What has been touched of a mapping, and what hasn't, is one line.
            if let Some(last) = mappings.last_mut().filter(|last| is_continued(last)) {
                last.range.end = area.range.end;
                last.charged += charged;
            } else {
                mappings.push(Mapping {
                    range: area.range.clone(),
                    rights,
                    shared,
                    file: area.file.clone(),
                    label,
                    charged,
                });
            }
        }
        mappings
    }
}

fn write_back(area: &Area, wait: bool) -> Result<()> {
    match &area.file {
        Some((file, offset)) if area.sharing == Sharing::Shared && area.is_on_host() => {
            file.file.mapping_written(*offset, area.len(), wait)
        }
        _ => Ok(()),
    }
}
