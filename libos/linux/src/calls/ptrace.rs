//! `ptrace`: the tracer's side.

use alloc::rc::Rc;

use linux_raw_sys::general::{SI_USER, SIGKILL};
use linux_raw_sys::ptrace::*;

use super::Task;
use crate::memory::user::{Segment, Source, UserPtr};
use crate::platform::Plain;
use crate::platform::arch::VectorState;
use crate::platform::convert::{Integer, to_usize};
use crate::task::ptrace::stops::Reason;
use crate::task::ptrace::{self, General, Pace, Stop};
use crate::task::signal::{self, Info, SignalSet};
use crate::task::{self, Thread, remote};
use crate::{Errno, Result};

/// The sets of `PTRACE_GETREGSET`.
const NT_PRSTATUS: u64 = 1;
const NT_PRFPREG: u64 = 2;
const NT_X86_XSTATE: u64 = 0x202;
/// The bytes of `struct user_fpregs_struct`.
const LEGACY_STATE: usize = 512;
/// The words of `struct user`, which starts with the general registers and has eight for debugging.
const USER_WORDS: usize = 116;
const FIRST_DEBUG_WORD: usize = 106;

/// A thread that has stopped for the caller.
struct Tracee {
    thread: Rc<Thread>,
    stop: Rc<Stop>,
}

/// Nobody may suspend a seccomp filter, which may be the container's.
fn options(bits: u64) -> Result<u32> {
    u32::try_from(bits).ok().filter(|it| it & !(PTRACE_O_MASK & !PTRACE_O_SUSPEND_SECCOMP) == 0).ok_or(Errno::EINVAL)
}

fn signal_or_none(data: u64) -> Result<u32> {
    u32::try_from(data).ok().filter(|&signal| signal <= signal::LAST).ok_or(Errno::EIO)
}

fn user_word(offset: u64) -> Result<usize> {
    Some(to_usize(offset / 8)).filter(|&index| offset.is_multiple_of(8) && index < USER_WORDS).ok_or(Errno::EIO)
}

impl Tracee {
    /// A process that has come to keep secrets does so from a tracer without the capability too.
    fn memory(&self, task: &Task) -> Result<remote::Memory> {
        if self.thread.has_unprivileged_tracer() && self.thread.process.settings.is_undumpable.get() {
            return Err(Errno::EIO);
        }
        remote::Memory::of(&self.thread.process, true, task)
    }

    fn peek_user(&self, index: usize, task: &Task) -> u64 {
        match index.checked_sub(FIRST_DEBUG_WORD).filter(|&it| it < 8) {
            Some(index) => self.thread.debug_register(index),
            None => self.stop.general(&self.thread, task).get(index).copied().unwrap_or(0),
        }
    }

    fn poke_user(&self, index: usize, value: u64, task: &Task) -> Result<()> {
        if let Some(index) = index.checked_sub(FIRST_DEBUG_WORD).filter(|&it| it < 8) {
            return self.thread.set_debug_register(index, value);
        }
        let mut general = self.stop.general(&self.thread, task);
        *general.get_mut(index).ok_or(Errno::EIO)? = value;
        self.stop.set_general(&self.thread, general, task)
    }

    /// Reads or changes as much of a set of registers as the buffer holds, and returns how many bytes that is.
    fn copy_set(&self, set: u64, buffer: Segment, changes: bool, task: &Task) -> Result<usize> {
        let (mut general, mut vector): (General, _) =
            (self.stop.general(&self.thread, task), self.stop.vector(&self.thread, task));
        let bytes = match set {
            NT_PRSTATUS => general.as_bytes_mut(),
            NT_PRFPREG => &mut vector.as_bytes_mut()[..LEGACY_STATE],
            NT_X86_XSTATE => &mut vector.as_bytes_mut()[..VectorState::SAVED_BYTES],
            _ => return Err(Errno::EINVAL),
        };
        let (length, buffer) = (bytes.len().min(buffer.length), UserPtr::new(buffer.address));
        if !changes {
            return buffer.write_slice(&bytes[..length], task).map(|()| length);
        }
        buffer.read_slice(&mut bytes[..length], task)?;
        match set {
            NT_PRSTATUS => self.stop.set_general(&self.thread, general, task)?,
            _ => self.stop.set_vector(&self.thread, &vector, task),
        }
        Ok(length)
    }

    /// `struct ptrace_syscall_info`. Returns its whole length.
    fn describe_call(&self, to: UserPtr, room: usize, task: &Task) -> Result<usize> {
        let (r, number) = (self.thread.frame.registers.get(), self.thread.tracing.call.get().unwrap_or(u64::MAX));
        let mut words = [0, r.rip, r.rsp, number, r.rdi, r.rsi, r.rdx, r.r10, r.r8, r.r9, self.stop.message];
        let is_marked = self.thread.tracing.options.get() & PTRACE_O_TRACESYSGOOD != 0;
        let (kind, length) = match self.stop.reason {
            Reason::CallEntry if is_marked => (PTRACE_SYSCALL_INFO_ENTRY, 80),
            Reason::Event(PTRACE_EVENT_SECCOMP) => (PTRACE_SYSCALL_INFO_SECCOMP, 84),
            Reason::CallExit if is_marked => {
                (words[3], words[4]) = (r.rax, (-4095..0).contains(&r.rax.cast_signed()).into());
                (PTRACE_SYSCALL_INFO_EXIT, 33)
            }
            _ => (PTRACE_SYSCALL_INFO_NONE, 24),
        };
        words[0] = u64::from(AUDIT_ARCH_X86_64) << 32 | u64::from(kind);
        to.write_slice(&words.as_bytes_mut()[..room.min(length)], task).map(|()| length)
    }

