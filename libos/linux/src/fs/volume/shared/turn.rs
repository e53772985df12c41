//! Who may use a volume now, and who is using it.

use core::cell::Cell;

use crate::fs::Context;
use crate::sched::KernelRef;
use crate::sched::wait::WaitQueue;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Here,
    /// It is the guest's turn, but that is about to end, or the cached names are yet to be put right.
    Changing,
    Away,
    /// For good.
    Gone,
}

/// What the turn is held for.
#[derive(Clone, Copy)]
pub enum Scope {
    /// Several steps that depend on each other. It is taken after the mutex that it goes with, and never twice.
    Call,
    /// One method of the file system.
    Step,
}

pub struct Turn {
    state: Cell<State>,
    /// By scope.
    holds: [Cell<usize>; 2],
    waiting: Cell<usize>,
    /// Whether a hold has begun since this was last asked.
    was_used: Cell<bool>,
    changes: WaitQueue,
    kernel: KernelRef,
}

/// The turn doesn't end while this lives.
pub struct Hold<'a>(&'a Turn, Scope);

impl Turn {
    pub fn new(cx: &Context) -> Self {
        let (holds, waiting, was_used, changes) = Default::default();
        Self { state: Cell::new(State::Here), holds, waiting, was_used, changes, kernel: cx.kernel_ref() }
    }

    #[inline]
    pub fn state(&self) -> State {
        self.state.get()
    }

    pub fn set(&self, state: State, cx: &Context) {
        self.state.set(state);
        self.changes.wake(0, cx);
    }

    #[inline]
    fn admits(&self, scope: Scope) -> bool {
        matches!((self.state(), scope), (State::Here | State::Gone, _) | (State::Changing, Scope::Step))
    }

    /// `ask` is called before any wait.
    #[inline]
    pub fn hold(&self, scope: Scope, cx: &mut Context, ask: impl FnOnce(&Context)) -> Hold<'_> {
        if !self.admits(scope) {
            self.waiting.update(|count| count + 1);
            ask(cx);
            self.changes.wait_uninterruptibly(cx, |_| self.admits(scope));
            self.waiting.update(|count| count - 1);
        }
        self.holds[scope as usize].update(|count| count + 1);
        self.was_used.set(true);
        Hold(self, scope)
    }

    /// Whether a step needs no hold if it doesn't block: it would leave no trace.
    #[inline]
    pub fn is_in_use(&self) -> bool {
        self.state() == State::Here && self.was_used.get()
    }

    pub fn is_awaited(&self) -> bool {
        self.waiting.get() != 0
    }

    pub fn is_held(&self) -> bool {
        self.holds.iter().any(|count| count.get() != 0)
    }

    pub fn was_used(&self) -> bool {
        self.was_used.take() || self.is_held()
    }

    /// Returns when nobody has a hold of this scope, or can get one. A turn ends first for calls, and then for steps.
    pub fn end_for(&self, scope: Scope, cx: &mut Context) {
        self.state.set(match scope {
            Scope::Call => State::Changing,
            Scope::Step => State::Away,
        });
        self.changes.wait_uninterruptibly(cx, |_| self.holds[scope as usize].get() == 0);
    }
}

impl Drop for Hold<'_> {
    #[inline]
    fn drop(&mut self) {
        let Self(turn, scope) = *self;
        turn.holds[scope as usize].update(|count| count - 1);
        if turn.state() != State::Here {
            turn.kernel.enter(&turn.changes, |changes, cx: &Context| changes.wake(0, cx));
        }
    }
}
