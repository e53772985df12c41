//! Finds where x86-64 instructions begin and end, and which of their bytes are relative to their own address.

pub const LONGEST: usize = 15;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Instruction {
    pub length: usize,
    /// Where these parts begin: the opcode with any VEX prefix, ModRM, and the constant. The last two may be empty.
    pub opcode: usize,
    pub operand: usize,
    pub constant: usize,
    pub relative: Relative,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Relative {
    Nothing,
    /// Its last four bytes are the distance of a jump or a call.
    Branch,
    /// The four bytes at this offset are the distance of an operand.
    Operand(usize),
    /// It can't be moved: a short jump, or a call whose return address would change.
    Pinned,
}

// A letter for each opcode:  . nothing follows   m ModRM   1 2 that many bytes   z 2 or 4 bytes   b ModRM and a byte
// Z ModRM and z   s short jump   j long jump   p prefix   x invalid   ? see the code
const ONE_BYTE: &[u8; 256] = b"\
    mmmm1zxxmmmm1zx?mmmm1zxxmmmm1zxxmmmm1zpxmmmm1zpxmmmm1zpxmmmm1zpx\
    pppppppppppppppp................xx?mppppzZ1b....ssssssssssssssss\
    bZxbmmmmmmmmmmmm..........x.....????....1z......11111111????????\
    bb2.??bZ3.2..1x.mmmmxxx.mmmmmmmmssss1111jjxs....p.pp..??......mm";
const TWO_BYTE: &[u8; 256] = b"\
    mmmmx.....x.xm.bmmmmmmmmmmmmmmmmmmmmxxxxmmmmmmmm......x.?x?xxxxx\
    mmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmbbbbmmm.mmxxmmmm\
    jjjjjjjjjjjjjjjjmmmmmmmmmmmmmmmm...mbmmm...mbmmmmmmmmmmmmmbmmmmm\
    mmbmbbbm........mmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmm";

/// The instruction at the start of `code`, unless it is invalid or cut short.
pub fn decode(code: &[u8]) -> Option<Instruction> {
    let prefixes = &code[..code.iter().take(LONGEST).position(|&byte| ONE_BYTE[byte as usize] != b'p')?];
    let is_wide = prefixes.last().is_some_and(|rex| rex & 0xf8 == 0x48);
    let word = if prefixes.contains(&0x66) && !is_wide { 2 } else { 4 };
    let byte = |index: usize| code.get(prefixes.len() + index).copied();
    let extension = || byte(1).map(|modrm| modrm >> 3 & 7);
    let in_map = |map, index| match map {
        1 => Some(TWO_BYTE[byte(index)? as usize]).filter(|form| b".mb".contains(form)).or(Some(b'm')),
        2 | 5 | 6 => Some(b'm'),
        3 => Some(b'b'),
        _ => None,
    };
    let (opcode_length, form) = match byte(0)? {
        0x0f if matches!(byte(1)?, 0x38) => (3, b'm'),
        0x0f if matches!(byte(1)?, 0x3a) => (3, b'b'),
        0x0f => (2, TWO_BYTE[byte(1)? as usize]),
        0xc5 => (3, in_map(1, 2)?),
        0xc4 => (4, in_map(byte(1)? & 31, 3)?),
        0x62 => (5, in_map(byte(1)? & 7, 4)?),
        0xa0..=0xa3 => (1, if prefixes.contains(&0x67) { b'4' } else { b'8' }),
        0xb8..=0xbf => (1, if is_wide { b'8' } else { b'z' }),
        0xf6 => (1, if extension()? < 2 { b'b' } else { b'm' }),
        0xf7 => (1, if extension()? < 2 { b'Z' } else { b'm' }),
        opcode => (1, ONE_BYTE[opcode as usize]),
    };

    let (opcode, operand) = (prefixes.len(), prefixes.len() + opcode_length);
    let mut length = operand;
    let mut relative = Relative::Nothing;
    if b"mbZ".contains(&form) {
        let modrm = *code.get(length)?;
        let has_index = modrm < 0xc0 && modrm & 7 == 4;
        length += 1 + usize::from(has_index);
        if modrm & 0xc7 == 5 {
            relative = Relative::Operand(length);
        }
        length += match modrm >> 6 {
            0 if *code.get(length - 1)? & 7 == 5 => 4,
            1 => 1,
            2 => 4,
            _ => 0,
        };
    }
    let constant = length;
    length += match form {
        b'.' | b'm' => 0,
        b'b' | b's' => 1,
        b'z' | b'Z' => word,
        b'j' => 4,
        b'1'..=b'8' => (form - b'0').into(),
        _ => return None,
    };
    let is_call = byte(0)? == 0xff && matches!(extension()?, 2 | 3);
    let is_xbegin = byte(0)? == 0xc7 && byte(1)? == 0xf8;
    match form {
        b'j' => relative = Relative::Branch,
        _ if form == b's' || is_call || is_xbegin => relative = Relative::Pinned,
        _ => {}
    }
    (length <= LONGEST.min(code.len())).then_some(Instruction { length, opcode, operand, constant, relative })
}

/// The instruction that holds `code[offset]`, and where it starts.
///
/// One of any 15 bytes in a row begins an instruction. So we decode from each of the first 15, and know the answer if
/// all that get that far agree. They soon fall into step.
pub fn instruction_around(code: &[u8], offset: usize) -> Option<(usize, Instruction)> {
    let mut answers = (0..LONGEST.min(offset + 1)).filter_map(|mut start| {
        loop {
            let instruction = decode(&code[start..])?;
            if start + instruction.length > offset {
                return Some((start, instruction));
            }
            start += instruction.length;
        }
    });
    let first = answers.next()?;
    answers.all(|other| other == first).then_some(first)
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use proptest::prelude::*;

    use super::*;

    #[test]
    fn lengths_and_relative_operands_agree_with_objdump_on_the_c_library() {
        let arguments = ["-d", "-j.text", "--insn-width=15", "/lib/x86_64-linux-gnu/libc.so.6"];
        let listing = String::from_utf8(Command::new("objdump").args(arguments).output().unwrap().stdout).unwrap();
        let mut checked = 0;
        for line in listing.lines() {
            let [_, bytes, text] = line.split('\t').collect::<Vec<_>>()[..] else { continue };
            let bytes: Vec<u8> = bytes.split_whitespace().map(|byte| u8::from_str_radix(byte, 16).unwrap()).collect();
            // objdump joins `fwait` to the instruction after it.
            if bytes[0] != 0x9b {
                let instruction = decode(&[&bytes[..], &[0x90; LONGEST]].concat()).expect(line);
                assert_eq!(instruction.length, bytes.len(), "{line}");
                let has_operand = matches!(instruction.relative, Relative::Operand(_));
                assert_eq!(has_operand, text.contains("(%rip)") && !text.starts_with("call"), "{line}");
                checked += 1;
            }
        }
        assert!(checked > 100_000);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn any_bytes_give_an_instruction_inside_them_or_none(code: Vec<u8>, offset: prop::sample::Index) {
            let offset = offset.index(code.len() + 1);
            if let Some((start, instruction)) = instruction_around(&code, offset) {
                prop_assert!(start <= offset && offset < start + instruction.length);
                prop_assert!(start + instruction.length <= code.len());
            }
        }
    }
}
