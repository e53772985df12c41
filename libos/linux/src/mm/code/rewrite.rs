//! With keys on, the tender refuses code that holds the bytes of `wrpkru` or `xrstor`, wherever an instruction begins.
//! Real programs have both, and have them by accident too. We rewrite them to code that does the same without.

use core::ops::Range;

use linux_raw_sys::general::PROT_READ;
use solo5_abi::key_instruction::KeyInstruction::{self, Wrpkru, Xrstor};

use super::decode::{Instruction, LONGEST, Relative};
use super::stubs::{Code, JUMP};
use super::{decode, sections};
use crate::fs::log;
use crate::memory::PAGE;
use crate::memory::user::UserPtr;
use crate::mm::{AddressSpace, Context};
use crate::platform::MapError;
use crate::platform::convert::to_usize;
use crate::{Errno, Result};

const RDPKRU: &[u8] = &[0x0f, 0x01, 0xee];
/// After a change, only this much is scanned again.
const PIECE: u64 = 1 << 20;
/// How far back decoding starts.
const RUN_UP: u64 = 256;

/// Our own code is scanned too, so the compiler must not make these bytes the operand of a comparison.
fn starts_with(bytes: &[u8], pattern: &[u8]) -> bool {
    bytes.starts_with(core::hint::black_box(pattern))
}

pub fn make_executable(space: &AddressSpace, range: &Range<u64>, rights: u32, cx: &mut Context) -> Result<()> {
    space.patches.note_new_code();
    let step = if cx.machine().scans_code { PIECE } else { range.end - range.start };
    let mut piece = range.start..range.end.min(range.start + step);
    // Pages of data that follow the piece, and stay without the right to run.
    let mut skipped = 0..0;
    while piece.start < range.end {
        let address = match if piece.is_empty() { Ok(()) } else { cx.platform().protect(piece.clone(), rights) } {
            Ok(()) => {
                let next = if skipped.start == piece.end { skipped.end } else { piece.end };
                piece = next..range.end.min(next + step);
                continue;
            }
            Err(MapError::ForbiddenCode(address)) => address,
            Err(error) => return Err(error.into()),
        };
        let data = data_pages(space, address, cx).map(|data| data.start.max(piece.start)..data.end.min(range.end));
        match data {
            Some(data) if data.start <= address && address + KeyInstruction::LENGTH as u64 <= data.end => {
                cx.platform().protect(data.clone(), PROT_READ)?;
                (piece.end, skipped) = (data.start, data);
            }
            Some(_) => return Err(refuse(space, address, cx)),
            None => {
                // A rewrite may reach back into the piece before, and leave a page of it only readable.
                let changed = rewrite(space, address, cx).ok_or_else(|| refuse(space, address, cx))?;
                piece.start = piece.start.min(changed & !(PAGE - 1));
            }
        }
    }
    Ok(())
}

fn refuse(space: &AddressSpace, address: u64, cx: &Context) -> Errno {
    let place = space.describe(address, cx);
    log!(cx, "the code at {place} could change the protection keys; run it with --mpk=off or --x-exec-heap");
    Errno::EACCES
}

/// If the address holds data, which must never be rewritten: the whole pages of data around it, which may be none.
fn data_pages(space: &AddressSpace, address: u64, cx: &mut Context) -> Option<Range<u64>> {
    let ((mapping, _), (file, offset)) = (space.file_mapping(address, cx)?, space.file_at(address, cx)?);
    let data = sections::data_around(&file, offset, cx)?;
    let start = address.saturating_sub(offset - data.start).max(mapping.start);
    let end = address.saturating_add(data.end - offset).min(mapping.end);
    Some(start.next_multiple_of(PAGE)..end & !(PAGE - 1))
}

