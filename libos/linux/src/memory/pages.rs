//! Pages of the shared memory: what files in memory, page caches and shared mappings are made of.

use alloc::vec::Vec;
use core::cell::RefCell;
use core::num::NonZeroU32;

use super::{PAGE_SIZE, charge, refund};
use crate::user::{Sink, Source};
use crate::{Errno, Result, kernel};

#[derive(Default)]
pub struct Pool(RefCell<Frames>);

#[derive(Default)]
struct Frames {
    /// For each frame that has ever been used.
    references: Vec<u32>,
    /// A bit for each of those that is free again. The lowest goes first, so that runs of pages tend to be adjacent.
    free: Vec<u64>,
    /// The words of `free` before this are zero.
    first_free: usize,
}

impl Frames {
    fn reuse(&mut self) -> Option<usize> {
        self.first_free += self.free[self.first_free..].iter().take_while(|&&word| word == 0).count();
        let word = self.free.get_mut(self.first_free)?;
        let frame = self.first_free * 64 + word.trailing_zeros() as usize;
        *word &= *word - 1;
        self.references[frame] = 1;
        Some(frame)
    }

    fn extend(&mut self) -> Option<usize> {
        let offsets = &kernel().machine.page_offsets;
        let frame = self.references.len();
        (frame < (offsets.end - offsets.start) as usize / PAGE_SIZE).then(|| {
            self.references.push(1);
            self.free.resize(frame / 64 + 1, 0);
            frame
        })
    }
}

/// A counted reference to a page, like an `Rc`. The program may have the page mapped, so it is only copied to and from.
#[derive(Debug, PartialEq, Eq)]
pub struct Page(NonZeroU32);

impl Page {
    /// A page of zeroes, or `ENOMEM` at the limit.
    pub fn new() -> Result<Self> {
        charge(PAGE_SIZE)?;
        let mut frames = kernel().memory.pages.0.borrow_mut();
        let reused = frames.reuse();
        let Some(frame) = reused.or_else(|| frames.extend()) else {
            refund(PAGE_SIZE);
            return Err(Errno::ENOMEM);
        };
        let page = Self(NonZeroU32::MIN.saturating_add(frame as u32));
        if reused.is_some() {
            page.zero(0..PAGE_SIZE);
        }
        Ok(page)
    }

    fn frame(&self) -> usize {
        self.0.get() as usize - 1
    }

    /// Where it lies in the shared memory.
    pub fn offset(&self) -> u64 {
        kernel().machine.page_offsets.start + (self.frame() * PAGE_SIZE) as u64
    }

    pub fn as_ptr(&self) -> *mut [u8; PAGE_SIZE] {
        (kernel().machine.shared_base + self.offset()) as _
    }

    /// Whether there is another reference to it, such as a mapping's.
    pub fn is_shared(&self) -> bool {
        kernel().memory.pages.0.borrow().references[self.frame()] > 1
    }

    /// Copies as much of `range` as the sink takes.
    pub fn read(&self, range: core::ops::Range<usize>, to: &mut Sink) -> Result<usize> {
        // SAFETY: the page is ours, and nothing else runs during the copy.
        to.write(unsafe { &(&*self.as_ptr())[range] })
    }

    /// Fills as much of `range` as the source has.
    pub fn write(&self, range: core::ops::Range<usize>, from: &mut Source) -> Result<usize> {
        // SAFETY: as above.
        from.read(unsafe { &mut (&mut *self.as_ptr())[range] })
    }

    pub fn zero(&self, range: core::ops::Range<usize>) {
        // SAFETY: as above.
        unsafe { (&mut *self.as_ptr())[range].fill(0) }
    }
}

impl Clone for Page {
    fn clone(&self) -> Self {
        kernel().memory.pages.0.borrow_mut().references[self.frame()] += 1;
        Self(self.0)
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        let (mut frames, frame) = (kernel().memory.pages.0.borrow_mut(), self.frame());
        frames.references[frame] -= 1;
        if frames.references[frame] == 0 {
            frames.free[frame / 64] |= 1 << (frame % 64);
            frames.first_free = frames.first_free.min(frame / 64);
            refund(PAGE_SIZE);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_comes_back_as_zeroes_after_its_last_reference() {
        crate::memory::set_limit(PAGE_SIZE);
        let page = Page::new().unwrap();
        page.write(0..4, &mut Source::slice(b"used")).unwrap();
        let other = page.clone();
        drop(page);
        assert_eq!(Page::new(), Err(Errno::ENOMEM));
        drop(other);
        let mut bytes = [1; 4];
        Page::new().unwrap().read(0..4, &mut Sink::slice(&mut bytes)).unwrap();
        assert_eq!(bytes, [0; 4]);
    }
}
