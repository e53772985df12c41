//! A stopped thread's registers, as its tracer reads and writes them.

use solo5_abi::nabla::Registers;

use super::Stop;
use crate::mm::code;
use crate::platform::arch::{Bases, VectorState};
use crate::task::signal::PROGRAM_FLAGS;
use crate::task::{Context, Thread};
use crate::{Errno, Result};

/// Linux's `struct user_regs_struct`.
pub type General = [u64; 27];

const CODE_SEGMENT: u64 = 0x33;
const STACK_SEGMENT: u64 = 0x2b;
/// Above this an address can't be loaded into a segment's base.
const ADDRESSES_END: u64 = (1 << 47) - 4096;

impl Stop {
    pub fn general(&self, thread: &Thread, cx: &Context) -> General {
        let Registers { r8, r9, r10, r11, r12, r13, r14, r15, rdi, rsi, rbp, rbx, rdx, rax, rcx, rsp, rip, rflags } =
            thread.frame.registers.get();
        let (call, Bases { fs, gs }) = (thread.tracing.call.get().unwrap_or(u64::MAX), self.state.read(cx).bases);
        let rip = code::original_address(&thread.process.memory, rip, cx);
        #[rustfmt::skip]
        let general = [
            r15, r14, r13, r12, rbp, rbx, r11, r10, r9, r8, rax, rcx, rdx, rsi, rdi, call, rip, CODE_SEGMENT, rflags, rsp,
            STACK_SEGMENT, fs, gs, 0, 0, 0, 0,
        ];
        general
    }

    /// The segments can't be changed: a program has only 64-bit code.
    pub fn set_general(&self, thread: &Thread, general: General, cx: &Context) -> Result<()> {
        let [r15, r14, r13, r12, rbp, rbx, r11, r10, r9, r8, rax, rcx, rdx, rsi, rdi, rest @ ..] = general;
        let [call, rip, code, flags, rsp, stack, fs, gs, ..] = rest;
        if [code, stack] != [CODE_SEGMENT, STACK_SEGMENT] || fs.max(gs) >= ADDRESSES_END {
            return Err(Errno::EIO);
        }
        let rflags = thread.frame.registers.get().rflags & !PROGRAM_FLAGS | flags & PROGRAM_FLAGS;
        let new =
            Registers { r8, r9, r10, r11, r12, r13, r14, r15, rdi, rsi, rbp, rbx, rdx, rax, rcx, rsp, rip, rflags };
        thread.frame.registers.set(new);
        thread.tracing.call.set((call & u64::from(u32::MAX) != u64::from(u32::MAX)).then_some(call));
        self.state.write(cx).bases = Bases { fs, gs };
        Ok(())
    }

    pub fn vector(&self, thread: &Thread, cx: &Context) -> VectorState {
        self.state.read(cx).for_tracer(thread.frame.xmm.get())
    }

    pub fn set_vector(&self, thread: &Thread, vector: &VectorState, cx: &Context) {
        thread.frame.xmm.set(vector.xmm);
        self.state.write(cx).set_from_tracer(vector);
    }
}

impl Thread {
    pub fn debug_register(&self, index: usize) -> u64 {
        self.tracing.debug.get()[index]
    }

    /// Only the host could load one, so there is no room for a hardware breakpoint.
    pub fn set_debug_register(&self, index: usize, value: u64) -> Result<()> {
        const ENABLING_BITS: u64 = 0xff;
        match index {
            ..4 if value >= ADDRESSES_END => return Err(Errno::EINVAL),
            4 | 5 => return Err(Errno::EIO),
            7 if value & ENABLING_BITS != 0 => return Err(Errno::ENOSPC),
            _ => {}
        }
        let mut all = self.tracing.debug.get();
        all[index] = value;
        self.tracing.debug.set(all);
        Ok(())
    }
}
