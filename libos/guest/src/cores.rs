//! The gate and the traps of a process that has several cores. See [`solo5_abi::cores`].

use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use libos::platform::PageSource;
use libos::platform::arch::{self, CoresState};
use libos::platform::convert::Integer;
use libos::platform::errno::{Errno, Result};
use solo5_abi::cores::{MOST_CORES, Sharing, TRAP_STACK_SIZE, Trap, call};
use solo5_abi::linux::rights::{READ, WRITE};
use solo5_abi::nabla::Reply;

use crate::tender::{self, errno, hypercall, info};

static IS_SHARED: AtomicBool = AtomicBool::new(false);
static mut SHARING: Sharing = Sharing { token: 0, entry: 0, handler: 0, trap_stacks: 0, gate: 0 };

#[inline]
pub fn is_shared() -> bool {
    IS_SHARED.load(Relaxed)
}

pub fn call_gate(core: u64, number: u64, [a, b, c, d]: [u64; 4]) -> Reply {
    type Gate = extern "C" fn(u64, u64, u64, u64, u64, u64) -> Reply;
    // SAFETY: the tender gave us this function, and the token was last written while there was one core.
    unsafe { core::mem::transmute::<u64, Gate>(info().cores.gate)(core << 32 | number, a, b, c, d, SHARING.token) }
}

extern "C" fn reporters_gate(number: u64, a: u64, b: u64, c: u64, d: u64) -> Reply {
    call_gate(info().cores.count, number, [a, b, c, d])
}

unsafe extern "C" fn on_trap(trap: *mut Trap) -> ! {
    // SAFETY: only the tender calls this.
    unsafe { arch::on_trap_of_core(trap) };
    // This task has claimed no core. The one that its selectors name may be in the gate, or on its way with the lock.
    call_gate(info().cores.count + 1, call::DECLINE, [trap as u64, 0, 0, 0]);
    unreachable!("the tender can read the frame")
}

/// The addresses that [`start`] needs: for the cores' state, and then their trap stacks.
pub const ROOM: u64 = size_of::<CoresState>() as u64 + MOST_CORES as u64 * TRAP_STACK_SIZE;

fn share(room: u64) -> Result<()> {
    let (cores, trap_stacks) = (&info().cores, room + size_of::<CoresState>() as u64);
    tender::map(room..trap_stacks + cores.count * TRAP_STACK_SIZE, READ | WRITE, PageSource::Zeroes)
        .or(Err(Errno::EAGAIN))?;
    let mut token = [0; 8];
    tender::entropy(&mut token);
    let (handler, gate) = (on_trap as *const () as u64, reporters_gate as *const () as u64);
    // SAFETY: it is all integers, and stays mapped.
    let entry = arch::prepare_for_cores(cores, unsafe { &*(room as *const CoresState) });
    // SAFETY: there is one core yet.
    unsafe { SHARING = Sharing { token: u64::from_ne_bytes(token), entry, handler, trap_stacks, gate } };
    hypercall(call::SHARE, [&raw const SHARING as u64, 0, 0, 0]).expect("the tender has offered cores");
    IS_SHARED.store(true, Relaxed);
    Ok(())
}

pub fn start(number: u32, begin: extern "C" fn(u64) -> !, room: u64) -> Result<u32> {
    if !is_shared() {
        share(room)?;
    }
    hypercall(call::START, [number.into(), begin as *const () as u64, 0, 0]).map(|slot| slot.low_bits()).map_err(errno)
}
