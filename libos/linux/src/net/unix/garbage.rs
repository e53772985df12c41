//! Frees sockets that nothing reaches but descriptors queued on each other.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};

use linux_raw_sys::net::AF_UNIX;

use super::{Unix, by_inode};
use crate::file::OpenFile;
use crate::kernel;
use crate::net::SocketFile;

/// Each occasion pays for looking at this many queued messages. With more, searches are that much rarer.
const CREDIT: usize = 256;

/// Sockets are named by their inodes.
#[derive(Default)]
pub struct Collector {
    /// Those whose inboxes may hold Unix sockets.
    carriers: RefCell<BTreeSet<u64>>,
    /// What the last search cost and isn't paid for yet.
    debt: Cell<usize>,
}

fn collector() -> &'static Collector {
    &kernel().net.unix.collector
}

fn inode_of(open: &OpenFile) -> Option<u64> {
    let common = open.downcast::<SocketFile>()?.0.common();
    (common.family == AF_UNIX).then_some(common.inode)
}

/// These files are about to be queued on `receiver`.
pub fn note(receiver: &Unix, files: &[Rc<OpenFile>]) {
    if files.iter().any(|open| inode_of(open).is_some()) {
        collector().carriers.borrow_mut().insert(receiver.common.inode);
    }
}

/// Closes files one after the other, where dropping a chain of sockets would nest as deep as it is long.
pub fn discard(mut files: Vec<Rc<OpenFile>>) {
    while let Some(open) = files.pop() {
        if let Some(socket) = inode_of(&open).filter(|_| Rc::strong_count(&open) == 1).and_then(by_inode) {
            socket.inbox.give_up_files(&mut files);
            let listener = socket.listener.borrow();
            listener.iter().flat_map(|it| &it.queue).for_each(|unaccepted| unaccepted.inbox.give_up_files(&mut files));
        }
    }
}

/// `closing` is a socket that is about to lose one descriptor.
pub fn collect(closing: Option<u64>) {
    let Collector { carriers, debt } = collector();
    debt.set(debt.get().saturating_sub(CREDIT));
    if carriers.borrow().is_empty() || debt.get() != 0 {
        return;
    }
    // Of each queued socket, the references that no carrier accounts for.
    let mut outside = BTreeMap::new();
    // By the socket whose descriptor gives access to them: carriers, and what they hold.
    let mut cargo = BTreeMap::<u64, (Vec<Rc<Unix>>, Vec<u64>)>::new();
    carriers.borrow_mut().retain(|&inode| {
        let Some(carrier) = by_inode(inode) else { return false };
        let mut held = Vec::new();
        let messages = carrier.inbox.for_each_file(|open| {
            if let Some(inode) = inode_of(open) {
                *outside.entry(inode).or_insert(Rc::strong_count(open) - usize::from(closing == Some(inode))) -= 1;
                held.push(inode);
            }
        });
        debt.set(debt.get() + messages);
        let is_carrier = !held.is_empty();
        let entry = cargo.entry(carrier.queued_on.get().unwrap_or(inode)).or_default();
        entry.0.push(carrier);
        entry.1.append(&mut held);
        is_carrier
    });

    let mut reached: Vec<u64> = cargo.keys().copied().filter(|inode| outside.get(inode) != Some(&0)).collect();
    while let Some(inode) = reached.pop() {
        reached.extend(cargo.remove(&inode).into_iter().flat_map(|(_, held)| held));
    }
    let mut files = Vec::new();
    cargo.into_values().flat_map(|(lost, _)| lost).for_each(|carrier| carrier.inbox.give_up_files(&mut files));
    discard(files);
}
