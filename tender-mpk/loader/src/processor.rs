//! What the host's processor offers a guest.

use std::arch::x86_64::_rdtsc;
use std::time::{Duration, Instant};

use nabla_host::text::say;

use crate::{Error, Keys, Options};

/// Asks the kernel, since under a hypervisor `cpuid` takes far longer, and since an outer filter may forbid keys.
pub fn has_keys() -> bool {
    // SAFETY: no memory gets the key.
    unsafe {
        let key = libc::syscall(libc::SYS_pkey_alloc, 0, 0);
        key > 0 && libc::syscall(libc::SYS_pkey_free, key) == 0
    }
}

pub fn has_tls_instructions() -> bool {
    const HWCAP2_FSGSBASE: u64 = 2;
    // SAFETY: it only reads the auxiliary vector.
    unsafe { libc::getauxval(libc::AT_HWCAP2) & HWCAP2_FSGSBASE != 0 }
}

pub fn choose_keys(wanted: Keys) -> Result<bool, Error> {
    match wanted {
        _ if !has_tls_instructions() => Err(Error::NoTlsInstructions),
        Keys::Off => Ok(false),
        Keys::Auto => Ok(has_keys()),
        Keys::Require => has_keys().then_some(true).ok_or(Error::NoKeys),
    }
}

pub fn warn_of_weakness(options: &Options, keys: bool, has_domains: bool) {
    if has_domains && !keys {
        say("running without protection keys, so this guest's domains aren't enforced");
    } else if options.keys == Keys::Auto && !keys {
        say("running without protection keys, which this host lacks; --mpk=off silences this");
    }
    if options.executable_heap {
        say("--x-exec-heap lets the guest write code, so protection keys catch its bugs but not attacks");
    }
}

/// Measures the time-stamp counter against the monotonic clock, to about 10 parts in a million. Linux tells user space
/// the frequency nowhere.
pub fn tsc_frequency() -> u64 {
    // The tightest of several tries is the one that nothing interrupted.
    let sample = || {
        // SAFETY: every x86-64 processor has the instruction.
        let tries = (0..16).map(|_| unsafe { (_rdtsc(), Instant::now(), _rdtsc()) });
        let (before, time, after) =
            tries.min_by_key(|(before, _, after)| after.wrapping_sub(*before)).expect("16 tries");
        (before.midpoint(after), time)
    };
    let (first, start) = sample();
    std::thread::sleep(Duration::from_millis(2));
    let (last, end) = sample();
    let frequency = u128::from(last.wrapping_sub(first)) * 1_000_000_000 / (end - start).as_nanos().max(1);
    u64::try_from(frequency).unwrap_or(u64::MAX).max(1)
}
