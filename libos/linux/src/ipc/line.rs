//! Threads that wait for another to carry out their requests, oldest first.
//!
//! Were they only woken to try again, a semaphore that was zero for a moment would go unnoticed, and a message would be
//! lost if its queue was removed right after it was sent.

use alloc::collections::VecDeque;
use alloc::rc::Rc;
use core::cell::{Cell, RefCell};

use crate::task::{self, Thread};
use crate::time::Deadline;
use crate::{Errno, Result, sched};

struct Waiter<Request, Answer> {
    thread: Rc<Thread>,
    request: Request,
    answer: Cell<Option<Result<Answer>>>,
}

pub struct Line<Request, Answer = ()>(RefCell<VecDeque<Rc<Waiter<Request, Answer>>>>);

impl<Request, Answer> Default for Line<Request, Answer> {
    fn default() -> Self {
        Self(RefCell::default())
    }
}

impl<Request, Answer> Line<Request, Answer> {
    /// Returns the answer, or fails as [`sched::sleep`] does.
    pub fn wait(&self, request: Request, deadline: impl Fn() -> Deadline) -> Result<Answer> {
        let waiter = Rc::new(Waiter { thread: task::thread(), request, answer: Cell::new(None) });
        self.0.borrow_mut().push_back(waiter.clone());
        loop {
            if let Some(answer) = waiter.answer.take() {
                return answer;
            } else if let Err(error) = sched::sleep(deadline()) {
                self.0.borrow_mut().retain(|other| !Rc::ptr_eq(other, &waiter));
                return Err(error);
            }
        }
    }

    /// Lets the first waiter go for which `attempt` gives anything but `EAGAIN`. Returns whether there was one.
    pub fn serve(&self, mut attempt: impl FnMut(&Request) -> Result<Answer>) -> bool {
        let mut waiters = self.0.borrow_mut();
        let living = waiters.iter().enumerate().filter(|(_, waiter)| !waiter.thread.signals.is_ending());
        let mut answers = living.map(|(index, waiter)| (index, attempt(&waiter.request)));
        let Some((index, answer)) = answers.find(|(_, it)| !matches!(it, Err(Errno::EAGAIN))) else { return false };
        if let Some(waiter) = waiters.remove(index) {
            waiter.answer.set(Some(answer));
            sched::wake(&waiter.thread);
        }
        true
    }

    /// For an object that has been removed.
    pub fn dismiss(&self) {
        while self.serve(|_| Err(Errno::EIDRM)) {}
    }

    pub fn count(&self, counts: impl Fn(&Request) -> bool) -> usize {
        self.0.borrow().iter().filter(|waiter| counts(&waiter.request)).count()
    }
}
