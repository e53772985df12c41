//! Which core the running code is on, once its process has several. `selectors.s` says how that is kept.

use core::arch::asm;
use core::sync::atomic::Ordering::Relaxed;

use super::cpu::PUBLIC;

pub(super) const SELECTOR_MASK: u32 = 0x0b_0013;

/// Of ES and of DS. Linux's 64-bit code segment is 0x30 and its data segment 0x28, each with four privilege levels.
const fn selectors(number: u32) -> (u32, u32) {
    (
        if number & 32 == 0 { 0x30 } else { 0x28 } | number >> 2 & 3,
        if number & 16 == 0 { 0x28 } else { 0x30 } | number & 3,
    )
}

const fn number_of(es: u32, ds: u32) -> u32 {
    ((es << 16 | ds) & SELECTOR_MASK).wrapping_mul(0x1_0004) >> 16
}

fn read_selectors() -> (u32, u32) {
    let (es, ds);
    // SAFETY: it only reads.
    unsafe { asm!("mov {:e}, es", "mov {:e}, ds", out(reg) es, out(reg) ds, options(nomem, nostack, preserves_flags)) };
    (es, ds)
}

#[cfg(test)]
thread_local! {
    /// The tests share [`PUBLIC`], so they can't use the selectors.
    pub static CORE_IN_TEST: core::cell::Cell<usize> = const { core::cell::Cell::new(0) };
}

/// 0 in a process that has only ever had one. It changes when the thread blocks.
#[inline]
pub fn core_number() -> usize {
    #[cfg(test)]
    if CORE_IN_TEST.get() != 0 {
        return CORE_IN_TEST.get();
    }
    if !has_had_cores() {
        return 0;
    }
    let (es, ds) = read_selectors();
    number_of(es, ds) as usize & 63
}

#[inline]
fn has_had_cores() -> bool {
    PUBLIC.selector_mask.load(Relaxed) != 0
}

pub fn set_core_number(number: u32) {
    let (es, ds) = selectors(number);
    // SAFETY: both name segments that every task has, and 64-bit code ignores them.
    unsafe { asm!("mov es, {:e}", "mov ds, {:e}", in(reg) es, in(reg) ds, options(nostack, preserves_flags)) };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_number_survives_the_hosts_switches_between_tasks() {
        for number in 0..solo5_abi::cores::MOST_CORES {
            set_core_number(number);
            std::thread::sleep(std::time::Duration::from_micros(1));
            let (es, ds) = read_selectors();
            assert_eq!(number_of(es, ds), number);
        }
    }
}
