//! What comes with a signal.

use alloc::format;
use alloc::string::String;

use crate::platform::convert::Integer;
use crate::platform::plain;
use crate::task::Context;

/// Linux's `siginfo_t`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Info {
    pub signal: u32,
    pub errno: i32,
    pub code: i32,
    padding: u32,
    /// The sender's process and user, a timer's id and overruns, or the halves of a fault's address.
    pub source: [u32; 2],
    pub value: u64,
    rest: [u64; 12],
}
plain!(Info);

const _: () = assert!(size_of::<Info>() == 128);

impl Info {
    pub fn new(signal: u32, code: i32, source: [u32; 2], value: u64) -> Self {
        Self { signal, code, source, value, ..Self::default() }
    }

    pub fn with_signal(self, signal: u32) -> Self {
        Self { signal, ..self }
    }

    /// A child's user and system time.
    pub fn with_times(mut self, times: [u64; 2]) -> Self {
        self.rest[..2].copy_from_slice(&times);
        self
    }

    pub fn from_caller(signal: u32, code: i32, cx: &Context) -> Self {
        Self::new(signal, code, [cx.process_id().cast_unsigned(), cx.credentials().user.real], 0)
    }

    pub fn of_fault(signal: u32, code: i32, address: u64) -> Self {
        Self::new(signal, code, [address.low_bits::<u32>(), (address >> 32) as u32], 0)
    }
}

pub fn name(signal: u32) -> String {
    const NAMES: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP \
                         TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";
    NAMES.split(' ').nth(signal as usize - 1).map_or_else(|| format!("signal {signal}"), |name| format!("SIG{name}"))
}
