//! Stacks that grow, and stacks that a program takes for executable.

use linux_raw_sys::general::RLIMIT_STACK;

use super::area::{Area, Content};
use super::fault::least_grant;
use super::{AddressSpace, Context, EVERYTHING, Fault};
use crate::Errno;
use crate::fs::log;
use crate::memory::PAGE;
use crate::memory::user::UserPtr;
use crate::platform::Plain;

/// As on Linux, a stack stays this far above the mapping below it.
const GUARD_GAP: u64 = 1 << 20;

/// What GCC's trampoline for a nested function does: `mov r11, function; mov r10, frame; jmp r11`.
#[derive(Debug, PartialEq, Eq)]
struct Trampoline {
    function: u64,
    frame: u64,
}

impl Trampoline {
    /// With `endbr64` before it.
    const LONGEST: usize = 27;

    fn decode(code: &[u8]) -> Option<Self> {
        /// A `mov` of four or eight bytes. Returns them, and the code after it.
        fn constant(code: &[u8], opcode: u8) -> Option<(u64, &[u8])> {
            if let Some(rest) = code.strip_prefix(&[0x41, opcode]) {
                return rest.split_first_chunk().map(|(bytes, rest)| (u32::from_le_bytes(*bytes).into(), rest));
            }
            code.strip_prefix(&[0x49, opcode])?.split_first_chunk().map(|(it, rest)| (u64::from_le_bytes(*it), rest))
        }
        let code = code.strip_prefix(&[0xf3, 0x0f, 0x1e, 0xfa]).unwrap_or(code);
        let (function, code) = constant(code, 0xbb)?;
        let (frame, code) = constant(code, 0xba)?;
        code.starts_with(&[0x49, 0xff, 0xe3]).then_some(Self { function, frame })
    }
}

impl AddressSpace {
    /// For an address that no area holds: lets the stack above it grow down to there, if it may.
    pub(super) fn grow_stack(&self, address: u64, cx: &Context) -> Result<(), Fault> {
        let areas = self.areas.read(cx);
        let (below, above) = areas.around(address);
        let stack = above.filter(|it| it.traits.grows_down).ok_or(Fault::Unmapped)?;
        let mut rest = areas.overlapping(&(stack.range.start..EVERYTHING.end)).peekable();
        let mut top = stack.range.start;
        while let Some(part) = rest.next_if(|it| it.range.start == top && it.traits.grows_down) {
            top = part.range.end;
        }
        let gap = |area: &Area| if area.rights == 0 || area.traits.grows_down { 0 } else { GUARD_GAP };
        let by_limit = top.saturating_sub(cx.limit(RLIMIT_STACK)).next_multiple_of(PAGE);
        let lowest = below.map_or(EVERYTHING.start, |area| area.range.end + gap(area)).max(by_limit);
        if address < lowest {
            return Err(Fault::Unmapped);
        }
        let range = (address & !(least_grant(cx) - 1)).max(lowest)..stack.range.start;
        let new = Area { range, ..stack.with(Content::Reserved) };
        drop(rest);
        drop(areas);
        self.check_limits(&new, cx).and_then(|()| self.record(new, cx)).or(Err(Fault::Unmapped))
    }

    /// The lowest address of the stack that holds this one, for `PROT_GROWSDOWN`.
    pub fn stack_bottom(&self, address: u64, cx: &Context) -> crate::Result<u64> {
        let areas = self.areas.read(cx);
        let mut area =
            Some(areas.at(address).ok_or(Errno::ENOMEM)?).filter(|it| it.traits.grows_down).ok_or(Errno::EINVAL)?;
        while let Some(lower) = areas.at(area.range.start - 1).filter(|it| it.is_one_with(area)) {
            area = lower;
        }
        Ok(area.range.start)
    }

    /// The program has jumped to its stack, which the host never runs. Does what the code there would.
    pub(super) fn run_trampoline(&self, cx: &Context) -> Result<(), Fault> {
        let (frame, mut code) = (&cx.current().frame, <[u8; Trampoline::LONGEST]>::zeroed());
        let start = UserPtr::new(frame.registers.get().rip);
        let length = (1..=code.len()).rev().find(|length| start.read_slice(&mut code[..*length], cx).is_ok());
        let Some(Trampoline { function, frame: chain }) = Trampoline::decode(&code[..length.unwrap_or(0)]) else {
            if !self.explained_writable_code.replace(true) {
                log!(cx, "the program ran code on its stack that is no nested function's; that needs --x-exec-heap");
            }
            return Err(Fault::Forbidden);
        };
        // Returning to an address that isn't canonical would fault in our own code.
        if function >= 1 << 47 {
            return Err(Fault::Forbidden);
        }
        frame.update(|registers| (registers.r10, registers.r11, registers.rip) = (chain, function, function));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_of_trampoline_is_decoded_and_no_part_of_one() {
        let long = b"\xf3\x0f\x1e\xfa\x49\xbb\x01\0\0\0\0\0\0\0\x49\xba\x02\0\0\0\0\0\0\0\x49\xff\xe3";
        let short = b"\x41\xbb\x01\0\0\0\x49\xba\x02\0\0\0\0\0\0\0\x49\xff\xe3";
        for code in [&long[..], &long[4..], short] {
            assert_eq!(Trampoline::decode(code), Some(Trampoline { function: 1, frame: 2 }));
            assert!((0..code.len()).all(|length| Trampoline::decode(&code[..length]).is_none()));
        }
    }
}
