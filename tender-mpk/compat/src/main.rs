//! Runs Solo5's own images. To the core this is the guest: it has the image's rights and no more, so it checks nothing
//! for the tender's sake.

#![no_std]
#![no_main]

mod hvt;
mod spt;
mod tender;

use solo5_abi::nabla::{TrapHandler, call};
use solo5_abi::note::Target;
use tender_bare as _;
use tender_plan::compat::{SPT_STUBS, STUB_SIZE, ShimInfo};

core::arch::global_asm!(
    include_str!("entry.s"),
    hvt_call = sym hvt::call,
    main = sym main,
    spt_call = sym spt::call,
    stubs = sym STUBS,
    stub_count = const SPT_STUBS.len(),
    stub_size = const STUB_SIZE,
);

static STUBS: [u32; SPT_STUBS.len()] = SPT_STUBS;

unsafe extern "C" {
    fn enter_image(boot_info: *const u64, entry: u64, stack_top: u64) -> !;
}

extern "C" fn main(info: &'static ShimInfo) -> ! {
    tender::remember(&info.boot);
    let (boot_info, on_trap): (_, TrapHandler) = if info.target == Target::Spt as u64 {
        (spt::boot_info(&info.boot), spt::on_trap)
    } else {
        (hvt::boot_info(&info.boot, info.tsc_frequency), hvt::on_trap)
    };
    tender::call(call::SET_TRAP_HANDLER, [on_trap as usize as u64, 0, 0, 0]);
    // SAFETY: the loader has mapped the image, and nothing on this stack is needed again.
    unsafe { enter_image(boot_info, info.entry, tender::memory_end(&info.boot)) }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    tender::exit(255)
}
