//! `solo5.h` and `solo5_nabla.h`.

use core::ffi::{c_char, c_int};

use solo5_abi::nabla::{BlockCompletion, BlockRequest};

/// `solo5_result_t`
pub type Status = u32;

#[repr(C)]
pub struct StartInfo {
    pub cmdline: *const c_char,
    pub heap_start: *mut u8,
    pub heap_size: usize,
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct NetInfo {
    pub mac_address: [u8; 6],
    pub mtu: usize,
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct BlockInfo {
    pub capacity: u64,
    pub block_size: usize,
}

unsafe extern "C" {
    pub safe fn solo5_exit(status: c_int) -> !;
    pub safe fn solo5_clock_monotonic() -> u64;
    pub safe fn solo5_clock_wall() -> u64;
    pub safe fn solo5_yield(deadline: u64, ready: &mut u64);
    pub fn solo5_console_write(buffer: *const u8, size: usize);
    pub fn solo5_entropy(buffer: *mut u8, size: usize) -> Status;

    pub fn solo5_net_acquire(name: *const c_char, handle: &mut u64, info: &mut NetInfo) -> Status;
    pub fn solo5_net_write(handle: u64, buffer: *const u8, size: usize) -> Status;
    pub fn solo5_net_read(handle: u64, buffer: *mut u8, size: usize, length: &mut usize) -> Status;

    pub fn solo5_block_acquire(name: *const c_char, handle: &mut u64, info: &mut BlockInfo) -> Status;
    pub fn solo5_block_write(handle: u64, offset: u64, buffer: *const u8, size: usize) -> Status;
    pub fn solo5_block_read(handle: u64, offset: u64, buffer: *mut u8, size: usize) -> Status;
    pub safe fn solo5_block_flush(handle: u64) -> Status;
    pub fn solo5_block_submit(handle: u64, requests: *const BlockRequest, count: usize, taken: &mut usize) -> Status;
    pub fn solo5_block_collect(handle: u64, into: *mut BlockCompletion, room: usize, count: &mut usize) -> Status;
}
