//! System calls whose memory lies in mapped files.
//!
//! A copy to or from the program can't wait for a file, since its caller has state borrowed. So what the arguments point
//! to, and the start of each buffer, is fetched beforehand and held until the call ends. A call that misses a page even
//! so is made again once that has been fetched: from its start if it failed, and else for the rest of its buffer.

use alloc::collections::BTreeMap;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};
use core::ops::Range;

use linux_raw_sys::general::*;

use super::area::{Area, Content, hull, overlap, whole_pages};
use super::file::largest_window;
use super::footprint::at_any_cost;
use super::space::length_of;
use super::{Access, AddressSpace, PAGE};
use crate::file::Sharing;
use crate::fs::inode::Inode;
use crate::kernel::local;
use crate::{Errno, Result, task};

/// The addresses among which this host process may have pages to fetch. Most have none, and their calls pay nothing.
pub struct Span(Cell<(u64, u64)>);

impl Span {
    pub const fn new() -> Self {
        Self(Cell::new((0, 0)))
    }

    #[inline]
    fn is_empty(&self) -> bool {
        self.0.get().1 == 0
    }

    #[inline]
    fn get(&self) -> Range<u64> {
        self.0.get().0..self.0.get().1
    }

    pub(super) fn extend(&self, range: &Range<u64>) {
        let all = hull(&self.get(), range);
        self.0.set((all.start, all.end));
    }

    pub(super) fn clear(&self) {
        self.0.take();
    }
}

/// What one thread's call has to do with mapped files.
#[derive(Default)]
struct Visit {
    held: Vec<Range<u64>>,
    missed: Option<(u64, Access)>,
    stored_to: Vec<Rc<Inode>>,
    /// How many bytes of its buffer earlier attempts have moved.
    done: usize,
}

#[derive(Default)]
pub struct Visits(RefCell<BTreeMap<usize, Visit>>);

fn visitor() -> usize {
    Rc::as_ptr(&task::thread()).addr()
}

impl Visits {
    fn update(&self, change: impl FnOnce(&mut Visit)) {
        change(self.0.borrow_mut().entry(visitor()).or_default());
    }

    fn take(&self) -> Option<Visit> {
        let mut visits = self.0.borrow_mut();
        if visits.is_empty() { None } else { visits.remove(&visitor()) }
    }

    /// The current thread's.
    pub(super) fn forget(&self) {
        self.take();
    }

    pub(super) fn held(&self) -> Vec<Range<u64>> {
        self.0.borrow().values().flat_map(|visit| visit.held.iter().cloned()).collect()
    }

    pub(super) fn clear(&self) {
        drop(self.0.take());
    }
}

impl AddressSpace {
    pub(super) fn note_miss(&self, address: u64, access: Access) {
        local().fetched_span.extend(&(address..address + 1));
        self.visits.update(|visit| visit.missed = Some((address, access)));
    }

    pub(super) fn note_store(&self, inode: &Rc<Inode>) {
        self.visits.update(|visit| visit.stored_to.push(inode.clone()));
    }

    /// Fetches and holds what the range has of files. Returns how many bytes that is. The copy meets any failure.
    pub(super) fn fetch_for_call(&self, range: &Range<u64>, access: Access) -> u64 {
        let range = overlap(range, &local().fetched_span.get());
        let of_file = |area: &Area| area.file.is_some().then(|| length_of(&overlap(&area.range, &range)));
        let length =
            if range.is_empty() { 0 } else { self.areas.borrow().overlapping(&range).filter_map(of_file).sum() };
        if length != 0 && super::is_here() {
            self.visits.update(|visit| visit.held.push(whole_pages(&range)));
            // A private page becomes the process's own only if the call does store to it.
            let access_for = |area: &Area| if area.sharing == Sharing::Private { Access::Read } else { access };
            _ = self.touch(&range, |area| area.file.as_ref().map(|_| access_for(area)));
        }
        length
    }

    /// Gives a writable shared mapping the file's own pages in place of the image's, since a copy can't ask for them.
    fn leave_image(&self, range: &Range<u64>) {
        for address in whole_pages(range).step_by(PAGE as usize).filter(|_| super::is_here()) {
            if let Some(page) = self.parts(&(address..address + PAGE)).next()
                && page.sharing == Sharing::Shared
                && Access::Write.is_allowed_by(page.rights)
                && matches!(page.content, Content::Root { .. })
                && self.empty(&page).is_ok()
            {
                _ = self.fetch(page.with(Content::Absent), &page.range, Access::Write);
            }
        }
    }
}

/// For a copy that can't be made again: one outside a call, or one that follows the call's effect.
#[inline]
pub fn prepare_copy(address: u64, length: usize, access: Access) {
    if !local().fetched_span.is_empty() {
        task::process().memory.fetch_for_call(&(address..address.saturating_add(length as u64)), access);
    }
}

