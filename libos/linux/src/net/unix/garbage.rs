//! Frees sockets that nothing reaches but descriptors queued on each other.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::Cell;

use linux_raw_sys::net::AF_UNIX;

use super::{Unix, by_inode};
use crate::fs::file::OpenFile;
use crate::net::{Context, SocketFile};
use crate::sched::Lock;

/// Each occasion pays for looking at this many queued messages. With more, searches are that much rarer.
const CREDIT: usize = 256;

/// Sockets are named by their inodes.
#[derive(Default)]
pub struct Collector {
    /// Those whose inboxes may hold Unix sockets.
    holders: Lock<BTreeSet<u64>>,
    /// What the last search cost and isn't paid for yet.
    debt: Cell<usize>,
}

fn collector(cx: &Context) -> &'static Collector {
    &cx.net().unix.collector
}

fn inode_of(open: &OpenFile) -> Option<u64> {
    let common = open.downcast::<SocketFile>()?.0.common();
    (common.family == AF_UNIX).then_some(common.inode)
}

/// These files are about to be queued on `receiver`.
pub fn note(receiver: &Unix, files: &[Rc<OpenFile>], cx: &Context) {
    if files.iter().any(|open| inode_of(open).is_some()) {
        collector(cx).holders.write(cx).insert(receiver.common.inode);
    }
}

/// Closes files one after the other, where dropping a chain of sockets would nest as deep as it is long.
pub fn discard(mut files: Vec<Rc<OpenFile>>, cx: &Context) {
    while let Some(open) = files.pop() {
        if let Some(socket) = inode_of(&open).filter(|_| Rc::strong_count(&open) == 1).and_then(|it| by_inode(it, cx)) {
            socket.inbox.give_up_files(&mut files, cx);
            let listener = socket.listener.read(cx);
            listener
                .iter()
                .flat_map(|it| &it.queue)
                .for_each(|unaccepted| unaccepted.inbox.give_up_files(&mut files, cx));
        }
    }
}

/// `closing` is a socket that is about to lose one descriptor.
pub fn collect(closing: Option<u64>, cx: &Context) {
    let Collector { holders, debt } = collector(cx);
    debt.set(debt.get().saturating_sub(CREDIT));
    if holders.read(cx).is_empty() || debt.get() != 0 {
        return;
    }
    // Of each queued socket, the references that no holder accounts for.
    let mut outside = BTreeMap::new();
    // By the socket whose descriptor gives access to them: holders, and what they hold.
    let mut in_flight = BTreeMap::<u64, (Vec<Rc<Unix>>, Vec<u64>)>::new();
    holders.write(cx).retain(|&inode| {
        let Some(holder) = by_inode(inode, cx) else { return false };
        let mut held = Vec::new();
        let messages = holder.inbox.for_each_file(cx, |open| {
            if let Some(inode) = inode_of(open) {
                *outside.entry(inode).or_insert(Rc::strong_count(open) - usize::from(closing == Some(inode))) -= 1;
                held.push(inode);
            }
        });
        debt.set(debt.get() + messages);
        let holds_sockets = !held.is_empty();
        let entry = in_flight.entry(holder.queued_on.get().unwrap_or(inode)).or_default();
        entry.0.push(holder);
        entry.1.append(&mut held);
        holds_sockets
    });

    let mut reached: Vec<u64> = in_flight.keys().copied().filter(|inode| outside.get(inode) != Some(&0)).collect();
    while let Some(inode) = reached.pop() {
        reached.extend(in_flight.remove(&inode).into_iter().flat_map(|(_, held)| held));
    }
    let mut files = Vec::new();
    in_flight.into_values().flat_map(|(lost, _)| lost).for_each(|holder| holder.inbox.give_up_files(&mut files, cx));
    discard(files, cx);
}
