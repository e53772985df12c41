//! Has the init process give parts of the shared memory back to the host. See [`solo5_abi::fork`].

use core::ops::Range;
use core::sync::atomic::Ordering::SeqCst;

use solo5_abi::fork::{self, TRIM_SIZE, Trim};
use solo5_abi::nabla::call;

use crate::SHARED_START;
use crate::tender::{hypercall, info};

/// In nanoseconds.
const NAP: u64 = 50_000;

/// When it returns, the pages at these offsets are zeroes again.
pub fn trim(offsets: impl Iterator<Item = Range<u64>>) {
    // SAFETY: it is mapped, and nothing else lies there.
    let request = unsafe { &*((SHARED_START + info().shared_size - TRIM_SIZE) as *const Trim) };
    let mut offsets = offsets.fuse();
    loop {
        let mut count = 0;
        for ([offset, length], range) in request.ranges.iter().zip(&mut offsets) {
            offset.store(range.start, SeqCst);
            length.store(range.end - range.start, SeqCst);
            count += 1;
        }
        if count == 0 {
            return;
        }
        request.count.store(count, SeqCst);
        hypercall(fork::call::WAKE_INIT, [0; 4]).expect("the guest may fork");
        while request.count.load(SeqCst) != 0 {
            _ = hypercall(call::POLL, [NAP, u64::MAX, 0, 0]);
        }
    }
}
