//! Threads that wait for another to carry out their requests, oldest first.
//!
//! Were they only woken to try again, a semaphore that was zero for a moment would go unnoticed, and a message would be
//! lost if its queue was removed right after it was sent.

use alloc::collections::VecDeque;
use alloc::rc::Rc;
use core::cell::Cell;

use super::Context;
use crate::sched::Lock;
use crate::sched::time::Deadline;
use crate::task::Thread;
use crate::{Errno, Result, sched};

struct Waiter<Request, Answer> {
    thread: Rc<Thread>,
    request: Request,
    answer: Cell<Option<Result<Answer>>>,
}

pub struct WaitList<Request, Answer = ()>(Lock<VecDeque<Rc<Waiter<Request, Answer>>>>);

impl<Request, Answer> Default for WaitList<Request, Answer> {
    fn default() -> Self {
        Self(Lock::default())
    }
}

impl<Request, Answer> WaitList<Request, Answer> {
    /// Returns the answer, or fails as [`sched::sleep`] does.
    pub fn wait(&self, request: Request, cx: &mut Context, deadline: impl Fn(&Context) -> Deadline) -> Result<Answer> {
        let waiter = Rc::new(Waiter { thread: cx.thread(), request, answer: Cell::new(None) });
        self.0.write(cx).push_back(waiter.clone());
        loop {
            if let Some(answer) = waiter.answer.take() {
                return answer;
            } else if let Err(error) = sched::sleep(deadline(cx), cx) {
                self.0.write(cx).retain(|other| !Rc::ptr_eq(other, &waiter));
                return Err(error);
            }
        }
    }

    /// Lets the first waiter go for which `attempt` gives anything but `EAGAIN`. Returns whether there was one.
    pub fn serve(&self, cx: &Context, mut attempt: impl FnMut(&Request) -> Result<Answer>) -> bool {
        let mut waiters = self.0.write(cx);
        let living = waiters.iter().enumerate().filter(|(_, waiter)| !waiter.thread.signals.is_ending());
        let mut answers = living.map(|(index, waiter)| (index, attempt(&waiter.request)));
        let Some((index, answer)) = answers.find(|(_, it)| !matches!(it, Err(Errno::EAGAIN))) else { return false };
        if let Some(waiter) = waiters.remove(index) {
            waiter.answer.set(Some(answer));
            sched::wake(&*waiter.thread, cx);
        }
        true
    }

    /// For an object that has been removed.
    pub fn fail_all(&self, cx: &Context) {
        while self.serve(cx, |_| Err(Errno::EIDRM)) {}
    }

    pub fn count(&self, cx: &Context, counts: impl Fn(&Request) -> bool) -> usize {
        self.0.read(cx).iter().filter(|waiter| counts(&waiter.request)).count()
    }
}
