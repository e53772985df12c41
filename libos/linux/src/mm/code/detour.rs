//! Runs code that the host won't run where it lies, from a [translation](super::translate).
//!
//! That is a page which holds the bytes of a key instruction or lies where no code can, and an instruction that stores to
//! its own page. The page stays readable and unchanged, so each jump to it faults and is led to the translation. Every
//! trap leads back to the original at once. So no thread is ever stopped in a translation, and any can be dropped.
//!
//! A translation keeps registers in words beside it, so each virtual processor has its own. Another that drops them
//! takes away their right to run, and a thread that is in one faults at once.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::vec::Vec;
use core::cell::RefMut;
use core::ops::Range;

use linux_raw_sys::general::PROT_READ;
use solo5_abi::nabla::Registers;

use super::decode::{self, LONGEST};
use super::stubs::{CODE, Code};
use super::translate::{Layout, Point, SCRATCH_BYTES, Translation, restoring_routine, translate};
use crate::memory::user::UserPtr;
use crate::memory::{Access, PAGE};
use crate::mm::shootdown::holders;
use crate::mm::{AddressSpace, Context, Fault, Place, READ_WRITE, Request};
use crate::platform::convert::to_usize;
use crate::sched::Lock;

/// The code comes first. Its first page has only the routine for `xrstor`, in which a thread of any virtual processor
/// may be. The data starts with the scratch words, and the address that this routine calls.
const CODE_BYTES: u64 = 128 << 10;
const DATA_BYTES: u64 = 32 << 10;
const FIRST_CODE: u64 = PAGE;
const FIRST_CONSTANT: u64 = CODE_BYTES + SCRATCH_BYTES + 8;

/// By the numbers of the virtual processors.
#[derive(Clone, Default)]
pub struct Translations(Lock<Vec<Cache>>);

#[derive(Clone, Default)]
struct Cache {
    /// The start of its mapping, and where the next translation goes.
    room: Option<(u64, Layout)>,
    /// In the order of their addresses. They outlive `entries`: another process can change the original at any time.
    points: Vec<Point>,
    entries: BTreeMap<u64, u64>,
    /// Their exits that lead to no translation yet.
    exits: Vec<(u64, u64)>,
    /// The pages that they were made from, or would have been had those been code.
    sources: BTreeSet<u64>,
    /// How often translations have been dropped.
    generation: u64,
    /// A thread has gone into one of them, and hasn't trapped since.
    may_be_running: bool,
}

/// The way from an instruction to its translation.
pub struct Detour {
    original: u64,
    translation: u64,
    vcpu: u32,
    generation: u64,
}

/// Why an instruction can't be run.
pub enum Obstacle {
    Fault(Fault, u64),
    IllegalInstruction,
}

/// For a page fault of the program's. After `Ok` the instruction at `rip` is worth another try, by the detour if any.
pub fn resolve_page_fault(
    space: &AddressSpace,
    rip: u64,
    address: u64,
    access: Access,
    cx: &mut Context,
) -> Result<Option<Detour>, Obstacle> {
    let (translations, last) = (&space.patches.translations, rip.saturating_add(LONGEST as u64 - 1));
    // The thread was in a translation that has been dropped, and is back at the original by now.
    if access == Access::Execute && translations.own(cx).code().contains(&address) {
        return Ok(None);
    }
    match (space.resolve_fault(address, access, cx), access) {
        (Err(Fault::Forbidden), Access::Execute) if space.may_run(address, cx) => translations.around(space, rip, cx),
        (Err(fault), _) => Err(Obstacle::Fault(fault, address)),
        // The instruction stores to its own page, which can't be code meanwhile.
        (Ok(()), Access::Write) if space.waits_to_be_code(rip, cx) || space.waits_to_be_code(last, cx) => {
            translations.of_one(space, rip, cx)
        }
        (Ok(()), _) => Ok(None),
    }
}

impl Cache {
    /// Where its translations lie.
    fn code(&self) -> Range<u64> {
        self.room.map_or(0..0, |(start, next)| start + FIRST_CODE..next.code)
    }

    fn drop_entries(&mut self) {
        self.entries.clear();
        self.exits.clear();
        self.sources.clear();
        self.generation += 1;
    }

    fn start_again(&mut self, start: u64) -> Layout {
        let (code, constants) = (start + FIRST_CODE, start + FIRST_CONSTANT);
        let layout = Layout { code, constants, scratch: start + CODE_BYTES, restore: start };
        self.drop_entries();
        self.points.clear();
        self.room = Some((start, layout));
        layout
    }

    fn detour(&self, original: u64, translation: u64, cx: &Context) -> Detour {
        Detour { original, translation, vcpu: cx.vcpu().number, generation: self.generation }
    }
}

