//! Translates code into code that does the same at another address, and holds no key instruction.
//!
//! The program never sees a translation's addresses. Calls push the original return address, operands keep their
//! original targets, and a [`Point`] leads from any place in a translation back to a state of the original.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use super::decode::{self, Instruction, Relative};
use super::encoding::{Encoding, RCX, RSI, has_key_instruction};

/// A translation's data starts with a word for each of the first eight registers, and one for the target of a jump.
pub const SCRATCH_BYTES: u64 = 9 * 8;
const TARGET: u64 = 8 * 8;
const MOST_INSTRUCTIONS: usize = 512;
const RED_ZONE: u8 = 128;

/// How to leave a translation from this address on, up to the next point.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Point {
    pub address: u64,
    pub original: u64,
    /// A bit for each register whose own value lies in its scratch word.
    pub borrowed: u8,
    /// How many bytes to take off the stack.
    pub pushed: u8,
}

/// Where a translation is to lie. All are within 1 MiB, so no distance between them holds a key instruction.
#[derive(Clone, Copy)]
pub struct Layout {
    pub code: u64,
    pub constants: u64,
    pub scratch: u64,
    /// The address of [`restoring_routine`].
    pub restore: u64,
}

#[derive(Default)]
pub struct Translation {
    pub code: Vec<u8>,
    pub constants: Vec<u64>,
    pub points: Vec<Point>,
    /// Where each original instruction has gone.
    pub entries: BTreeMap<u64, u64>,
    /// The original addresses that it leaves for, each with the address of the constant that it jumps through.
    pub exits: Vec<(u64, u64)>,
}

/// Does an `xrstor [rcx]` that leaves the key register alone, by the tender's function, whose address is the word at
/// `function`. Above the return address lies the red zone, and below it the program's `rcx`. It keeps all of its state
/// on the stack, so a thread may be stopped in it.
pub fn restoring_routine(at: u64, function: u64) -> Vec<u8> {
    // pushf; push rax; and eax, ~0x200; call [function]
    let before = [0x9c, 0x50, 0x25, 0xff, 0xfd, 0xff, 0xff, 0xff, 0x15];
    let distance = distance(at + before.len() as u64 + 4, function);
    // pop rax; popf; pop rcx; ret 128
    [&before[..], &distance, &[0x58, 0x9d, 0x59, 0xc2, RED_ZONE, 0]].concat()
}

fn distance(from: u64, to: u64) -> [u8; 4] {
    let [a, b, c, d, ..] = to.wrapping_sub(from).to_le_bytes();
    [a, b, c, d]
}

/// Translates the instruction at `entry`, and what it leads to among `code`, which lies at `start`. `known` gives the
/// places of earlier translations. None if that first instruction is invalid, or is `wrpkru`.
pub fn translate(
    code: &[u8],
    start: u64,
    entry: u64,
    layout: Layout,
    known: impl Fn(u64) -> Option<u64>,
) -> Option<Translation> {
    let mut writer = Writer { layout, done: Translation::default(), links: Vec::new(), state: Point::default() };
    let (mut next, mut linked) = (Some(entry), 0);
    loop {
        let (address, is_reached) = match (next.take(), writer.links.get(linked)) {
            (Some(address), _) => (address, true),
            (None, Some(&(_, target))) => (target, false),
            (None, None) => break,
        };
        linked += usize::from(!is_reached);
        if writer.done.entries.contains_key(&address) || known(address).is_some() {
            if is_reached {
                writer.arrive(address);
                writer.branch(&[0xe9], address)?;
            }
            continue;
        }
        let bytes = address.checked_sub(start).and_then(|offset| code.get(usize::try_from(offset).ok()?..));
        let has_room = writer.done.entries.len() < MOST_INSTRUCTIONS;
        match bytes.filter(|_| has_room).and_then(|bytes| writer.attempt(bytes, address)) {
            Some(follower) => next = follower,
            None if address == entry => return None,
            None if is_reached => writer.exit(address)?,
            None => {}
        }
    }
    writer.link(known)
}

struct Writer {
    layout: Layout,
    done: Translation,
    /// Where in the code each branch ends, and the original address that it leads to.
    links: Vec<(usize, u64)>,
    /// The point of the instruction that comes next.
    state: Point,
}

impl Writer {
    fn end(&self) -> u64 {
        self.layout.code + self.done.code.len() as u64
    }

    fn next_constant(&self) -> u64 {
        self.layout.constants + 8 * self.done.constants.len() as u64
    }

    /// Gives each branch its distance. One that leads to no translation gets an exit.
    fn link(mut self, known: impl Fn(u64) -> Option<u64>) -> Option<Translation> {
        for (end, target) in core::mem::take(&mut self.links) {
            let place = self.done.entries.get(&target).copied().or_else(|| known(target));
            let to = place.unwrap_or(self.end());
            if place.is_none() {
                self.exit(target)?;
            }
            self.done.code[end - 4..end].copy_from_slice(&distance(self.layout.code + end as u64, to));
        }
        // So that no key instruction can begin in this translation and end in the next.
        self.emit(&[0xcc])?;
        Some(self.done)
    }

