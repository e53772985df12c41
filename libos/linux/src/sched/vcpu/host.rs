//! A host process: the memory of one process of the guest, and the virtual processors that run in it.

use alloc::rc::{Rc, Weak};
use alloc::vec::Vec;
use core::any::Any;
use core::cell::Cell;

use super::{Vcpu, cores, forking, kernel_lock, pending, sleep};
use crate::sched::{self, Context, Lock, Thread};

#[derive(Default)]
pub struct HostProcess {
    /// That of its first virtual processor.
    pub serial: u64,
    /// The process whose memory it holds.
    pub owner: Lock<Option<Weak<dyn Any>>>,
    pub threads: Lock<Vec<Rc<Thread>>>,
    /// The first stays to the end. One that has ended stays until the host has said so.
    pub(in crate::sched) vcpus: Lock<Vec<Rc<Vcpu>>>,
    pub(super) has_several: Cell<bool>,
    /// One of them has been killed, and the others follow it when they next take the lock.
    pub(super) is_killed: Cell<bool>,
    pub(super) pending: pending::Pending,
    pub(in crate::sched) crowding: sched::crowding::Crowding,
}

impl HostProcess {
    /// Whether other threads may run the program in this memory while one is in the library OS.
    #[inline]
    pub fn has_several(&self) -> bool {
        self.has_several.get()
    }

    pub fn is_this(&self, cx: &Context) -> bool {
        core::ptr::eq(self, &*cx.vcpu().host)
    }

    /// None of its virtual processors runs the program before it has taken the lock.
    pub fn is_idle(&self, cx: &Context) -> bool {
        self.vcpus.read(cx).iter().all(|vcpu| vcpu.is_idle.get())
    }

    /// For the caller's. While its process ends, a later one may have taken over threads of a killed process.
    pub(in crate::sched) fn first_vcpu(&self, cx: &Context) -> Rc<Vcpu> {
        self.vcpus.read(cx).iter().find(|vcpu| !vcpu.is_retired.get()).expect("the caller runs").clone()
    }

    /// So that it catches up soon, though it sleeps.
    pub fn alert(&self, cx: &Context) {
        self.vcpus.read(cx).first().inspect(|vcpu| sleep::alert(vcpu, cx));
    }

    pub(super) fn alert_all(&self, cx: &Context) {
        self.vcpus.read(cx).iter().for_each(|vcpu| sleep::alert(vcpu, cx));
    }
}

/// The first is the first process's.
pub(crate) fn hosts(cx: &Context) -> Vec<Rc<HostProcess>> {
    let all = cx.sched().vcpus.all.read(cx);
    all.iter().filter(|vcpu| vcpu.is_first_of_its_process()).map(|vcpu| vcpu.host.clone()).collect()
}

pub(super) fn add(vcpu: &Rc<Vcpu>, cx: &Context) {
    let mut siblings = vcpu.host.vcpus.write(cx);
    siblings.push(vcpu.clone());
    vcpu.host.has_several.set(siblings.len() > 1);
    cx.sched().vcpus.all.write(cx).push(vcpu.clone());
}

fn remove(vcpu: &Vcpu, cx: &Context) {
    let (host, serial) = (vcpu.host.clone(), vcpu.serial);
    vcpu.current.replace(None);
    vcpu.run_queue.take();
    cx.sched().vcpus.all.write(cx).retain(|other| other.serial != serial);
    let mut siblings = host.vcpus.write(cx);
    siblings.retain(|other| other.serial != serial);
    host.has_several.set(siblings.len() > 1);
}

/// Ends this virtual processor, on its private stack, once its process's last thread has gone.
pub(crate) fn leave(cx: &Context) -> ! {
    let host = &cx.vcpu().host;
    if host.has_several() {
        host.alert_all(cx);
        cores::retire(cx);
    }
    let this = super::this_counted(cx);
    remove(&this, cx);
    sleep::hand_over_devices(cx);
    drop(this);
    kernel_lock::release(cx);
    forking(cx).leave()
}

/// Takes note of the virtual processors that have ended. One that was killed from outside takes its process with it.
pub(crate) fn reap_killed(cx: &Context) {
    // A unit test may only pretend to have others.
    if cfg!(test) && cx.platform().forking().is_err() {
        return;
    }
    let all = &cx.sched().vcpus.all;
    while let Some(slot) = kernel_lock::next_death(cx) {
        let Some(dead) = all.read(cx).iter().find(|it| it.slot() == slot && !it.is_dead.get()).cloned() else {
            continue;
        };
        let host = &dead.host;
        dead.is_dead.set(true);
        sleep::mark_awake(&dead, cx);
        if dead.is_retired.get() && !host.is_killed.get() {
            remove(&dead, cx);
            continue;
        }
        host.is_killed.set(true);
        host.pending.ask_for_attention();
        host.alert_all(cx);
        // The program can make one pass for another, so none is forgotten while any still runs.
        if host.vcpus.read(cx).iter().all(|vcpu| vcpu.is_dead.get()) {
            take_over(host, cx);
        }
    }
    if all.read(cx).len() == 1 {
        kernel_lock::keep(cx);
    }
}

/// Takes over the threads of a host process that is gone, to end them.
fn take_over(host: &HostProcess, cx: &Context) {
    // Between calls, a thread's stack holds nothing that it must let go of.
    let between_calls = |vcpu: &Rc<Vcpu>| vcpu.running().filter(|_| !vcpu.is_on_errand.get());
    let in_program: Vec<_> = host.vcpus.read(cx).iter().filter_map(between_calls).collect();
    host.vcpus.get().iter().for_each(|vcpu| remove(vcpu, cx));
    for thread in host.threads.take() {
        sched::adopt(&thread, in_program.iter().any(|it| Rc::ptr_eq(it, &thread)), cx);
        thread.note_killed(cx);
    }
}

/// Follows a killed sibling. This one is where it could have been killed itself: it has just taken the lock, or is idle.
pub(crate) fn end_if_killed(cx: &Context) {
    /// As a shell reports `SIGKILL`.
    const KILLED: u8 = 137;
    if cx.vcpu().host.is_killed.get() {
        kernel_lock::release(cx);
        cx.platform().exit(KILLED)
    }
}
