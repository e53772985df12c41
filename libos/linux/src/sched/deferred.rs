//! Work that may block, passed on by code that can't: a destructor, a driver or a timer.

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use core::cell::Cell;

use super::{Context, Layer, Lock};

type Work = Box<dyn FnOnce(&mut Context)>;

/// A thread's, or the kernel's.
#[derive(Default)]
pub(super) struct Deferred {
    work: Lock<VecDeque<Work>>,
    /// Whether a thread will come to run it.
    is_served: Cell<bool>,
}

impl Deferred {
    fn run(&self, cx: &mut Context) {
        while let Some(work) = self.work.update(VecDeque::pop_front) {
            work(cx);
        }
    }

    fn run_and_close(&self, cx: &mut Context) {
        self.run(cx);
        self.is_served.set(false);
    }
}

/// In a system call, `work` is done before the call returns, as Linux's `task_work` is. Otherwise a kernel thread does
/// it.
pub fn defer<C: Layer>(cx: &C, work: impl FnOnce(&mut C) + 'static) {
    let (cx, work): (_, Work) = (cx.base(), Box::new(|cx| work(C::from_base_mut(cx))));
    let caller = cx.vcpu().current.get().filter(|_| !cx.vcpu().is_driving.get());
    if let Some(thread) = caller.filter(|thread| thread.sched.deferred.is_served.get()) {
        thread.sched.deferred.work.write(cx).push_back(work);
        return thread.task.ask_for_attention();
    }
    let deferred = &cx.sched().deferred;
    deferred.work.write(cx).push_back(work);
    // Without a thread, the work waits for the next attempt, or for the guest's end.
    if !deferred.is_served.get() {
        deferred.is_served.set(super::spawn(cx, |cx| deferred.run_and_close(cx)).is_ok());
    }
}

/// The current thread promises to call [`run_deferred`] whenever it is asked for attention.
pub(crate) fn accept_deferred(cx: &Context) {
    cx.current().sched.deferred.is_served.set(true);
}

/// Does the current thread's work. That may take any mutex, so the caller holds none.
pub(crate) fn run_deferred(cx: &mut Context) {
    cx.current().sched.deferred.run(cx);
}

pub(crate) fn has_deferred(cx: &Context) -> bool {
    !cx.current().sched.deferred.work.read(cx).is_empty()
}

/// For a thread that ends.
pub(crate) fn finish_deferred(cx: &mut Context) {
    cx.current().sched.deferred.run_and_close(cx);
}

/// For the guest's end: also does what no kernel thread has started on.
pub(crate) fn run_all_deferred(cx: &mut Context) {
    run_deferred(cx);
    cx.sched().deferred.run(cx);
}

#[cfg(test)]
mod tests {
    use alloc::rc::Rc;

    use super::*;
    use crate::sched::time::{self, SECOND, Timer};
    use crate::sched::{sleep_uninterruptibly, yield_now};

    #[test]
    fn work_from_a_call_waits_for_that_thread_and_work_from_a_timer_does_not() {
        let cx = crate::testing::start().base_mut();
        let done = Rc::new(Lock::new(Vec::new()));
        let note = |name: &'static str| {
            let done = done.clone();
            move |cx: &mut Context| {
                yield_now(cx);
                done.write(cx).push(name);
            }
        };
        accept_deferred(cx);
        defer(&*cx, note("call"));
        let from_timer = note("timer");
        let timer = Timer::new(move |cx: &Context| defer(cx, from_timer.clone()));
        timer.set(time::after(SECOND, cx), cx);
        sleep_uninterruptibly(time::after(2 * SECOND, cx), cx);
        assert_eq!(done.get(), ["timer"]);
        run_deferred(cx);
        assert_eq!(done.get(), ["timer", "call"]);
    }
}
