//! Classic BPF, for seccomp(2) and for the filters of sockets.

use alloc::vec::Vec;

use linux_raw_sys::ptrace::*;

use crate::platform::convert::Integer;
use crate::{Errno, Result};

/// Linux's `struct seccomp_data`. The first two words are the call's number and its architecture.
pub type Data = [u32; 16];
const CONSTANT_WORDS: usize = 2;
const DATA_SIZE: u32 = 64;
const _: () = assert!(DATA_SIZE as usize == size_of::<Data>());

#[derive(Clone, Copy)]
enum Register {
    Accumulator,
    Index,
}

#[derive(Clone, Copy)]
enum Operand {
    Constant(u32),
    Register(Register),
    Data(usize),
    /// So many bytes of a packet, at an offset to which the index may be added.
    Packet {
        size: usize,
        offset: u32,
        is_indexed: bool,
    },
    PacketLength,
    /// The length of the IPv4 header at this offset.
    HeaderLength(u32),
    Memory(usize),
}

#[derive(Clone, Copy)]
enum Instruction {
    Load(Register, Operand),
    Store(Register, usize),
    /// `None` is a division by zero.
    Compute(fn(u32, u32) -> Option<u32>, Operand),
    /// The places to go on from, if the test holds and if it doesn't.
    Jump(fn(u32, u32) -> bool, Operand, [usize; 2]),
    Return(Operand),
}

/// It jumps only forwards, ends in a return, and reads no memory that it hasn't written.
pub struct Program(Vec<Instruction>);

pub struct Outcome {
    pub verdict: u32,
    /// Every call with this number gets the same.
    pub is_constant: bool,
}

/// The instructions that only a socket's filter has, or that mean something else there.
fn decode_for_packets(word: u64, next: usize) -> Option<Instruction> {
    use Register::*;
    let (code, offset) = (u32::from(word.low_bits::<u16>()), (word >> 32) as u32);
    let packet = |is_indexed| {
        let size = *[4, 2, 1].get(code as usize >> 3 & 3)?;
        // Negative offsets name facts about the packet, which we don't have.
        (offset.cast_signed() >= 0)
            .then_some(Instruction::Load(Accumulator, Operand::Packet { size, offset, is_indexed }))
    };
    let remainder = |operand| Some(Instruction::Compute(u32::checked_rem, operand));
    match (code & 7, code & !7) {
        (BPF_LD, mode) if mode & !0x18 == BPF_ABS => packet(false),
        (BPF_LD, mode) if mode & !0x18 == BPF_IND => packet(true),
        (BPF_LD, BPF_LEN) => Some(Instruction::Load(Accumulator, Operand::PacketLength)),
        (BPF_LDX, BPF_LEN) => Some(Instruction::Load(Index, Operand::PacketLength)),
        (BPF_LDX, mode) if mode == BPF_MSH | BPF_B => Some(Instruction::Load(Index, Operand::HeaderLength(offset))),
        (BPF_ALU, BPF_MOD) if offset != 0 => remainder(Operand::Constant(offset)),
        (BPF_ALU, mode) if mode == BPF_MOD | BPF_X => remainder(Operand::Register(Index)),
        _ => decode(word, next),
    }
}

