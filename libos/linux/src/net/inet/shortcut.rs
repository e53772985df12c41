//! A way round the stack, for one direction of a TCP connection on the loopback, in the kernel lock's shared mode.
//!
//! It is open only while the stack holds none of that direction's bytes, and it is closed before the stack is asked to
//! do anything that they bear on. What is left in it is then written to the stack, which always has room for a page.

use alloc::rc::{Rc, Weak};
use core::cell::Cell;
use core::ops::Range;

use libos_net::{Bytes, Push, SocketId, Traffic};
use linux_raw_sys::general::POLLIN;

use super::{Inet, network};
use crate::Result;
use crate::fs::parallel::Transfer;
use crate::memory::PAGE_SIZE;
use crate::memory::user::{Sink, Source};
use crate::net::Context;
use crate::sched::vcpu::{self, kernel_lock};
use crate::sched::wait::READABLE;
use crate::sched::{Latched, Lock};

/// It opens after this many reads in a row that didn't have to wait. A reader that waits has to be woken anyway.
const HABIT: u8 = 8;
/// About those of IP and TCP.
const HEADERS: u64 = 40;

struct Shortcut {
    writer: Weak<Inet>,
    reader: Weak<Inet>,
    content: Latched<Content>,
}

struct Content {
    bytes: [u8; PAGE_SIZE],
    unread: Range<usize>,
    /// For the loopback's counts.
    traffic: Traffic,
}

/// A socket's.
#[derive(Default)]
pub(super) struct Shortcuts {
    incoming: Lock<Option<Rc<Shortcut>>>,
    outgoing: Lock<Option<Rc<Shortcut>>>,
    prompt_reads: Cell<u8>,
}

impl Shortcuts {
    /// After a read from the stack.
    #[inline]
    pub fn note_read(&self, id: SocketId, was_prompt: bool, cx: &Context) {
        self.prompt_reads.update(|count| if was_prompt { count + 1 } else { 0 });
        if self.prompt_reads.get() == HABIT {
            self.prompt_reads.set(0);
            kernel_lock::seat(cx).filter(|_| vcpu::has_others(cx)).and_then(|_| open(id, cx));
        }
    }

    #[inline]
    pub fn close_incoming(&self, cx: &Context) {
        self.incoming.get().inspect(|shortcut| shortcut.close(cx));
    }

    #[inline]
    pub fn close_outgoing(&self, cx: &Context) {
        self.outgoing.get().inspect(|shortcut| shortcut.close(cx));
    }

    pub fn close(&self, cx: &Context) {
        self.close_incoming(cx);
        self.close_outgoing(cx);
    }

    #[inline]
    pub fn unread(&self, cx: &Context) -> usize {
        self.incoming.read(cx).as_ref().map_or(0, |shortcut| shortcut.content.read(cx).unread.len())
    }

    /// All of it, or nothing.
    #[inline]
    pub fn send(&self, data: &mut Source, cx: &Transfer) -> Option<usize> {
        let shortcut = self.outgoing.peek(cx).as_ref()?;
        let reader = &cx.upgrade(&shortcut.reader)?.common;
        reader.queue.unmoved_by(READABLE, cx).and(reader.signals.unmoved_by(POLLIN, cx))?;
        let Content { bytes, unread, traffic } = &mut *shortcut.content.latch(cx)?;
        let length = data.read(bytes[unread.end..].get_mut(..data.remaining())?).ok()?;
        unread.end += length;
        *traffic = Traffic { packets: traffic.packets + 1, bytes: traffic.bytes + HEADERS + length as u64 };
        Some(length)
    }

    #[inline]
    pub fn receive(&self, room: &mut Sink, cx: &Transfer) -> Option<Result<usize>> {
        let Content { bytes, unread, .. } = &mut *self.incoming.peek(cx).as_ref()?.content.latch(cx)?;
        if unread.start == unread.end {
            return cx.refusal();
        }
        let length = room.write(&bytes[unread.clone()]).ok()?;
        *unread = if length == unread.len() { 0..0 } else { unread.start + length..unread.end };
        Some(Ok(length))
    }
}

#[cold]
fn open(id: SocketId, cx: &Context) -> Option<()> {
    let network = network(cx);
    let writer = network.socket(network.look(cx, |stack| stack.idle_peer(id))?, cx)?;
    let reader = network.socket(id, cx)?;
    let content = Latched::new(Content { bytes: [0; PAGE_SIZE], unread: 0..0, traffic: Traffic::default() });
    let shortcut = Rc::new(Shortcut { writer: Rc::downgrade(&writer), reader: Rc::downgrade(&reader), content });
    writer.shortcuts.outgoing.replace(Some(shortcut.clone()));
    reader.shortcuts.incoming.replace(Some(shortcut));
    Some(())
}

impl Shortcut {
    #[cold]
    fn close(&self, cx: &Context) {
        let Some((writer, reader)) = self.writer.upgrade().zip(self.reader.upgrade()) else { return };
        drop((writer.shortcuts.outgoing.take(), reader.shortcuts.incoming.take()));
        let content = self.content.read(cx);
        let mut left = Source::slice(&content.bytes[content.unread.clone()]);
        network(cx).act(cx, |stack| {
            stack.count_on_loopback(content.traffic);
            if let length @ 1.. = left.remaining() {
                let bytes = Bytes::Copied(&mut |space| left.read(space).unwrap_or(0));
                // Only when the heap is used up. A reset is better than a gap in the stream.
                if stack.write(writer.id, length, Push::Now, bytes) == Err(libos_net::Error::NoBuffers) {
                    stack.disconnect(writer.id);
                }
            }
        });
    }
}

/// For whoever is about to look at all connections, or at their packets.
pub fn close_shortcuts(cx: &Context) {
    network(cx).all_sockets(cx).iter().for_each(|socket| socket.shortcuts.close_incoming(cx));
}
