//! Takes over the files and watches of a server that was killed.

use std::collections::BTreeMap;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};

use crate::journal::Journal;
use crate::share::{Share, identity_of};
use crate::watches::Watches;

/// Returns the descriptors that the journal doesn't account for, lowest first.
///
/// # Safety
/// Nothing in this process owns a descriptor but those that are `in_use`.
pub unsafe fn take_over(
    journal: &Journal,
    in_use: &[RawFd],
    shares: &mut [Share],
    watches: &mut Watches,
) -> Vec<OwnedFd> {
    // SAFETY: the first only asks whether it is open, and then by the caller's promise it has no owner.
    let own = |it| unsafe { (libc::fcntl(it, libc::F_GETFD) >= 0).then(|| (it, OwnedFd::from_raw_fd(it))) };
    let mut left: BTreeMap<_, _> = journal.descriptors().filter(|it| !in_use.contains(it)).filter_map(own).collect();
    for saved in journal.descriptors().filter_map(|file| journal.saved(file)) {
        // A descriptor is closed before its record is changed, and its number may have been used again.
        let take = |descriptor| {
            let is_right = identity_of(left.get(&descriptor)?) == Ok(saved.identity);
            is_right.then(|| left.remove(&descriptor))?
        };
        let Some(share) = shares.get_mut(saved.share as usize) else { continue };
        if share.restore(&saved, take).is_none() {
            journal.forget(saved.file);
        } else if saved.is_watched {
            // If the host has no watch to spare, the loss below is the last that the guest hears.
            _ = watches.add((saved.share, saved.number), share);
        }
    }
    if watches.is_watching() {
        watches.report_loss();
    }
    left.into_values().collect()
}
