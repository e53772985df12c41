//! Children often end before any site is hot in one of them. So they tell their parent of their traps, and it patches
//! those sites for the next.
//!
//! A child can name bytes inside an instruction, and so harm its parent. It is heard only if it has the same rights.

use alloc::collections::BTreeMap;
use alloc::rc::Rc;
use core::cell::RefCell;

use crate::task::{Credentials, Thread};

struct Tally {
    credentials: Rc<Credentials>,
    sandbox: u64,
    traps: RefCell<BTreeMap<u64, u32>>,
}

#[derive(Default)]
pub struct Tallies {
    own: RefCell<Option<Rc<Tally>>>,
    parents: RefCell<Option<Rc<Tally>>>,
}

impl Tallies {
    pub fn for_child(&self) -> Self {
        Self { own: RefCell::default(), parents: self.own.clone() }
    }

    /// There is new code, so an address may no longer mean to one what it does to the other.
    pub fn part_ways(&self) {
        self.own.take();
        self.parents.take();
    }

    pub fn tell_parent(&self, thread: &Thread, site: u64) {
        if let Some(tally) = self.parents.borrow().as_ref().filter(|tally| tally.is_for(thread)) {
            let mut traps = tally.traps.borrow_mut();
            let count = traps.entry(site).or_default();
            *count = count.saturating_add(1);
        }
    }

    /// Before a fork: the traps that children have told of since the last.
    pub fn take(&self, thread: &Thread) -> BTreeMap<u64, u32> {
        let mut own = self.own.borrow_mut();
        own.take_if(|tally| !tally.is_for(thread));
        let (credentials, sandbox) = (thread.credentials.borrow().clone(), thread.process.sandbox.number());
        own.get_or_insert_with(|| Rc::new(Tally { credentials, sandbox, traps: RefCell::default() })).traps.take()
    }
}

impl Tally {
    fn is_for(&self, thread: &Thread) -> bool {
        Rc::ptr_eq(&self.credentials, &thread.credentials.borrow())
            && self.sandbox == thread.process.sandbox.number()
            && !thread.process.settings.is_undumpable.get()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::task;

    #[test]
    fn a_child_is_heard_only_while_it_has_its_parents_rights_and_code() {
        let (thread, parent) = (task::thread(), Tallies::default());
        parent.take(&thread);
        let (child, changed) = (parent.for_child(), parent.for_child());
        child.tell_parent(&thread, 1);
        changed.part_ways();
        changed.tell_parent(&thread, 2);
        let before = thread.credentials.replace(Rc::default());
        child.tell_parent(&thread, 3);
        thread.credentials.replace(before);
        assert_eq!(parent.take(&thread), [(1, 1)].into());
    }
}
