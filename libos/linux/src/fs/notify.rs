//! inotify. The guest's own changes are reported as they are made, and the file server tells of the host's.

use alloc::collections::{BTreeMap, VecDeque};
use alloc::format;
use alloc::rc::{Rc, Weak};
use alloc::string::String;
use alloc::vec::Vec;
use core::cell::Cell;

use linux_raw_sys::general::{
    IN_ALL_EVENTS, IN_ATTRIB, IN_DELETE_SELF, IN_EXCL_UNLINK, IN_IGNORED, IN_ISDIR, IN_MASK_ADD, IN_MASK_CREATE,
    IN_MODIFY, IN_ONESHOT, IN_Q_OVERFLOW, IN_UNMOUNT, POLLIN, POLLRDNORM,
};

use super::Context;
use crate::fs::file::{File, OpenFile};
use crate::fs::inode::Inode;
use crate::fs::transfer::{answer_unread, in_steps};
use crate::fs::tree::Entry;
use crate::memory::user::Sink;
use crate::platform::convert::Integer;
use crate::sched::wait::{Events, WaitQueue};
use crate::sched::{KernelRef, Lock};
use crate::{Errno, Result, memory};

/// Linux's `fs.inotify.max_queued_events`.
pub const MOST_QUEUED: usize = 16384;
const HEADER: usize = 16;

#[derive(Default)]
pub struct State {
    /// While there are none, an event costs one test.
    instances: Cell<usize>,
    last_cookie: Cell<u32>,
}

/// An instance's interest in an inode. The inode holds it.
#[derive(Clone)]
pub struct Watch {
    instance: Weak<Instance>,
    id: i32,
    mask: u32,
}

#[derive(Default)]
struct Instance {
    /// Held here, the inodes stay in memory.
    watched: Lock<BTreeMap<i32, Rc<Inode>>>,
    last_id: Cell<i32>,
    /// Each is a `struct inotify_event`.
    events: Lock<VecDeque<Vec<u8>>>,
    queue: WaitQueue,
}

impl Instance {
    fn report(&self, id: i32, mask: u32, cookie: u32, name: &[u8], cx: &Context) {
        let mut events = self.events.write(cx);
        let has_room = events.len() < MOST_QUEUED && memory::ensure_room_for_records(0, cx).is_ok();
        let event = if has_room { record(id, mask, cookie, name) } else { record(-1, IN_Q_OVERFLOW, 0, b"") };
        if events.back() != Some(&event) {
            events.push_back(event);
            self.queue.wake(POLLIN | POLLRDNORM, cx);
        }
    }

    fn end_watch(&self, id: i32, cx: &Context) -> Result<()> {
        let inode = self.watched.write(cx).remove(&id).ok_or(Errno::EINVAL)?;
        inode.watches.write(cx).retain(|watch| !core::ptr::eq(watch.instance.as_ptr(), self));
        self.report(id, IN_IGNORED, 0, b"", cx);
        Ok(())
    }
}

fn record(id: i32, mask: u32, cookie: u32, name: &[u8]) -> Vec<u8> {
    let padded = if name.is_empty() { 0 } else { (name.len() + 1).next_multiple_of(HEADER) };
    let mut record =
        [[id.cast_unsigned(), mask, cookie, padded.saturate::<u32>()].map(u32::to_le_bytes).as_flattened(), name]
            .concat();
    record.resize(HEADER + padded, 0);
    record
}

/// Ties the two halves of a rename together.
pub(super) fn new_cookie(cx: &Context) -> u32 {
    let last = &cx.fs().notify.last_cookie;
    last.set(last.get().checked_add(1).unwrap_or(1));
    last.get()
}

impl State {
    #[inline]
    pub fn is_unused(&self) -> bool {
        self.instances.get() == 0
    }
}

impl Inode {
    /// Tells those who watch this inode. `name` is that of a file in it, or empty.
    pub(super) fn notify(&self, mask: u32, cookie: u32, name: &[u8], cx: &Context) {
        self.note_change();
        self.notify_unless(0, mask, cookie, name, cx);
    }

    pub(super) fn is_watched(&self) -> bool {
        self.watches.inspect(|watches| !watches.is_empty())
    }

    /// For when one of its removed names goes out of use.
    pub(super) fn notify_if_deleted(&self, cx: &mut Context) {
        if self.attributes(cx).is_ok_and(|attributes| attributes.links == 0) {
            self.notify(IN_DELETE_SELF, 0, b"", cx);
        }
    }

    pub(super) fn notify_of_unmount(&self, cx: &Context) {
        for Watch { instance, id, .. } in self.watches.get() {
            if let Some(instance) = instance.upgrade() {
                instance.report(id, self.mask(IN_UNMOUNT), 0, b"", cx);
                _ = instance.end_watch(id, cx);
            }
        }
    }

    /// The host has dropped events.
    pub(super) fn notify_of_loss(&self, cx: &Context) {
        let watches = self.watches.get();
        watches
            .iter()
            .filter_map(|watch| watch.instance.upgrade())
            .for_each(|it| it.report(-1, IN_Q_OVERFLOW, 0, b"", cx));
    }

