//! Stores through shared mappings of files.
//!
//! A file's pages are mapped without the right to write. The first store faults: it takes room in the file system, sets
//! the file's times, and opens the pages around it. Saving closes them again, in every process, and then tells the file
//! system. That happens at `msync`, `munmap` and exit, and a second after the store.

use alloc::collections::BTreeMap;
use alloc::rc::{Rc, Weak};
use alloc::vec::Vec;
use core::cell::Cell;
use core::ops::Range;

use solo5_abi::nabla::Registers;

use super::area::{Area, Content, hull};
use super::coherence::{drop_copies, mapped};
use super::shootdown::holders;
use super::{AddressSpace, Context, evict};
use crate::fs::file::Sharing;
use crate::fs::filesystem::Allocation;
use crate::fs::inode::Inode;
use crate::fs::log;
use crate::memory::{PAGE, PAGE_SIZE, limit};
use crate::sched::time::{self, Nanos, SECOND};
use crate::sched::{Lock, vcpu};
use crate::{Errno, Result, sched};

const SAVE_AFTER: Nanos = SECOND;
const WHOLE_FILE: Range<u64> = 0..!(PAGE - 1);

/// The files that may have unsaved stores. A file in memory never has.
#[derive(Default)]
pub struct Unsaved {
    files: Lock<Vec<Weak<Inode>>>,
    /// How often pages have been opened.
    openings: Cell<u64>,
    has_saver: Cell<bool>,
}

/// The program's registers at its last such fault on each virtual processor.
#[derive(Default)]
pub struct LastStore(Lock<BTreeMap<u32, [u64; size_of::<Registers>() / 8]>>);

impl LastStore {
    /// Whether the program has got nowhere since. Then one instruction, such as `movs`, needs both a shared mapping of
    /// a page and a copy of it, and each fault would take away what the other gave.
    fn is_repeated(&self, cx: &Context) -> bool {
        // SAFETY: the registers are all words.
        let now = unsafe { core::mem::transmute::<Registers, [u64; _]>(cx.current().frame.registers.get()) };
        self.0.write(cx).insert(cx.vcpu().number, now) == Some(now)
    }
}

fn unsaved_files(cx: &Context) -> Vec<Rc<Inode>> {
    let mut files = cx.mm().unsaved.files.write(cx);
    files.retain(|file| file.upgrade().is_some_and(|inode| !mapped(&inode).unsaved.read(cx).is_empty()));
    files.iter().filter_map(Weak::upgrade).collect()
}

pub(super) fn has_unsaved(cx: &Context) -> bool {
    !unsaved_files(cx).is_empty()
}

impl AddressSpace {
    /// For `page`, the first of `pages`, which doesn't take stores. After `Ok` the caller looks at the table again.
    pub(super) fn prepare_store(&self, page: Area, pages: &Range<u64>, cx: &mut Context) -> Result<()> {
        let inode = page.inode().ok_or(Errno::ENODEV)?;
        let _content = inode.hold_content(cx);
        // Each page that is opened costs a copy of it the next time that it is run.
        let mut window = if mapped(inode).is_run_shared.get() { pages.clone() } else { self.window(&page, pages, cx) };
        let Some(area) = self.still(&page, &window, cx) else { return Ok(()) };
        self.recency.note(&area.range, cx);
        if !inode.filesystem().is_in_memory() {
            // Only saved pages can be dropped, so those that aren't must leave room.
            if unsaved_files(cx).iter().map(|it| mapped(it).unsaved.read(cx).len()).sum::<usize>()
                > limit(cx) / 8 / PAGE_SIZE
            {
                save_all(cx);
            }
            evict::make_room(area.len(), cx);
            if reserve(inode, area.offsets(), cx).is_err() {
                reserve(inode, page.offsets(), cx)?;
                window = page.range.clone();
            }
        }
        inode.mark_modified(cx);
        if let Some(area) = self.still(&page, &window, cx) {
            self.open(inode, &area, self.last_store.is_repeated(cx), cx)?;
            vcpu::wait_for_pending(cx);
        }
        Ok(())
    }

    /// The same without blocking. The file's times are set when the call ends.
    pub(super) fn allow_store_in_copy(&self, page: &Area, pages: &Range<u64>, cx: &Context) -> Result<()> {
        let inode = page.inode().ok_or(Errno::ENODEV)?;
        self.note_store(inode, cx);
        let area = self.part_at(page.range.start, pages, cx);
        self.recency.note(&area.range, cx);
        self.open(inode, &area, false, cx)
    }

    /// The area is one of the [recent](super::evict::Recency) ones, so it stays while memory is taken.
    fn open(&self, inode: &Rc<Inode>, area: &Area, keeps_own_copies: bool, cx: &Context) -> Result<()> {
        let (Content::Pages { pages, .. }, offsets) = (&area.content, area.offsets()) else { return Ok(()) };
        if !inode.filesystem().is_in_memory() {
            let (unsaved, indices) = (&cx.mm().unsaved, offsets.start / PAGE..offsets.end / PAGE);
            inode.filesystem().expect_stores(inode.ino, indices.clone(), cx)?;
            sched::usage::count_written(area.len(), cx);
            unsaved.openings.update(|count| count + 1);
            let opened = pages.iter().map(|page| (page.clone(), unsaved.openings.get()));
            mapped(inode).unsaved.write(cx).extend(indices.zip(opened));
            if !unsaved.files.read(cx).iter().any(|file| file.as_ptr() == Rc::as_ptr(inode)) {
                unsaved.files.write(cx).push(Rc::downgrade(inode));
            }
            if !unsaved.has_saver.get() {
                unsaved.has_saver.set(sched::spawn(cx, keep_saving).is_ok());
            }
        }
        mapped(inode).may_take_stores.set(true);
        // A shared mapping can read the file's own page in its copy's place.
        drop_copies(inode, &offsets, cx, |holder, copy| {
            !(keeps_own_copies && holder.is_this(cx) && copy.sharing == Sharing::Private)
        });
        self.change_without_rewriting(area, area.with(Content::Pages { pages: pages.clone(), takes_stores: true }), cx)
    }

