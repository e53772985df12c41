//! The guest's side.

use alloc::boxed::Box;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::RefCell;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicU64, compiler_fence};

use crate::{MAGIC, PAGE, ROOT_AT, Record, SLOT_WORDS, SLOTS};

#[derive(Default)]
#[repr(transparent)]
struct Word(AtomicU64);

impl Word {
    fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    /// No other store moves across it. A death falls between two instructions, so only the compiler needs telling.
    fn set(&self, value: u64) {
        compiler_fence(SeqCst);
        self.0.store(value, Relaxed);
        compiler_fence(SeqCst);
    }
}

#[derive(Default)]
#[repr(C)]
struct Header {
    next: Word,
    owner: Word,
    epoch: Word,
    first_page: Word,
}

#[derive(Default)]
#[repr(C)]
struct Slot {
    from: Word,
    until: Word,
    record: [Word; 4],
}

#[repr(C, align(4096))]
struct Page {
    next: Word,
    slots: [Slot; SLOTS],
}

const _: () = assert!(size_of::<Page>() == PAGE && size_of::<Slot>() == 8 * SLOT_WORDS);

/// A set of records. What is added and dropped takes effect all at once, at [`Table::publish`].
#[derive(Clone)]
pub struct Table(Rc<Shared>);

struct Shared {
    /// The address of the memory's first byte.
    base: usize,
    /// It and the pages are never freed, since the list goes on leading to them.
    header: &'static Header,
    /// The word that leads to the newest header, if this one is in the list.
    list: Option<&'static Word>,
    slots: RefCell<Slots>,
}

#[derive(Default)]
struct Slots {
    free: Vec<&'static Slot>,
    /// These count until the next publication, and may refer to the buffers in `kept`.
    ending: Vec<&'static Slot>,
    kept: Vec<Rc<[u8]>>,
}

/// A record's place in its table. Dropping it removes the record.
pub struct Entry {
    table: Table,
    slot: &'static Slot,
}

/// A place for a record that counts only while it is turned on. Several threads can each use one at the same time.
pub struct Switch(&'static Slot);

impl Switch {
    #[inline]
    pub fn turn_on(&self, record: Record) {
        self.0.record.iter().zip(record).for_each(|(word, value)| word.set(value));
        self.0.until.set(u64::MAX);
    }

    #[inline]
    pub fn turn_off(&self) {
        self.0.until.set(0);
    }
}

impl Table {
    /// One that no other process will look for.
    pub fn unlisted() -> Self {
        Self::at(0, None)
    }

    fn at(base: usize, list: Option<&'static Word>) -> Self {
        Self(Rc::new(Shared { base, header: Box::leak(Box::default()), list, slots: RefCell::default() }))
    }

    /// One that [`read`](crate::read) finds by `owner`.
    ///
    /// # Safety
    /// `memory` is the page-aligned start of the memory that holds the heap. Its second and third words have no other use.
    pub unsafe fn listed(memory: *mut u8, owner: u64) -> Self {
        // SAFETY: the caller's promise.
        let [magic, first] = unsafe { &*memory.add(ROOT_AT).cast::<[Word; 2]>() };
        let table = Self::at(memory.expose_provenance(), Some(first));
        let header = table.0.header;
        header.owner.set(owner);
        header.next.set(if magic.get() == MAGIC { first.get() } else { 0 });
        first.set(table.offset_of(header));
        magic.set(MAGIC);
        table
    }

    /// How a record refers to something on the heap.
    pub fn offset_of<T: ?Sized>(&self, place: *const T) -> u64 {
        place.expose_provenance().wrapping_sub(self.0.base) as u64
    }

    fn next_epoch(&self) -> u64 {
        self.0.header.epoch.get() + 1
    }

    fn add_page(&self) -> &'static Page {
        let page: &Page =
            Box::leak(Box::new(Page { next: Word::default(), slots: core::array::from_fn(|_| Slot::default()) }));
        page.next.set(self.0.header.first_page.get());
        self.0.header.first_page.set(self.offset_of(page));
        page
    }

    /// It has a page to itself, and so its cache line.
    pub fn add_switch(&self) -> Switch {
        Switch(&self.add_page().slots[0])
    }

    fn fill(&self, record: Record, from: u64, until: u64) -> &'static Slot {
        let free = &mut self.0.slots.borrow_mut().free;
        let slot = free.pop().unwrap_or_else(|| {
            let page = self.add_page();
            free.extend(&page.slots[1..]);
            &page.slots[0]
        });
        slot.record.iter().zip(record).for_each(|(word, value)| word.set(value));
        slot.from.set(from);
        slot.until.set(until);
        slot
    }

    pub fn add(&self, record: Record) -> Entry {
        Entry { table: self.clone(), slot: self.fill(record, self.next_epoch(), u64::MAX) }
    }

    /// Neither adding nor dropping this one waits for a publication.
    pub fn add_at_once(&self, record: Record) -> Entry {
        Entry { table: self.clone(), slot: self.fill(record, 0, u64::MAX) }
    }

    /// This one counts at once, and only until the next publication.
    pub fn add_meanwhile(&self, record: Record) {
        let slot = self.fill(record, 0, self.next_epoch());
        self.0.slots.borrow_mut().ending.push(slot);
    }

    /// Keeps a buffer alive until the next publication, for a record that counts until then.
    pub fn keep(&self, buffer: Rc<[u8]>) {
        self.0.slots.borrow_mut().kept.push(buffer);
    }

    pub fn publish(&self) {
        self.0.header.epoch.set(self.next_epoch());
        let Slots { free, ending, kept } = &mut *self.0.slots.borrow_mut();
        free.append(ending);
        kept.clear();
    }

    /// While it is hidden, [`read`](crate::read) doesn't find it. No owner has the top bit.
    pub fn set_hidden(&self, is_hidden: bool) {
        let owner = &self.0.header.owner;
        owner.set(owner.get() & (u64::MAX >> 1) | u64::from(is_hidden) << 63);
    }

    /// Ends every record at once. The table is not used again.
    pub fn withdraw(&self) {
        self.0.header.first_page.set(0);
        // A reader follows only so many headers, and a format that meets a full disk may be tried any number of times.
        if let Some(first) = self.0.list.filter(|first| first.get() == self.offset_of(self.0.header)) {
            first.set(self.0.header.next.get());
        }
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let mut slots = self.table.0.slots.borrow_mut();
        if self.slot.from.get() == 0 {
            self.slot.until.set(0);
            slots.free.push(self.slot);
        } else {
            self.slot.until.set(self.table.next_epoch());
            slots.ending.push(self.slot);
        }
    }
}
