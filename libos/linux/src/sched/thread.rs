//! A thread, as far as the scheduler knows it.

use alloc::boxed::Box;
use alloc::rc::{Rc, Weak};
use core::cell::Cell;
use core::ops::Deref;

use super::affinity::Affinity;
use super::deferred::Deferred;
use super::priority::Deficit;
use super::time::{Deadline, Timer};
use super::usage::Account;
use super::vcpu::Vcpu;
use super::wait::{Events, Watcher};
use super::{Context, Lock, Priority, Stack, balance};
use crate::platform::arch::{Frame, SavedState};

/// It dereferences to `task`, which is the task layer's part.
pub struct Thread<T: ?Sized = dyn Task> {
    pub frame: Frame,
    pub sched: Scheduling,
    pub task: T,
}

/// What the scheduler asks of the task layer about a thread.
pub trait Task {
    /// Whether a signal waits that would interrupt a call.
    fn is_interrupted(&self) -> bool;

    /// Whether it has been told to end.
    fn is_ending(&self) -> bool;

    /// Holds it, in its call, while its process is stopped. Returns whether it did. It is the current thread.
    fn wait_while_stopped(&self, cx: &mut Context) -> bool;

    /// Keeps it from going straight back to the program.
    fn ask_for_attention(&self);

    fn process_account(&self) -> &Account;

    /// Whether any host process holds its memory.
    fn has_memory(&self) -> bool;

    /// Its host process has been killed from outside.
    fn note_killed(&self, cx: &Context);

    /// Lets go of what it holds, after such a kill found it in the program. It is the current thread.
    fn finish(&self, cx: &mut Context);
}

pub(super) type Start = Box<dyn FnOnce(&mut Context)>;

/// The scheduler's part of a thread.
pub struct Scheduling {
    pub(super) asleep: Cell<bool>,
    /// Where it runs, is queued, or ran last. None before it starts, and after it has ended.
    pub(super) vcpu: Lock<Option<Rc<Vcpu>>>,
    pub(super) stack: Cell<Stack>,
    pub(super) stack_pointer: Cell<u64>,
    /// What it does on an empty stack, if it has yet to.
    pub(super) start: Lock<Option<Start>>,
    /// Only the program's threads have it.
    pub saved: Lock<Option<Box<SavedState>>>,
    pub priority: Cell<Priority>,
    pub affinity: Cell<Affinity>,
    pub(super) balance: balance::OfThread,
    /// That of the last sleep that was interrupted.
    pub missed_deadline: Cell<Deadline>,
    pub(super) deficit: Deficit,
    pub(super) account: Account,
    pub(super) place_in_meter: Cell<usize>,
    pub(super) alarm: Timer,
    pub(super) deferred: Deferred,
    pub(super) held: super::order::Held,
    pub(super) this: Weak<Thread>,
    pub(super) watcher: Weak<dyn Watcher>,
}

impl<T: Task + 'static> Thread<T> {
    pub(crate) fn with_task(task: T) -> Rc<Self> {
        Rc::new_cyclic(|this: &Weak<Self>| {
            let thread = this.clone();
            let sched = Scheduling {
                asleep: Cell::new(false),
                vcpu: Lock::new(None),
                stack: Cell::default(),
                stack_pointer: Cell::new(0),
                start: Lock::new(None),
                saved: Lock::new(None),
                priority: Cell::default(),
                affinity: Cell::default(),
                balance: Default::default(),
                missed_deadline: Cell::new(None),
                deficit: Deficit::default(),
                account: Account::default(),
                place_in_meter: Cell::new(0),
                alarm: Timer::new(move |cx| thread.upgrade().iter().for_each(|thread| super::wake(&**thread, cx))),
                deferred: Deferred::default(),
                held: Default::default(),
                this: this.clone(),
                watcher: this.clone(),
            };
            Self { frame: Frame::default(), sched, task }
        })
    }
}

impl<T: ?Sized> Deref for Thread<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.task
    }
}

impl<T: Task + 'static> Watcher for Thread<T> {
    fn notify(&self, _: Events, cx: &Context) {
        super::wake(self, cx);
    }
}

impl Scheduling {
    pub(crate) fn vcpu(&self) -> Rc<Vcpu> {
        self.vcpu.get().expect("the thread has started, and not ended")
    }

    pub(crate) fn is_here(&self, cx: &Context) -> bool {
        self.vcpu.read(cx).as_deref().is_some_and(|vcpu| core::ptr::eq(vcpu, cx.vcpu()))
    }

    pub(crate) fn is_in_this_host_process(&self, cx: &Context) -> bool {
        self.vcpu.read(cx).as_deref().is_some_and(|vcpu| vcpu.host.is_this(cx))
    }

    pub fn is_asleep(&self) -> bool {
        self.asleep.get()
    }

    /// Whether another virtual processor may be running the program on this thread right now.
    pub(crate) fn runs_elsewhere(&self, cx: &Context) -> bool {
        let runs = |vcpu: &Vcpu| vcpu.running().is_some_and(|it| core::ptr::eq(&it.sched, self));
        !self.is_here(cx) && self.vcpu.read(cx).as_deref().is_some_and(runs)
    }
}
