//! Frees the pages of the shared memory that the guest has no more use for, since its own filter has no call for that.
//!
//! The guest can zero those pages itself, so it gains nothing here. The copy of the root image lies beyond them.

use core::sync::atomic::Ordering::SeqCst;

use solo5_abi::fork::Trim;
use solo5_abi::linux::SHARED_STACKS;
use tender_plan::fork::InitSettings;

use crate::syscall;

pub fn serve(request: &Trim, settings: &InitSettings) {
    let count @ 1.. = request.count.load(SeqCst) else { return };
    for [offset, length] in request.ranges.iter().take(count as usize) {
        let (offset, length) = (offset.load(SeqCst), length.load(SeqCst));
        if offset.saturating_add(length) <= settings.shared_size + SHARED_STACKS {
            syscall::punch_hole(settings.shared, offset, length);
        }
    }
    request.count.store(0, SeqCst);
}
