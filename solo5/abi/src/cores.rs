//! What the tender adds to the [`fork`](crate::fork) ABI for a process that runs on several cores, under `linux-cores`.
//!
//! **Cores.** A core is a host task with the process's memory, and a number below [`Cores::count`]. To the host it is a
//! process, so it has its own slot, ticks and signals. `EXIT` ends the calling core alone, unless that is the guest's
//! first, and counts as a death. A child of `FORK` has one core, with the caller's number.
//!
//! **The gate.** After [`call::SHARE`] the process has only [`Cores::gate`]. That takes the caller's number in the upper
//! half of the call's, and [`Sharing::token`] as a sixth argument. A wrong token, or a number that another caller is
//! using, ends the core.
//!
//! **Traps.** From then on [`Sharing::handler`] takes the place of the trap handler. It runs with the library OS's
//! rights, on the core's own trap stack, and never returns. Its argument is a [`Trap`], which is what the host wrote.
//!
//! **Keys.** [`Cores::enter_libos`] and the two ways back take the place of [`Wall`](crate::linux::Wall)'s once
//! [`call::START`] has been made, whether or not it failed.

use crate::nabla::Registers;

pub const MOST_CORES: u32 = 64;
/// The gate takes this many numbers from [`Cores::count`] up, which are no core's: for the reporter, and for `DECLINE`.
pub const SPARE_NUMBERS: u32 = 2;
pub const TRAP_STACK_SIZE: u64 = 64 << 10;

/// All zeroes if each process must keep to one core.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Cores {
    pub count: u64,
    pub gate: u64,
    /// Jumped to with the registers of a `syscall`, but with the address after it in `rcx`, and `r11` free. It gains the
    /// library OS's rights, keeps the flags, and goes on at [`Sharing::entry`]. There `r11` has what `rdx` had, `rdx`
    /// what `rcx` had, and `bswap rax` brings `eax` back.
    pub enter_libos: u64,
    /// Gives up those rights, pops `rax`, `rdx`, `rcx` and `rsp` from memory that the program can read, and jumps to
    /// `rcx`. It keeps the flags. This and the next are 0 without keys.
    pub return_to_program: u64,
    /// The same, but after `rcx` it pops what `iretq` does.
    pub resume_program: u64,
}

/// It lies under the library OS's key, and stays as it is.
#[derive(Default)]
#[repr(C)]
pub struct Sharing {
    /// Random bits that the program never sees.
    pub token: u64,
    pub entry: u64,
    pub handler: u64,
    /// [`TRAP_STACK_SIZE`] bytes for each core, under the library OS's key.
    pub trap_stacks: u64,
    /// For the reporter of faults: a [`Gate`](crate::nabla::Gate) that adds the token, and [`Cores::count`] as the number.
    pub gate: u64,
}

/// Linux's `struct rt_sigframe`, but for its first word. The vector state lies above it.
#[repr(C)]
pub struct Trap {
    /// 1 if the program's rights were in force. Always 0 without keys.
    pub from_program: u64,
    context: [u64; 5],
    /// The start of `struct sigcontext`.
    pub registers: Registers,
    rest: [u64; 15],
    /// 0 if the tender has dealt with it, and the code is only to go on.
    pub signal: i32,
    errno: i32,
    pub code: i32,
}

const _: () = assert!(core::mem::offset_of!(Trap, signal) == 312);

pub mod call {
    /// `(address of a Sharing)`, once, through the ordinary gate. The caller becomes core 0.
    pub const SHARE: u64 = 55;
    /// `(number, function) -> slot`: starts a core, which calls the function with `slot << 32 | number`, on its trap
    /// stack. `AGAIN` while another has that number. `FAILED` has the host's errno as its value.
    pub const START: u64 = 56;
    /// `(address of a Trap)`: reports the fault, and ends the core by it.
    pub const DECLINE: u64 = 57;
}
