//! When the host gets back the memory that we have freed: pages, parts of our heap, and threads' stacks.
//!
//! Such memory is idle. It is kept for a while, since it is often used again, but never at the cost of the limit.

use alloc::rc::Rc;
use core::cell::Cell;

use super::{Context, STACK_COST, limit, used};
use crate::platform::Handles;
use crate::sched::driver::{self, Driver, Interest};
use crate::sched::time::{self, Deadline, Nanos, SECOND};
use crate::sched::{self, Layer};

/// More idle memory than this is kept only for so long.
const KEPT: usize = 16 << 20;
const KEPT_FOR: Nanos = 2 * SECOND;

fn idle(cx: &Context) -> usize {
    cx.memory().pages.idle(cx) + cx.platform().heap_idle() + cx.sched().stacks.idle(cx) * STACK_COST
}

/// Only a guest that may fork has the init process that does it.
fn trim(cx: &Context) {
    let Ok(host) = cx.platform().forking() else { return };
    cx.memory().pages.trim(cx, |offsets| host.trim_shared(offsets));
    cx.sched().stacks.trim(cx, |tops| host.trim_stacks(tops));
    host.trim_heap();
}

/// Before that many more bytes are taken.
pub(super) fn keep_within_limit(more: usize, cx: &Context) {
    let idle = idle(cx);
    if idle > (limit(cx) / 64).max(1 << 20) && (used(cx) + idle).saturating_add(more) > limit(cx) {
        trim(cx);
    }
}

#[derive(Default)]
struct Trimmer(Cell<Deadline>);

impl Driver for Trimmer {
    fn prepare(&self, cx: &sched::Context) -> Interest {
        let deadline = || self.0.get().or_else(|| time::after(KEPT_FOR, cx));
        self.0.set((idle(Context::from_base(cx)) > KEPT).then(deadline).flatten());
        Interest { handles: 0, deadline: self.0.get() }
    }

    fn service(&self, _: Handles, cx: &sched::Context) {
        self.0.set(None);
        trim(Context::from_base(cx));
    }
}

pub fn start_trimming(cx: &Context) {
    if cx.platform().forking().is_ok() {
        driver::register(Rc::new(Trimmer::default()), cx);
    }
}