/// For a new buffer of the program's. `walk` passes over that many bytes, and then names the rest until it is stopped.
#[inline]
pub fn prepare_transfer(access: Access, walk: impl FnOnce(usize, &mut dyn FnMut(Range<u64>) -> Result<()>)) {
    if local().fetched_span.is_empty() {
        return;
    }
    let (space, mut budget) = (&task::process().memory, largest_window());
    let done = space.visits.0.borrow().get(&visitor()).map_or(0, |visit| visit.done);
    walk(done, &mut |range| {
        budget -= space.fetch_for_call(&(range.start..range.end.min(range.start + budget)), access);
        if budget == 0 { Err(Errno::ENOMEM) } else { Ok(()) }
    });
}

/// Makes a system call by `call`.
#[inline]
pub fn serve_call(number: u32, arguments: &[u64; 6], call: impl Fn(&[u64; 6]) -> Result<u64>) -> Result<u64> {
    if !local().fetched_span.is_empty() {
        begin(number, arguments);
    }
    let outcome = call(arguments);
    if local().fetched_span.is_empty() { outcome } else { finish(number, *arguments, outcome, &call) }
}

#[allow(non_upper_case_globals)]
fn begin(number: u32, arguments: &[u64; 6]) {
    let space = &task::process().memory;
    // A copy between calls, such as one for a patch, may have missed a page.
    space.visits.forget();
    // These name memory, and don't use it.
    if !matches!(number, __NR_mmap..=__NR_brk | __NR_mremap..=__NR_madvise | __NR_mlock | __NR_mlock2 | __NR_munlock) {
        for &address in arguments.iter().filter(|it| local().fetched_span.get().contains(it)) {
            space.fetch_for_call(&(address..address + PAGE), Access::Read);
            space.leave_image(&(address..address + PAGE));
        }
    }
}

/// Whether the call moves the bytes of one buffer, and can go on where it stopped. Then, which argument is an offset.
#[allow(non_upper_case_globals)]
fn as_transfer(number: u32) -> Option<Option<usize>> {
    match number {
        __NR_read | __NR_write | __NR_readv | __NR_writev | __NR_getrandom => Some(None),
        __NR_sendto | __NR_recvfrom | __NR_sendmsg | __NR_recvmsg => Some(None),
        __NR_pread64 | __NR_pwrite64 | __NR_preadv | __NR_pwritev | __NR_preadv2 | __NR_pwritev2 => Some(Some(3)),
        _ => None,
    }
}

/// Whether a transfer has more to it than its bytes, and so must stop short: a control message must not be sent twice,
/// and `recvmsg` has overwritten the sizes of the room for one and for a name.
#[allow(non_upper_case_globals)]
fn has_no_sequel(number: u32, arguments: &[u64; 6]) -> bool {
    const NAME: usize = 0;
    const CONTROL: usize = 4;
    const CONTROL_LENGTH: usize = 5;
    let has = |word| crate::user::UserPtr::<u64>::new(arguments[1]).at(word).read() != Ok(0);
    let peeks = |flags: usize| arguments[flags] as u32 & linux_raw_sys::net::MSG_PEEK != 0;
    match number {
        __NR_sendmsg => has(CONTROL_LENGTH),
        __NR_recvmsg => peeks(2) || has(NAME) || has(CONTROL),
        __NR_recvfrom => peeks(3),
        _ => false,
    }
}

fn finish(
    number: u32,
    mut arguments: [u64; 6],
    mut outcome: Result<u64>,
    call: &dyn Fn(&[u64; 6]) -> Result<u64>,
) -> Result<u64> {
    let (space, mut done) = (&task::process().memory, 0);
    while let Some(Visit { mut held, missed, stored_to, .. }) = space.visits.take() {
        stored_to.iter().for_each(|inode| inode.mark_modified());
        let Some((address, access)) = missed else { break };
        match (outcome, as_transfer(number)) {
            (Err(Errno::EFAULT), _) => {}
            (Ok(_), _) if has_no_sequel(number, &arguments) => break,
            (Ok(moved @ 1..), Some(offset)) => {
                if let Some(index) = offset.filter(|index| arguments[*index] != u64::MAX) {
                    arguments[index] += moved;
                }
                (done, outcome) = (done + moved, Ok(0));
                held.clear();
            }
            _ => break,
        }
        let page = super::fault::page_of(address);
        held.push(page.start..page.start + largest_window());
        space.visits.update(|visit| *visit = Visit { held, done: done as usize, ..Visit::default() });
        if at_any_cost(|| space.touch(&page, |_| Some(access))).is_ok() {
            outcome = call(&arguments);
        }
    }
    if done == 0 { outcome } else { Ok(done + outcome.unwrap_or(0)) }
}
