//! Runs code that the host won't run where it lies, from a [translation](super::translate).
//!
//! That is a page which holds the bytes of a key instruction or lies where no code can, and an instruction that stores to
//! its own page. The page stays readable and unchanged, so each jump to it faults and is led to the translation. Every
//! trap leads back to the original at once. So no thread is ever stopped in a translation, and any can be dropped.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::vec::Vec;
use core::ops::Range;

use linux_raw_sys::general::{PROT_EXEC, PROT_READ};
use solo5_abi::nabla::Registers;

use super::decode::{self, LONGEST};
use super::stubs::Code;
use super::translate::{Layout, Point, SCRATCH_BYTES, Translation, restoring_routine, translate};
use crate::memory::user::UserPtr;
use crate::memory::{Access, PAGE};
use crate::mm::{AddressSpace, Context, Fault, Place, READ_WRITE, Request};
use crate::platform::convert::to_usize;
use crate::sched::Lock;

const CODE: u32 = PROT_READ | PROT_EXEC;
/// The code comes first, and starts with the routine for `xrstor`. The data starts with the scratch words, and the
/// address that this routine calls.
const CODE_BYTES: u64 = 128 << 10;
const DATA_BYTES: u64 = 32 << 10;
const FIRST_CODE: u64 = 32;
const FIRST_CONSTANT: u64 = CODE_BYTES + SCRATCH_BYTES + 8;

#[derive(Clone, Default)]
pub struct Translations(Lock<Cache>);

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
}

/// The way from an instruction to its translation.
pub struct Detour {
    original: u64,
    translation: u64,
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
    match (space.resolve_fault(address, access, cx), access) {
        (Err(Fault::Forbidden), Access::Execute) if space.may_run(address, cx) => {
            translations.around(space, rip, cx).map(Some)
        }
        (Err(fault), _) => Err(Obstacle::Fault(fault, address)),
        // The instruction stores to its own page, which can't be code meanwhile.
        (Ok(()), Access::Write) if space.waits_to_be_code(rip, cx) || space.waits_to_be_code(last, cx) => {
            translations.of_one(space, rip, cx).map(Some)
        }
        (Ok(()), _) => Ok(None),
    }
}

impl Cache {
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

    fn detour(&self, original: u64, translation: u64) -> Detour {
        Detour { original, translation, generation: self.generation }
    }
}

impl Translations {
    /// The bytes in `range` may change, or lose the right to run.
    pub fn note_change(&self, range: &Range<u64>, cx: &Context) {
        let mut cache = self.0.write(cx);
        if !range.is_empty() && cache.sources.range(range.start & !(PAGE - 1)..range.end).next().is_some() {
            cache.drop_entries();
        }
    }

    /// What was mapped in `range` is gone.
    pub fn forget(&self, range: &Range<u64>, cx: &Context) {
        self.note_change(range, cx);
        let mut cache = self.0.write(cx);
        let is_gone = |start: u64| range.start < start + CODE_BYTES + DATA_BYTES && start < range.end;
        if cache.room.take_if(|(start, _)| is_gone(*start)).is_some() {
            cache.drop_entries();
        }
    }

    /// Makes registers that are those of a translation into those of the original. Returns whether they were.
    #[inline]
    pub fn leave(&self, registers: &mut Registers, cx: &Context) -> bool {
        let cache = self.0.read(cx);
        let holds_rip = |(start, next): &(u64, Layout)| (start + FIRST_CODE..next.code).contains(&registers.rip);
        let Some((_, layout)) = cache.room.filter(holds_rip) else { return false };
        let point = cache.points[cache.points.partition_point(|point| point.address <= registers.rip) - 1];
        // A copy from the program may change its mappings, and so come here.
        drop(cache);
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
        if registers.rip == detour.original && self.0.read(cx).generation == detour.generation {
            registers.rip = detour.translation;
        }
    }

    /// For the instruction at `address`, and what it leads to nearby.
    fn around(&self, space: &AddressSpace, address: u64, cx: &mut Context) -> Result<Detour, Obstacle> {
        if let Some(&translation) = self.0.read(cx).entries.get(&address) {
            return Ok(self.0.read(cx).detour(address, translation));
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
        let done = self.add(&code, page - before, address, true, cx)?;
        let mut cache = self.0.write(cx);
        let shortened: Vec<_> = cache.exits.extract_if(.., |(target, _)| done.entries.contains_key(target)).collect();
        cache.entries.extend(&done.entries);
        cache.exits.extend(done.exits);
        cache.sources.extend([page - PAGE, page, page + PAGE].into_iter().filter(|&it| space.may_run(it, cx)));
        let detour = cache.detour(address, done.entries[&address]);
        drop(cache);
        for (target, constant) in shortened {
            _ = UserPtr::new(constant).write(done.entries[&target], cx);
        }
        Ok(detour)
    }

    /// For that instruction alone, as it is now.
    fn of_one(&self, space: &AddressSpace, address: u64, cx: &mut Context) -> Result<Detour, Obstacle> {
        self.make_room(space, cx).ok_or(Obstacle::Fault(Fault::Forbidden, address))?;
        let done = self.add(&fetch(space, address, cx)?, address, address, false, cx)?;
        Ok(self.0.read(cx).detour(address, done.entries[&address]))
    }

    /// Writes a translation of `code`, which lies `at` that address. It `links` to earlier ones, or has only exits.
    fn add(&self, code: &[u8], at: u64, entry: u64, links: bool, cx: &Context) -> Result<Translation, Obstacle> {
        let no_room = || Obstacle::Fault(Fault::Forbidden, entry);
        let (start, mut layout) = self.0.read(cx).room.ok_or_else(no_room)?;
        loop {
            let known = |address| self.0.read(cx).entries.get(&address).copied().filter(|_| links && address != entry);
            let done = translate(code, at, entry, layout, known).ok_or(Obstacle::IllegalInstruction)?;
            let code = layout.code + done.code.len() as u64;
            let constants = layout.constants + 8 * done.constants.len() as u64;
            if code > start + CODE_BYTES || constants > start + CODE_BYTES + DATA_BYTES {
                layout = self.0.write(cx).start_again(start);
                continue;
            }
            UserPtr::new(layout.constants).write_slice(&done.constants, cx).map_err(|_| no_room())?;
            Code::at(layout.code).add(&done.code).write(CODE, cx).ok_or_else(no_room)?;
            let mut cache = self.0.write(cx);
            cache.points.extend(&done.points);
            cache.room = Some((start, Layout { code, constants, ..layout }));
            return Ok(done);
        }
    }

    /// Maps the memory for translations, unless it is there.
    fn make_room(&self, space: &AddressSpace, cx: &mut Context) -> Option<()> {
        if self.0.read(cx).room.is_some() {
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
        if prepare().is_none() {
            space.unmap(&(start..data + DATA_BYTES), cx);
            return None;
        }
        self.0.write(cx).start_again(start);
        Some(())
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