    /// Returns the address of the instruction that follows, if control goes there. After a failure nothing is added.
    fn attempt(&mut self, code: &[u8], address: u64) -> Option<Option<u64>> {
        let instruction = decode::decode(code)?;
        let Translation { code: written, constants, points, .. } = &self.done;
        let (place, lengths) = (self.end(), [written.len(), constants.len(), points.len(), self.links.len()]);
        self.arrive(address);
        let outcome = self.instruction(&code[..instruction.length], instruction, address);
        if outcome.is_some() {
            self.done.entries.insert(address, place);
        } else {
            self.done.code.truncate(lengths[0]);
            self.done.constants.truncate(lengths[1]);
            self.done.points.truncate(lengths[2]);
            self.links.truncate(lengths[3]);
        }
        outcome
    }

    fn instruction(&mut self, bytes: &[u8], instruction: Instruction, address: u64) -> Option<Option<u64>> {
        let (next, original) = (address + bytes.len() as u64, Encoding::new(bytes, instruction));
        let target = next.wrapping_add_signed(original.constant());
        let is_movable = !matches!(instruction.relative, Relative::Operand(_)) && !has_key_instruction(bytes);
        match (original.opcode(), original.extension()) {
            (&[0xe9 | 0xeb], _) => return self.branch(&[0xe9], target).map(|()| None),
            (&[0xe8], _) => {
                self.push(next)?;
                self.arrive(target);
                return self.branch(&[0xe9], target).map(|()| None);
            }
            (&[condition @ 0x70..=0x7f] | &[0x0f, condition @ 0x80..=0x8f], _) => {
                self.branch(&[0x0f, 0x80 | condition & 15], target)?;
            }
            // `loop` and `jrcxz` reach only over the jump after them.
            (&[0xe0..=0xe3], _) => {
                self.emit(&[&bytes[..bytes.len() - 1], &[5]].concat())?;
                for address in [next, target] {
                    self.arrive(address);
                    self.branch(&[0xe9], address)?;
                }
                return Some(None);
            }
            // `xbegin`
            (&[0xc7], Some(7)) => self.branch(&[0xc7, 0xf8], target)?,
            (&[0xc2 | 0xc3], _) | (&[0xff], Some(4)) if is_movable => return self.emit(bytes).map(|()| None),
            (&[0xff], Some(2)) => return self.jump_through(&original, next, true).map(|()| None),
            (&[0xff], Some(4)) => return self.jump_through(&original, next, false).map(|()| None),
            // Far calls and jumps.
            (&[0xff], Some(3 | 5)) => return None,
            _ if is_movable => self.emit(bytes)?,
            _ if original.is_xrstor() => return self.restore_state(&original, next).map(|()| None),
            (&[0x68], _) => self.push(original.constant().cast_unsigned())?,
            _ => self.with_registers(original, next)?,
        }
        Some(Some(next))
    }

    /// Passes the address of the operand, and a constant that can't stay, in registers that the instruction doesn't use.
    fn with_registers(&mut self, original: Encoding, next: u64) -> Option<()> {
        let [for_address, for_constant] = original.unused_registers();
        let mut new =
            if original.has_memory_operand() { self.address_in(for_address, &original, next)? } else { original };
        if new.holds_key_instruction_in_constant() {
            self.load(for_constant, new.constant().cast_unsigned())?;
            let last;
            (new, last) = new.with_constant_in(for_constant)?;
            if let Some(last) = last {
                self.emit(&core::mem::replace(&mut new, last).bytes())?;
            }
        }
        self.emit(&new.bytes())?;
        self.state.original = next;
        self.give_back()
    }

    /// Returns the instruction with an operand that is based on the register.
    fn address_in(&mut self, register: u8, original: &Encoding, next: u64) -> Option<Encoding> {
        if let Some(distance) = original.distance_from_next() {
            return self.load(register, next.wrapping_add_signed(distance)).map(|()| original.based_on(register));
        }
        let (lea, new) = original.split_operand(register)?;
        self.borrow(register)?;
        self.emit(&lea.bytes()).map(|()| new)
    }

    /// An indirect jump or call.
    fn jump_through(&mut self, original: &Encoding, next: u64, is_call: bool) -> Option<()> {
        self.borrow(RSI)?;
        let operand =
            if original.has_memory_operand() { self.address_in(RSI, original, next)? } else { original.clone() };
        self.emit(&operand.as_load(RSI).bytes())?;
        self.refer(&[0x48, 0x89, RSI << 3 | 5], self.layout.scratch + TARGET)?;
        self.give_back()?;
        if is_call {
            self.push(next)?;
        }
        self.refer(&[0xff, 0x25], self.layout.scratch + TARGET)
    }