/// `word` is a `struct sock_filter`, and `next` the place after its own.
fn decode(word: u64, next: usize) -> Option<Instruction> {
    use Instruction::*;
    use Register::*;
    let (code, k) = (u32::from(word.low_bits::<u16>()), (word >> 32) as u32);
    let (class, mode) = (code & 7, code & !7);
    let register = if matches!(class, BPF_LD | BPF_ST) { Accumulator } else { Index };
    let cell = (k < BPF_MEMWORDS).then_some(k as usize);
    let is_constant = code & BPF_X == 0;
    let operand = if is_constant { Operand::Constant(k) } else { Operand::Register(Index) };
    let compute = |function| Compute(function, operand);
    let jump =
        |test| Jump(test, operand, [word >> 16, word >> 24].map(|skip| next + usize::from(skip.low_bits::<u8>())));
    Some(match (class, if matches!(class, BPF_ALU | BPF_JMP) { mode & !BPF_X } else { mode }) {
        (BPF_LD, BPF_ABS) if k < DATA_SIZE && k.is_multiple_of(4) => Load(register, Operand::Data(k as usize / 4)),
        (BPF_LD | BPF_LDX, BPF_LEN) => Load(register, Operand::Constant(DATA_SIZE)),
        (BPF_LD | BPF_LDX, BPF_IMM) => Load(register, Operand::Constant(k)),
        (BPF_LD | BPF_LDX, BPF_MEM) => Load(register, Operand::Memory(cell?)),
        (BPF_ST | BPF_STX, 0) => Store(register, cell?),
        (BPF_MISC, BPF_TAX) => Load(Index, Operand::Register(Accumulator)),
        (BPF_MISC, BPF_TXA) => Load(Accumulator, Operand::Register(Index)),
        (BPF_ALU, BPF_ADD) => compute(|a, b| Some(a.wrapping_add(b))),
        (BPF_ALU, BPF_SUB) => compute(|a, b| Some(a.wrapping_sub(b))),
        (BPF_ALU, BPF_MUL) => compute(|a, b| Some(a.wrapping_mul(b))),
        (BPF_ALU, BPF_DIV) if !is_constant || k != 0 => compute(u32::checked_div),
        (BPF_ALU, BPF_AND) => compute(|a, b| Some(a & b)),
        (BPF_ALU, BPF_OR) => compute(|a, b| Some(a | b)),
        (BPF_ALU, BPF_XOR) => compute(|a, b| Some(a ^ b)),
        (BPF_ALU, BPF_LSH) if !is_constant || k < 32 => compute(|a, b| Some(a.wrapping_shl(b))),
        (BPF_ALU, BPF_RSH) if !is_constant || k < 32 => compute(|a, b| Some(a.wrapping_shr(b))),
        (BPF_ALU, BPF_NEG) if is_constant => compute(|a, _| Some(a.wrapping_neg())),
        (BPF_JMP, BPF_JA) if is_constant => Jump(|_, _| true, operand, [next + k as usize; 2]),
        (BPF_JMP, BPF_JEQ) => jump(|a, b| a == b),
        (BPF_JMP, BPF_JGT) => jump(|a, b| a > b),
        (BPF_JMP, BPF_JGE) => jump(|a, b| a >= b),
        (BPF_JMP, BPF_JSET) => jump(|a, b| a & b != 0),
        (BPF_RET, BPF_K) => Return(Operand::Constant(k)),
        (BPF_RET, BPF_A) => Return(Operand::Register(Accumulator)),
        _ => return None,
    })
}

impl Program {
    /// `EINVAL` for what Linux refuses.
    pub fn check(words: &[u64]) -> Result<Self> {
        Self::check_with(decode, words)
    }

    pub fn check_for_packets(words: &[u64]) -> Result<Self> {
        Self::check_with(decode_for_packets, words)
    }

    fn check_with(decode: fn(u64, usize) -> Option<Instruction>, words: &[u64]) -> Result<Self> {
        let decoded = words.iter().enumerate().map(|(at, word)| decode(*word, at + 1));
        let instructions: Vec<_> = decoded.collect::<Option<_>>().ok_or(Errno::EINVAL)?;
        if instructions.len() > BPF_MAXINSNS as usize || !matches!(instructions.last(), Some(Instruction::Return(_))) {
            return Err(Errno::EINVAL);
        }
        // For each place, the cells of memory that every jump to it has written.
        let (mut on_arrival, mut written) = (alloc::vec![u16::MAX; instructions.len()], 0);
        for (at, instruction) in instructions.iter().enumerate() {
            written &= on_arrival[at];
            match *instruction {
                Instruction::Store(_, cell) => written |= 1 << cell,
                Instruction::Load(_, Operand::Memory(cell)) if written >> cell & 1 == 0 => return Err(Errno::EINVAL),
                Instruction::Jump(_, _, places) => {
                    for place in places {
                        *on_arrival.get_mut(place).ok_or(Errno::EINVAL)? &= written;
                    }
                    written = u16::MAX;
                }
                _ => {}
            }
        }
        Ok(Self(instructions))
    }

    pub fn length(&self) -> usize {
        self.0.len()
    }

    pub fn bytes_taken(&self) -> usize {
        size_of_val(&self.0[..])
    }

