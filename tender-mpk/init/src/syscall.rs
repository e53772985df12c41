//! The system calls of the init process, which has no libc.

use core::arch::asm;
use core::ffi::CStr;

use linux_raw_sys::general::{
    __NR_clock_gettime, __NR_close, __NR_exit_group, __NR_fallocate, __NR_fcntl, __NR_mmap, __NR_pidfd_open,
    __NR_ppoll, __NR_prctl, __NR_read, __NR_seccomp, __NR_write, CLOCK_MONOTONIC, F_GETLEASE, FALLOC_FL_KEEP_SIZE,
    FALLOC_FL_PUNCH_HOLE, MAP_SHARED,
};
use linux_raw_sys::prctl::PR_SET_NAME;

/// `struct pollfd`
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Watch {
    descriptor: u32,
    events: u16,
    pub happened: u16,
}

impl Watch {
    pub const ZERO: Self = Self { descriptor: 0, events: 0, happened: 0 };
    /// `ppoll` passes over a negative descriptor.
    pub const NONE: Self = Self::new(u32::MAX);

    pub const fn new(descriptor: u32) -> Self {
        const POLLIN: u16 = 1;
        Self { descriptor, events: POLLIN, happened: 0 }
    }

    pub fn is_none(self) -> bool {
        self.descriptor == Self::NONE.descriptor
    }

    pub fn close(&mut self) {
        if !self.is_none() {
            close(self.descriptor);
        }
        *self = Self::NONE;
    }
}

/// The error is an errno.
///
/// # Safety
/// The kernel must be free to use the memory that the arguments name, as that call does.
unsafe fn call(number: u32, given: &[u64]) -> Result<u64, u32> {
    let [a, b, c, d, e, f] = core::array::from_fn(|at| given.get(at).copied().unwrap_or(0));
    let result: i64;
    // SAFETY: the caller's promise.
    unsafe {
        asm!("syscall", inout("rax") i64::from(number) => result, in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d,
             in("r8") e, in("r9") f, out("rcx") _, out("r11") _, options(nostack));
    }
    u64::try_from(result).map_err(|_| u32::try_from(-result).unwrap_or(0))
}

/// # Safety
/// The file holds a `T` there, and others change it only through atomics.
pub unsafe fn map<T>(descriptor: u32, offset: u64, rights: u32) -> Result<&'static T, u32> {
    let arguments = [0, size_of::<T>() as u64, rights.into(), MAP_SHARED.into(), descriptor.into(), offset];
    // SAFETY: the mapping replaces nothing and is never removed; and the caller's promise.
    unsafe { call(__NR_mmap, &arguments).map(|address| &*(address as *const T)) }
}

pub fn set_name(name: &CStr) -> Result<u64, u32> {
    // SAFETY: it reads the name.
    unsafe { call(__NR_prctl, &[PR_SET_NAME.into(), name.as_ptr() as u64]) }
}

pub fn install_filter(instructions: &[u64]) -> Result<u64, u32> {
    const SECCOMP_SET_MODE_FILTER: u64 = 1;
    let program = [instructions.len() as u64, instructions.as_ptr() as u64];
    // SAFETY: it reads the program.
    unsafe { call(__NR_seccomp, &[SECCOMP_SET_MODE_FILTER, 0, program.as_ptr() as u64]) }
}

pub fn open_pidfd(process: i32) -> Result<u32, u32> {
    // SAFETY: it names no memory.
    unsafe { call(__NR_pidfd_open, &[process.unsigned_abs().into()]) }.map(|it| u32::try_from(it).unwrap_or(u32::MAX))
}

pub fn close(descriptor: u32) {
    // SAFETY: it names no memory.
    _ = unsafe { call(__NR_close, &[descriptor.into()]) };
}

pub fn wake(eventfd: u32) {
    // SAFETY: it reads 8 bytes.
    _ = unsafe { call(__NR_write, &[eventfd.into(), [1u64].as_ptr() as u64, 8]) };
}

pub fn clear(eventfd: u32) {
    let mut count = 0u64;
    // SAFETY: it writes `count`.
    _ = unsafe { call(__NR_read, &[eventfd.into(), &raw mut count as u64, 8]) };
}

pub fn punch_hole(descriptor: u32, offset: u64, length: u64) {
    let mode = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE;
    // SAFETY: of our memory, it can change only words that others may change at any time.
    _ = unsafe { call(__NR_fallocate, &[descriptor.into(), mode.into(), offset, length]) };
}

/// While a writer waits, it is `F_UNLCK`.
pub fn get_lease(descriptor: u32) -> Result<u64, u32> {
    // SAFETY: it names no memory.
    unsafe { call(__NR_fcntl, &[descriptor.into(), F_GETLEASE.into()]) }
}

/// Of the monotonic clock.
pub fn seconds() -> u64 {
    let mut time = [0u64; 2];
    // SAFETY: it writes `time`.
    _ = unsafe { call(__NR_clock_gettime, &[CLOCK_MONOTONIC.into(), time.as_mut_ptr() as u64]) };
    time[0]
}

pub fn poll(watches: &mut [Watch], nanoseconds: Option<u64>) {
    const SECOND: u64 = 1_000_000_000;
    let mut timeout = nanoseconds.map(|nanoseconds| [nanoseconds / SECOND, nanoseconds % SECOND]);
    let timeout = timeout.as_mut().map_or(0, |timeout| timeout.as_mut_ptr() as u64);
    // SAFETY: it writes within `watches` and `timeout`.
    _ = unsafe { call(__NR_ppoll, &[watches.as_mut_ptr() as u64, watches.len() as u64, timeout]) };
}

pub fn exit(status: u64) -> ! {
    loop {
        // SAFETY: it names no memory.
        _ = unsafe { call(__NR_exit_group, &[status]) };
    }
}
