//! How the scheduler drives devices: the network stack, queued block I/O, stdin and signals from outside.
//!
//! When no thread can run, it calls each driver's [`Driver::prepare`], sleeps in the platform's `poll`, and calls
//! [`Driver::service`]. While threads run it does the same at each tick, without sleeping.

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::Cell;

use super::{Context, Lock};
use crate::platform::Handles;
use crate::sched::time::{self, Deadline};

/// `prepare` and `service` run on any thread's stack, never inside a call that hasn't blocked or yielded.
pub trait Driver {
    /// Sends off what has been queued, and says what to wait for.
    fn prepare(&self, cx: &Context) -> Interest;
    /// One of its handles is ready, or its deadline has come.
    fn service(&self, ready: Handles, cx: &Context);
    /// The guest is about to end, and every descriptor is closed. It may write back, or drain.
    fn finish(&self, _: &mut Context) {}
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Interest {
    pub handles: Handles,
    pub deadline: Deadline,
}

#[derive(Default)]
pub struct Drivers {
    all: Lock<Vec<(Rc<dyn Driver>, Interest)>>,
    /// Something that the program was told had been written was not. The guest then doesn't exit with 0.
    pub has_lost_data: Cell<bool>,
}

pub fn register(driver: Rc<dyn Driver>, cx: &Context) {
    cx.sched().drivers.all.write(cx).push((driver, Interest::default()));
}

impl Drivers {
    fn each(&self) -> impl Iterator<Item = (Rc<dyn Driver>, Interest)> {
        (0..).map_while(|index| self.all.inspect(move |all| all.get(index).cloned()))
    }

    pub(crate) fn prepare(&self, cx: &Context) -> Interest {
        let mut all = Interest::default();
        for (index, (driver, _)) in self.each().enumerate() {
            let interest = driver.prepare(cx);
            self.all.write(cx)[index].1 = interest;
            all.handles |= interest.handles;
            all.deadline = time::earliest(all.deadline, interest.deadline);
        }
        all
    }

    pub(crate) fn service(&self, ready: Handles, now: time::Nanos, cx: &Context) {
        for (driver, interest) in self.each() {
            if ready & interest.handles != 0 || interest.deadline.is_some_and(|deadline| deadline <= now) {
                driver.service(ready & interest.handles, cx);
            }
        }
    }

    pub fn finish(&self, cx: &mut Context) {
        self.each().for_each(|(driver, _)| driver.finish(cx));
    }
}
