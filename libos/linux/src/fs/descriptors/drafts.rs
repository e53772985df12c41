//! Opening and closing regular files in the kernel lock's shared mode, which can neither allocate nor count references.
//!
//! An open makes a *draft*: an open file that lies in the table's own memory, and that nothing has counted. A close of
//! any other file only marks its slot. Whoever next takes the exclusive mode first [settles](Unsettled) both, so that
//! mode sees neither. Until then nothing that they refer to can change or go. A draft that is closed sooner costs nothing
//! more.

use alloc::boxed::Box;
use alloc::rc::Rc;
use core::cell::Cell;
use core::mem::ManuallyDrop;
use core::ops::Deref;
use core::sync::atomic::Ordering::Relaxed;

use super::{Slot, Table, index};
use crate::fs::Context;
use crate::fs::file::OpenFile;
use crate::fs::parallel::walk::Seen;
use crate::fs::regular::RegularFile;
use crate::fs::tree::Entry;
use crate::memory;
use crate::platform::convert::to_usize;
use crate::sched::parallel::{Guard, Unsettled};
use crate::sched::{self, Latched, Lock, Parallel, vcpu};

/// A descriptor's draft lies in the place of its number modulo this.
const PLACES: usize = 8;
const MOST_CLOSED: usize = 4;
/// A process has no room for drafts until it has opened this many files. No call site is patched sooner anyway.
const HABIT: u8 = 32;
/// How many descriptors an open looks at for a free one.
const LONGEST_SEARCH: usize = 256;
const NONE: i32 = -1;

#[derive(Default)]
pub(super) struct Drafts {
    room: Lock<Option<Box<Room>>>,
    opens: Cell<u8>,
}

/// A copy of a table is made in the exclusive mode, and so has none.
impl Clone for Drafts {
    fn clone(&self) -> Self {
        Self::default()
    }
}

#[derive(Default)]
struct Room {
    /// Held while a descriptor is opened or closed.
    ledger: Latched<Ledger>,
    /// Each is held while its draft is used.
    places: [Latched<Option<Draft>>; PLACES],
}

/// The descriptors that are to be settled.
struct Ledger {
    /// By place.
    opened: [i32; PLACES],
    closed: [i32; MOST_CLOSED],
}

impl Default for Ledger {
    fn default() -> Self {
        Self { opened: [NONE; _], closed: [NONE; _] }
    }
}

struct Draft {
    descriptor: i32,
    close_on_exec: bool,
    open: ManuallyDrop<OpenFile<RegularFile>>,
}

/// What a descriptor refers to. Another call may close the descriptor meanwhile, but the file stays.
pub struct Peeked<'a> {
    open: &'a OpenFile,
    pub close_on_exec: bool,
    _place: Option<Guard<'a, Option<Draft>>>,
}

impl Deref for Peeked<'_> {
    type Target = OpenFile;

    #[inline]
    fn deref(&self) -> &OpenFile {
        self.open
    }
}

impl Table {
    #[inline]
    fn peek_slot<'a>(&'a self, index: usize, cx: &'a Parallel) -> Option<&'a Slot> {
        self.slots.peek(cx).get(index)?.as_ref().filter(|slot| !slot.is_closed.load(Relaxed))
    }

    /// It finds no draft.
    #[inline]
    pub fn peek_settled<'a>(&'a self, descriptor: i32, cx: &'a Parallel) -> Option<&'a OpenFile> {
        Some(&self.peek_slot(index(descriptor), cx)?.file)
    }

    #[inline]
    pub fn peek<'a>(&'a self, descriptor: i32, cx: &'a Parallel) -> Option<Peeked<'a>> {
        match self.peek_slot(index(descriptor), cx) {
            Some(slot) => Some(Peeked { open: &slot.file, close_on_exec: slot.close_on_exec, _place: None }),
            None => self.peek_draft(descriptor, cx),
        }
    }

    #[inline(never)]
    fn peek_draft<'a>(&'a self, descriptor: i32, cx: &'a Parallel) -> Option<Peeked<'a>> {
        let place = self.drafts.room.peek(cx).as_ref()?.places[index(descriptor) % PLACES].latch(cx)?;
        let draft = place.as_ref().filter(|draft| draft.descriptor == descriptor)?;
        // SAFETY: it lies in the place, which stays latched for as long as `Peeked` lends it.
        let open = unsafe { &*core::ptr::from_ref::<OpenFile<RegularFile>>(&draft.open) };
        Some(Peeked { open, close_on_exec: draft.close_on_exec, _place: Some(place) })
    }

