//! Frames that are sent once the kernel lock has been let go. A write to a tap runs the host's whole network stack, and
//! takes longer than all that the call did before.
//!
//! The frames of one connection must not overtake each other. So before one is sent or put into an outbox, the outbox
//! that had the last has to be empty. That wait is no longer than one for the lock would have been.

use alloc::boxed::Box;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::{Cell, UnsafeCell};
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Release};

use super::kernel_lock;
use crate::platform::NetDevice;
use crate::sched::Context;
use crate::sched::time::{self, MILLISECOND, Nanos};

/// Copying a longer one would itself hold the lock for long.
const LONGEST_FRAME: usize = 8 << 10;
const CAPACITY: usize = 16 << 10;
const FLOWS: usize = 512;
/// Its sender may have been killed or stopped. A network may lose frames, or change their order.
const PATIENCE: Nanos = 50 * MILLISECOND;

#[repr(align(64))]
pub(super) struct Outbox {
    device: Rc<dyn NetDevice>,
    /// Each is two bytes of length, and then the frame. They belong to whoever filled it, until they have been sent.
    frames: UnsafeCell<Vec<u8>>,
    /// How often it has been taken, how many of those times are worth no wait, and how many are over.
    taken: Cell<u64>,
    abandoned: Cell<u64>,
    sent: AtomicU64,
}

impl Outbox {
    fn is_empty(&self) -> bool {
        self.sent.load(Acquire) == self.taken.get()
    }

    /// For whoever has filled it, with or without the lock.
    pub(super) fn send(&self) {
        // SAFETY: nobody else takes it before the store below.
        let frames = unsafe { &mut *self.frames.get() };
        let mut rest = &frames[..];
        while let Some((length, after)) = rest.split_first_chunk() {
            let frame;
            (frame, rest) = after.split_at(u16::from_ne_bytes(*length).into());
            _ = self.device.send(frame);
        }
        frames.clear();
        self.sent.store(self.sent.load(Acquire) + 1, Release);
    }

    fn wait_until_sent(&self, time_taken: u64, cx: &Context) {
        let is_over = || self.sent.load(Acquire).max(self.abandoned.get()) >= time_taken;
        if !is_over() {
            let end = time::monotonic(cx) + PATIENCE;
            kernel_lock::wait_holding(cx, || is_over() || time::monotonic(cx) >= end);
            self.abandoned.set(time_taken);
        }
    }
}

/// A device's.
pub struct Outboxes {
    device: Rc<dyn NetDevice>,
    all: Vec<&'static Outbox>,
    /// Where each flow's last frame went, and how often that outbox had been taken. Empty until the first.
    flows: Vec<Option<(&'static Outbox, u64)>>,
}

impl Outboxes {
    pub fn new(device: Rc<dyn NetDevice>) -> Self {
        Self { device, all: Vec::new(), flows: Vec::new() }
    }

    /// `flow` is the same for the frames that must keep their order. Without one, the frame overtakes none.
    ///
    /// A link that is down loses frames, as one that is congested does.
    #[inline]
    pub fn send(&mut self, frame: &[u8], flow: impl FnOnce() -> Option<usize>, cx: &Context) {
        if !(super::has_others(cx) && self.keep(frame, flow(), cx)) {
            _ = self.device.send(frame);
        }
    }

    /// False if the frame is to be sent now.
    fn keep(&mut self, frame: &[u8], flow: Option<usize>, cx: &Context) -> bool {
        let own = kernel_lock::outbox(cx);
        let Some(flow) = flow.map(|flow| flow % FLOWS) else {
            send_own(cx);
            self.all.iter().for_each(|outbox| outbox.wait_until_sent(outbox.taken.get(), cx));
            return false;
        };
        self.flows.resize(FLOWS, None);
        if let Some((last, time_taken)) = self.flows[flow]
            && own.get().is_none_or(|own| !core::ptr::eq(own, last))
        {
            last.wait_until_sent(time_taken, cx);
        }
        // SAFETY: it is this virtual processor's.
        let used = own.get().map_or(0, |outbox| unsafe { &*outbox.frames.get() }.len());
        let length = u16::try_from(frame.len()).ok().filter(|_| frame.len() <= LONGEST_FRAME);
        if length.is_none() || used + 2 + frame.len() > CAPACITY {
            send_own(cx);
        }
        let Some((length, outbox)) = length.and_then(|length| Some((length, own.get().or_else(|| self.take(cx))?)))
        else {
            return false;
        };
        // SAFETY: as above.
        let frames = unsafe { &mut *outbox.frames.get() };
        frames.extend_from_slice(&length.to_ne_bytes());
        frames.extend_from_slice(frame);
        own.set(Some(outbox));
        self.flows[flow] = Some((outbox, outbox.taken.get()));
        true
    }

