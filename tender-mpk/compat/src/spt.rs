//! Solo5's spt ABI: nine Linux system calls, on descriptors that exist only here.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use solo5_abi::nabla::{BootInfo, Registers, Reply, call, clock, status};
use tender_plan::compat::{SPT_STUBS, TOKEN_BASE, spt_call};

use crate::tender;

const SIGSYS: i32 = 31;
const STDOUT: u64 = 1;
/// The epoll and timer descriptors: any numbers do.
const EPOLL: u64 = 100;
const TIMER: u64 = 101;
/// What `epoll_pwait` reports for the timer, in place of a handle.
const TIMER_EVENT: u64 = 0xffff_fffe;
const ARCH_SET_FS: u64 = 0x1002;
const EPERM: i64 = -1;
const EIO: i64 = -5;
const EAGAIN: i64 = -11;
const EINVAL: i64 = -22;

/// When the timer fires.
static DEADLINE: AtomicU64 = AtomicU64::new(0);

pub fn boot_info(boot: &BootInfo) -> *const u64 {
    static mut INFO: [u64; 5] = [0; 5];
    let info = [tender::memory_end(boot), boot.heap_start, boot.command_line, boot.manifest, EPOLL | TIMER << 32];
    // SAFETY: this runs once, before the image does.
    unsafe { INFO = info };
    (&raw const INFO).cast()
}

/// Serves a `syscall` instruction that the loader didn't recognise.
pub unsafe extern "C" fn on_trap(signal: i32, _: i32, registers: *mut Registers) -> bool {
    // SAFETY: they lie in the signal's frame.
    let r = unsafe { &mut *registers };
    let Some(&number) = SPT_STUBS.iter().find(|number| u64::from(**number) == r.rax) else { return false };
    if signal != SIGSYS || !is_allowed(number, r.rdi) {
        return false;
    }
    // SAFETY: a bad pointer faults, as the image's own would.
    r.rax = unsafe { call(r.rdi, r.rsi, r.rdx, r.r10, number) }.cast_unsigned();
    true
}

/// What Solo5's own filter would kill is reported here too.
fn is_allowed(number: u32, first: u64) -> bool {
    match number {
        spt_call::WRITE => first == STDOUT || handle(first).is_some(),
        spt_call::READ | spt_call::PREAD64 | spt_call::PWRITE64 => handle(first).is_some(),
        spt_call::ARCH_PRCTL => first == ARCH_SET_FS,
        spt_call::CLOCK_GETTIME => first <= clock::MONOTONIC,
        spt_call::EPOLL_PWAIT => first == EPOLL,
        spt_call::TIMERFD_SETTIME => first == TIMER,
        _ => true,
    }
}

fn handle(descriptor: u64) -> Option<u64> {
    descriptor.checked_sub(TOKEN_BASE.unsigned_abs().into()).filter(|handle| (1..64).contains(handle))
}

/// Returns what Linux would: a count, or a negative errno.
pub unsafe extern "C" fn call(a: u64, b: u64, c: u64, d: u64, number: u32) -> i64 {
    let device = handle(a).unwrap_or(0);
    let count = |reply: Reply, count: u64| match reply.status {
        status::OK => count.cast_signed(),
        status::AGAIN => EAGAIN,
        status::INVALID => EINVAL,
        _ => EIO,
    };
    match number {
        spt_call::CLOCK_GETTIME if a <= clock::MONOTONIC => {
            // SAFETY: the image passes a timespec.
            tender::read_clock(a, unsafe { &mut *(b as *mut [u64; 2]) });
            0
        }
        spt_call::READ => {
            let reply = tender::call(call::NET_READ, [device, b, c, 0]);
            count(reply, reply.value)
        }
        spt_call::WRITE if a == STDOUT => count(tender::call(call::CONSOLE_WRITE, [b, c, 0, 0]), c),
        spt_call::WRITE => count(tender::call(call::NET_WRITE, [device, b, c, 0]), c),
        spt_call::PREAD64 => count(tender::call(call::BLOCK_READ, [device, d, b, c]), c),
        spt_call::PWRITE64 => count(tender::call(call::BLOCK_WRITE, [device, d, b, c]), c),
        spt_call::ARCH_PRCTL if a == ARCH_SET_FS => {
            if tender::set_tls_base(b) {
                0
            } else {
                EPERM
            }
        }
        spt_call::TIMERFD_SETTIME => {
            // To Linux a deadline of 0 disarms the timer, which hangs images from before 0.9. Here it has passed.
            // SAFETY: the image passes an itimerspec: an interval, then the deadline.
            DEADLINE.store(tender::nanoseconds(unsafe { (c as *const [u64; 2]).add(1).read_unaligned() }), Relaxed);
            0
        }
        // SAFETY: the image passes room for that many events.
        spt_call::EPOLL_PWAIT => unsafe { wait(b as *mut Event, c) },
        spt_call::EXIT_GROUP => tender::exit(a),
        _ => EINVAL,
    }
}

#[repr(C, packed)]
struct Event {
    events: u32,
    data: u64,
}

unsafe fn wait(events: *mut Event, room: u64) -> i64 {
    const EPOLLIN: u32 = 1;
    let mut ready = tender::sleep_until(DEADLINE.load(Relaxed));
    let mut count = 0;
    while count < room && (count == 0 || ready != 0) {
        let data = if ready == 0 { TIMER_EVENT } else { ready.trailing_zeros().into() };
        ready &= ready.wrapping_sub(1);
        // SAFETY: the caller's promise.
        unsafe {
            *((events as u64 + count * size_of::<Event>() as u64) as *mut Event) = Event { events: EPOLLIN, data }
        };
        count += 1;
    }
    count.cast_signed()
}