    /// `PTRACE_PEEKSIGINFO`
    fn peek_signals(&self, request: UserPtr<[u64; 2]>, to: UserPtr<Info>, task: &Task) -> Result<usize> {
        let [skipped, rest] = request.read(task)?;
        let (flags, count) =
            (rest.low_bits::<u32>(), usize::try_from(rest.cast_signed() >> 32).or(Err(Errno::EINVAL))?);
        if flags & !PTRACE_PEEKSIGINFO_SHARED != 0 {
            return Err(Errno::EINVAL);
        }
        let queued = signal::queued(&self.thread, flags != 0, task);
        let wanted = queued.get(to_usize(skipped)..).unwrap_or_default();
        let wanted = &wanted[..count.min(wanted.len())];
        to.write_slice(wanted, task).map(|()| wanted.len())
    }

    fn serve(&self, request: u32, address: u64, data: u64, task: &mut Task) -> Result<usize> {
        let (Self { thread, stop }, whole) = (self, Segment { address: data, length: usize::MAX });
        match request {
            PTRACE_CONT => thread.release(Pace::Free, signal_or_none(data)?, task),
            PTRACE_SYSCALL => thread.release(Pace::Calls, signal_or_none(data)?, task),
            PTRACE_SINGLESTEP => thread.release(Pace::Steps, signal_or_none(data)?, task),
            PTRACE_DETACH => thread.detach(signal_or_none(data)?, task),
            PTRACE_LISTEN if stop.reason == Reason::Event(PTRACE_EVENT_STOP) => {
                stop.is_listening.set(true);
                crate::sched::wake(&**thread, task);
            }
            PTRACE_SETOPTIONS | PTRACE_OLDSETOPTIONS => thread.tracing.options.set(options(data)?),
            PTRACE_GETEVENTMSG => UserPtr::new(data).write(stop.message, task)?,
            PTRACE_GET_SYSCALL_INFO => return self.describe_call(UserPtr::new(data), to_usize(address), task),
            PTRACE_PEEKTEXT | PTRACE_PEEKDATA => {
                let word = self.memory(task)?.read(address, 8, task)?;
                UserPtr::<[u8; 8]>::new(data).write(word.try_into().or(Err(Errno::EIO))?, task)?;
            }
            PTRACE_POKETEXT | PTRACE_POKEDATA => {
                let written = self.memory(task)?.write(address, &Source::slice(&data.to_le_bytes()), 8, task)?;
                (written == 8).then_some(()).ok_or(Errno::EIO)?;
            }
            PTRACE_PEEKUSR => UserPtr::new(data).write(self.peek_user(user_word(address)?, task), task)?,
            PTRACE_POKEUSR => self.poke_user(user_word(address)?, data, task)?,
            PTRACE_GETREGS | PTRACE_SETREGS => {
                _ = self.copy_set(NT_PRSTATUS, whole, request == PTRACE_SETREGS, task)?
            }
            PTRACE_GETFPREGS | PTRACE_SETFPREGS => {
                self.copy_set(NT_PRFPREG, whole, request == PTRACE_SETFPREGS, task)?;
            }
            PTRACE_GETREGSET | PTRACE_SETREGSET => {
                let vector = UserPtr::<Segment>::new(data);
                let room = Some(vector.read(task)?).filter(|it| it.length.is_multiple_of(8)).ok_or(Errno::EINVAL)?;
                let length = self.copy_set(address, room, request == PTRACE_SETREGSET, task)?;
                vector.write(Segment { length, ..room }, task)?;
            }
            PTRACE_GETSIGINFO => UserPtr::new(data).write(stop.info.get().ok_or(Errno::EINVAL)?, task)?,
            PTRACE_SETSIGINFO => {
                let new = UserPtr::new(data).read(task)?;
                stop.info.set(Some(stop.info.get().and(Some(new)).ok_or(Errno::EINVAL)?));
            }
            PTRACE_PEEKSIGINFO => return self.peek_signals(UserPtr::new(address), UserPtr::new(data), task),
            PTRACE_GETSIGMASK | PTRACE_SETSIGMASK if to_usize(address) != size_of::<SignalSet>() => {
                return Err(Errno::EINVAL);
            }
            PTRACE_GETSIGMASK => UserPtr::new(data).write(thread.signals.blocked(), task)?,
            PTRACE_SETSIGMASK => signal::set_mask(thread, UserPtr::new(data).read(task)?, task),
            _ => return Err(Errno::EIO),
        }
        Ok(0)
    }
}

impl Task {
    fn ptrace(&mut self, request: u32, id: i32, address: u64, data: u64) -> Result<usize> {
        let any = || if id > 0 { task::find_thread(id, self) } else { Err(Errno::ESRCH) };
        let tracee = || self.process().tracee(id, self);
        match request {
            PTRACE_TRACEME => ptrace::attach_parent(self)?,
            PTRACE_ATTACH => ptrace::attach(&any()?, None, self)?,
            PTRACE_SEIZE => {
                let (thread, options) = (any()?, options(data).ok().filter(|_| address == 0));
                ptrace::attach(&thread, Some(options.ok_or(Errno::EIO)?), self)?;
            }
            PTRACE_INTERRUPT => {
                Some(tracee()?).filter(|it| it.tracing.is_seized.get()).ok_or(Errno::EIO)?.interrupt(self)
            }
            PTRACE_KILL => {
                signal::send_to_thread(&tracee()?, Info::from_caller(SIGKILL, SI_USER.cast_signed(), self), self)?;
            }
            _ => {
                let thread = tracee()?;
                return Tracee { stop: thread.stop()?, thread }.serve(request, address, data, self);
            }
        }
        Ok(0)
    }
}

calls! {
    __NR_ptrace => Task::ptrace,
}
