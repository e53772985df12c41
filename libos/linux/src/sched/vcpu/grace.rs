//! Waiting until other virtual processors have been in the library OS.
//!
//! The filter has no call that interrupts one. So one that computes comes at its next tick.

use alloc::rc::Rc;
use alloc::vec::Vec;

use super::Vcpu;
use crate::sched::time::{self, MICROSECOND};
use crate::sched::{self, Context};

/// Those that were running the program, each with how often it had taken the lock.
#[derive(Clone, Default)]
pub struct Grace(Vec<(Rc<Vcpu>, u64)>);

impl Grace {
    /// For those of this host process.
    pub fn begin(cx: &Context) -> Self {
        Self::of(&cx.vcpu().host.vcpus.read(cx), cx)
    }

    pub fn of_guest(cx: &Context) -> Self {
        Self::of(&cx.sched().vcpus.all.read(cx), cx)
    }

    fn of(vcpus: &[Rc<Vcpu>], cx: &Context) -> Self {
        let running = vcpus.iter().filter(|vcpu| vcpu.serial != cx.vcpu().serial && !vcpu.is_idle.get());
        Self(running.map(|vcpu| (vcpu.clone(), vcpu.entries.get())).collect())
    }

    pub fn is_over(&self, _: &Context) -> bool {
        self.0.iter().all(|(vcpu, entries)| vcpu.entries.get() != *entries || vcpu.is_dead.get())
    }

    pub fn wait(&self, cx: &mut Context) {
        while !self.is_over(cx) {
            sched::sleep_uninterruptibly(time::after(100 * MICROSECOND, cx), cx);
        }
    }
}
