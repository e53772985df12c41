//! Every system call that the core makes once the process is sealed.

use crate::gate::host_call;

pub const STDOUT: u32 = 1;
pub const STDERR: u32 = 2;
pub const MMAP: u64 = 9;
pub const MPROTECT: u64 = 10;
pub const PKEY_MPROTECT: u64 = 329;
pub const EAGAIN: u64 = 11;
pub const POLLIN: u16 = 1;
pub const POLLOUT: u16 = 4;
const NANOSECONDS: u64 = 1_000_000_000;

/// The error is an errno. It is never `EINTR`.
pub type Result = core::result::Result<u64, u64>;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Watch {
    pub descriptor: u32,
    pub events: u16,
    pub happened: u16,
}

/// # Safety
/// The kernel must be free to use the memory that the arguments name, as that call does.
pub unsafe fn call_with(call: &[u64; 7]) -> Result {
    loop {
        // SAFETY: the caller's promise.
        match unsafe { host_call(call) } {
            // A tick.
            -4 => {}
            errno @ ..0 => return Err(errno.unsigned_abs()),
            value => return Ok(value.unsigned_abs()),
        }
    }
}

/// # Safety
/// As [`call_with`].
pub unsafe fn call(number: u64, a: u64, b: u64, c: u64, d: u64) -> Result {
    // SAFETY: the caller's promise.
    unsafe { call_with(&[number, a, b, c, d, 0, 0]) }
}

pub fn read(descriptor: u32, buffer: &mut [u8]) -> Result {
    // SAFETY: it writes within `buffer`.
    unsafe { call(0, descriptor.into(), buffer.as_mut_ptr() as u64, buffer.len() as u64, 0) }
}

pub fn write(descriptor: u32, buffer: &[u8]) -> Result {
    // SAFETY: it reads within `buffer`.
    unsafe { call(1, descriptor.into(), buffer.as_ptr() as u64, buffer.len() as u64, 0) }
}

/// Waits for room even where the caller handed us a descriptor that doesn't block.
pub fn write_all(descriptor: u32, mut buffer: &[u8]) -> Result {
    while !buffer.is_empty() {
        match write(descriptor, buffer) {
            Ok(written) => buffer = &buffer[index(written)..],
            Err(EAGAIN) => _ = poll(&mut [Watch { descriptor, events: POLLOUT, happened: 0 }], u64::MAX)?,
            Err(errno) => return Err(errno),
        }
    }
    Ok(0)
}

pub fn read_at(descriptor: u32, buffer: &mut [u8], offset: u64) -> Result {
    // SAFETY: it writes within `buffer`.
    unsafe { call(17, descriptor.into(), buffer.as_mut_ptr() as u64, buffer.len() as u64, offset) }
}

pub fn write_at(descriptor: u32, buffer: &[u8], offset: u64) -> Result {
    // SAFETY: it reads within `buffer`.
    unsafe { call(18, descriptor.into(), buffer.as_ptr() as u64, buffer.len() as u64, offset) }
}

pub fn sync_data(descriptor: u32) -> Result {
    // SAFETY: it names no memory.
    unsafe { call(75, descriptor.into(), 0, 0, 0) }
}

pub fn poll(watches: &mut [Watch], nanoseconds: u64) -> Result {
    // The kernel writes the time left here, and so resumes the call after a SIGSTOP without `restart_syscall`.
    let mut timeout = [nanoseconds / NANOSECONDS, nanoseconds % NANOSECONDS];
    // Without one, the kernel starts no timer.
    let timeout = if nanoseconds == u64::MAX { 0 } else { timeout.as_mut_ptr() as u64 };
    // SAFETY: it writes within `watches` and `timeout`.
    unsafe { call(271, watches.as_mut_ptr() as u64, watches.len() as u64, timeout, 0) }
}

/// Returns seconds and nanoseconds.
pub fn clock(clock: u64) -> core::result::Result<[u64; 2], u64> {
    let mut time = [0; 2];
    // SAFETY: it writes within `time`.
    unsafe { call(228, clock, time.as_mut_ptr() as u64, 0, 0) }.map(|_| time)
}

pub fn nanoseconds([seconds, nanoseconds]: [u64; 2]) -> u64 {
    seconds * NANOSECONDS + nanoseconds
}

pub fn exit(status: u64) -> ! {
    loop {
        // SAFETY: it names no memory.
        _ = unsafe { call(231, status, 0, 0, 0) };
    }
}

#[expect(clippy::cast_possible_truncation, reason = "the core runs on x86-64 alone")]
pub const fn index(value: u64) -> usize {
    value as usize
}
