//! Children often end before any site is hot in one of them. So they tell their parent of their traps, and it patches
//! those sites for the next.
//!
//! A child can name bytes inside an instruction, and so harm its parent. It is heard only if it has the same rights.

use alloc::collections::BTreeMap;
use alloc::rc::Rc;

use crate::mm::Context;
use crate::sched::Lock;
use crate::security::Credentials;

/// What a thread may do, as far as that decides who hears whom.
#[derive(Clone)]
pub struct Rights {
    pub credentials: Rc<Credentials>,
    pub sandbox: u64,
    pub is_undumpable: bool,
}

struct TrapCounts {
    rights: Rights,
    traps: Lock<BTreeMap<u64, u32>>,
}

#[derive(Default)]
pub struct SharedTrapCounts {
    own: Lock<Option<Rc<TrapCounts>>>,
    parents: Lock<Option<Rc<TrapCounts>>>,
}

impl SharedTrapCounts {
    pub fn for_child(&self) -> Self {
        Self { own: Lock::default(), parents: self.own.clone() }
    }

    /// There is new code, so an address may no longer mean to one what it does to the other.
    pub fn detach(&self) {
        self.own.take();
        self.parents.take();
    }

    pub fn tell_parent(&self, rights: &Rights, site: u64, cx: &Context) {
        if let Some(counts) = self.parents.read(cx).as_ref().filter(|counts| counts.is_for(rights)) {
            let mut traps = counts.traps.write(cx);
            let count = traps.entry(site).or_default();
            *count = count.saturating_add(1);
        }
    }

    /// Before a fork: the traps that children have told of since the last.
    pub fn take(&self, rights: &Rights, cx: &Context) -> BTreeMap<u64, u32> {
        let mut own = self.own.write(cx);
        own.take_if(|counts| !counts.is_for(rights));

        own.get_or_insert_with(|| Rc::new(TrapCounts { rights: rights.clone(), traps: Lock::default() })).traps.take()
    }
}

impl TrapCounts {
    fn is_for(&self, rights: &Rights) -> bool {
        Rc::ptr_eq(&self.rights.credentials, &rights.credentials)
            && self.rights.sandbox == rights.sandbox
            && !rights.is_undumpable
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_child_is_heard_only_while_it_has_its_parents_rights_and_code() {
        let cx = crate::testing::start();
        let rights = Rights { credentials: Rc::default(), sandbox: 0, is_undumpable: false };
        let parent = SharedTrapCounts::default();
        parent.take(&rights, cx);
        let (child, changed) = (parent.for_child(), parent.for_child());
        child.tell_parent(&rights, 1, cx);
        changed.detach();
        changed.tell_parent(&rights, 2, cx);
        child.tell_parent(&Rights { credentials: Rc::default(), ..rights.clone() }, 3, cx);
        assert_eq!(parent.take(&rights, cx), [(1, 1)].into());
    }
}
