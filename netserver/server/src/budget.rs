//! Shares the worker's descriptors among the guests of a network, so that none can take the last of them.

use std::cell::Cell;
use std::rc::Rc;

/// One guest's part. On a network, it may have as many as are left for everybody.
#[derive(Clone)]
pub struct Budget(Rc<Part>);

struct Part {
    own: Cell<usize>,
    all: Rc<Cell<usize>>,
    limit: usize,
    is_shared: bool,
}

/// Stands for one descriptor.
pub struct Ticket(Budget);

impl Budget {
    pub fn new(limit: usize, is_shared: bool) -> Self {
        Self(Rc::new(Part { own: Cell::new(0), all: Rc::default(), limit, is_shared }))
    }

    /// Another part of the same whole.
    pub fn sibling(&self) -> Self {
        Self(Rc::new(Part { own: Cell::new(0), all: self.0.all.clone(), ..*self.0 }))
    }

    pub fn has_room(&self) -> bool {
        let own = if self.0.is_shared { self.0.own.get() } else { 0 };
        own < self.0.limit.saturating_sub(self.0.all.get())
    }

    pub fn take(&self) -> Option<Ticket> {
        self.has_room().then(|| self.force())
    }

    /// For one that is open already.
    pub fn force(&self) -> Ticket {
        [&self.0.own, &self.0.all].iter().for_each(|count| count.update(|it| it + 1));
        Ticket(self.clone())
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        [&self.0.0.own, &self.0.0.all].iter().for_each(|count| count.update(|it| it - 1));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_greedy_guest_leaves_half_and_gives_all_back() {
        let whole = Budget::new(1000, true);
        let grab = |part: Budget| std::iter::from_fn(|| part.take()).collect::<Vec<_>>();
        let (first, second) = (grab(whole.sibling()), grab(whole.sibling()));
        assert_eq!((first.len(), second.len()), (500, 250));
        drop((first, second));
        assert_eq!(grab(whole.sibling()).len(), 500);
        assert_eq!(grab(Budget::new(1000, false)).len(), 1000);
    }
}
