//! Maps and protects a Linux program's memory. No page becomes executable without a scan, or while it is shared.

use core::ops::Range;

use linux_raw_sys::errno::ENOMEM;
use linux_raw_sys::general::{
    __NR_mprotect, __NR_pkey_mprotect, MAP_ANONYMOUS, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED,
};
use solo5_abi::key_instruction;
use solo5_abi::linux::rights::{EXECUTE, READ, WRITE};
use solo5_abi::linux::{ARENA, CODE_ARENA, HIGH_ARENA, LONGEST_RANGE, MOST_SHARED_RANGES, PROGRAM_END, source};
use tender_plan::{FIRST_LAYER, LIBOS_KEY, SIGNAL_STACK_SIZE};

use crate::defence::Defence;
use crate::hypercall::{Outcome, Refusal};
use crate::memory::GuestRange;
use crate::ranges::{Entry, Ranges, UNUSED};
use crate::{gate, lease, plan, seal, syscall};

pub const PAGE: u64 = 4096;
pub const RIGHTS: u64 = READ | WRITE | EXECUTE;

#[unsafe(link_section = ".bss.pool")]
static mut POOL: [Entry; MOST_SHARED_RANGES] = [UNUSED; _];
/// Where shared memory is mapped among the addresses that can be code. Such a page has a second, writable address, so a
/// scan of it would prove nothing. This may hold more than is shared, and never less.
// SAFETY: only this has the pool.
static SHARED_PAGES: Ranges = unsafe { Ranges::new(&raw mut POOL) };

/// Each that has one comes with its offset.
#[derive(Clone, Copy)]
pub enum Source {
    Zeroes,
    /// The pages lie within one of its files.
    Root(u64),
    /// What [`lease`] has saved of the root image, mapped privately.
    RootCopy(u64),
    Shared(u64),
}

/// Returns the rights as the host takes them.
fn check(pages: GuestRange, rights: u64) -> Outcome {
    let within: Range<u64> = match pages.start {
        _ if rights & EXECUTE != 0 => CODE_ARENA,
        ..PROGRAM_END => ARENA.start..PROGRAM_END,
        start if start < ARENA.end => PROGRAM_END..ARENA.end,
        // All that the steps have mapped lies below the signal stack's end, and the vDSO lies next to the core.
        _ => {
            let start = HIGH_ARENA.start.max(plan::get().signal_stack + SIGNAL_STACK_SIZE);
            start..HIGH_ARENA.end.min(seal::core_code().start - (1 << 30))
        }
    };
    let whole_pages = (pages.start | pages.length).is_multiple_of(PAGE) && (1..=LONGEST_RANGE).contains(&pages.length);
    let inside = within.contains(&pages.start) && pages.length <= within.end - pages.start;
    let allowed = rights <= RIGHTS && (rights | READ != RIGHTS || plan::get().linux.writable_code != 0);
    if whole_pages && inside && allowed {
        Ok(if rights == 0 { 0 } else { rights | READ })
    } else {
        Err(Refusal::Invalid)
    }
}

pub fn map(pages: GuestRange, how: u64, offset: u64) -> Outcome {
    let rights = check(pages, how & RIGHTS)?;
    lease::undisturbed(|| match how & !RIGHTS {
        source::ZEROES => replace(pages, rights, Source::Zeroes),
        _ if pages.start >= ARENA.end => Err(Refusal::Invalid),
        source::ROOT if lease::is_released() => replace(pages, rights, Source::RootCopy(offset)),
        source::ROOT => map_root(pages, rights, offset),
        source::SHARED => replace(pages, rights, Source::Shared(offset)),
        source::COPY => copy_shared(pages, rights, offset),
        _ => Err(Refusal::Invalid),
    })
}

/// A store makes each page the process's own, so that it has no second address.
fn copy_shared(pages: GuestRange, rights: u64, offset: u64) -> Outcome {
    replace(pages, READ | WRITE, Source::RootCopy(offset.wrapping_sub(plan::get().linux.root_copy)))?;
    for address in pages.addresses().step_by(syscall::index(PAGE)) {
        // SAFETY: it is the guest's page, and keeps its bytes.
        unsafe { core::arch::asm!("lock or byte ptr [{}], 0", in(reg) address, options(nostack)) };
    }
    if rights & EXECUTE == 0 {
        return set_rights(pages, rights);
    }
    set_rights(pages, READ).and_then(|_| make_executable(pages, rights))
}

/// Each of the root image's files gives its part.
pub fn map_root(mut pages: GuestRange, rights: u64, mut offset: u64) -> Outcome {
    for &start in plan::array(plan::get().linux.layer_starts) {
        let length = start.saturating_sub(offset);
        if (1..pages.length).contains(&length) {
            replace(GuestRange { length, ..pages }, rights, Source::Root(offset))?;
            (pages, offset) = (GuestRange { start: pages.start + length, length: pages.length - length }, start);
        }
    }
    replace(pages, rights, Source::Root(offset))
}

