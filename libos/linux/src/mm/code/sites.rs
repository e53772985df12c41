//! A `syscall` instruction traps, which is slow. One that traps often becomes a jump to us.
//!
//! The jump needs five bytes, and `syscall` has two. Where a long instruction comes shortly before it,
//! such as `mov eax, N`, the jump takes its place. Where `cmp rax, -4096` follows it, both do; threads that were to go
//! on at the `cmp` then go on at the stub's copy. One that runs on another virtual processor may be there already, so
//! that jump is written only once each has been back in the library OS.

use alloc::collections::BTreeMap;
use core::cell::Cell;
use core::ops::Range;

use super::decode::{LONGEST, Relative};
use super::stubs::{CODE, Code, JUMP};
use super::{Patches, Rights, decode};
use crate::memory::user::{UserPtr, read_or_zeroes};
use crate::mm::{AddressSpace, Context, EVERYTHING};
use crate::platform::arch::{self, Frame};
use crate::platform::convert::to_usize;
use crate::sched::Lock;
use crate::sched::vcpu::Grace;

/// A patch costs as much as a dozen traps, and a page that other instances no longer share.
const HOT: u32 = 48;
const SYSCALL: [u8; 2] = [0x0f, 0x05];
/// How far from a site we look for jumps to it.
const NEARBY: u64 = 16 << 10;
/// Where a stub's own `syscall` ends.
const STUB_RETURN: u64 = 23;

/// A site is named by the address after its `syscall`.
#[derive(Clone, Default)]
pub struct Sites {
    traps: Lock<BTreeMap<u64, u32>>,
    /// For the sites whose `cmp` has moved: where to, and the other way round.
    moved: Lock<BTreeMap<u64, u64>>,
    origins: Lock<BTreeMap<u64, u64>>,
    /// The last address found not to have moved.
    unmoved: Cell<u64>,
    /// Those of them that have yet to get their jumps.
    unwritten: Lock<BTreeMap<u64, Unwritten>>,
}

#[derive(Clone)]
struct Unwritten {
    jump: Code,
    replaced: [u8; 8],
    grace: Grace,
}

impl Sites {
    pub fn for_child(&self) -> Self {
        let sites = self.clone();
        sites.unwritten.update(|unwritten| unwritten.values_mut().for_each(|it| it.grace = Grace::default()));
        sites
    }

    pub fn forget(&self, range: &Range<u64>, cx: &Context) {
        for table in [&self.moved, &self.origins] {
            table.write(cx).retain(|from, to| !range.contains(from) && !range.contains(to));
        }
        self.unwritten.write(cx).retain(|site, _| self.moved.read(cx).contains_key(site));
        let mut traps = self.traps.write(cx);
        while let Some((&site, _)) = traps.range(range.clone()).next() {
            traps.remove(&site);
        }
    }
}

pub fn count_trap(space: &AddressSpace, site: u64, rights: &Rights, cx: &mut Context) {
    space.patches.trap_counts.tell_parent(rights, site, cx);
    add_traps(space, site, 1, cx);
}

/// Before a fork.
pub fn count_childrens_traps(space: &AddressSpace, rights: &Rights, cx: &mut Context) {
    space.patches.trap_counts.take(rights, cx).into_iter().for_each(|(site, count)| add_traps(space, site, count, cx));
}

fn add_traps(space: &AddressSpace, site: u64, more: u32, cx: &mut Context) {
    let before = space.patches.sites.traps.update(move |traps| {
        let count = traps.entry(site).or_default();
        core::mem::replace(count, count.saturating_add(more))
    });
    if before < HOT && before.saturating_add(more) >= HOT {
        patch(space, site, cx);
    }
    write_jump(space, site, cx);
}

/// If the site waits for one, and its time has come.
fn write_jump(space: &AddressSpace, site: u64, cx: &Context) -> Option<()> {
    let unwritten = &space.patches.sites.unwritten;
    unwritten.read(cx).get(&site).filter(|it| it.grace.is_over(cx))?;
    let Unwritten { jump, replaced, .. } = unwritten.write(cx).remove(&site)?;
    // The program, or its tracer, may have changed the code since.
    let (mapping, rights) = space.file_mapping(site - 2, cx)?;
    let is_same = rights == CODE && jump.end() <= mapping.end && read_or_zeroes(site - 2, cx) == replaced;
    is_same.then(|| jump.patch(space, CODE, cx))?
}

