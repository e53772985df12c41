//! With keys on, the tender refuses code that holds the bytes of `wrpkru` or `xrstor`, wherever an instruction begins.
//! Real programs have both, and have them by accident too. Where it is plain what they are, we rewrite them to code that
//! does the same without. Any other such page stays readable, and runs by [a detour](super::detour).

use core::ops::Range;

use linux_raw_sys::general::{PROT_EXEC, PROT_READ, PROT_WRITE};
use solo5_abi::key_instruction::KeyInstruction::{self, Wrpkru, Xrstor};
use solo5_abi::linux::CODE_ARENA;

use super::decode::{Instruction, LONGEST, Relative};
use super::stubs::{Code, JUMP};
use super::{decode, sections};
use crate::Result;
use crate::memory::PAGE;
use crate::memory::user::UserPtr;
use crate::mm::{AddressSpace, Context, stale};
use crate::platform::MapError;
use crate::platform::convert::to_usize;
use crate::sched::vcpu;

const RDPKRU: &[u8] = &[0x0f, 0x01, 0xee];
/// After a change, only this much is scanned again.
const PIECE: u64 = 1 << 20;
/// Less is scanned sooner than the kernel lock changes hands.
const SHORTEST_ERRAND: u64 = 64 << 10;
/// How far back decoding starts.
const RUN_UP: u64 = 256;

/// Our own code is scanned too, so the compiler must not make these bytes the operand of a comparison.
fn starts_with(bytes: &[u8], pattern: &[u8]) -> bool {
    bytes.starts_with(core::hint::black_box(pattern))
}

pub fn make_executable(space: &AddressSpace, range: &Range<u64>, rights: u32, cx: &mut Context) -> Result<()> {
    protect_in_pieces(space, range, rights, false, cx).map(drop)
}

/// For code that has just been mapped from the image, and has these rights in the table. Scanning it is much of what an
/// `execve` costs, so other processes may have the kernel lock meanwhile.
pub fn make_image_executable(space: &AddressSpace, range: &Range<u64>, rights: u32, cx: &mut Context) -> Result<()> {
    let done_to = protect_in_pieces(space, range, rights, cx.machine().scans_code, cx)?;
    // A change to the file may have taken some of the rest away.
    for part in space.parts(&(done_to..range.end)) {
        if part.host_rights(cx) == rights {
            space.host_protect(&part.range, rights, cx)?;
        }
    }
    Ok(())
}

/// Returns how far it has come. That is the end, unless it `lets_go` of the lock, and something has happened meanwhile.
fn protect_in_pieces(
    space: &AddressSpace,
    range: &Range<u64>,
    rights: u32,
    lets_go: bool,
    cx: &mut Context,
) -> Result<u64> {
    space.patches.note_new_code();
    if range.end > CODE_ARENA.end {
        return Ok(stale::protect(range.clone(), PROT_READ, cx).map(|()| range.end)?);
    }
    let step = if cx.machine().scans_code { PIECE } else { range.end - range.start };
    let piece_at = |start: u64| start..range.end.min(start + step);
    let mut piece = piece_at(range.start);
    // A rewrite may block, and a thread that is taken over meanwhile is in another process's memory.
    while piece.start < range.end && cx.has_memory() {
        let outcome = if lets_go && piece.end - piece.start >= SHORTEST_ERRAND && vcpu::can_run_errand(cx) {
            let Some(outcome) = stale::protect_without_lock(&piece, rights, cx) else { return Ok(piece.start) };
            outcome
        } else {
            stale::protect(piece.clone(), rights, cx)
        };
        piece = match outcome {
            Ok(()) => piece_at(piece.end),
            Err(MapError::ForbiddenCode(address)) => match rewrite(space, address, cx) {
                // A rewrite may reach back into the piece before, and leave a page of it only readable.
                Some(changed) => piece.start.min(changed & !(PAGE - 1))..piece.end,
                None if address < piece.start + PAGE => piece_at(piece.start + PAGE),
                None => piece.start..address & !(PAGE - 1),
            },
            Err(error) => return Err(error.into()),
        };
    }
    Ok(range.end)
}

/// Returns the address of the first changed byte. Data is left alone, and so is code that the program may change.
fn rewrite(space: &AddressSpace, address: u64, cx: &mut Context) -> Option<u64> {
    let ((mapping, rights), (file, offset)) = (space.file_mapping(address, cx)?, space.file_at(address, cx)?);
    if rights & (PROT_WRITE | PROT_EXEC) != PROT_EXEC || !sections::is_code(&file, offset, cx)? {
        return None;
    }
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
        // A rotation by 15 and then `add edi, ebp`, which has a second encoding.
        [.., 0xc1, 0xc0..0xd0, _]
            if offset + 1 == start + bytes.len() && KeyInstruction::at(&code[offset..]) == Some(Wrpkru) =>
        {
            return Code::at(address + 1).add(&[0x03, 0xfd]).write(PROT_READ, cx).map(|()| address + 1);
        }
        _ if start == offset => return None,
        _ => stubs.divert(space, site, PROT_READ, cx, |stub| moved(bytes, instruction, site, stub))?,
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

/// The stub and the site's new code, for an instruction whose distance will be different at another address. Tables
/// among the code seldom look like one of these, but any four bytes could be another's constant.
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
        _ => return None,
    };
    Some((copy.jump(next)?, Code::at(site).jump(stub)?.pad(bytes.len())))
}
