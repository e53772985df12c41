//! Socket buffers, made of pages from one pool. An empty buffer holds none.

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use alloc::vec::Vec;

pub const PAGE: usize = 4096;
/// Free pages beyond these go back to the heap.
const SPARE_PAGES: usize = 4096;

type Page = Box<[u8; PAGE]>;

pub struct Pool {
    spare: Vec<Page>,
    used: usize,
    budget: usize,
}

impl Pool {
    pub fn new(budget: usize) -> Self {
        Self { spare: Vec::new(), used: 0, budget }
    }

    pub fn used(&self) -> usize {
        self.used
    }

    /// While it is, what exceeds the [`allowance`](Self::allowance) is dropped, whatever a window had promised.
    pub fn is_spent(&self) -> bool {
        self.used >= self.budget
    }

    /// The most that one buffer should hold now. It is never nothing, so that every connection still moves.
    pub fn allowance(&self) -> usize {
        match self.used {
            used if used < self.budget / 2 => usize::MAX,
            used if used < self.budget => 16 * PAGE,
            used if used - self.budget < self.budget / 2 => 4 * PAGE,
            _ => PAGE,
        }
    }

    /// Counts memory that a socket holds outside pages.
    pub fn charge(&mut self, bytes: usize) {
        self.used += bytes;
    }

    pub fn refund(&mut self, bytes: usize) {
        self.used -= bytes;
    }

    fn take(&mut self) -> Option<Page> {
        let page = self.spare.pop().or_else(|| {
            let mut page = Vec::new();
            page.try_reserve_exact(PAGE).ok()?;
            page.resize(PAGE, 0);
            page.try_into().ok()
        })?;
        self.charge(PAGE);
        Some(page)
    }

    fn give(&mut self, page: Page) {
        self.refund(PAGE);
        if self.spare.len() < SPARE_PAGES.min(self.budget / PAGE / 4) {
            self.spare.push(page);
        }
    }
}

/// A window on a stream of bytes. It may be written out of order; its owner knows which parts are filled.
#[derive(Default)]
pub struct Buffer {
    pages: VecDeque<Option<Page>>,
    /// Where offset 0 lies in the first page.
    head: usize,
}

impl Buffer {
    /// The bytes from `offset` to the end of its page. `None` when memory has run out.
    pub fn space(&mut self, pool: &mut Pool, offset: usize) -> Option<&mut [u8]> {
        let at = self.head + offset;
        if self.pages.len() <= at / PAGE {
            self.pages.resize_with(at / PAGE + 1, || None);
        }
        let slot = &mut self.pages[at / PAGE];
        if slot.is_none() {
            *slot = pool.take();
        }
        Some(&mut slot.as_mut()?[at % PAGE..])
    }

    /// Returns how many bytes found memory.
    pub fn write(&mut self, pool: &mut Pool, offset: usize, bytes: &[u8]) -> usize {
        let mut done = 0;
        while done < bytes.len()
            && let Some(space) = self.space(pool, offset + done)
        {
            let length = space.len().min(bytes.len() - done);
            space[..length].copy_from_slice(&bytes[done..done + length]);
            done += length;
        }
        done
    }

    /// A part that is filled, page by page.
    pub fn pieces(&self, offset: usize, length: usize) -> impl Iterator<Item = &[u8]> {
        let (mut at, end) = (self.head + offset, self.head + offset + length);
        core::iter::from_fn(move || {
            if at == end {
                return None;
            }
            let page = self.pages.get(at / PAGE)?.as_ref()?;
            let piece = &page[at % PAGE..PAGE.min(at % PAGE + end - at)];
            at += piece.len();
            Some(piece)
        })
    }

    pub fn read(&self, offset: usize, mut into: &mut [u8]) {
        for piece in self.pieces(offset, into.len()) {
            let (part, rest) = into.split_at_mut(piece.len());
            part.copy_from_slice(piece);
            into = rest;
        }
    }

    /// Moves the window on.
    pub fn advance(&mut self, pool: &mut Pool, length: usize) {
        self.head += length;
        let passed = self.pages.len().min(self.head / PAGE);
        self.pages.drain(..passed).flatten().for_each(|page| pool.give(page));
        self.head %= PAGE;
    }

    pub fn clear(&mut self, pool: &mut Pool) {
        while let Some(slot) = self.pages.pop_back() {
            if let Some(page) = slot {
                pool.give(page);
            }
        }
        self.pages.shrink_to(32);
        self.head = 0;
    }
}
