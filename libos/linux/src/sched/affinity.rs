//! Which of the guest's CPUs a thread may run on.
//!
//! The host decides where a virtual processor runs, so a set of CPUs can only bound how many threads run at once: those
//! of a process that are confined to a set never run on more virtual processors than it has CPUs.

use super::vcpu::Vcpu;
use super::{Context, Thread};

/// As many as the C library's `cpu_set_t` holds.
pub const MOST_CPUS: u32 = 1024;
pub type Mask = [u64; MOST_CPUS as usize / 64];

/// The default is all of the guest's.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Affinity(Option<Mask>);

/// A guest that the host hasn't let fork has one host task.
pub fn cpu_count(cx: &Context) -> u32 {
    if cx.platform().forking().is_ok() { cx.machine().launch.cores.clamp(1, MOST_CPUS) } else { 1 }
}

fn all(cx: &Context) -> Mask {
    let mut left = cpu_count(cx);
    Mask::default().map(|_| {
        let bits = left.min(u64::BITS);
        left -= bits;
        u64::MAX.unbounded_shr(u64::BITS - bits)
    })
}

impl Affinity {
    /// None if the guest has none of these.
    pub fn of(mask: &Mask, cx: &Context) -> Option<Self> {
        let all = all(cx);
        let mask: Mask = core::array::from_fn(|word| mask[word] & all[word]);
        (mask != Mask::default()).then_some(Self((mask != all).then_some(mask)))
    }

    pub fn mask(self, cx: &Context) -> Mask {
        self.0.unwrap_or_else(|| all(cx))
    }

    pub fn cpus(self, cx: &Context) -> impl Iterator<Item = u32> + Clone + use<> {
        let mask = self.mask(cx);
        (0..cpu_count(cx)).filter(move |&cpu| mask[cpu as usize / 64] >> (cpu % 64) & 1 != 0)
    }

    fn lies_within(self, other: &Mask) -> bool {
        self.0.is_some_and(|mask| mask.iter().zip(other).all(|(own, other)| own & !other == 0))
    }
}

/// Whether the other virtual processors of its process leave it one of its CPUs. None stands for one that is idle.
pub(super) fn may_run(thread: &Thread, on: Option<&Vcpu>, cx: &Context) -> bool {
    let Affinity(Some(mask)) = thread.sched.affinity.get() else { return true };
    let competes = |other: &Thread| !core::ptr::addr_eq(other, thread) && other.sched.affinity.get().lies_within(&mask);
    let is_taken = |vcpu: &Vcpu| {
        vcpu.running().is_some_and(|it| competes(&it)) || vcpu.run_queue.read(cx).iter().any(|it| competes(it))
    };
    let (host, serial) = (&on.unwrap_or(cx.vcpu()).host, on.map(|vcpu| vcpu.serial));
    let taken = host.vcpus.read(cx).iter().filter(|vcpu| Some(vcpu.serial) != serial && is_taken(vcpu)).count();
    taken < mask.iter().map(|word| word.count_ones() as usize).sum()
}

/// Where the thread runs, or ran last. No two that run at once in a process, and may run anywhere, have the same.
pub fn cpu_of(thread: &Thread, cx: &Context) -> u32 {
    let turn = thread.sched.vcpu.get().map_or(0, |vcpu| vcpu.host.serial + u64::from(vcpu.number));
    let mut cpus = thread.sched.affinity.get().cpus(cx);
    let index = turn % cpus.clone().count().max(1) as u64;
    cpus.nth(crate::platform::convert::to_usize(index)).unwrap_or(0)
}

pub fn current_cpu(cx: &Context) -> u32 {
    cpu_of(&cx.current(), cx)
}
