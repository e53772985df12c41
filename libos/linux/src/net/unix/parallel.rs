//! Connected Unix sockets in the kernel lock's shared mode. The messages that have been read are kept for the next sends.

use alloc::rc::Rc;

use linux_raw_sys::general::{POLLIN, POLLWRBAND};

use super::Unix;
use super::transfer::{Queue, is_ample, next_length};
use crate::Result;
use crate::fs::parallel::Transfer;
use crate::memory::user::{Sink, Source};
use crate::sched::Parallel;
use crate::sched::wait::{Events, READABLE, WRITABLE};

impl Unix {
    /// Its peer, if the two are joined to each other and nothing has happened to either.
    #[inline]
    fn plain_peer<'a>(&'a self, cx: &'a Parallel) -> Option<&'a Self> {
        let is_plain = |it: &Self| {
            !(it.closed.get() || it.reading_shut.get() || it.writing_shut.get()) && it.error.get().is_none()
        };
        let peer = self.peer.peek(cx).as_deref().filter(|peer| is_plain(self) && is_plain(peer))?;
        peer.peer.peek(cx).as_deref().is_some_and(|it| core::ptr::eq(it, self)).then_some(peer)
    }

    /// `None` if it can't be written to: the peer would have to know that it waits.
    pub(super) fn plain_readiness(&self, cx: &Parallel) -> Option<Events> {
        let (peer, buffer) = (self.plain_peer(cx)?, self.common.settings.plain_send_buffer(cx)?);
        is_ample(peer.inbox.0.latch(cx)?.charged, buffer).then_some(())?;
        Some(WRITABLE | POLLWRBAND | if self.inbox.0.latch(cx)?.charged == 0 { 0 } else { READABLE })
    }

    /// All of it, or nothing.
    #[inline]
    pub(super) fn fill_spares(&self, data: &mut Source, cx: &Transfer) -> Option<usize> {
        let (peer, buffer) = (self.plain_peer(cx)?, self.common.settings.plain_send_buffer(cx)?);
        peer.common.settings.plain_send_buffer(cx)?;
        peer.common.queue.unmoved_by(READABLE, cx).and(peer.common.signals.unmoved_by(POLLIN, cx))?;
        let mut queue = peer.inbox.0.latch(cx)?;
        let (length, mut charged, mut count) = (data.remaining(), queue.charged, 0);
        let piece = next_length(length, self.common.is_stream(), buffer).ok()?;
        // So that little is copied in vain.
        (length.div_ceil(piece) <= queue.messages.spares().len() && charged + length - piece < buffer).then_some(())?;
        for spare in queue.messages.spares() {
            let spare = Rc::get_mut(spare).filter(|spare| core::ptr::eq(&*spare.sender, self) && charged < buffer)?;
            data.read(spare.bytes.resize(piece.min(data.remaining()))?).ok()?;
            spare.identity = [cx.process.cast_unsigned(), cx.credentials.user.real, cx.credentials.group.real];
            spare.taken.set(0);
            (charged, count) = (charged + spare.charge(), count + 1);
            if data.remaining() == 0 {
                break;
            }
        }
        (data.remaining() == 0 && (is_ample(charged, buffer) || self.common.queue.is_deserted(cx))).then(|| {
            queue.charged = charged;
            queue.messages.revive(count);
            length
        })
    }

    #[inline]
    pub(super) fn receive_leaving_spares(&self, room: &mut Sink, cx: &Transfer) -> Option<Result<usize>> {
        self.plain_peer(cx).and(self.common.settings.plain_send_buffer(cx))?;
        let (mut queue, is_stream) = (self.inbox.0.latch(cx)?, self.common.is_stream());
        let Queue { messages, charged } = &mut *queue;
        if messages.is_empty() {
            return cx.refusal();
        }
        self.waiting.peek(cx).is_empty().then_some(())?;
        let (mut done, mut finished, mut unfinished) = (0, 0, None);
        for message in messages.iter() {
            (message.files.peek(cx).is_empty() && message.arrived.is_none()).then_some(())?;
            let rest = &message.bytes[message.taken.get()..];
            let length = room.write(rest).ok()?;
            done += length;
            if is_stream && length < rest.len() {
                unfinished = Some((message, length));
            } else {
                finished += 1;
            }
            if !is_stream || room.remaining() == 0 {
                break;
            }
        }
        unfinished.inspect(|(message, length)| message.taken.update(|taken| taken + length));
        for _ in 0..finished {
            *charged -= messages.get(0).map_or(0, |first| first.charge());
            messages.retire();
        }
        Some(Ok(done))
    }
}
