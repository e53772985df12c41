//! What is written in x86-64 assembly.

mod cores;
mod cpu;
mod trap;
mod vector;

#[cfg(test)]
pub use cores::CORE_IN_TEST;
pub use cores::{core_number, set_core_number};
pub use cpu::*;
pub use trap::{on_trap, on_trap_of_core};
pub use vector::{Bases, SavedState, VectorState};

core::arch::global_asm!(include_str!("copy.s"), include_str!("switch.s"), options(raw));

unsafe extern "C" {
    /// Returns false if either range faults. They don't overlap.
    #[link_name = "libos_copy"]
    pub fn copy_or_fault(to: u64, from: u64, length: usize) -> bool;
    /// Stores `new` if the word is `expected`, in one step, and leaves what it was in `old`. Returns false if it
    /// faults.
    #[link_name = "libos_swap"]
    pub fn swap_or_fault(word: u64, expected: u32, new: u32, old: &mut u32) -> bool;
    /// Leaves this stack's pointer in `save`, and goes on where `resume` was saved.
    #[link_name = "libos_switch"]
    pub fn switch_stacks(save: *mut u64, resume: u64);
}

/// Returns what [`switch_stacks`] needs to call `start` on an empty stack.
///
/// # Safety
/// `top` is the aligned top of a stack that nothing else uses.
pub unsafe fn prepare_stack(top: u64, start: extern "C" fn() -> !) -> u64 {
    let frame = [0, 0, 0, 0, 0, 0, start as usize as u64, 0];
    let bottom = top - size_of_val(&frame) as u64;
    // SAFETY: the caller's promise.
    unsafe { (bottom as *mut [u64; 8]).write(frame) };
    bottom
}
