//! Work for another virtual processor, such as a change to the mappings of its host process.
//!
//! It is done when that one next takes the kernel lock: before it runs the program or copies to it. One that computes
//! takes the lock at its next tick.

use alloc::boxed::Box;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::Cell;

use super::Vcpu;
use crate::sched::time::{self, MILLISECOND};
use crate::sched::{self, Context, Layer, Lock};

type Work = Box<dyn FnOnce(&Context)>;

#[derive(Default)]
pub(super) struct Pending {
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

    #[cold]
    fn run(&self, cx: &Context) {
        self.is_due.set(false);
        self.rounds.update(|rounds| rounds + 1);
        self.work.take().into_iter().for_each(|work| work(cx));
    }
}

impl Vcpu {
    /// At once, if this is the caller's.
    pub fn run<C: Layer>(&self, cx: &C, work: impl FnOnce(&C) + 'static) {
        if self.serial == cx.base().vcpu().serial {
            return work(cx);
        }
        self.pending.work.write(cx.base()).push(Box::new(|cx| work(C::from_base(cx))));
        self.pending.is_due.set(true);
    }
}

/// Returns when no program can run before the work that has been left so far is done.
pub(crate) fn wait_for_pending(cx: &mut Context) {
    let is_behind = |vcpu: &Rc<Vcpu>| vcpu.pending.is_due.get() && !vcpu.is_idle.get();
    let behind = super::all(cx).into_iter().filter(is_behind).map(|vcpu| (vcpu.serial, vcpu.pending.rounds.get()));
    for (serial, rounds) in behind.collect::<Vec<_>>() {
        while super::all(cx).iter().any(|vcpu| vcpu.serial == serial && vcpu.pending.rounds.get() == rounds) {
            sched::sleep_uninterruptibly(time::after(MILLISECOND / 2, cx), cx);
        }
    }
}