    fn restore_state(&mut self, original: &Encoding, next: u64) -> Option<()> {
        let lea = self.address_in(RCX, original, next)?.as_address(RCX)?;
        self.emit(&lea.bytes())?;
        self.emit(&[0x48, 0x8d, 0x64, 0x24, RED_ZONE.wrapping_neg()])?; // lea rsp, [rsp - 128]
        self.state.pushed = RED_ZONE;
        self.push(next)?;
        self.refer(&[0xff, 0x35], self.word_of(RCX))?;
        self.state.pushed += 8;
        self.refer(&[0xe9], self.layout.restore)
    }

    /// From here on, the state is that of the original before the instruction at this address.
    fn arrive(&mut self, original: u64) {
        self.state = Point { original, ..Point::default() };
    }

    /// Adds one instruction.
    fn emit(&mut self, bytes: &[u8]) -> Option<()> {
        self.done.points.push(Point { address: self.end(), ..self.state });
        let tail = &self.done.code[self.done.code.len().saturating_sub(2)..];
        if has_key_instruction(&[tail, &bytes[..bytes.len().min(2)]].concat()) {
            self.done.code.push(0x90);
        }
        self.done.code.extend(bytes);
        (!has_key_instruction(bytes)).then_some(())
    }

    /// Adds an instruction that ends with the distance to `target`.
    fn refer(&mut self, before: &[u8], target: u64) -> Option<()> {
        self.emit(&[before, &[0; 4]].concat())?;
        let (at, distance) = (self.done.code.len() - 4, distance(self.end(), target));
        self.done.code[at..].copy_from_slice(&distance);
        Some(())
    }

    fn refer_to_constant(&mut self, before: &[u8], value: u64) -> Option<()> {
        let address = self.next_constant();
        self.done.constants.push(value);
        self.refer(before, address)
    }

    fn branch(&mut self, opcode: &[u8], target: u64) -> Option<()> {
        self.refer(opcode, self.end())?;
        self.links.push((self.done.code.len(), target));
        Some(())
    }

    fn exit(&mut self, target: u64) -> Option<()> {
        self.arrive(target);
        self.done.exits.push((target, self.next_constant()));
        self.refer_to_constant(&[0xff, 0x25], target)
    }

    fn push(&mut self, value: u64) -> Option<()> {
        self.refer_to_constant(&[0xff, 0x35], value).map(|()| self.state.pushed += 8)
    }

    fn word_of(&self, register: u8) -> u64 {
        self.layout.scratch + 8 * u64::from(register)
    }

    fn borrow(&mut self, register: u8) -> Option<()> {
        if self.state.borrowed & 1 << register == 0 {
            self.refer(&[0x48, 0x89, register << 3 | 5], self.word_of(register))?;
            self.state.borrowed |= 1 << register;
        }
        Some(())
    }

    fn load(&mut self, register: u8, value: u64) -> Option<()> {
        self.borrow(register)?;
        self.refer_to_constant(&[0x48, 0x8b, register << 3 | 5], value)
    }

    fn give_back(&mut self) -> Option<()> {
        let borrowed = self.state.borrowed;
        for register in (0..8).filter(|register| borrowed & 1 << register != 0) {
            self.refer(&[0x48, 0x8b, register << 3 | 5], self.word_of(register))?;
        }
        self.state.borrowed = 0;
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const LAYOUT: Layout = Layout { code: 0x10_0100, constants: 0x12_0100, scratch: 0x12_0000, restore: 0x10_0000 };

    fn piece() -> impl Strategy<Value = Vec<u8>> {
        let forbidden =
            prop::sample::select(vec![vec![0x0f, 0x01, 0xef], vec![0x0f, 0xae, 0x28], vec![0x0f, 0xae, 0xac]]);
        prop_oneof![forbidden, prop::collection::vec(any::<u8>(), 1..4)]
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, ..crate::testing::seeded() })]

        #[test]
        fn any_bytes_become_whole_instructions_with_points_and_no_key_instruction(
            pieces in prop::collection::vec(piece(), 1..24),
        ) {
            if let Some(done) = translate(&pieces.concat(), 0x40_0000, 0x40_0000, LAYOUT, |_| None) {
                prop_assert!(!has_key_instruction(&done.code));
                prop_assert_eq!(done.entries[&0x40_0000], LAYOUT.code);
                let ends = done.points.iter().skip(1).map(|it| it.address).chain([LAYOUT.code + done.code.len() as u64]);
                for (point, end) in done.points.iter().zip(ends) {
                    let [start, end] = [point.address, end].map(|it| usize::try_from(it - LAYOUT.code).unwrap());
                    let bytes = &done.code[start..end];
                    let bytes = bytes.strip_prefix(&[0x90]).filter(|rest| !rest.is_empty()).unwrap_or(bytes);
                    prop_assert_eq!(decode::decode(bytes).map(|it| it.length), Some(bytes.len()));
                }
            }
        }
    }

    #[test]
    fn wrpkru_has_no_translation_and_what_comes_before_it_exits_there() {
        let code = [0x90, 0x0f, 0x01, 0xef];
        assert!(translate(&code, 0x1000, 0x1001, LAYOUT, |_| None).is_none());
        assert_eq!(translate(&code, 0x1000, 0x1000, LAYOUT, |_| None).unwrap().constants, [0x1001]);
    }
}
