//! Maps and protects a Linux program's memory. No page becomes executable without a scan, or while it is shared.

use core::ops::Range;

use solo5_abi::key_instruction;
use solo5_abi::linux::rights::{EXECUTE, READ, WRITE};
use solo5_abi::linux::{ARENA, CODE_ARENA, LONGEST_RANGE, PROGRAM_END, source};
use tender_plan::LIBOS_KEY;

use crate::defence::Defence;
use crate::hypercall::{Outcome, Refusal};
use crate::memory::GuestRange;
use crate::ranges::Ranges;
use crate::{gate, host, lease, plan};

const PAGE: u64 = 4096;
const RIGHTS: u64 = READ | WRITE | EXECUTE;
const ENOMEM: u64 = 12;

/// Where shared memory is mapped among the addresses that can be code. Such a page has a second, writable address, so a
/// scan of it would prove nothing. This may hold more than is shared, and never less.
static SHARED_PAGES: Ranges = Ranges::new();
/// While the lease is held: the pages that can be run and not written.
static CODE: Ranges = Ranges::new();

fn check(pages: GuestRange, within: Range<u64>) -> Result<(), Refusal> {
    let whole_pages = (pages.start | pages.length).is_multiple_of(PAGE) && (1..=LONGEST_RANGE).contains(&pages.length);
    let inside = within.contains(&pages.start) && pages.length <= within.end - pages.start;
    if whole_pages && inside { Ok(()) } else { Err(Refusal::Invalid) }
}

/// Returns the rights as the host takes them.
fn check_rights(pages: GuestRange, rights: u64) -> Outcome {
    let side = if pages.start < PROGRAM_END { ARENA.start..PROGRAM_END } else { PROGRAM_END..ARENA.end };
    check(pages, if rights & EXECUTE != 0 { CODE_ARENA } else { side })?;
    match rights {
        0 => Ok(0),
        _ if rights > RIGHTS || rights | READ == RIGHTS && plan::get().linux.writable_code == 0 => {
            Err(Refusal::Invalid)
        }
        _ => Ok(rights | READ),
    }
}

pub fn map(pages: GuestRange, how: u64, offset: u64) -> Outcome {
    lease::undisturbed(|| replace(pages, how, offset))
}

fn replace(pages: GuestRange, how: u64, offset: u64) -> Outcome {
    const PRIVATE: u64 = 0x4012;
    const ANONYMOUS: u64 = 0x20;
    const SHARED: u64 = 0x11;
    let (linux, rights) = (&plan::get().linux, check_rights(pages, how & RIGHTS)?);
    // Linux ignores the descriptor of anonymous memory, so one rule of the filter does for both private sources.
    let (flags, descriptor, offset) = match how & !RIGHTS {
        source::ZEROES => (PRIVATE | ANONYMOUS, linux.root, 0),
        source::ROOT => (PRIVATE, linux.root, offset),
        source::SHARED if pages.start < CODE_ARENA.end && SHARED_PAGES.add(pages).is_err() => {
            return Err(Refusal::Host(ENOMEM));
        }
        source::SHARED => (SHARED, linux.shared, offset),
        _ => return Err(Refusal::Invalid),
    };
    // A new mapping has key 0, and has no rights until it has its own.
    let first_rights = if key_of(pages) == 0 { rights & !EXECUTE } else { 0 };
    let call = [host::MMAP, pages.start, pages.length, first_rights, flags, descriptor.into(), offset];
    // SAFETY: nothing of the core's lies in the arena.
    unsafe { host::call_with(&call) }.map_err(Refusal::Host)?;
    note_rights(pages, 0);
    if flags != SHARED {
        SHARED_PAGES.remove(pages);
    }
    match rights {
        _ if rights & EXECUTE != 0 => make_executable(pages, rights),
        _ if rights != first_rights => set_rights(pages, rights),
        _ => Ok(0),
    }
}

fn key_of(pages: GuestRange) -> u64 {
    if plan::get().keys != 0 && pages.start >= PROGRAM_END && Defence::LibosKey.is_on() { LIBOS_KEY } else { 0 }
}

pub fn protect(pages: GuestRange, rights: u64) -> Outcome {
    let rights = check_rights(pages, rights)?;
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

/// If there is to be a scan, the pages are read-only.
fn make_executable(pages: GuestRange, rights: u64) -> Outcome {
    if SHARED_PAGES.has_any(pages) && Defence::SharedIsNoCode.is_on() {
        return Err(Refusal::Invalid);
    }
    if lease::is_released() {
        copy(pages)?;
    }
    if scans() {
        let (start, end) = (pages.start, pages.start + pages.length);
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

pub fn copy_all_code() -> Result<(), Refusal> {
    CODE.all().try_for_each(|pages| make_executable(pages, READ | EXECUTE).map(drop))
}

/// Puts pages that no file backs in the place of readable ones, and leaves them read-only.
#[inline(never)]
fn copy(pages: GuestRange) -> Outcome {
    let mut buffer = [0; 4 * host::index(PAGE)];
    for start in (pages.start..pages.start + pages.length).step_by(buffer.len()) {
        let part = GuestRange { start, length: (pages.start + pages.length - start).min(4 * PAGE) };
        let saved = &mut buffer[..host::index(part.length)];
        saved.copy_from_slice(part.readable()?);
        replace(part, READ | WRITE | source::ZEROES, 0)?;
        part.writable()?.copy_from_slice(saved);
    }
    set_rights(pages, READ)
}

/// Either change makes at most one more range, and a table that is full is never needed again.
fn note_rights(pages: GuestRange, rights: u64) {
    if lease::is_held() {
        if rights == READ | EXECUTE {
            _ = CODE.add(pages)
        } else {
            CODE.remove(pages)
        }
        if CODE.is_full() {
            lease::release();
        }
    }
}

fn set_rights(pages: GuestRange, rights: u64) -> Outcome {
    // A kernel that was built without keys lacks their calls.
    let call = if plan::get().keys != 0 { host::PKEY_MPROTECT } else { host::MPROTECT };
    // SAFETY: nothing of the core's lies in the arena.
    let outcome = unsafe { host::call(call, pages.start, pages.length, rights, key_of(pages)) };
    // After a failure, some of the pages may be code, and some not.
    if outcome.is_ok() || rights == READ | EXECUTE {
        note_rights(pages, rights);
    }
    outcome.map_err(Refusal::Host)
}