    pub fn run(&self, data: &Data) -> Outcome {
        let mut is_constant = true;
        let verdict = self.execute(|operand, _| {
            let Operand::Data(index) = operand else { return None };
            is_constant &= index < CONSTANT_WORDS;
            Some(data[index])
        });
        Outcome { verdict: verdict.unwrap_or(0), is_constant }
    }

    /// How many of the packet's bytes to keep.
    pub fn run_on_packet(&self, packet: &[u8]) -> usize {
        let kept = self.execute(|operand, index| match operand {
            Operand::Packet { size, offset, is_indexed } => {
                let start = offset.wrapping_add(if is_indexed { index } else { 0 }) as usize;
                Some(packet.get(start..start + size)?.iter().fold(0, |value, &byte| value << 8 | u32::from(byte)))
            }
            Operand::HeaderLength(offset) => Some(4 * u32::from(packet.get(offset as usize)? & 0xf)),
            _ => Some(packet.len().saturate::<u32>()),
        });
        kept.unwrap_or(0) as usize
    }

    /// `load` reads the input, and is given the index register. `None` if it fails, or after a division by zero.
    fn execute(&self, mut load: impl FnMut(Operand, u32) -> Option<u32>) -> Option<u32> {
        let (mut registers, mut memory, mut at) = ([0; 2], [0; BPF_MEMWORDS as usize], 0);
        loop {
            let [accumulator, index] = registers;
            let mut value = |operand| match operand {
                Operand::Constant(value) => Some(value),
                Operand::Register(register) => Some(registers[register as usize]),
                Operand::Memory(cell) => Some(memory[cell]),
                _ => load(operand, index),
            };
            at += 1;
            match self.0[at - 1] {
                Instruction::Load(register, operand) => registers[register as usize] = value(operand)?,
                Instruction::Store(register, cell) => memory[cell] = registers[register as usize],
                Instruction::Compute(function, operand) => {
                    registers[Register::Accumulator as usize] = function(accumulator, value(operand)?)?;
                }
                Instruction::Jump(test, operand, [yes, no]) => {
                    at = if test(accumulator, value(operand)?) { yes } else { no }
                }
                Instruction::Return(operand) => return value(operand),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Mostly with known codes, short jumps and small constants, or hardly a program would pass.
    fn instruction() -> impl Strategy<Value = u64> {
        let known: Vec<u64> = (0..256).filter(|code| decode(code | 4 << 32, 0).is_some()).collect();
        let code = prop_oneof![30 => prop::sample::select(known), 10 => Just(BPF_ABS.into()), 1 => 0..512_u64];
        let constant = prop_oneof![20 => (0..4_u32).prop_map(|it| it * 4), 1 => 0..70_u32, 1 => any::<u32>()];
        (code, 0..2_u64, 0..2_u64, constant)
            .prop_map(|(code, yes, no, k)| code | yes << 16 | no << 24 | u64::from(k) << 32)
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 3000, ..crate::testing::seeded() })]
        #[test]
        fn a_program_is_refused_or_ends_and_a_constant_verdict_is_constant(
            mut words in prop::collection::vec(instruction(), 0..8), one: Data, mut other: Data,
        ) {
            words.push((BPF_RET | BPF_A).into());
            other[..CONSTANT_WORDS].copy_from_slice(&one[..CONSTANT_WORDS]);
            if let Ok(program) = Program::check(&words)
                && let Outcome { verdict, is_constant: true } = program.run(&one)
            {
                prop_assert_eq!(program.run(&other).verdict, verdict);
            }
        }

        #[test]
        fn a_socket_s_filter_is_refused_or_ends_on_any_packet(
            mut words in prop::collection::vec(prop_oneof![instruction(), (0..256_u64, any::<u32>(), 0..32_u32)
                .prop_map(|(code, k, shift)| code | u64::from(k >> shift) << 32)], 0..4),
            packet in prop::collection::vec(any::<u8>(), 0..40),
        ) {
            words.extend([BPF_LD | BPF_LEN, BPF_RET | BPF_A].map(u64::from));
            if let Ok(program) = Program::check_for_packets(&words) {
                let returns_early = words[..words.len() - 2].iter().any(|word| matches!(word.low_bits::<u32>() & 7, BPF_RET | BPF_JMP));
                prop_assert!([0, packet.len()].contains(&program.run_on_packet(&packet)) || returns_early);
            }
        }
    }
}
