//! The device, and the frames that wait to go to the network server in one [`Bundle`].
//!
//! Nothing interrupts a program that computes but the tick, so a frame that waits can be late by a whole one. Frames
//! therefore wait only while the program has the habit of sending more, or of waiting itself, at once.

use alloc::boxed::Box;

use super::Device;
use crate::{Bundle, MILLISECOND, Time};

/// A frame that waits for longer is late.
const PROMPT: Time = MILLISECOND / 4;
/// This many flushes make a habit, if no frame in between would have been late.
const HABIT: u8 = 16;

pub struct Port {
    device: Box<dyn Device>,
    /// Of a tap and the link to a server that can drive that tap instead, the one that isn't in use.
    pub spare: Option<Box<dyn Device>>,
    may_bundle: bool,
    bundle: Bundle,
    /// When the bundle's first frame was added.
    begun: Time,
    /// When the last frame came, if it waits or would have waited.
    last: Option<Time>,
    prompt_flushes: u8,
}

impl Port {
    pub fn new(device: Box<dyn Device>, may_bundle: bool) -> Self {
        Self { device, spare: None, may_bundle, bundle: Bundle::default(), begun: 0, last: None, prompt_flushes: 0 }
    }

    /// False if it has only one device.
    pub fn change_device(&mut self) -> bool {
        self.send_bundle();
        self.may_bundle ^= self.spare.is_some();
        self.spare.as_mut().map(|spare| core::mem::swap(spare, &mut self.device)).is_some()
    }

    pub fn transmit(&mut self, frame: &[u8], now: Time) {
        if !self.may_bundle {
            return self.device.transmit(frame);
        }
        self.judge(now);
        if self.bundle.is_empty() {
            self.begun = now;
        }
        let has_habit = self.prompt_flushes >= HABIT;
        let is_added = has_habit && self.bundle.add(frame);
        if !is_added || now - self.begun > PROMPT {
            self.send_bundle();
        }
        if !is_added {
            self.device.transmit(frame);
        }
        self.last = (!has_habit || !self.bundle.is_empty()).then_some(now);
    }

    fn judge(&mut self, now: Time) {
        if self.last.is_some_and(|last| now - last > PROMPT) {
            self.prompt_flushes = 0;
        }
    }

    pub fn wants_flush(&self) -> bool {
        self.last.is_some()
    }

    /// The program waits, or a tick has come.
    pub fn flush(&mut self, now: Time) {
        self.prompt_flushes = self.prompt_flushes.saturating_add(self.last.is_some().into());
        self.judge(now);
        self.send_bundle();
    }

    /// As [`flush`](Self::flush), at a moment that says nothing about the program.
    pub fn send_bundle(&mut self) {
        self.last = None;
        self.bundle.send(|bytes| self.device.transmit(bytes));
    }
}

#[cfg(test)]
mod tests {
    use alloc::rc::Rc;
    use alloc::vec::Vec;
    use core::cell::RefCell;

    use super::*;

    /// The number of messages in each datagram.
    #[derive(Clone, Default)]
    struct Counts(Rc<RefCell<Vec<usize>>>);

    impl Device for Counts {
        fn transmit(&mut self, datagram: &[u8]) {
            self.0.borrow_mut().push(Bundle::messages(datagram).count());
        }
    }

    #[test]
    fn frames_wait_for_each_other_only_while_none_has_been_late() {
        let counts = Counts::default();
        let (mut port, mut now) = (Port::new(Box::new(counts.clone()), true), 0);
        let mut round = |wait| {
            (0..3).for_each(|_| port.transmit(&[0; 100], now));
            now += wait;
            port.flush(now);
            counts.0.take()
        };
        for _ in 0..2 {
            (0..HABIT).for_each(|_| assert_eq!(round(1000), [1, 1, 1]));
            assert_eq!([round(1000), round(MILLISECOND)], [[3], [3]]);
        }
    }
}
