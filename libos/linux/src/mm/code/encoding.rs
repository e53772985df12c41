//! An instruction in its parts, and other encodings of what it does.

use alloc::vec::Vec;

use solo5_abi::key_instruction::{self, KeyInstruction};

use super::decode::Instruction;

pub const RCX: u8 = 1;
const RBX: u8 = 3;
const RSP: u8 = 4;
pub const RSI: u8 = 6;
const RDI: u8 = 7;

/// The bits of a REX prefix: a wide operand, and the high bits of ModRM's register, of the index and of the base.
const WIDE: u8 = 8;
const HIGH_REGISTER: u8 = 4;
const HIGH_INDEX: u8 = 2;
const HIGH_BASE: u8 = 1;
const ADDRESS_SIZE: u8 = 0x67;
const SEGMENTS: [u8; 2] = [0x64, 0x65];
/// ModRM's upper bits.
const NO_DISPLACEMENT: u8 = 0;
const SHORT_DISPLACEMENT: u8 = 0x40;
const LONG_DISPLACEMENT: u8 = 0x80;
const IN_REGISTER: u8 = 0xc0;

pub fn has_key_instruction(bytes: &[u8]) -> bool {
    key_instruction::find(bytes).is_some()
}

#[derive(Clone, Default)]
pub struct Encoding {
    prefixes: Vec<u8>,
    rex: Option<u8>,
    /// With its VEX or EVEX prefix.
    opcode: Vec<u8>,
    /// ModRM, and then the index byte and the displacement if it has them.
    operand: Vec<u8>,
    constant: Vec<u8>,
}

fn signed(bytes: &[u8]) -> i64 {
    let mut word = [if bytes.last().is_some_and(|last| last & 0x80 != 0) { 0xff } else { 0 }; 8];
    word[..bytes.len()].copy_from_slice(bytes);
    i64::from_le_bytes(word)
}

impl Encoding {
    pub fn new(bytes: &[u8], Instruction { opcode, operand, constant, .. }: Instruction) -> Self {
        let is_rex = |byte: &u8| byte & 0xf0 == 0x40;
        Self {
            prefixes: bytes[..opcode].iter().copied().filter(|byte| !is_rex(byte)).collect(),
            // It counts only just before the opcode.
            rex: bytes[..opcode].last().copied().filter(is_rex),
            opcode: bytes[opcode..operand].into(),
            operand: bytes[operand..constant].into(),
            constant: bytes[constant..].into(),
        }
    }

    pub fn bytes(&self) -> Vec<u8> {
        [&self.prefixes, self.rex.as_slice(), &self.opcode, &self.operand, &self.constant].concat()
    }

    pub fn opcode(&self) -> &[u8] {
        &self.opcode
    }

    /// ModRM's middle bits: a register, or more of the opcode.
    pub fn extension(&self) -> Option<u8> {
        self.operand.first().map(|modrm| modrm >> 3 & 7)
    }

    /// The immediate operand, or the distance of a branch.
    pub fn constant(&self) -> i64 {
        signed(&self.constant)
    }

    pub fn holds_key_instruction_in_constant(&self) -> bool {
        has_key_instruction(&self.constant)
    }

    pub fn has_memory_operand(&self) -> bool {
        self.operand.first().is_some_and(|&modrm| modrm < IN_REGISTER)
    }

    pub fn is_xrstor(&self) -> bool {
        KeyInstruction::at(&[&self.opcode[..], &self.operand].concat()) == Some(KeyInstruction::Xrstor)
    }

    /// The displacement of an operand that is relative to the next instruction.
    pub fn distance_from_next(&self) -> Option<i64> {
        self.operand.split_first().filter(|(modrm, _)| *modrm & 0xc7 == 5).map(|(_, distance)| signed(distance))
    }

    /// Two that it neither names as registers nor implies. They may be a part of its memory operand.
    pub fn unused_registers(&self) -> [u8; 2] {
        let other = match self.opcode[..] {
            [0xc5, byte, ..] | [0xc4 | 0x62, _, byte, ..] => Some(!byte >> 3 & 7),
            [opcode @ 0xb8..=0xbf] => Some(opcode & 7),
            _ => self.operand.first().filter(|_| !self.has_memory_operand()).map(|modrm| modrm & 7),
        };
        // Without REX, 7 names a part of rbx. Then only rdi is ruled out besides, and rsi comes first.
        let mut free = [RSI, RDI, RBX, RCX];
        free.sort_by_key(|&register| [self.extension(), other].contains(&Some(register)));
        [free[0], free[1]]
    }

    /// [`HIGH_INDEX`] and [`HIGH_BASE`], wherever it keeps them.
    fn high_bits(&self) -> u8 {
        let bits = if let [0xc4 | 0x62, byte, ..] = self.opcode[..] { !byte >> 5 } else { self.rex.unwrap_or(0) };
        bits & (HIGH_INDEX | HIGH_BASE)
    }

    /// With `[register]` for its operand.
    pub fn based_on(&self, register: u8) -> Self {
        self.displaced(register, &[])
    }