    /// Whether an open couldn't fail for lack of a descriptor or of memory.
    pub fn is_sure_to_have_room(&self, limit: u64, cx: &Parallel) -> bool {
        self.slots.peek(cx).len() < to_usize(limit) && self.drafts.room.peek(cx).is_some()
    }

    /// Gives the lowest free descriptor to a file that [`Seen::opens_plainly`] with these flags.
    pub fn open_in_parallel(&self, file: Seen, flags: u32, limit: u64, cx: &Parallel) -> Option<i32> {
        let room = self.drafts.room.peek(cx).as_ref()?;
        let mut ledger = room.ledger.latch(cx)?;
        let lowest = ledger.closed.iter().map(|&it| index(it)).fold(self.first_free.get(), usize::min);
        // Settling can't fail, so it must not have to make the table longer.
        let free = (lowest..self.slots.peek(cx).len().min(to_usize(limit)))
            .take(LONGEST_SEARCH)
            .find(|&it| self.peek_slot(it, cx).is_none() && index(ledger.opened[it % PLACES]) != it)?;
        let descriptor = i32::try_from(free).ok()?;
        let mut place = room.places[free % PLACES].latch(cx).filter(|place| place.is_none())?;
        // SAFETY: only the exclusive mode drops a table.
        unsafe { cx.leave_unsettled(self) };
        // SAFETY: these copies are counted before the exclusive mode does anything else, and aren't dropped until then.
        let entry = unsafe { Entry { mount: core::ptr::read(file.mount), dentry: core::ptr::read(file.dentry) } };
        let close_on_exec = flags & linux_raw_sys::general::O_CLOEXEC != 0;
        *place = Some(Draft { descriptor, close_on_exec, open: ManuallyDrop::new(OpenFile::draft(entry, flags)) });
        ledger.opened[free % PLACES] = descriptor;
        Some(descriptor)
    }

    /// `root` is the caller's.
    pub fn close_in_parallel(&self, descriptor: i32, root: Seen, cx: &Parallel) -> Option<()> {
        let (room, number) = (self.drafts.room.peek(cx).as_ref()?, usize::try_from(descriptor).ok()?);
        let mut ledger = room.ledger.latch(cx)?;
        if ledger.opened[number % PLACES] == descriptor {
            *room.places[number % PLACES].latch(cx)? = None;
            ledger.opened[number % PLACES] = NONE;
        } else {
            let slot = self.peek_slot(number, cx).filter(|slot| slot.file.closes_plainly(root, cx))?;
            *ledger.closed.iter_mut().find(|it| **it == NONE)? = descriptor;
            // SAFETY: only the exclusive mode drops a table.
            unsafe { cx.leave_unsettled(self) };
            slot.is_closed.store(true, Relaxed);
        }
        Some(())
    }

    /// After an ordinary open, for which there was memory.
    #[inline]
    pub fn expect_drafts(&self, cx: &Context) {
        if vcpu::has_others(cx) && self.drafts.opens.replace(self.drafts.opens.get().saturating_add(1)) >= HABIT {
            self.drafts.room.write(cx).get_or_insert_default();
        }
    }
}

impl Unsettled for Table {
    fn settle(&self, cx: &sched::Context) {
        let (cx, mut room) = (Context::of(cx), self.drafts.room.write(cx));
        let Some(Room { ledger, places }) = room.as_deref() else { return };
        let Ledger { opened, closed } = core::mem::take(&mut *ledger.write(cx));
        for number in closed.into_iter().filter(|&it| it != NONE).map(index) {
            let _file = self.slots.write(cx)[number].take();
            self.first_free.update(|first| first.min(number));
        }
        for (place, _) in places.iter().zip(opened).filter(|&(_, it)| it != NONE) {
            let Draft { descriptor, close_on_exec, open } = place.write(cx).take().expect("the ledger has it");
            let open = ManuallyDrop::into_inner(open);
            open.file.count_draft(cx);
            self.slots.write(cx)[index(descriptor)] = Some(Slot::new(Rc::new(open), close_on_exec));
        }
        if opened != [NONE; _] && memory::available(cx) == 0 {
            *room = None;
        }
    }
}