fn patch(space: &AddressSpace, site: u64, cx: &mut Context) -> Option<()> {
    // After a call through the vsyscall page, the program has chosen this address.
    if !EVERYTHING.contains(&site) {
        return None;
    }
    space.fetch_code(&(site - NEARBY..site + NEARBY), cx);
    let (mapping, rights) = space.file_mapping(site - 2, cx).filter(|(_, rights)| *rights == CODE)?;
    let window = mapping.start.max(site - 128)..mapping.end.min(site + LONGEST as u64);
    let code = UserPtr::new(window.start).read_vec(to_usize(window.end - window.start), cx).ok()?;
    let (before, after) = code.split_at_checked(to_usize(site - window.start))?;
    let before = before.strip_suffix(&SYSCALL)?;
    // lea rcx, [the address to return to]; jmp libos_call
    let enter = |code: Code, back| Some(code.add(&[0x48, 0x8d, 0x0d]).distance(back, 0)?.far_jump(arch::call_entry()));
    let Patches { sites, stubs, .. } = &space.patches;

    if let Some((start, length)) = long_instruction_before(&code, before.len()) {
        stubs.divert(space, site, rights, cx, |stub| {
            let jump = Code::at(window.start + start as u64).jump(stub)?.pad(length);
            Some((enter(Code::at(stub).add(&before[start..]), site)?, jump))
        })?;
    } else if let [0x48, 0x3d, 0 | 1, 0xf0, 0xff, 0xff, ..] = after
        && !is_branch_target(&mapping, site, cx)?
    {
        let (stub, jump) = stubs.add(space, site, cx, |stub| {
            // Its `syscall` is reached only when a call is restarted.
            let code = enter(Code::at(stub), stub + STUB_RETURN)?.add(&SYSCALL).add(&after[..6]).jump(site + 6)?;
            Some((code, Code::at(site - 2).jump(stub)?.pad(8)))
        })?;
        sites.moved.write(cx).insert(site, stub + STUB_RETURN);
        sites.origins.write(cx).insert(stub + STUB_RETURN, site);
        sites.unmoved.set(0);
        let replaced = *code[before.len()..].first_chunk()?;
        sites.unwritten.write(cx).insert(site, Unwritten { jump, replaced, grace: Grace::begin(cx) });
    }
    Some(())
}

/// The start and the length of the last instruction before `end` that has room for a jump, if it is near, and it and
/// those after it can be copied. They stay where they are too, so whatever leads to one of them still works.
fn long_instruction_before(code: &[u8], mut end: usize) -> Option<(usize, usize)> {
    let nearest = end.saturating_sub(LONGEST);
    while end > nearest {
        let (start, instruction) = decode::instruction_around(code, end - 1)?;
        if start + instruction.length != end || instruction.relative != Relative::Nothing || code[start..end] == SYSCALL
        {
            return None;
        } else if instruction.length >= JUMP {
            return Some((start, instruction.length));
        }
        end = start;
    }
    None
}

/// Whether a jump nearby leads to `target`. It errs towards yes.
fn is_branch_target(mapping: &Range<u64>, target: u64, cx: &Context) -> Option<bool> {
    let start = mapping.start.max(target - NEARBY);
    let code = UserPtr::<u8>::new(start).read_vec(to_usize(mapping.end.min(target + NEARBY) - start), cx).ok()?;
    let aims_there = |at: usize| {
        let (length, distance) = match code[at..] {
            [0x70..=0x7f | 0xeb, near, ..] => (2, i32::from(near.cast_signed())),
            [0xe9, a, b, c, d, ..] => (5, i32::from_le_bytes([a, b, c, d])),
            [0x0f, 0x80..=0x8f, a, b, c, d, ..] => (6, i32::from_le_bytes([a, b, c, d])),
            _ => return false,
        };
        (start + at as u64 + length).wrapping_add_signed(distance.into()) == target
    };
    let may_begin_instruction = |at: usize| {
        let from = at.saturating_sub(128);
        decode::instruction_around(&code[from..], at - from).is_none_or(|(start, _)| start == at - from)
    };
    Some((0..code.len()).any(|at| aims_there(at) && may_begin_instruction(at)))
}

/// Called before the program goes on: the instruction that it goes on at may have moved since it stopped.
#[inline]
pub fn leave_patched_site(space: &AddressSpace, frame: &Frame, cx: &Context) {
    let (sites, rip) = (&space.patches.sites, frame.registers.get().rip);
    if rip != sites.unmoved.get() {
        match sites.moved.read(cx).get(&rip) {
            Some(&copy) => frame.update(|registers| registers.rip = copy),
            None => sites.unmoved.set(rip),
        }
    }
}

/// Whether [`leave_patched_site`] has anything to do.
#[inline]
pub fn has_moved(space: &AddressSpace, rip: u64, cx: &crate::sched::Parallel) -> bool {
    space.patches.sites.moved.peek(cx).contains_key(&rip)
}

/// What a signal handler is shown for an address just before or after a stub's call, so that it can unwind from there.
pub fn original_address(space: &AddressSpace, address: u64, cx: &Context) -> u64 {
    let origins = space.patches.sites.origins.read(cx);
    let origin = |before: u64| origins.get(&address.wrapping_add(before)).map(|site| site - before);
    origin(0).or_else(|| origin(2)).unwrap_or(address)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hot_site_at_either_end_of_the_addresses_is_left_alone() {
        let (cx, space) = (crate::testing::start(), AddressSpace::default());
        for site in [0, u64::MAX] {
            add_traps(&space, site, HOT, cx);
        }
        assert!(space.mappings(cx).is_empty());
    }
}
