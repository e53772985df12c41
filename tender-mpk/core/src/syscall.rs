//! Every system call that the core makes once the process is sealed.

use linux_raw_sys::errno::EINTR;
use linux_raw_sys::general::{
    __NR_clock_gettime, __NR_exit_group, __NR_fdatasync, __NR_mmap, __NR_ppoll, __NR_pread64, __NR_pwrite64, __NR_read,
    __NR_write,
};

use crate::gate::host_call;

pub const STDOUT: u32 = 1;
pub const STDERR: u32 = 2;
pub const EAGAIN: u64 = linux_raw_sys::errno::EAGAIN as u64;
pub const POLLIN: u16 = 1;
pub const POLLOUT: u16 = 4;
const NANOSECONDS: u64 = 1_000_000_000;

/// The error is an errno. It is never `EINTR`.
pub type Result = core::result::Result<u64, u64>;

/// `struct pollfd`. `ppoll` passes over a descriptor of `u32::MAX`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Watch {
    pub descriptor: u32,
    pub events: u16,
    pub happened: u16,
}

/// # Safety
/// The kernel must be free to use the memory that the arguments name, as that call does.
unsafe fn call_with(call: &[u64; 7]) -> Result {
    loop {
        // SAFETY: the caller's promise.
        match unsafe { host_call(call) } {
            // A tick.
            errno if errno == -i64::from(EINTR) => {}
            errno @ ..0 => return Err(errno.unsigned_abs()),
            value => return Ok(value.unsigned_abs()),
        }
    }
}

/// # Safety
/// As [`call_with`].
pub unsafe fn call(number: u32, a: u64, b: u64, c: u64, d: u64) -> Result {
    // SAFETY: the caller's promise.
    unsafe { call_with(&[number.into(), a, b, c, d, 0, 0]) }
}

/// # Safety
/// Nothing of the core's lies there.
pub unsafe fn map(start: u64, length: u64, rights: u64, flags: u32, descriptor: u32, offset: u64) -> Result {
    // SAFETY: the caller's promise.
    unsafe { call_with(&[__NR_mmap.into(), start, length, rights, flags.into(), descriptor.into(), offset]) }
}

pub fn read(descriptor: u32, buffer: &mut [u8]) -> Result {
    // SAFETY: it writes within `buffer`.
    unsafe { call(__NR_read, descriptor.into(), buffer.as_mut_ptr() as u64, buffer.len() as u64, 0) }
}

pub fn write(descriptor: u32, buffer: &[u8]) -> Result {
    // SAFETY: it reads within `buffer`.
    unsafe { call(__NR_write, descriptor.into(), buffer.as_ptr() as u64, buffer.len() as u64, 0) }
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

/// Prints a line on stderr.
pub fn say(parts: &[&[u8]]) {
    [&[&b"solo5-nabla: "[..]], parts, &[b"\n"]].into_iter().flatten().for_each(|part| _ = write_all(STDERR, part));
}

pub fn read_at(descriptor: u32, buffer: &mut [u8], offset: u64) -> Result {
    // SAFETY: it writes within `buffer`.
    unsafe { call(__NR_pread64, descriptor.into(), buffer.as_mut_ptr() as u64, buffer.len() as u64, offset) }
}

pub fn write_at(descriptor: u32, buffer: &[u8], offset: u64) -> Result {
    // SAFETY: it reads within `buffer`.
    unsafe { call(__NR_pwrite64, descriptor.into(), buffer.as_ptr() as u64, buffer.len() as u64, offset) }
}

pub fn sync_data(descriptor: u32) -> Result {
    // SAFETY: it names no memory.
    unsafe { call(__NR_fdatasync, descriptor.into(), 0, 0, 0) }
}

pub fn poll(watches: &mut [Watch], nanoseconds: u64) -> Result {
    // The kernel writes the time left here, and so resumes the call after a SIGSTOP without `restart_syscall`.
    let mut timeout = [nanoseconds / NANOSECONDS, nanoseconds % NANOSECONDS];
    // Without one, the kernel starts no timer.
    let timeout = if nanoseconds == u64::MAX { 0 } else { timeout.as_mut_ptr() as u64 };
    // SAFETY: it writes within `watches` and `timeout`.
    unsafe { call(__NR_ppoll, watches.as_mut_ptr() as u64, watches.len() as u64, timeout, 0) }
}

/// Returns seconds and nanoseconds.
pub fn clock(clock: u64) -> core::result::Result<[u64; 2], u64> {
    let mut time = [0; 2];
    // SAFETY: it writes within `time`.
    unsafe { call(__NR_clock_gettime, clock, time.as_mut_ptr() as u64, 0, 0) }.map(|_| time)
}

pub fn nanoseconds([seconds, nanoseconds]: [u64; 2]) -> u64 {
    seconds * NANOSECONDS + nanoseconds
}

pub fn exit(status: u64) -> ! {
    loop {
        // SAFETY: it names no memory.
        _ = unsafe { call(__NR_exit_group, status, 0, 0, 0) };
    }
}

#[expect(clippy::cast_possible_truncation, reason = "the core runs on x86-64 alone")]
pub const fn index(value: u64) -> usize {
    value as usize
}