    fn notify_unless(&self, excluding: u32, mask: u32, cookie: u32, name: &[u8], cx: &Context) {
        let watches = self.watches.get();
        for watch in watches {
            let Some(instance) = watch.instance.upgrade() else { continue };
            let is_wanted = watch.mask & mask & IN_ALL_EVENTS != 0 && watch.mask & excluding == 0;
            if is_wanted {
                instance.report(watch.id, mask, cookie, name, cx);
            }
            if is_wanted && watch.mask & IN_ONESHOT != 0 || mask == IN_DELETE_SELF {
                _ = instance.end_watch(watch.id, cx);
            }
        }
    }

    /// An event's mask, when it is about this inode.
    pub(super) fn mask(&self, event: u32) -> u32 {
        if self.is_directory() { event | IN_ISDIR } else { event }
    }
}

impl Entry {
    /// Tells those who watch the file, and those who watch its directory.
    #[inline]
    pub fn notify(&self, event: u32, cx: &Context) {
        if event & (IN_MODIFY | IN_ATTRIB) != 0 {
            self.inode.note_change();
        }
        if cx.fs().notify.is_unused() {
            return;
        }
        let (mask, excluding) = (self.inode.mask(event), if self.is_removed() { IN_EXCL_UNLINK } else { 0 });
        if let Some(directory) = self.directory() {
            directory.inode.notify_unless(excluding, mask, 0, &self.name(), cx);
        }
        self.inode.notify_unless(excluding, mask, 0, b"", cx);
    }
}

pub struct Inotify(Rc<Instance>, KernelRef);

impl Inotify {
    pub fn open(flags: u32, cx: &Context) -> Rc<OpenFile> {
        cx.fs().notify.instances.update(|count| count + 1);
        OpenFile::new(Self(Rc::default(), cx.kernel_ref()), flags)
    }

    pub fn watch(&self, inode: &Rc<Inode>, mask: u32, cx: &mut Context) -> Result<i32> {
        memory::ensure_room(memory::PAGE_SIZE, cx).map_err(|_| Errno::ENOSPC)?;
        inode.folder().map_or(Ok(()), |folder| folder.watch(inode.ino, cx))?;
        let _turn = inode.superblock.hold_turn(cx);
        let (instance, mut watches) = (Rc::downgrade(&self.0), inode.watches.write(cx));
        match watches.iter_mut().find(|watch| watch.instance.ptr_eq(&instance)) {
            Some(_) if mask & IN_MASK_CREATE != 0 => Err(Errno::EEXIST),
            Some(watch) => {
                watch.mask = if mask & IN_MASK_ADD == 0 { mask } else { watch.mask | mask };
                Ok(watch.id)
            }
            None => {
                let id = self.0.last_id.get().checked_add(1).ok_or(Errno::ENOSPC)?;
                self.0.last_id.set(id);
                self.0.watched.write(cx).insert(id, inode.clone());
                watches.push(Watch { instance, id, mask });
                Ok(id)
            }
        }
    }

    pub fn end_watch(&self, id: i32, cx: &Context) -> Result<()> {
        self.0.end_watch(id, cx)
    }
}

impl File for Inotify {
    fn read(&self, open: &OpenFile, to: &mut Sink, cx: &mut Context) -> Result<usize> {
        self.0.queue.retry_unless(open.is_nonblocking(), cx, |cx| {
            let mut events = self.0.events.write(cx);
            in_steps(usize::MAX, |_| match events.front().ok_or(Errno::EAGAIN)? {
                event if event.len() > to.remaining() => Err(Errno::EINVAL),
                event => to.write(event).inspect(|_| drop(events.pop_front())),
            })
        })
    }

    fn name(&self, _: &Context) -> Vec<u8> {
        b"anon_inode:inotify".into()
    }

    fn details(&self, cx: &Context) -> String {
        let line = |(id, inode): (&i32, &Rc<Inode>)| {
            let is_ours = |watch: &&Watch| watch.instance.as_ptr() == Rc::as_ptr(&self.0);
            let mask = inode.watches.read(cx).iter().find(is_ours).map_or(0, |watch| watch.mask);
            format!(
                "inotify wd:{id:x} ino:{:x} sdev:{:x} mask:{mask:x} ignored_mask:0\n",
                inode.ino, inode.superblock.device
            )
        };
        self.0.watched.read(cx).iter().map(line).collect()
    }

    fn readiness(&self, cx: &Context) -> Events {
        if self.0.events.read(cx).is_empty() { 0 } else { POLLIN | POLLRDNORM }
    }

    fn signal_queue(&self) -> Option<&WaitQueue> {
        self.wait_queue()
    }

    fn wait_queue(&self) -> Option<&WaitQueue> {
        Some(&self.0.queue)
    }

    fn ioctl(&self, _: &OpenFile, request: u32, argument: u64, cx: &mut Context) -> Result<usize> {
        answer_unread(request, argument, cx, |cx| Ok(self.0.events.read(cx).iter().map(Vec::len).sum()))
    }
}

impl Drop for Inotify {
    fn drop(&mut self) {
        self.1.enter(&self.0, |instance, cx: &Context| {
            let ids: Vec<_> = instance.watched.read(cx).keys().copied().collect();
            ids.into_iter().for_each(|id| _ = instance.end_watch(id, cx));
            cx.fs().notify.instances.update(|count| count - 1);
        });
    }
}