pub fn replace(pages: GuestRange, rights: u64, source: Source) -> Outcome {
    const PRIVATE: u32 = MAP_FIXED | MAP_PRIVATE | MAP_NORESERVE;
    let linux = &plan::get().linux;
    // Linux ignores the descriptor of anonymous memory, so one rule of the filter does for the first two.
    let (flags, descriptor, offset) = match source {
        Source::Zeroes => (PRIVATE | MAP_ANONYMOUS, linux.root, 0),
        Source::Root(offset) => {
            let begun = plan::array(linux.layer_starts).iter().zip(FIRST_LAYER..).filter(|it| *it.0 <= offset);
            let (start, descriptor) = begun.last().unwrap_or((&0, linux.root));
            (PRIVATE, descriptor, offset - start)
        }
        Source::RootCopy(offset) => (PRIVATE, linux.shared, linux.root_copy.wrapping_add(offset)),
        Source::Shared(_) if pages.start < CODE_ARENA.end && SHARED_PAGES.set(pages.addresses(), Some(0)).is_err() => {
            return Err(Refusal::Host(ENOMEM.into()));
        }
        Source::Shared(offset) => (MAP_FIXED | MAP_SHARED, linux.shared, offset),
    };
    // A new mapping has key 0, and has no rights until it has its own.
    let first_rights = if key_of(pages) == 0 { rights & !EXECUTE } else { 0 };
    // SAFETY: nothing of the core's lies in the arena.
    unsafe { syscall::map(pages.start, pages.length, first_rights, flags, descriptor, offset) }
        .map_err(Refusal::Host)?;
    lease::note_mapping(pages, first_rights, source);
    if !matches!(source, Source::Shared(_)) {
        _ = SHARED_PAGES.set(pages.addresses(), None);
    }
    match rights {
        _ if rights & EXECUTE != 0 => make_executable(pages, rights),
        _ if rights != first_rights => set_rights(pages, rights),
        _ => Ok(0),
    }
}

fn key_of(pages: GuestRange) -> u64 {
    let is_the_library_oss = (PROGRAM_END..ARENA.end).contains(&pages.start);
    if plan::get().keys != 0 && is_the_library_oss && Defence::LibosKey.is_on() { LIBOS_KEY } else { 0 }
}

pub fn protect(pages: GuestRange, rights: u64) -> Outcome {
    let rights = check(pages, rights)?;
    lease::undisturbed(|| {
        if rights & EXECUTE == 0 {
            return set_rights(pages, rights);
        } else if scans() || lease::is_released() {
            set_rights(pages, READ)?;
        }
        make_executable(pages, rights)
    })
}

fn scans() -> bool {
    plan::get().keys != 0 && plan::get().linux.writable_code == 0 && Defence::Scan.is_on()
}

/// If there is to be a scan or a copy, the pages are readable.
pub fn make_executable(pages: GuestRange, rights: u64) -> Outcome {
    if SHARED_PAGES.first_in(pages.addresses()).is_some() && Defence::SharedIsNoCode.is_on() {
        return Err(Refusal::Invalid);
    }
    // They may map the root image's copy, which the guest can write at another address.
    if lease::is_released() && Defence::CopyIsNoCode.is_on() {
        lease::make_anonymous(pages)?;
    }
    if scans() {
        let Range { start, end } = pages.addresses();
        // The neighbours are code, or may have become so by a check like this one.
        let across = |edge: u64| {
            let [[a, b], [c, d]] = [edge - 2, edge].map(|address| gate::peek(address).to_le_bytes());
            key_instruction::find(&[a, b, c, d]).map(|(at, _)| edge - 2 + at as u64)
        };
        let inside = key_instruction::find(pages.readable()?).map(|(at, _)| start + at as u64);
        if let Some(address) = inside.or_else(|| across(start)).or_else(|| across(end)) {
            return Err(Refusal::KeyInstruction(address));
        }
    }
    set_rights(pages, rights)
}

pub fn set_rights(pages: GuestRange, rights: u64) -> Outcome {
    // Even a call that fails may have changed some of the pages.
    lease::note_rights(pages, rights);
    // A kernel that was built without keys lacks their calls.
    let call = if plan::get().keys != 0 { __NR_pkey_mprotect } else { __NR_mprotect };
    // SAFETY: nothing of the core's lies in the arena.
    unsafe { syscall::call(call, pages.start, pages.length, rights, key_of(pages)) }.map_err(Refusal::Host)
}
