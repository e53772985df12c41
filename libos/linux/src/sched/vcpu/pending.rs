//! Work for another host process, such as a change to its mappings.
//!
//! It is done when one of that process's virtual processors next takes the kernel lock: before it runs the program or
//! copies to it. One that computes takes the lock at its next tick.

use alloc::boxed::Box;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::Cell;

use super::HostProcess;
use crate::sched::time::{self, MILLISECOND};
use crate::sched::{self, Context, Layer, Lock};

type Work = Box<dyn FnOnce(&Context)>;

#[derive(Default)]
pub struct Pending {
    work: Lock<Vec<Work>>,
    is_due: Cell<bool>,
    /// How often it has caught up.
    rounds: Cell<u64>,
}

impl Pending {
    #[inline]
    pub fn catch_up(&self, cx: &Context) {
        if self.is_due.get() {
            self.run(cx);
        }
    }

    #[inline]
    pub fn is_due(&self) -> bool {
        self.is_due.get()
    }

    pub(super) fn rounds(&self) -> u64 {
        self.rounds.get()
    }

    pub fn ask_for_attention(&self) {
        self.is_due.set(true);
    }

    #[cold]
    fn run(&self, cx: &Context) {
        super::end_if_killed(cx);
        self.is_due.set(false);
        self.rounds.update(|rounds| rounds + 1);
        self.work.take().into_iter().for_each(|work| work(cx));
    }
}

impl HostProcess {
    /// At once, if this is the caller's.
    pub fn run<C: Layer>(&self, cx: &C, work: impl FnOnce(&C) + 'static) {
        if self.is_this(cx.base()) {
            return work(cx);
        }
        self.pending.work.write(cx.base()).push(Box::new(|cx| work(C::from_base(cx))));
        self.pending.is_due.set(true);
    }
}

/// Returns when no program can run before the work that has been left so far is done.
pub(crate) fn wait_for_pending(cx: &mut Context) {
    let is_behind = |host: &Rc<HostProcess>| host.pending.is_due.get() && !host.is_this(cx) && !host.is_idle(cx);
    let behind = super::hosts(cx).into_iter().filter(is_behind).map(|host| (host.pending.rounds.get(), host));
    for (rounds, host) in behind.collect::<Vec<_>>() {
        while host.pending.rounds.get() == rounds && !host.vcpus.read(cx).is_empty() {
            sched::sleep_uninterruptibly(time::after(MILLISECOND / 2, cx), cx);
        }
    }
}
