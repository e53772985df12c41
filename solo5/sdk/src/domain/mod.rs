//! Protection domains: parts of a guest that have their own key, data, stack and heap. `docs/domains.md` has more.
//!
//! ```ignore
//! #[solo5::domain(stack = 64 << 10, heap = 4 << 20)]
//! static PARSER: Domain;
//!
//! // The main program sees `fn count(text: &str) -> Result<usize, Error>`.
//! #[solo5::inside(PARSER)]
//! fn count(text: &str) -> usize {
//!     text.split(' ').count()
//! }
//! ```

mod glue;
pub(crate) mod heap;
mod values;

use core::cell::UnsafeCell;
use core::ffi::CStr;
use core::fmt;

use solo5_abi::domain as abi;

#[doc(hidden)]
pub use glue::{Entry, Instance, call, serve};
pub use values::{Argument, Parameter, Reader, Value, Writer};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    /// The domain faulted or panicked. All that it owned is gone, and it is now stopped.
    Faulted,
    /// It faulted earlier, and hasn't been restarted.
    Stopped,
    /// The arguments and the result together are larger than the domain's heap.
    TooLarge,
    /// The domain's reply isn't a value of the function's type, so the domain is corrupt: restart it.
    BadReply,
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Faulted => "the domain faulted",
            Self::Stopped => "the domain has been stopped since a fault; restart it",
            Self::TooLarge => "the call's arguments and result are larger than the domain's heap",
            Self::BadReply => "the domain's reply is malformed; restart it",
        })
    }
}

impl core::error::Error for Error {}

/// [`#[solo5::domain]`](macro@crate::domain) defines one.
#[repr(transparent)]
pub struct Domain(UnsafeCell<abi::Domain>);

// SAFETY: a guest has one thread, and nothing interrupts it.
unsafe impl Sync for Domain {}

unsafe extern "C" {
    safe fn solo5_domain_restart(domain: &Domain);
}

impl Domain {
    #[inline]
    fn record(&self) -> abi::Domain {
        // SAFETY: only the bindings write it, and they aren't running.
        unsafe { *self.0.get() }
    }

    pub fn name(&self) -> &str {
        // SAFETY: the name never changes.
        let name = unsafe { &(*self.0.get()).name };
        CStr::from_bytes_until_nul(name).ok().and_then(|name| name.to_str().ok()).unwrap_or_default()
    }

    /// How often it has faulted since the guest started.
    pub fn faults(&self) -> u64 {
        self.record().faults
    }

    #[inline]
    pub fn is_stopped(&self) -> bool {
        self.record().rights == 0
    }

    /// Whether the caller is inside it.
    #[inline]
    pub fn is_running(&self) -> bool {
        let here: u64;
        // SAFETY: it reads a register.
        unsafe { core::arch::asm!("mov {}, rsp", out(reg) here, options(nomem, nostack, preserves_flags)) };
        let record = self.record();
        here.wrapping_sub(record.placement.stack) < record.stack_size
    }

    /// Puts it back as it was when the guest started, whether it is stopped or not. Only the main program may.
    pub fn restart(&self) {
        assert!(!heap::is_in_use(), "only the main program may restart a domain");
        solo5_domain_restart(self);
    }
}
