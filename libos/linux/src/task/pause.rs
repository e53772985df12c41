//! Keeps all threads from going back to their programs, which see nothing of it but the time that passes.

use core::cell::Cell;

use super::{Context, threads};
use crate::sched;
use crate::sched::time::{self, MILLISECOND, Nanos, SECOND};
use crate::sched::wait::WaitQueue;

/// A thread that runs in another host process notices at its next call or tick.
const LONGEST_WAIT: Nanos = 10 * SECOND;

#[derive(Default)]
pub(super) struct State {
    count: Cell<usize>,
    ended: WaitQueue,
}

/// For a thread of the library OS's own. Returns once the programs' threads all sleep.
pub fn begin(cx: &mut Context) {
    cx.tasks().pauses.count.update(|count| count + 1);
    threads(cx).iter().for_each(|thread| thread.signals.ask_for_attention());
    let deadline = time::monotonic(cx) + LONGEST_WAIT;
    while threads(cx).iter().any(|thread| !thread.sched.is_asleep()) && time::monotonic(cx) < deadline {
        sched::sleep_uninterruptibly(time::after(MILLISECOND, cx), cx);
    }
}

pub fn end(cx: &Context) {
    cx.tasks().pauses.count.update(|count| count - 1);
    cx.tasks().pauses.ended.wake(0, cx);
}

/// Holds the current thread, which is between two calls, for as long as a pause lasts. Returns whether it did.
pub fn hold(cx: &mut Context) -> bool {
    let is_free = |cx: &Context| cx.tasks().pauses.count.get() == 0 || cx.thread().signals.is_ending();
    let is_held = !is_free(cx);
    cx.tasks().pauses.ended.wait_uninterruptibly(cx, is_free);
    is_held
}