impl Translations {
    /// The current thread's, until it blocks.
    fn own<'a>(&'a self, cx: &'a Context) -> RefMut<'a, Cache> {
        let (mut caches, number) = (self.0.write(cx), cx.vcpu().number as usize);
        if caches.len() <= number {
            caches.resize_with(number + 1, Cache::default);
        }
        RefMut::map(caches, |caches| &mut caches[number])
    }

    /// The bytes in `range` may change, or lose the right to run.
    pub fn note_change(&self, range: &Range<u64>, cx: &Context) {
        for (number, cache) in (0..).zip(self.0.write(cx).iter_mut()).filter(|_| !range.is_empty()) {
            if cache.sources.range(range.start & !(PAGE - 1)..range.end).next().is_some() {
                cache.drop_entries();
                if core::mem::take(&mut cache.may_be_running) {
                    self.close(number, &cache.code(), cx);
                }
            }
        }
    }

    /// Makes that virtual processor fault if it is in this code. Later translations lead only to each other, and each
    /// makes its own pages code again.
    fn close(&self, vcpu: u32, code: &Range<u64>, cx: &Context) {
        let holder = holders(cx).find(|holder| core::ptr::eq(&holder.space().patches.translations, self));
        if let Some(holder) = holder.filter(|holder| !holder.is_this(cx) || vcpu != cx.vcpu().number) {
            holder.limit_on_host(code.start..code.end.next_multiple_of(PAGE), PROT_READ, cx);
        }
    }

    /// What was mapped in `range` is gone.
    pub fn forget(&self, range: &Range<u64>, cx: &Context) {
        let is_gone = |start: u64| range.start < start + CODE_BYTES + DATA_BYTES && start < range.end;
        for cache in self.0.write(cx).iter_mut() {
            if cache.room.take_if(|(start, _)| is_gone(*start)).is_some() {
                cache.drop_entries();
            }
        }
        self.note_change(range, cx);
    }

    /// After a trap: makes registers that are those of a translation into those of the original. Returns whether they
    /// were.
    #[inline]
    pub fn leave(&self, registers: &mut Registers, cx: &Context) -> bool {
        let mut caches = self.0.write(cx);
        let Some(cache) = caches.get_mut(cx.vcpu().number as usize) else { return false };
        cache.may_be_running = false;
        let Some((_, layout)) = cache.room.filter(|_| cache.code().contains(&registers.rip)) else { return false };
        let point = cache.points[cache.points.partition_point(|point| point.address <= registers.rip) - 1];
        // A copy from the program may change its mappings, and so come here.
        drop(caches);
        let Registers { rcx, rbx, rsi, rdi, .. } = registers;
        for (number, register) in [(1, rcx), (3, rbx), (6, rsi), (7, rdi)] {
            if point.borrowed & 1 << number != 0 {
                *register = UserPtr::new(layout.scratch).at(number).read(cx).unwrap_or(0);
            }
        }
        registers.rsp = registers.rsp.wrapping_add(point.pushed.into());
        registers.rip = point.original;
        true
    }

    /// The last step before the program goes on. If it has gone elsewhere since, or the translation has, it faults again.
    pub fn enter(&self, detour: &Detour, registers: &mut Registers, cx: &Context) {
        let mut cache = self.own(cx);
        if (registers.rip, cx.vcpu().number, cache.generation) == (detour.original, detour.vcpu, detour.generation) {
            registers.rip = detour.translation;
            cache.may_be_running = true;
        }
    }

    /// For the instruction at `address`, and what it leads to nearby. None if the thread has moved on the way, to a
    /// virtual processor that has no room yet.
    fn around(&self, space: &AddressSpace, address: u64, cx: &mut Context) -> Result<Option<Detour>, Obstacle> {
        let known = self.own(cx).entries.get(&address).copied();
        if let Some(translation) = known {
            return Ok(Some(self.own(cx).detour(address, translation, cx)));
        }
        self.make_room(space, cx).ok_or(Obstacle::Fault(Fault::Forbidden, address))?;
        let ends = [address, address + fetch(space, address, cx)?.len() as u64 - 1];
        ends.iter().for_each(|&end| _ = space.resolve_fault(end, Access::Execute, cx));
        // Nobody hears of stores to shared memory that has no file.
        if !ends.iter().all(|&end| space.is_held_as_code(end, cx)) {
            return self.of_one(space, address, cx);
        }
        // With the pages on either side, so that a loop across the edge doesn't trap in each turn.
        let page = address & !(PAGE - 1);
        let [before, after] = [page - PAGE, page + PAGE].map(|it| if space.is_held_as_code(it, cx) { PAGE } else { 0 });
        let code = read(page - before..page + PAGE + after, cx)?;
        let Some(done) = self.add(&code, page - before, address, true, cx)? else { return Ok(None) };
        let mut cache = self.own(cx);
        let shortened: Vec<_> = cache.exits.extract_if(.., |(target, _)| done.entries.contains_key(target)).collect();
        cache.entries.extend(&done.entries);
        cache.exits.extend(done.exits);
        cache.sources.extend([page - PAGE, page, page + PAGE].into_iter().filter(|&it| space.may_run(it, cx)));
        let detour = cache.detour(address, done.entries[&address], cx);
        drop(cache);
        for (target, constant) in shortened {
            _ = UserPtr::new(constant).write(done.entries[&target], cx);
        }
        Ok(Some(detour))
    }

