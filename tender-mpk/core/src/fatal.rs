//! How a guest, or a domain's call, ends after a fault; and how the core gives up.
//!
//! `tender_report` puts a fault into words. It is entered as a guest is, and comes back by a hypercall.

use core::mem::{MaybeUninit, offset_of};
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use solo5_abi::nabla::Gate;
use tender_plan::report::{Fault, Input};
use tender_plan::signal::{Frame, SIGSYS};
use tender_plan::with_keys;

use crate::memory::GuestRange;
use crate::syscall::{self, STDERR};
use crate::{cores, domain, gate, plan, rights, seal, stream, trap};

/// On the signal stack: below the frames that a debugger may want, and above room for a tick's.
const REPORTERS_STACK: u64 = 40 << 10;

/// Under the key that all guest code can read.
#[unsafe(link_section = ".open.report")]
static mut INPUT: MaybeUninit<Input> = MaybeUninit::zeroed();
static IS_REPORTING: AtomicBool = AtomicBool::new(false);
static ENDS_ONLY_DOMAIN: AtomicBool = AtomicBool::new(false);

pub fn is_reporting() -> bool {
    IS_REPORTING.load(Relaxed)
}

pub fn report(frame: &Frame) -> ! {
    let input = describe(frame, gate::interrupted_core(), gate::entry());
    // No tick may lead back to the guest's own code.
    trap::HANDLER.store(0, Relaxed);
    rights::set(with_keys(0));
    // SAFETY: nothing on the core's stacks is needed again.
    unsafe { gate::leave_for(reporter(), input, plan::get().signal_stack + REPORTERS_STACK) }
}

pub fn reporter() -> u64 {
    tender_report::report_fault as *const () as u64
}

/// Returns the reporter's argument. After a fault in the reporter itself, or beside it, there is no report.
pub fn describe(frame: &Frame, interrupted_core: bool, gate: Gate) -> u64 {
    if IS_REPORTING.swap(true, Relaxed) && (frame.signal.is_raised() || cores::is_shared()) {
        die(frame);
    }
    ENDS_ONLY_DOMAIN.store(frame.signal.is_raised() && domain::running().is_some(), Relaxed);
    let fault = Fault {
        frame: *frame,
        rights: rights::current(),
        interrupted_core,
        domain_gave_up: domain::GAVE_UP.swap(false, Relaxed),
        gate,
        core_code: seal::core_code(),
        core_data: seal::core_data().start..rights::pages(false).end,
        core_stack: seal::core_stack(),
        vdso: seal::vdso(),
    };
    let (input, guest) = ((&raw mut INPUT).cast::<Input>(), plan::array(plan::get().for_report));
    // SAFETY: the loader has checked the length.
    unsafe {
        (&raw mut (*input).guest).cast::<u8>().copy_from(guest.as_ptr(), guest.len());
        (&raw mut (*input).fault).write(fault);
    }
    input as u64
}

pub fn end_report(text: GuestRange) -> ! {
    _ = stream::write(STDERR.into(), text);
    // SAFETY: a frame is all integers. It is wiped, since other domains can read it.
    let frame = unsafe { (&raw mut (*(&raw mut INPUT).cast::<Input>()).fault.frame).replace(core::mem::zeroed()) };
    if ENDS_ONLY_DOMAIN.load(Relaxed) {
        IS_REPORTING.store(false, Relaxed);
        domain::fail_call();
    }
    die(&frame)
}

/// Dies by the signal, leaving a frame from which a debugger finds the guest's registers in the core dump.
fn die(frame: &Frame) -> ! {
    let plan = plan::get();
    if plan.fault_status != 0 {
        syscall::exit(plan.fault_status);
    }
    // Above the red zone, and too low for another frame.
    let base = if cores::is_shared() { cores::stacks_of(cores::true_number()) } else { plan.signal_stack };
    let copy = base + 512;
    let context = copy + offset_of!(Frame, context) as u64;
    // SAFETY: it is this task's own signal stack, far below any frame, and neither returns.
    unsafe {
        (copy as *mut Frame).write(*frame);
        (base as *mut [u8; 9]).write(gate::__restore_rt);
        if frame.signal.number == SIGSYS { gate::die_by_sigsys(context) } else { gate::die_by_segv(context, base) }
    }
}

/// Ends the process with a message that has a number in it.
pub fn give_up(before: [&[u8]; 3], number: u64, after: &[u8], status: u64) -> ! {
    let digits = [1000, 100, 10, 1].map(|unit| b'0' + (number / unit % 10) as u8);
    let zeroes = digits.iter().take_while(|digit| **digit == b'0').count();
    syscall::say(&[before[0], before[1], before[2], &digits[zeroes..], after]);
    syscall::exit(status)
}

pub fn refuse_start(why: &str) -> ! {
    syscall::say(&[why.as_bytes()]);
    syscall::exit(1)
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    let (file, line) = info.location().map_or(("", 0), |place| (place.file(), place.line()));
    give_up([b"a bug in the tender's core ended the guest, at ", file.as_bytes(), b":"], line.into(), b"", 255)
}
