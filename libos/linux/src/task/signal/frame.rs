//! Linux's signal frame, on the program's stack.

use core::mem::offset_of;

use linux_raw_sys::general::{MINSIGSTKSZ, SA_ONSTACK, SI_KERNEL, SIGSEGV, SS_AUTODISARM, SS_DISABLE, SS_ONSTACK};
use solo5_abi::nabla::Registers;

use super::{Action, Info, SignalSet, set_mask};
use crate::memory::Access;
use crate::memory::user::UserPtr;
use crate::mm::code;
use crate::platform::arch::{SignalContext, VectorState};
use crate::platform::convert::to_usize;
use crate::platform::plain;
use crate::task::{Context, Thread};
use crate::{Errno, Result};

const RED_ZONE: u64 = 128;
/// The flags that a program can set, and among them those that a handler starts without.
pub const PROGRAM_FLAGS: u64 = 0x5_0dd5;
const CLEARED_FLAGS: u64 = 0x1_0500;

/// Linux's `stack_t`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct AlternateStack {
    base: u64,
    flags: u32,
    padding: u32,
    size: u64,
}

impl AlternateStack {
    fn holds(self, pointer: u64) -> bool {
        self.flags & SS_AUTODISARM == 0 && pointer > self.base && pointer - self.base <= self.size
    }

    /// The thread's, as `sigaltstack` reports it.
    pub fn of(thread: &Thread) -> Self {
        let stack = thread.signals.alternate_stack.get();
        let in_use = if stack.holds(thread.frame.registers.get().rsp) { SS_ONSTACK } else { 0 };
        Self { flags: stack.flags | if stack.size == 0 { SS_DISABLE } else { in_use }, ..stack }
    }

    pub fn install(self, thread: &Thread) -> Result<()> {
        if Self::of(thread).flags & SS_ONSTACK != 0 {
            return Err(Errno::EPERM);
        }
        thread.signals.alternate_stack.set(match self.flags & !SS_AUTODISARM {
            SS_DISABLE => Self::default(),
            0 | SS_ONSTACK if self.size < MINSIGSTKSZ.into() => return Err(Errno::ENOMEM),
            0 | SS_ONSTACK => Self { flags: self.flags & SS_AUTODISARM, padding: 0, ..self },
            _ => return Err(Errno::EINVAL),
        });
        Ok(())
    }
}

/// Linux's `struct ucontext`.
#[derive(Clone, Copy)]
#[repr(C)]
struct UserContext {
    flags: u64,
    link: u64,
    stack: AlternateStack,
    machine: SignalContext,
    mask: SignalSet,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct SignalFrame {
    return_address: u64,
    context: UserContext,
    info: Info,
}
plain!(AlternateStack, UserContext, SignalFrame);

/// Saves the thread's state and `mask` on its stack, and points it at the handler.
pub fn push(thread: &Thread, action: &Action, info: Info, mask: SignalSet, cx: &mut Context) -> Result<()> {
    /// `UC_FP_XSTATE`, `UC_SIGCONTEXT_SS` and `UC_STRICT_RESTORE_SS`
    const CONTEXT_FLAGS: u64 = 7;
    let mut registers = thread.frame.registers.get();
    registers.rip = code::original_address(&thread.process.memory, registers.rip, cx);
    let stack = thread.signals.alternate_stack.get();
    let is_on_it = stack.holds(registers.rsp);
    let switches = action.flags & u64::from(SA_ONSTACK) != 0 && stack.size != 0 && !is_on_it;
    let top = if switches { stack.base.wrapping_add(stack.size) } else { registers.rsp.wrapping_sub(RED_ZONE) };
    let vector_state = top.wrapping_sub(size_of::<VectorState>() as u64) & !63;
    let address = (vector_state.wrapping_sub(size_of::<SignalFrame>() as u64) & !15).wrapping_sub(8);
    if (switches || is_on_it) && address <= stack.base {
        return Err(Errno::EFAULT);
    }
    UserPtr::<u8>::new(address).prepare(to_usize(top.wrapping_sub(address)), Access::Write, cx);

    let trap = thread.frame.trap.get();
    let machine = SignalContext {
        registers,
        selectors: [0x33, 0, 0, 0x2b],
        error: trap.error,
        trap_number: trap.number,
        old_mask: mask,
        fault_address: trap.address,
        vector_state,
        reserved: [0; 8],
    };
    let context = UserContext { flags: CONTEXT_FLAGS, link: 0, stack: AlternateStack::of(thread), machine, mask };
    UserPtr::new(vector_state).write(VectorState::for_signal(thread.frame.xmm.get()), cx)?;
    UserPtr::new(address).write(SignalFrame { return_address: action.restorer, context, info }, cx)?;

    if stack.flags & SS_AUTODISARM != 0 {
        thread.signals.alternate_stack.take();
    }
    VectorState::initial().load();
    thread.frame.xmm.take();
    thread.frame.registers.set(Registers {
        rip: action.handler,
        rsp: address,
        rdi: info.signal.into(),
        rsi: address + offset_of!(SignalFrame, info) as u64,
        rdx: address + offset_of!(SignalFrame, context) as u64,
        rax: 0,
        rflags: registers.rflags & !CLEARED_FLAGS,
        ..registers
    });
    Ok(())
}

/// `rt_sigreturn`. Returns the restored `rax`.
pub fn return_from_handler(cx: &mut Context) -> u64 {
    let thread = cx.thread();
    if pop(&thread, cx).is_err() {
        thread.frame.trap.take();
        super::fault(SIGSEGV, SI_KERNEL.cast_signed(), 0, cx);
    }
    thread.frame.registers.get().rax
}

fn pop(thread: &Thread, cx: &mut Context) -> Result<()> {
    let now = thread.frame.registers.get();
    let context = UserPtr::<UserContext>::new(now.rsp);
    context.prepare(1, Access::Read, cx);
    let context = context.read(cx)?;
    let vector = UserPtr::new(context.machine.vector_state);
    vector.prepare(1, Access::Read, cx);
    let mut vector = vector.read_unless_null(cx)?.unwrap_or(VectorState::initial());
    vector.make_loadable();
    vector.load();
    thread.frame.xmm.set(vector.xmm);
    let saved = context.machine.registers;
    thread
        .frame
        .registers
        .set(Registers { rflags: now.rflags & !PROGRAM_FLAGS | saved.rflags & PROGRAM_FLAGS, ..saved });
    set_mask(thread, context.mask, cx);
    // As on Linux, a stack that can't be changed now is left as it is.
    _ = context.stack.install(thread);
    Ok(())
}
