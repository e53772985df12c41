//! The library OS as a guest. It lays out our part of the address space, and hands `libos` its platform.
//!
//! Above the program's addresses lie our stacks, then the shared memory, then the root image. The shared memory holds
//! the launcher's message, then the heap, then the pages.

#![no_std]

extern crate alloc;

mod cores;
mod devices;
mod heap;
mod runtime;
mod tender;
mod trim;

use alloc::boxed::Box;
use core::fmt::Display;

use libos::platform::USER_END;
use libos::platform::convert::to_usize;
use libos::platform::{Machine, PageSource};
use libos_launch::Launch;
use solo5_abi::linux::rights::{READ, WRITE};
use solo5_abi::linux::{HIGH_ARENA, feature, source};
use solo5_abi::nabla::call;

use tender::Tender;

const STACKS_START: u64 = USER_END + (1 << 20);
const SHARED_START: u64 = USER_END + (65 << 30) + (1 << 20);
const LARGEST_SHARED: u64 = 1 << 40;

#[unsafe(no_mangle)]
extern "C" fn solo5_app_main() -> ! {
    // Only the `linux` policy knows this call.
    let probe = tender::hypercall(solo5_abi::linux::call::MAP, [STACKS_START, 4096, source::ZEROES, 0]);
    if probe.is_err() {
        refuse("this is the library OS, which needs a Linux program; see `solo5-nabla build --help`");
    }
    let info = tender::info();
    let shared_size = info.shared_size.min(LARGEST_SHARED);
    let shared = map(SHARED_START, shared_size, READ | WRITE, PageSource::Shared(0));
    let root = map(SHARED_START + shared_size, info.root_size, READ, PageSource::Root(0));

    let pages_start = (shared_size / 2) & !0xfff;
    // SAFETY: nothing else uses this part of the shared memory.
    unsafe { heap::create(shared + info.launch_size.next_multiple_of(64)..shared + pages_start) };
    // SAFETY: both stay mapped. Nothing writes to the root, or to the message until it has been decoded.
    let (message, root) = unsafe { (bytes(shared, info.launch_size), bytes(root, info.root_size)) };

    let machine = Machine {
        launch: Launch::decode(message).unwrap_or_else(|error| refuse(error)),
        root,
        shared_base: shared,
        page_offsets: pages_start..shared_size - solo5_abi::fork::TRIM_SIZE,
        // The tender keeps a gibibyte below its image, in which the gate lies.
        high_arena_end: HIGH_ARENA.end.min((info.boot.gate - (2 << 30)) & !0xfff),
        writable_code: info.features & feature::WRITABLE_CODE != 0,
        scans_code: info.features & (feature::WRITABLE_CODE | feature::KEYS) == feature::KEYS,
        restore_state: info.restore_state,
        clock_gettime: info.boot.clock_gettime,
        wall: info.wall,
        ..devices::find()
    };
    _ = tender::hypercall(call::SET_TRAP_HANDLER, [libos::platform::arch::on_trap as *const () as u64, 0, 0, 0]);
    // SAFETY: the tender calls this function once.
    unsafe { libos::boot::run(Box::leak(Box::new(Tender::new(STACKS_START..SHARED_START))), machine) }
}

fn map(start: u64, size: u64, rights: u64, source: PageSource) -> u64 {
    if let Err(error) = tender::map(start..start + size.next_multiple_of(4096), rights, source) {
        refuse(format_args!(
            "the host refused the guest's memory: {error:?}; lower its memory limit, or raise `ulimit -v`"
        ));
    }
    start
}

/// # Safety
/// The range stays mapped and unchanged.
unsafe fn bytes(start: u64, size: u64) -> &'static [u8] {
    // SAFETY: the caller's promise.
    unsafe { core::slice::from_raw_parts(start as *const u8, to_usize(size)) }
}

fn refuse(why: impl Display) -> ! {
    runtime::die(why, 1)
}