    fn take(&mut self, cx: &Context) -> Option<&'static Outbox> {
        let outbox = self.all.iter().copied().find(|outbox| outbox.is_empty()).or_else(|| {
            (self.all.len() < kernel_lock::most_at_once(cx)).then(|| {
                let (device, frames) = (self.device.clone(), UnsafeCell::new(Vec::with_capacity(CAPACITY)));
                let (taken, abandoned, sent) = Default::default();
                self.all.push(Box::leak(Box::new(Outbox { device, frames, taken, abandoned, sent })));
                self.all[self.all.len() - 1]
            })
        })?;
        outbox.taken.update(|count| count + 1);
        Some(outbox)
    }
}

/// Sends this virtual processor's frames now, though it holds the lock.
pub fn send_own(cx: &Context) {
    kernel_lock::outbox(cx).take().inspect(|outbox| outbox.send());
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Result;
    use crate::sched::Lock;

    /// It remembers each frame's first byte.
    #[derive(Default)]
    struct Wire(Lock<Vec<u8>>);

    impl NetDevice for Wire {
        fn name(&self) -> &str {
            "wire"
        }

        fn handle(&self) -> u32 {
            1
        }

        fn mac(&self) -> [u8; 6] {
            [2; 6]
        }

        fn mtu(&self) -> usize {
            1500
        }

        fn has_offloads(&self) -> bool {
            false
        }

        fn receive(&self, _: &mut [u8]) -> Option<usize> {
            None
        }

        fn send(&self, frame: &[u8]) -> Result<()> {
            let first = frame[0];
            self.0.update(move |sent| sent.push(first));
            Ok(())
        }
    }

    fn start() -> (Rc<Wire>, Outboxes, &'static Context) {
        let (wire, cx) = (Rc::new(Wire::default()), crate::testing::start());
        kernel_lock::pretend_to_have_others(cx);
        (wire.clone(), Outboxes::new(wire), cx)
    }

    #[test]
    fn frames_wait_for_the_lock_to_be_let_go_and_keep_their_order() {
        let (wire, mut outboxes, cx) = start();
        outboxes.send(&[1], || Some(1), cx);
        outboxes.send(&[2], || Some(2), cx);
        assert_eq!(wire.0.get(), []);
        outboxes.send(&[3; LONGEST_FRAME + 1], || Some(1), cx);
        (4..9).for_each(|number| outboxes.send(&[number; LONGEST_FRAME - 2], || Some(1), cx));
        kernel_lock::release(cx);
        assert_eq!(wire.0.get(), [1, 2, 3, 4, 5, 6, 7, 8]);
    }

    #[test]
    fn a_frame_waits_for_its_own_flow_in_another_outbox_but_not_for_ever() {
        let (wire, mut outboxes, cx) = start();
        outboxes.send(&[1], || Some(1), cx);
        // As if another virtual processor had filled it, and been stopped.
        kernel_lock::outbox(cx).take();
        let start = time::monotonic(cx);
        outboxes.send(&[2], || Some(2), cx);
        assert_eq!(time::monotonic(cx), start);
        outboxes.send(&[3], || Some(1), cx);
        let waited = time::monotonic(cx) - start;
        assert!(waited >= PATIENCE);
        outboxes.send(&[4], || None, cx);
        assert_eq!((wire.0.get(), time::monotonic(cx) - start), (vec![2, 3, 4], waited));
    }
}