    fn displaced(&self, register: u8, displacement: &[u8]) -> Self {
        let mode = match displacement.len() {
            0 => NO_DISPLACEMENT,
            1 => SHORT_DISPLACEMENT,
            _ => LONG_DISPLACEMENT,
        };
        let mut new = self.clone();
        new.operand = [&[mode | self.extension().unwrap_or(0) << 3 | register], displacement].concat();
        new.rex = self.rex.map(|rex| rex & !(HIGH_INDEX | HIGH_BASE));
        if let [0xc4 | 0x62, byte, ..] = &mut new.opcode[..] {
            *byte |= (HIGH_INDEX | HIGH_BASE) << 5;
        }
        new
    }

    /// The 64-bit instruction `opcode register, operand`, with those of its prefixes that are `kept`.
    fn with_opcode(&self, opcode: u8, register: u8, kept: &[u8]) -> Self {
        let mut operand = self.operand.clone();
        operand[0] = operand[0] & 0xc7 | register << 3;
        Self {
            prefixes: self.prefixes.iter().copied().filter(|prefix| kept.contains(prefix)).collect(),
            rex: Some(0x40 | WIDE | self.high_bits()),
            opcode: [opcode].into(),
            operand,
            constant: Vec::new(),
        }
    }

    /// `mov register, operand`
    pub fn as_load(&self, register: u8) -> Self {
        self.with_opcode(0x8b, register, &[ADDRESS_SIZE, SEGMENTS[0], SEGMENTS[1]])
    }

    /// `lea register, operand`, unless the address is relative to a segment.
    pub fn as_address(&self, register: u8) -> Option<Self> {
        let has_segment = self.prefixes.iter().any(|prefix| SEGMENTS.contains(prefix));
        (!has_segment).then(|| self.with_opcode(0x8d, register, &[ADDRESS_SIZE]))
    }

    /// A `lea` of most of its memory operand to the register, and the instruction with the rest.
    pub fn split_operand(&self, register: u8) -> Option<(Self, Self)> {
        let has_index = self.operand[0] & 7 == RSP;
        // A gather's index is a vector, and `pop` moves the stack pointer before it uses it.
        let is_gather = matches!(self.opcode[..], [0xc4 | 0x62, map, .., 0x90..=0x93 | 0xa0..=0xa3] if map & 7 == 2);
        if is_gather || self.opcode == [0x8f] && has_index && self.operand[1] & 7 == RSP {
            return None;
        }
        let (head, displacement) = self.operand.split_at(1 + usize::from(has_index));
        let split = |first: &[u8], second: &[u8]| {
            let lea =
                Self { operand: [head, first].concat(), ..self.clone() }.with_opcode(0x8d, register, &[ADDRESS_SIZE]);
            (!has_key_instruction(&lea.bytes())).then(|| (lea, self.displaced(register, second)))
        };
        let Ok(whole) = displacement.try_into().map(i32::from_le_bytes) else {
            // EVEX scales a short one, so it stays with the instruction.
            return split(&[0][..displacement.len()], displacement);
        };
        let mut parts = (1..4).map(|count| if whole < 0 { -count } else { count } * 0x0101_0101);
        parts.find_map(|part: i32| split(&(whole - part).to_le_bytes(), &part.to_le_bytes()))
    }

    /// The same with its constant in the register. A multiplication takes a second instruction, and changes only the
    /// register and the flags before it.
    pub fn with_constant_in(&self, register: u8) -> Option<(Self, Option<Self>)> {
        let rex = |mask: u8| self.rex.map(|rex| rex & (0xf0 | mask));
        let new = |opcode: &[u8], operand: &[u8], rex| {
            let operand = [&[operand[0] & 0xc7 | register << 3], &operand[1..]].concat();
            Self { prefixes: self.prefixes.clone(), rex, opcode: opcode.into(), operand, constant: Vec::new() }
        };
        let on_operand = |opcode: &[u8]| new(opcode, &self.operand, rex(!HIGH_REGISTER));
        let only = match (&self.opcode[..], self.extension()) {
            // The eight operations of arithmetic, then `test` and `mov`, each on an operand and in its short form.
            ([0x81], Some(operation)) => on_operand(&[operation << 3 | 1]),
            ([opcode @ 0..0x40], _) => new(&[opcode - 4], &[IN_REGISTER], rex(WIDE)),
            ([0xf7], _) => on_operand(&[0x85]),
            ([0xa9], _) => new(&[0x85], &[IN_REGISTER], rex(WIDE)),
            ([0xc7], _) => on_operand(&[0x89]),
            ([opcode @ 0xb8..=0xbf], _) => new(&[0x89], &[IN_REGISTER | opcode & 7], rex(WIDE | HIGH_BASE)),
            // `mov` between the accumulator and an absolute address.
            ([opcode @ 0xa0..=0xa3], _) => Self {
                operand: [NO_DISPLACEMENT | register].into(),
                ..new(&[0x88 | (opcode & 3 ^ 2)], &[0], rex(WIDE))
            },
            ([0x69], Some(product)) => {
                let operand = [IN_REGISTER | product << 3 | register].into();
                let result = Self { rex: rex(WIDE | HIGH_REGISTER), opcode: [0x8b].into(), operand, ..Self::default() };
                return Some((on_operand(&[0x0f, 0xaf]), Some(result)));
            }
            _ => return None,
        };
        Some((only, None))
    }
}