    /// For that instruction alone, as it is now.
    fn of_one(&self, space: &AddressSpace, address: u64, cx: &mut Context) -> Result<Option<Detour>, Obstacle> {
        self.make_room(space, cx).ok_or(Obstacle::Fault(Fault::Forbidden, address))?;
        let done = self.add(&fetch(space, address, cx)?, address, address, false, cx)?;
        Ok(done.map(|done| self.own(cx).detour(address, done.entries[&address], cx)))
    }

    /// Writes a translation of `code`, which lies `at` that address. It `links` to earlier ones, or has only exits.
    fn add(
        &self,
        code: &[u8],
        at: u64,
        entry: u64,
        links: bool,
        cx: &Context,
    ) -> Result<Option<Translation>, Obstacle> {
        let no_room = || Obstacle::Fault(Fault::Forbidden, entry);
        let Some((start, mut layout)) = self.own(cx).room else { return Ok(None) };
        loop {
            let known = |address| self.own(cx).entries.get(&address).copied().filter(|_| links && address != entry);
            let done = translate(code, at, entry, layout, known).ok_or(Obstacle::IllegalInstruction)?;
            let code = layout.code + done.code.len() as u64;
            let constants = layout.constants + 8 * done.constants.len() as u64;
            if code > start + CODE_BYTES || constants > start + CODE_BYTES + DATA_BYTES {
                layout = self.own(cx).start_again(start);
                continue;
            }
            UserPtr::new(layout.constants).write_slice(&done.constants, cx).map_err(|_| no_room())?;
            Code::at(layout.code).add(&done.code).write(CODE, cx).ok_or_else(no_room)?;
            let mut cache = self.own(cx);
            cache.points.extend(&done.points);
            cache.room = Some((start, Layout { code, constants, ..layout }));
            return Ok(Some(done));
        }
    }

    /// Maps the memory for translations, unless it is there.
    fn make_room(&self, space: &AddressSpace, cx: &mut Context) -> Option<()> {
        if self.own(cx).room.is_some() {
            return Some(());
        }
        let request = |place, length, rights| Request { label: "[stubs]", ..Request::anonymous(place, length, rights) };
        let start = space.map(request(Place::Hint(0), CODE_BYTES + DATA_BYTES, CODE), cx).ok()?;
        let (data, function) = (start + CODE_BYTES, start + CODE_BYTES + SCRATCH_BYTES);
        let mut prepare = || {
            space.map(request(Place::Replacing(data), DATA_BYTES, READ_WRITE), cx).ok()?;
            UserPtr::new(function).write(cx.machine().restore_state, cx).ok()?;
            Code::at(start).add(&restoring_routine(start, function)).write(CODE, cx)
        };
        let outcome = prepare();
        // It may have blocked, and gone on at a virtual processor that has a room.
        if outcome.is_none() || self.own(cx).room.is_some() {
            space.unmap(&(start..data + DATA_BYTES), cx);
        } else {
            self.own(cx).start_again(start);
        }
        outcome
    }
}

fn read(range: Range<u64>, cx: &Context) -> Result<Vec<u8>, Obstacle> {
    let bytes = UserPtr::new(range.start).read_vec(to_usize(range.end - range.start), cx);
    bytes.map_err(|_| Obstacle::Fault(Fault::PastEndOfFile, range.start))
}

/// The bytes of the instruction, with the faults that the processor would meet on the way to them.
fn fetch(space: &AddressSpace, address: u64, cx: &mut Context) -> Result<Vec<u8>, Obstacle> {
    let (mut bytes, end) = (Vec::new(), address.saturating_add(LONGEST as u64));
    let edge = (address | (PAGE - 1)).saturating_add(1).min(end);
    for part in [address..edge, edge..end].into_iter().filter(|part| !part.is_empty()) {
        space.prepare_fetch(part.start, cx).map_err(|fault| Obstacle::Fault(fault, part.start))?;
        bytes.append(&mut read(part, cx)?);
        if let Some(instruction) = decode::decode(&bytes) {
            bytes.truncate(instruction.length);
            return Ok(bytes);
        }
    }
    Err(Obstacle::IllegalInstruction)
}
