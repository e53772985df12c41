//! Pages of the shared memory: what files in memory, page caches and shared mappings are made of.

use alloc::vec::Vec;
use core::ops::Range;

use super::{Context, PAGE, PAGE_SIZE, State, charge, refund};
use crate::memory::user::{Sink, Source};
use crate::platform::Machine;
use crate::platform::convert::to_usize;
use crate::sched::{Lock, Parallel};
use crate::{Errno, Result};

pub struct Pool {
    frames: Lock<Frames>,
    /// Where the shared memory is mapped, and the offsets in it that pages are taken from.
    base: u64,
    offsets: Range<u64>,
}

impl Pool {
    pub fn new(machine: &Machine) -> Self {
        Self { frames: Lock::default(), base: machine.shared_base, offsets: machine.page_offsets.clone() }
    }

    /// The bytes of the free pages that hold memory.
    pub(super) fn idle(&self, cx: &Context) -> usize {
        self.frames.read(cx).idle_count * PAGE_SIZE
    }

    /// Hands over the offsets of those, to have their memory taken.
    pub(super) fn trim(&self, cx: &Context, take: impl FnOnce(&mut dyn Iterator<Item = Range<u64>>)) {
        let Frames { idle, idle_count, .. } = &mut *self.frames.write(cx);
        let frames_of = |(index, &word): (u64, &u64)| {
            (0..u64::from(64 - word.leading_zeros()))
                .filter(move |bit| word >> bit & 1 != 0)
                .map(move |bit| index * 64 + bit)
        };
        let mut offsets =
            (0..).zip(idle.iter()).flat_map(frames_of).map(|frame| self.offsets.start + frame * PAGE).peekable();
        take(&mut core::iter::from_fn(|| {
            let mut run = offsets.next().map(|start| start..start + PAGE)?;
            while offsets.next_if_eq(&run.end).is_some() {
                run.end += PAGE;
            }
            Some(run)
        }));
        idle.fill(0);
        *idle_count = 0;
    }
}

#[derive(Default)]
struct Frames {
    /// For each frame that has ever been used.
    references: Vec<u32>,
    /// A bit for each of those that is free again. The lowest goes first, so that runs of pages tend to be adjacent.
    free: Vec<u64>,
    /// The words of `free` before this are zero.
    first_free: usize,
    /// A bit for each free one that hasn't been trimmed since.
    idle: Vec<u64>,
    idle_count: usize,
}

impl Frames {
    fn reuse(&mut self) -> Option<usize> {
        self.first_free += self.free[self.first_free..].iter().take_while(|&&word| word == 0).count();
        let word = self.free.get_mut(self.first_free)?;
        let frame = self.first_free * 64 + word.trailing_zeros() as usize;
        *word &= *word - 1;
        self.references[frame] = 1;
        self.idle_count -= usize::from(self.idle[frame / 64] >> (frame % 64) & 1 != 0);
        self.idle[frame / 64] &= !(1 << (frame % 64));
        Some(frame)
    }

    /// Returns whether that was its last reference.
    fn release(&mut self, frame: usize) -> bool {
        self.references[frame] -= 1;
        if self.references[frame] == 0 {
            self.free[frame / 64] |= 1 << (frame % 64);
            self.idle[frame / 64] |= 1 << (frame % 64);
            self.idle_count += 1;
            self.first_free = self.first_free.min(frame / 64);
        }
        self.references[frame] == 0
    }

    fn extend(&mut self, offsets: &Range<u64>) -> Option<usize> {
        let frame = self.references.len();
        (frame < to_usize(offsets.end - offsets.start) / PAGE_SIZE).then(|| {
            self.references.push(1);
            self.free.resize(frame / 64 + 1, 0);
            self.idle.resize(frame / 64 + 1, 0);
            frame
        })
    }
}

/// A counted reference to a page, like an `Rc`. The program may have the page mapped, so it is only copied to and from.
pub struct Page {
    memory: &'static State,
    frame: usize,
}

impl PartialEq for Page {
    fn eq(&self, other: &Self) -> bool {
        self.frame == other.frame
    }
}

impl Eq for Page {}

