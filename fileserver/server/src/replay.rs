//! Keeps a call from taking effect twice, when the server that began it was killed before it had answered.
//!
//! Most calls can just be made again. For the rest, the journal has what the first attempt found, and a difference
//! shows that it acted. Only another's change to the same name, in the same moment, could mislead that.

use std::os::fd::OwnedFd;

use file_protocol::{Operation, Reply, Request};
use rustix::io::Result;

use crate::journal::Journal;
use crate::service::{appended, described};
use crate::share::Share;

/// Notes what [`outcome`] will need to know.
pub fn prepare(journal: &Journal, share: &mut Share, Request { node, operation, .. }: Request) {
    use Operation::*;
    journal.note_found(|| match operation {
        Create { name, .. } | Link { name, .. } | Remove { name } | Rename { name, .. } => {
            share.number_of(node, name).ok()
        }
        Write { offset: None } => share.node_mut(node).ok()?.seek_to_end().ok(),
        RemoveExtended { .. } => Some(share.extended(node).ok()?.len() as u64),
        _ => None,
    });
}

/// The call's reply, if it has taken effect already. `unclaimed` hold a file that it made and had no time to save.
pub fn outcome(
    journal: &Journal,
    share: &mut Share,
    Request { node, operation, .. }: Request,
    payload: &[u8],
    unclaimed: Vec<OwnedFd>,
) -> Option<Result<Reply>> {
    use Operation::*;
    let found = journal.found()?;
    let has_acted = match operation {
        Create { name, new, .. } if found.is_none() => {
            share.number_of(node, name).ok()?;
            return Some(share.finish_creating(node, name, new, unclaimed).map(described));
        }
        Write { offset: None } => {
            let count = share.node_mut(node).ok()?.write_position().ok()?.checked_sub(found?)?;
            return (count != 0).then(|| Ok(appended(share, node, count.min(payload.len() as u64))));
        }
        Link { name, .. } => found.is_none() && share.number_of(node, name).is_ok(),
        Remove { name } | Rename { name, .. } => share.number_of(node, name).ok() != Some(found?),
        RemoveExtended { .. } => (share.extended(node).ok()?.len() as u64) < found?,
        _ => false,
    };
    has_acted.then(|| Ok(Reply::default()))
}
