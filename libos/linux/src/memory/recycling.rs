//! A queue that calls in the shared mode can add to and take from, though they can neither allocate nor free.

use alloc::collections::VecDeque;

use crate::sched::parallel::CacheLine;

/// What such a call takes from the front becomes a spare, which another can fill and add at the back.
#[derive(Clone)]
pub struct Recycling<T> {
    /// The spares come last.
    all: VecDeque<CacheLine<T>>,
    length: usize,
}

impl<T> Default for Recycling<T> {
    fn default() -> Self {
        Self { all: VecDeque::new(), length: 0 }
    }
}

impl<T> Recycling<T> {
    pub fn len(&self) -> usize {
        self.length
    }

    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    pub fn get(&self, index: usize) -> Option<&T> {
        self.all.get(index).filter(|_| index < self.length).map(|it| &it.0)
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.all.iter().take(self.length).map(|it| &it.0)
    }

    pub fn front_mut(&mut self) -> Option<&mut T> {
        self.all.front_mut().filter(|_| self.length > 0).map(|it| &mut it.0)
    }

    pub fn back_mut(&mut self) -> Option<&mut T> {
        self.all.get_mut(self.length.checked_sub(1)?).map(|it| &mut it.0)
    }

    /// The next three do this too, so a queue never holds more than it once had to.
    #[inline]
    pub fn drop_spares(&mut self) {
        if self.all.len() > self.length {
            self.all.truncate(self.length);
        }
    }

    pub fn push_back(&mut self, value: T) {
        self.drop_spares();
        self.all.push_back(CacheLine(value));
        self.length += 1;
    }

    pub fn push_front(&mut self, value: T) {
        self.drop_spares();
        self.all.push_front(CacheLine(value));
        self.length += 1;
    }

    pub fn pop_front(&mut self) -> Option<T> {
        self.drop_spares();
        self.all.pop_front().inspect(|_| self.length -= 1).map(|it| it.0)
    }

    /// Makes a spare of the first.
    pub fn retire(&mut self) {
        self.length -= 1;
        self.all.rotate_left(1);
    }

    /// In the order in which [`Self::revive`] takes them.
    pub fn spares(&mut self) -> impl ExactSizeIterator<Item = &mut T> {
        self.all.range_mut(self.length..).map(|it| &mut it.0)
    }

    /// Adds that many spares at the back.
    pub fn revive(&mut self, count: usize) {
        assert!(self.length + count <= self.all.len());
        self.length += count;
    }
}
