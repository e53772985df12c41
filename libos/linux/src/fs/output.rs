//! The host's stdout and stderr. What the program writes is the host's when the call returns, so no end of the guest
//! can lose it, and a writer that finds no room waits alone.

use alloc::collections::VecDeque;
use alloc::rc::Rc;
use core::cell::Cell;

use linux_raw_sys::general::POLLERR;

use super::Context;
use crate::platform::{Handles, OutputHandles};
use crate::sched::Lock;
use crate::sched::driver::{self, Driver, Interest};
use crate::sched::wait::{Events, WRITABLE, WaitQueue};
use crate::{Errno, Result, sched};

/// Of our own messages, this much may wait for room. With more, as `--trace` can have, the whole guest waits.
const MOST_KEPT: usize = 64 << 10;

pub struct Outputs {
    pub standard: Rc<Output>,
    pub errors: Rc<Output>,
}

impl Default for Outputs {
    fn default() -> Self {
        let [standard, errors] = [1, 2].map(|number| Rc::new(Output { number, ..Output::default() }));
        Self { standard, errors }
    }
}

#[derive(Default)]
pub struct Output {
    number: u32,
    pub queue: WaitQueue,
    /// Our own bytes, for which the host had no room. They go before any others.
    kept: Lock<VecDeque<u8>>,
    is_full: Cell<bool>,
    has_lost_reader: Cell<bool>,
    /// Most guests never fill it or poll it, and their scheduler has a driver less.
    is_driven: Cell<bool>,
    has_finished: Cell<bool>,
}

impl Output {
    fn handles(&self, cx: &Context) -> OutputHandles {
        cx.machine().outputs[self.number as usize - 1]
    }

    fn drive(self: &Rc<Self>, cx: &Context) {
        if !self.is_driven.replace(true) {
            driver::register(self.clone(), cx);
        }
    }

    /// Returns how many bytes the host took. After `EAGAIN`, the queue is woken when there may be room.
    pub fn offer(self: &Rc<Self>, bytes: &[u8], cx: &Context) -> Result<usize> {
        let taken = self.pass_kept(cx).and_then(|()| cx.platform().offer_stream(self.number, bytes));
        if taken == Err(Errno::EAGAIN) {
            self.is_full.set(true);
            self.drive(cx);
        }
        taken
    }

    fn pass_kept(&self, cx: &Context) -> Result<()> {
        let mut kept = self.kept.write(cx);
        while !kept.is_empty() {
            match cx.platform().offer_stream(self.number, kept.make_contiguous()) {
                Err(Errno::EAGAIN) => return Err(Errno::EAGAIN),
                Ok(count) => drop(kept.drain(..count)),
                Err(_) => kept.clear(),
            }
        }
        Ok(())
    }

    /// For bytes whose writer can't wait: they are kept until there is room, or the guest ends.
    pub fn write_or_keep(self: &Rc<Self>, bytes: &[u8], cx: &Context) {
        self.kept.write(cx).extend(bytes);
        if self.has_finished.get() || self.kept.read(cx).len() > MOST_KEPT {
            self.wait_for_kept(cx);
        } else if self.pass_kept(cx).is_err() {
            self.is_full.set(true);
            self.drive(cx);
        }
    }

    fn wait_for_kept(&self, cx: &Context) {
        let mut kept = self.kept.take();
        if !kept.is_empty() {
            _ = cx.platform().write_stream(self.number, kept.make_contiguous());
        }
    }

    /// Asks the host, since others may share the pipe.
    pub fn readiness(self: &Rc<Self>, cx: &Context) -> Events {
        let OutputHandles { room, reader_gone } = self.handles(cx);
        let ready = cx.platform().poll(0, !(1 << room | 1 << reader_gone), None);
        self.has_lost_reader.set(ready >> reader_gone & 1 != 0);
        let has_room = ready >> room & 1 != 0 && self.pass_kept(cx).is_ok();
        self.is_full.update(|is_full| is_full || !has_room);
        self.drive(cx);
        (if has_room { WRITABLE } else { 0 }) | if self.has_lost_reader.get() { POLLERR } else { 0 }
    }
}

impl Driver for Output {
    fn prepare(&self, cx: &sched::Context) -> Interest {
        let cx = Context::of(cx);
        let OutputHandles { room, reader_gone } = self.handles(cx);
        let awaits_error = !self.has_lost_reader.get() && self.queue.is_watched(cx);
        let handles = Handles::from(self.is_full.get()) << room | Handles::from(awaits_error) << reader_gone;
        Interest { handles, deadline: None }
    }

    fn service(&self, ready: Handles, cx: &sched::Context) {
        let cx = Context::of(cx);
        let is_broken = ready >> self.handles(cx).reader_gone & 1 != 0;
        self.has_lost_reader.update(|has| has || is_broken);
        self.is_full.set(self.pass_kept(cx).is_err());
        self.queue.wake(WRITABLE | if is_broken { POLLERR } else { 0 }, cx);
    }

    fn finish(&self, cx: &mut sched::Context) {
        let cx = Context::of_mut(cx);
        self.has_finished.set(true);
        self.wait_for_kept(cx);
    }
}
