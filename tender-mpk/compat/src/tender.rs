//! The tender, as both shims use it.

use core::arch::asm;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use solo5_abi::nabla::{BootInfo, Gate, Reply, call, clock};

const NANOSECONDS: u64 = 1_000_000_000;

static GATE: AtomicU64 = AtomicU64::new(0);
static CLOCK_GETTIME: AtomicU64 = AtomicU64::new(0);

pub fn remember(boot: &BootInfo) {
    GATE.store(boot.gate, Relaxed);
    CLOCK_GETTIME.store(boot.clock_gettime, Relaxed);
}

pub fn memory_end(boot: &BootInfo) -> u64 {
    boot.heap_start + boot.heap_size
}

/// The core checks every address, so a bad one is refused.
pub fn call(number: u64, [a, b, c, d]: [u64; 4]) -> Reply {
    // SAFETY: `remember` stored the gate before the image ran.
    unsafe { core::mem::transmute::<u64, Gate>(GATE.load(Relaxed))(number, a, b, c, d) }
}

pub fn exit(status: u64) -> ! {
    loop {
        call(call::EXIT, [status, 0, 0, 0]);
    }
}

/// Stores seconds and nanoseconds.
pub fn read_clock(which: u64, time: &mut [u64; 2]) {
    type ClockGettime = Option<extern "C" fn(u64, &mut [u64; 2]) -> i32>;
    // SAFETY: it is the vDSO's function, or 0.
    match unsafe { core::mem::transmute::<u64, ClockGettime>(CLOCK_GETTIME.load(Relaxed)) } {
        Some(clock_gettime) => _ = clock_gettime(which, time),
        None => {
            let now = call(call::CLOCK, [which, 0, 0, 0]).value;
            *time = [now / NANOSECONDS, now % NANOSECONDS];
        }
    }
}

pub fn nanoseconds([seconds, nanoseconds]: [u64; 2]) -> u64 {
    seconds.saturating_mul(NANOSECONDS).saturating_add(nanoseconds)
}

pub fn now(which: u64) -> u64 {
    let mut time = [0; 2];
    read_clock(which, &mut time);
    nanoseconds(time)
}

/// Sleeps until the monotonic clock reaches `deadline` or a device is ready, and returns the ready set.
pub fn sleep_until(deadline: u64) -> u64 {
    loop {
        let timeout = deadline.saturating_sub(now(clock::MONOTONIC));
        let ready = call(call::POLL, [timeout, 0, 0, 0]).value;
        if ready != 0 || timeout == 0 || now(clock::MONOTONIC) >= deadline {
            return ready;
        }
    }
}

/// False for an address outside user space, as `arch_prctl` has it.
pub fn set_tls_base(base: u64) -> bool {
    let valid = base < 1 << 47;
    if valid {
        // SAFETY: neither the shim nor the core has thread-local storage.
        unsafe { asm!("wrfsbase {}", in(reg) base, options(nostack, preserves_flags)) };
    }
    valid
}