impl core::fmt::Debug for Page {
    fn fmt(&self, formatter: &mut core::fmt::Formatter) -> core::fmt::Result {
        write!(formatter, "page {}", self.frame)
    }
}

impl Page {
    /// A page of zeroes, or `ENOMEM` at the limit.
    pub fn new(cx: &Context) -> Result<Self> {
        charge(PAGE_SIZE, cx)?;
        let memory = cx.memory();
        let mut frames = memory.pages.frames.write(cx);
        let reused = frames.reuse();
        let Some(frame) = reused.or_else(|| frames.extend(&memory.pages.offsets)) else {
            refund(PAGE_SIZE, cx);
            return Err(Errno::ENOMEM);
        };
        let page = Self { memory, frame };
        if reused.is_some() {
            page.zero(0..PAGE_SIZE);
        }
        Ok(page)
    }

    /// Where it lies in the shared memory.
    pub fn offset(&self) -> u64 {
        self.memory.pages.offsets.start + (self.frame * PAGE_SIZE) as u64
    }

    pub fn as_ptr(&self) -> *mut [u8; PAGE_SIZE] {
        (self.memory.pages.base + self.offset()) as _
    }

    /// Whether there is another reference to it, such as a mapping's.
    pub fn is_shared(&self) -> bool {
        let frame = self.frame;
        self.memory.pages.frames.inspect(move |frames| frames.references[frame] > 1)
    }

    #[inline]
    pub fn is_shared_in_parallel(&self, cx: &Parallel) -> bool {
        self.memory.pages.frames.peek(cx).references[self.frame] > 1
    }

    /// Copies as much of `range` as the sink takes.
    pub fn read(&self, range: Range<usize>, to: &mut Sink) -> Result<usize> {
        // SAFETY: the page is ours. Another core may store to it meanwhile, but the bytes only go to a copy in assembly.
        to.write(unsafe { &(&*self.as_ptr())[range] })
    }

    /// Fills as much of `range` as the source has.
    pub fn write(&self, range: Range<usize>, from: &mut Source) -> Result<usize> {
        // SAFETY: as above.
        from.read(unsafe { &mut (&mut *self.as_ptr())[range] })
    }

    pub fn zero(&self, range: Range<usize>) {
        // SAFETY: as above.
        unsafe { (&mut *self.as_ptr())[range].fill(0) }
    }
}

impl Clone for Page {
    fn clone(&self) -> Self {
        let Self { memory, frame } = *self;
        memory.pages.frames.update(move |frames| frames.references[frame] += 1);
        Self { memory, frame }
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        let Self { memory, frame } = *self;
        if memory.pages.frames.update(move |frames| frames.release(frame)) {
            memory.refund(PAGE_SIZE);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_comes_back_as_zeroes_after_its_last_reference() {
        let cx = crate::testing::start();
        crate::memory::set_limit(PAGE_SIZE, cx);
        let page = Page::new(cx).unwrap();
        page.write(0..4, &mut Source::slice(b"used")).unwrap();
        let other = page.clone();
        drop(page);
        assert_eq!(Page::new(cx), Err(Errno::ENOMEM));
        drop(other);
        let mut bytes = [1; 4];
        Page::new(cx).unwrap().read(0..4, &mut Sink::slice(&mut bytes)).unwrap();
        assert_eq!(bytes, [0; 4]);
    }

    #[test]
    fn only_free_pages_are_trimmed_and_each_once() {
        let cx = crate::testing::start();
        let mut pages: Vec<Page> = (0..70).map(|_| Page::new(cx).unwrap()).collect();
        pages.drain(60..68).for_each(drop);
        pages.drain(2..5).for_each(drop);
        pages.push(Page::new(cx).unwrap());
        let pool = &cx.memory().pages;
        let at = |frame| pool.offsets.start + frame * PAGE;
        assert_eq!(pool.idle(cx), 10 * PAGE_SIZE);
        pool.trim(cx, |runs| assert_eq!(runs.collect::<Vec<_>>(), [at(3)..at(5), at(60)..at(68)]));
        pages.push(Page::new(cx).unwrap());
        pool.trim(cx, |runs| assert_eq!(runs.count(), 0));
    }
}
