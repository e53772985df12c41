//! Keeps a Linux program's code as it is when somebody opens its root image for writing.
//!
//! The loader has a lease on the image, which lasts while any of the guest's processes maps [`LEASE_PAGE`]. The writer
//! waits for it, and the first process gets a signal. Each process then gives its code pages of its own, and lets go.

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::SeqCst;

use tender_plan::LEASE_PAGE;

use crate::hypercall::Outcome;
use crate::text::Text;
use crate::{arena, family, host, plan};

static IS_WANTED: AtomicBool = AtomicBool::new(false);
static IS_RELEASED: AtomicBool = AtomicBool::new(false);
/// The core is changing the mappings, or forking, and a signal must leave them alone.
static IS_BUSY: AtomicBool = AtomicBool::new(false);

pub fn is_held() -> bool {
    plan::get().linux.has_lease != 0 && !is_released()
}

/// From then on, the image may change at any moment.
pub fn is_released() -> bool {
    IS_RELEASED.load(SeqCst)
}

pub fn on_signal() {
    IS_WANTED.store(true, SeqCst);
    catch_up();
}

pub fn undisturbed(work: impl FnOnce() -> Outcome) -> Outcome {
    IS_BUSY.store(true, SeqCst);
    let outcome = work();
    IS_BUSY.store(false, SeqCst);
    catch_up();
    outcome
}

/// Each process calls it after a sleep and at each tick.
pub fn catch_up() {
    if (IS_WANTED.load(SeqCst) || family::is_lease_wanted()) && !IS_BUSY.swap(true, SeqCst) {
        IS_WANTED.store(true, SeqCst);
        release();
        if !family::agree_on_release() {
            end();
        }
        IS_BUSY.store(false, SeqCst);
    }
}

pub fn release() {
    // The filter allows no address above the arena, but a range that runs on from its last page, which is never used.
    let call = [host::MMAP, LEASE_PAGE - 4096, 2 * 4096, 0, 0x4032, plan::get().linux.root.into(), 0];
    // SAFETY: neither page holds anything.
    let unmap = || unsafe { host::call_with(&call) };
    if !IS_RELEASED.swap(true, SeqCst) && (arena::copy_all_code().is_err() || unmap().is_err()) {
        end();
    }
}

fn end() -> ! {
    Text::new().add("solo5-nabla: the guest's image was opened for writing, and its code couldn't be kept\n").print();
    family::exit(137)
}
