//! What a guest's folders have in common: the channel, and how long what came over it may be believed.

use core::cell::Cell;

use file_protocol::{Event, each};
use linux_raw_sys::general::{IN_CLOSE_WRITE, IN_MODIFY, IN_Q_OVERFLOW};

use super::caching::Moment;
use super::channel::Channel;
use crate::fs::Context;
use crate::platform::Handles;
use crate::sched::driver::{Driver, Interest};
use crate::sched::time::{self, Deadline, Nanos, SECOND};
use crate::{fs, sched};

/// A lease also ends whenever the guest looks at its devices, so what the host did before it sent a packet is seen.
const LONGEST_LEASE: Nanos = SECOND / 1000;
/// The server holds each file whose name is cached, and with it the room of one that has been deleted.
const FORGET_AFTER: Nanos = SECOND;

/// Names and attributes are good for as long as the lease under which they were learned.
pub type Lease = u64;

pub struct Server {
    pub channel: Channel,
    lease: Cell<Lease>,
    lease_end: Cell<Nanos>,
    /// How many changes the guest has asked for.
    pub changes: Cell<u64>,
    /// Goes up when the host reports a change, and when the guest changes anything but a file's bytes. Never 0.
    pub epoch: Cell<u64>,
    forget_at: Cell<Deadline>,
}

impl Server {
    pub fn new(channel: Channel) -> Self {
        Self {
            channel,
            lease: Cell::new(0),
            lease_end: Cell::new(0),
            changes: Cell::new(0),
            epoch: Cell::new(1),
            forget_at: Cell::new(None),
        }
    }

    /// Never 0.
    pub fn lease(&self, cx: &Context) -> Lease {
        let now = time::monotonic(cx);
        if now >= self.lease_end.get() {
            self.lease.update(|lease| lease + 1);
            self.lease_end.set(now + LONGEST_LEASE);
            self.forget_soon(cx);
        }
        self.lease.get()
    }

    pub fn now(&self, cx: &Context) -> Moment {
        Moment { lease: self.lease(cx), changes: self.changes.get(), epoch: self.epoch.get() }
    }

    pub fn end_epoch(&self) {
        self.epoch.update(|epoch| epoch + 1);
    }

    pub fn end_lease(&self) {
        self.lease_end.set(0);
    }

    /// A name may have gone out of use.
    pub fn forget_soon(&self, cx: &Context) {
        self.forget_at.update(|deadline| deadline.or_else(|| time::after(FORGET_AFTER, cx)));
    }

    fn deliver_events(&self, cx: &Context) {
        for answer in self.channel.events.take() {
            self.end_epoch();
            let mounts = fs::tree(cx).superblocks(cx);
            for Event { share, node, mask, cookie, name } in each(answer.payload()) {
                for mount in &mounts {
                    match mount.filesystem.as_folder() {
                        Some(_) if mask == IN_Q_OVERFLOW => {
                            for inode in mount.all_in_use(cx) {
                                inode.notify_of_loss(cx);
                                inode.mappings.get().inspect(|mappings| mappings.note_changed_by_host(&inode, cx));
                            }
                        }
                        Some(folder) if folder.share == share => {
                            let Some(inode) = mount.in_use(node, cx) else { continue };
                            inode.notify(mask, cookie, name, cx);
                            if mask & (IN_MODIFY | IN_CLOSE_WRITE) != 0 {
                                inode.mappings.get().inspect(|mappings| mappings.note_changed_by_host(&inode, cx));
                            }
                        }
                        _ => {}
                    }
                }
            }
        }
    }
}

impl Driver for Server {
    fn prepare(&self, cx: &sched::Context) -> Interest {
        let cx = Context::of(cx);
        self.end_lease();

        self.deliver_events(cx);
        if self.forget_at.get().is_some_and(|deadline| deadline <= time::monotonic(cx)) {
            self.forget_at.set(None);
            fs::tree(cx).names.sweep_leased(cx);
        }

        Interest { handles: self.channel.handles(cx), deadline: self.forget_at.get() }
    }

    fn service(&self, _: Handles, cx: &sched::Context) {
        let cx = Context::of(cx);
        self.channel.advance(cx);
    }
}
