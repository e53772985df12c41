//! Threads that a tracer has stopped to look at, as LeakSanitizer does before it searches their registers and stacks.
//!
//! The tracer runs in the same memory, and so in turn with them. A thread stays stopped for as long as it is traced.

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::Cell;

use super::{Context, Process, Thread, ThreadState};
use crate::sched::{self, Lock};
use crate::{Errno, Result};

/// A thread's part.
#[derive(Default)]
pub struct Tracing {
    /// The id of its tracer's process, or 0.
    tracer: Cell<i32>,
    is_reported: Cell<bool>,
}

/// A process's part.
#[derive(Default)]
pub struct Tracees(Lock<Vec<Rc<Thread>>>);

impl ThreadState {
    #[inline]
    pub fn tracer(&self) -> Option<i32> {
        Some(self.tracing.tracer.get()).filter(|&id| id != 0 && !self.signals.is_ending())
    }
}

impl Process {
    pub fn attach(&self, thread: Rc<Thread>, cx: &Context) -> Result<()> {
        if thread.process.id == self.id || thread.tracing.tracer.get() != 0 {
            return Err(Errno::EPERM);
        }
        thread.tracing.tracer.set(self.id);
        thread.tracing.is_reported.set(false);
        thread.signals.ask_for_attention();
        self.tracees.0.write(cx).push(thread);
        Ok(())
    }

    pub fn tracee(&self, id: i32, cx: &Context) -> Result<Rc<Thread>> {
        let tracees = self.tracees.0.read(cx);
        tracees.iter().find(|it| it.id.get() == id && it.tracer().is_some()).cloned().ok_or(Errno::ESRCH)
    }

    /// A tracee whose stop has yet to be waited for.
    pub fn newly_stopped(&self, wanted: impl Fn(&Thread) -> bool, is_taken: bool, cx: &Context) -> Option<Rc<Thread>> {
        let found = self.tracees.0.read(cx).iter().find(|it| !it.tracing.is_reported.get() && wanted(it)).cloned();
        found.inspect(|thread| thread.tracing.is_reported.set(is_taken))
    }

    pub fn detach(&self, chosen: impl Fn(&Thread) -> bool, cx: &Context) {
        for thread in self.tracees.0.write(cx).extract_if(.., |thread| chosen(thread)) {
            thread.tracing.tracer.set(0);
            sched::wake(&*thread, cx);
        }
    }
}
