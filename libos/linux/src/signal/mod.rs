//! Signals.

use core::cell::Cell;

use crate::user::UserPtr;
use crate::{Errno, Result, task};

/// Bit `n - 1` stands for signal `n`.
pub type SignalSet = u64;

#[derive(Default)]
pub struct ThreadSignals {
    pub blocked: Cell<SignalSet>,
    pending: Cell<SignalSet>,
    /// The mask to go back to when the call returns.
    saved_mask: Cell<Option<SignalSet>>,
}

/// Whether a signal waits that would interrupt a call.
pub fn is_pending() -> bool {
    let signals = &task::thread().signals;
    signals.pending.get() & !signals.blocked.get() != 0
}

/// Sends the current thread a signal that its call has earned, such as `SIGPIPE`.
pub fn raise(signal: u32) {
    let pending = &task::thread().signals.pending;
    pending.set(pending.get() | 1 << (signal - 1));
}

/// For `ppoll` and its kin: blocks these signals instead, until the call returns. A null mask changes nothing.
pub fn mask_during_call(mask: UserPtr<SignalSet>, size: usize) -> Result<()> {
    if mask.is_null() {
        return Ok(());
    }
    if size != size_of::<SignalSet>() {
        return Err(Errno::EINVAL);
    }
    let signals = &task::thread().signals;
    signals.saved_mask.set(Some(signals.blocked.replace(mask.read()?)));
    Ok(())
}