/// Returns the address of the first changed byte. Code that a program made itself is left alone: it may change it
/// again.
fn rewrite(space: &AddressSpace, address: u64, cx: &mut Context) -> Option<u64> {
    let (mapping, _) = space.file_mapping(address, cx)?;
    let window = mapping.start.max(address - RUN_UP)..mapping.end.min(address + LONGEST as u64);
    let code = UserPtr::new(window.start).read_vec(to_usize(window.end - window.start), cx).ok()?;
    let offset = to_usize(address - window.start);
    let (start, instruction) = decode::instruction_around(&code, offset)?;
    let (before, bytes) = (&code[..start], &code[start..start + instruction.length]);
    let site = window.start + start as u64;
    let (stubs, restore_state) = (&space.patches.stubs, cx.machine().restore_state);

    match *bytes {
        // The C library's `pkey_set`. A program can't have a key to call it with.
        _ if KeyInstruction::at(bytes) == Some(Wrpkru)
            && before.windows(3).rev().take(64).any(|bytes| starts_with(bytes, RDPKRU)) =>
        {
            Code::at(site).add(&[0x0f, 0x0b, 0xcc]).write(PROT_READ, cx)?;
        }
        // The dynamic linker's `xor edx, edx; xrstor [rsp + N]`.
        [_, _, 0x6c, 0x24, distance @ ..0x80]
            if KeyInstruction::at(bytes) == Some(Xrstor) && before.ends_with(&[0x31, 0xd2]) =>
        {
            let back = site + JUMP as u64;
            let make = |stub| Some((restoring_stub(stub, distance, back, restore_state)?, Code::at(site).jump(stub)?));
            stubs.divert(space, site, PROT_READ, cx, make)?;
        }
        // The instruction ends with 0f, and the next is `add edi, ebp`, which has a second encoding.
        _ if offset + 1 == start + bytes.len() && KeyInstruction::at(&code[offset..]) == Some(Wrpkru) => {
            return Code::at(address + 1).add(&[0x03, 0xfd]).write(PROT_READ, cx).map(|()| address + 1);
        }
        _ if start == offset => return None,
        _ => _ = stubs.divert(space, site, PROT_READ, cx, |stub| moved(bytes, instruction, site, stub))?,
    }
    Some(site)
}

fn restoring_stub(stub: u64, distance: u8, back: u64, restore_state: u64) -> Option<Code> {
    Code::at(stub)
        .add(&[0x48, 0x8d, 0x64, 0x24, 0x80, 0x51]) // lea rsp, [rsp - 128]; push rcx
        .add(&[0x48, 0x8d, 0x8c, 0x24]) // lea rcx, [rsp + ...]
        .add(&(u32::from(distance) + 136).to_le_bytes())
        .add(&[0xff, 0x15, 14, 0, 0, 0]) // call [the address after the jump]
        .add(&[0x59, 0x48, 0x8d, 0xa4, 0x24, 0x80, 0, 0, 0]) // pop rcx; lea rsp, [rsp + 128]
        .jump(back)
        .map(|code| code.add(&restore_state.to_le_bytes()))
}

/// The stub and the site's new code, for an instruction whose bytes will be different at another address.
fn moved(bytes: &[u8], instruction: Instruction, site: u64, stub: u64) -> Option<(Code, Code)> {
    let next = site + bytes.len() as u64;
    let target = |at: usize| Some(next.wrapping_add_signed(i32::from_le_bytes(*bytes[at..].first_chunk()?).into()));
    let copy = match instruction.relative {
        // The branch stays, so that a call returns to where the unwinder expects.
        Relative::Branch => {
            let at = bytes.len() - 4;
            return Some((Code::at(stub).jump(target(at)?)?, Code::at(site).add(&bytes[..at]).distance(stub, 0)?));
        }
        Relative::Pinned if bytes.starts_with(&[0xff, 0x15]) => {
            let call = Code::at(site).add(&[0x90, 0xe8]).distance(stub, 0)?;
            return Some((Code::at(stub).add(&[0xff, 0x25]).distance(target(2)?, 0)?, call));
        }
        Relative::Operand(at) => {
            Code::at(stub).add(&bytes[..at]).distance(target(at)?, bytes.len() - at - 4)?.add(&bytes[at + 4..])
        }
        // `mov` of a constant becomes `mov` of its complement, and `not`, which leaves the flags alone too.
        Relative::Nothing if matches!(bytes, [0xb8..=0xbf, _, _, _, _] | [0x41, 0xb8..=0xbf, _, _, _, _]) => {
            let (operation, constant) = bytes.split_last_chunk::<4>()?;
            let (opcode, prefix) = operation.split_last()?;
            Code::at(stub).add(operation).add(&constant.map(|byte| !byte)).add(prefix).add(&[0xf7, 0xd0 | opcode & 7])
        }
        Relative::Nothing if bytes.len() >= JUMP => Code::at(stub).add(bytes),
        _ => return None,
    };
    Some((copy.jump(next)?, Code::at(site).jump(stub)?.pad(bytes.len())))
}
