//! Calls to the keeper, over its ring.

use alloc::collections::BTreeMap;
use alloc::rc::Rc;
use alloc::vec;
use alloc::vec::Vec;
use core::cell::Cell;

use libos_launch::keeper::{Call, DEVICE, Summary};
use solo5_abi::nabla::{MAX_QUEUED_LENGTH, operation, status};

use super::SharedVolume;
use crate::fs::Context;
use crate::platform::convert::to_usize;
use crate::platform::{BlockCompletion, BlockDevice, BlockRequest, Handles};
use crate::sched::driver::{self, Driver, Interest};
use crate::sched::wait::WaitQueue;
use crate::sched::{Lock, time};
use crate::{Errno, Result, sched};

/// Names a request.
pub type Tag = u64;

pub struct Keeper {
    device: Rc<dyn BlockDevice>,
    /// Those whose outcome hasn't been asked for, with that once it has come.
    requests: Lock<BTreeMap<Tag, Option<Result<()>>>>,
    last_tag: Cell<Tag>,
    answered: WaitQueue,
    pub(super) volumes: Lock<Vec<Rc<SharedVolume>>>,
}

impl Keeper {
    /// `None` if no other guest can have any of this one's volumes.
    pub(super) fn find(cx: &Context) -> Option<&'static Rc<Self>> {
        let device = cx.machine().blocks.iter().find(|block| block.name() == DEVICE)?.clone();
        Some(cx.fs().keeper.get_or_init(|| {
            let (requests, last_tag, answered, volumes) = Default::default();
            let keeper = Rc::new(Self { device, requests, last_tag, answered, volumes });
            driver::register(keeper.clone(), cx);
            keeper
        }))
    }

    /// # Safety
    /// The buffer stays valid until the request has an outcome.
    unsafe fn start(&self, operation: u32, offset: u64, buffer: *const [u8], cx: &mut Context) -> Tag {
        self.last_tag.update(|tag| tag + 1);
        let (tag, length) = (self.last_tag.get(), buffer.len() as u64);
        let request = BlockRequest { tag, offset, buffer: buffer.cast::<u8>() as u64, length, operation, reserved: 0 };
        // SAFETY: the caller's promise.
        self.answered.wait_uninterruptibly(cx, |_| unsafe { self.device.submit(&[request]) } != Ok(0));
        self.requests.write(cx).insert(tag, None);
        tag
    }

    /// For a call that is a discard.
    pub(super) fn ask(&self, call: Call, volume: u8, cx: &mut Context) -> Tag {
        // SAFETY: a discard uses only the buffer's length.
        unsafe { self.start(operation::DISCARD, call.offset(volume), &[0], cx) }
    }

    pub(super) fn is_answered(&self, tag: Tag, cx: &Context) -> bool {
        self.requests.read(cx).get(&tag).is_some_and(Option::is_some)
    }

    /// `EINVAL` if the keeper calls it invalid.
    pub(super) fn outcome(&self, tag: Tag, cx: &mut Context) -> Result<()> {
        self.answered.wait_uninterruptibly(cx, |cx| self.is_answered(tag, cx));
        self.requests.write(cx).remove(&tag).flatten().ok_or(Errno::EIO)?
    }

    pub(super) fn call(&self, call: Call, volume: u8, cx: &mut Context) -> Result<()> {
        let tag = self.ask(call, volume, cx);
        self.outcome(tag, cx)
    }

    pub(super) fn post(&self, volume: u8, notice: impl Iterator<Item = u8>, cx: &mut Context) -> Result<()> {
        let message: Vec<u8> = [0].into_iter().chain(notice).collect();
        // SAFETY: it lives until the outcome.
        let tag = unsafe { self.start(operation::WRITE, Call::Post.offset(volume), &*message, cx) };
        self.outcome(tag, cx)
    }

    /// With the others' notices, unless they are too long.
    pub(super) fn look(&self, volume: u8, cx: &mut Context) -> Result<(Summary, Option<Vec<u8>>)> {
        let mut room = vec![0; 1 << 10];
        loop {
            // SAFETY: it lives until the outcome.
            let tag = unsafe { self.start(operation::READ, Call::Look.offset(volume), &raw mut *room, cx) };
            self.outcome(tag, cx)?;
            let (summary, rest) = Summary::decode(&room).ok_or(Errno::EIO)?;
            let (notices, most) = (rest.get(..to_usize(summary.length)), to_usize(MAX_QUEUED_LENGTH));
            if notices.is_some() || room.len() == most {
                return Ok((summary, notices.map(Vec::from)));
            }
            room = vec![0; most.min((room.len() + to_usize(summary.length)).next_power_of_two())];
        }
    }
}

impl Driver for Keeper {
    fn prepare(&self, cx: &sched::Context) -> Interest {
        let cx = Context::of(cx);
        let deadline = self.volumes.read(cx).iter().map(|volume| volume.next_work(cx)).fold(None, time::earliest);
        let is_waiting = self.requests.read(cx).values().any(Option::is_none);
        Interest { handles: Handles::from(is_waiting) << self.device.handle(), deadline }
    }

    fn service(&self, _: Handles, cx: &sched::Context) {
        let (cx, mut completions) = (Context::of(cx), [BlockCompletion::default(); 32]);
        let count = self.device.collect(&mut completions);
        for completion in &completions[..count] {
            let outcome = match completion.status.into() {
                status::OK => Ok(()),
                status::INVALID => Err(Errno::EINVAL),
                _ => Err(Errno::EIO),
            };
            self.requests.write(cx).insert(completion.tag, Some(outcome));
        }
        self.answered.wake(0, cx);
        self.volumes.get().iter().for_each(|volume| volume.start_work(cx));
    }

    /// It comes before that of any volume's own driver.
    fn finish(&self, cx: &mut sched::Context) {
        self.volumes.get().iter().for_each(|volume| volume.leave(Context::of_mut(cx)));
    }
}