    /// `msync`.
    pub fn sync(&self, range: &Range<u64>, waits: bool, cx: &mut Context) -> Result<()> {
        let areas: Vec<Area> = self.parts(range).filter(|area| area.sharing == Sharing::Shared).collect();
        for (inode, offsets) in by_file(&areas) {
            // Without `MS_SYNC`, Linux does nothing. But the host sees a folder's pages only once they are sent.
            if waits || inode.filesystem().as_folder().is_some() {
                save(inode, &offsets, cx)?;
            }
            if waits {
                inode.filesystem().sync(Some(inode.ino), true, cx)?;
            }
        }
        self.ensure_mapped(range, cx)
    }

    /// `MADV_REMOVE`.
    pub fn punch_hole(&self, range: &Range<u64>, cx: &mut Context) -> Result<()> {
        for area in self.parts(range) {
            match (area.file.as_ref().and_then(|(file, _)| file.file.handle()), &area.content) {
                (None, Content::Pages { pages, .. }) => pages.iter().for_each(|page| page.zero(0..PAGE_SIZE)),
                (None, _) => return Err(Errno::EINVAL),
                _ if area.sharing != Sharing::Shared => return Err(Errno::EACCES),
                (Some(handle), _) => {
                    handle.entry.allocate(area.offsets().start, area.len(), Allocation::PunchHole, true, cx)?
                }
            }
        }
        self.ensure_mapped(range, cx)
    }
}

/// So that a full disk stops the store, and doesn't lose it later. Not every file system of the host's can reserve.
fn reserve(inode: &Inode, offsets: Range<u64>, cx: &mut Context) -> Result<()> {
    match inode.filesystem().allocate(inode.ino, offsets.start, offsets.end - offsets.start, Allocation::Reserve, cx) {
        Err(Errno::EOPNOTSUPP) => Ok(()),
        outcome => outcome,
    }
}

/// The file and the offsets of each mapping that the areas are parts of.
fn by_file(areas: &[Area]) -> impl Iterator<Item = (&Rc<Inode>, Range<u64>)> {
    let mappings = areas.chunk_by(Area::is_one_with).filter(|parts| parts[0].sharing == Sharing::Shared);
    mappings.filter_map(|parts| Some((parts[0].inode()?, hull(&parts[0].offsets(), &parts[parts.len() - 1].offsets()))))
}

/// Closes these pages to stores, in every process.
pub(super) fn stop(inode: &Inode, offsets: &Range<u64>, cx: &mut Context) {
    if !mapped(inode).may_take_stores.replace(false) {
        return;
    }
    for holder in holders(cx) {
        for area in holder.areas_of(inode, cx, Area::takes_stores) {
            let range = area.addresses_of(offsets);
            mapped(inode).may_take_stores.update(|others| others || range != area.range);
            if !range.is_empty() {
                let mut part = area.part(&range);
                if let Content::Pages { takes_stores, .. } = &mut part.content {
                    *takes_stores = false;
                }
                holder.restrict(part, cx);
            }
        }
    }
    vcpu::wait_for_pending(cx);
}

/// After a failure the pages stay unsaved, so the next `msync` meets it too.
fn save(inode: &Inode, offsets: &Range<u64>, cx: &mut Context) -> Result<()> {
    let _turn = mapped(inode).saving.lock(cx);
    let openings = cx.mm().unsaved.openings.get();
    stop(inode, offsets, cx);
    // A thread that makes a copy may have closed them, and be waiting still.
    vcpu::wait_for_pending(cx);
    let indices: Vec<u64> = mapped(inode)
        .unsaved
        .read(cx)
        .range(offsets.start / PAGE..offsets.end / PAGE)
        .map(|(index, _)| *index)
        .collect();
    for run in indices.chunk_by(|index, next| index + 1 == *next) {
        inode.filesystem().mark_written(inode.ino, run[0]..run[0] + run.len() as u64, cx)?;
    }
    mapped(inode).forget_unsaved(offsets, cx, |opened| opened <= openings);
    Ok(())
}

pub fn save_all(cx: &mut Context) {
    unsaved_files(cx).iter().for_each(|inode| _ = save(inode, &WHOLE_FILE, cx));
}

fn keep_saving(cx: &mut Context) {
    while has_unsaved(cx) {
        sched::sleep_uninterruptibly(time::after(SAVE_AFTER, cx), cx);
        save_all(cx);
    }
    cx.mm().unsaved.has_saver.set(false);
}

/// For areas that have left the table.
pub(super) fn write_back_removed(areas: Vec<Area>, cx: &mut Context) {
    for (inode, offsets) in by_file(&areas) {
        if !mapped(inode).unsaved.read(cx).is_empty()
            && let Err(error) = save(inode, &offsets, cx)
        {
            log!(
                cx,
                "what was stored through a mapping of a file in {} can't be saved: {error:?}",
                inode.superblock.source
            );
            cx.sched().drivers.has_lost_data.set(true);
        }
    }
}
