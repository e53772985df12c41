//! `ptrace`, as far as stopping the threads of one's own memory and reading their registers.

use linux_raw_sys::general::{__NR_ptrace, SI_USER, SIGKILL};
use linux_raw_sys::ptrace::{
    PTRACE_ATTACH, PTRACE_DETACH, PTRACE_GETFPREGS, PTRACE_GETREGS, PTRACE_GETREGSET, PTRACE_KILL,
};
use solo5_abi::nabla::Registers;

use super::{Task, lacking};
use crate::memory::user::{Segment, UserPtr};
use crate::platform::Plain;
use crate::platform::arch::VectorState;
use crate::task::signal::{self, Info};
use crate::task::{self, Thread};
use crate::{Errno, Result};

/// The sets of `PTRACE_GETREGSET`.
const NT_PRSTATUS: u64 = 1;
const NT_PRFPREG: u64 = 2;
const NT_X86_XSTATE: u64 = 0x202;
/// The bytes of `struct user_fpregs_struct`.
const LEGACY_STATE: usize = 512;

fn attach(id: i32, task: &Task) -> Result<()> {
    let (tracer, thread) = (task.process(), if id > 0 { task::find_thread(id, task) } else { Err(Errno::ESRCH) }?);
    if !thread.process.is_open_to_caller(task) {
        Err(Errno::EPERM)
    } else if thread.process.memory.identity() == tracer.memory.identity() {
        tracer.attach(thread, task)
    } else {
        lacking(__NR_ptrace, ", of a process with other memory,", task)
    }
}

/// Returns how many bytes it wrote.
fn write_set(thread: &Thread, set: u64, to: Segment, task: &Task) -> Result<usize> {
    let saved = thread.sched.saved.get().ok_or(Errno::ESRCH)?;
    let Registers { r8, r9, r10, r11, r12, r13, r14, r15, rdi, rsi, rbp, rbx, rdx, rax, rcx, rsp, rip, rflags } =
        thread.frame.registers.get();
    let (no_call, code_segment, stack_segment, bases) = (u64::MAX, 0x33, 0x2b, saved.bases);
    #[rustfmt::skip]
    let mut general = [
        r15, r14, r13, r12, rbp, rbx, r11, r10, r9, r8, rax, rcx, rdx, rsi, rdi, no_call, rip, code_segment, rflags, rsp,
        stack_segment, bases.fs, bases.gs, 0, 0, 0, 0,
    ];
    let mut vector = saved.for_tracer(thread.frame.xmm.get());
    let bytes = match set {
        NT_PRSTATUS => general.as_bytes_mut(),
        NT_PRFPREG => &mut vector.as_bytes_mut()[..LEGACY_STATE],
        NT_X86_XSTATE => &mut vector.as_bytes_mut()[..VectorState::SAVED_BYTES],
        _ => return Err(Errno::EINVAL),
    };
    let bytes = &bytes[..bytes.len().min(to.length)];
    UserPtr::new(to.address).write_slice(bytes, task).map(|()| bytes.len())
}

impl Task {
    fn ptrace(&mut self, request: u32, id: i32, address: u64, data: u64) -> Result<()> {
        let tracer = self.process();
        let tracee = tracer.tracee(id, self);
        let send = |thread, signal| {
            signal::send_to_thread(&thread, Info::from_caller(signal, SI_USER.cast_signed(), self), self)
        };
        let whole = Segment { address: data, length: usize::MAX };
        match request {
            PTRACE_ATTACH => attach(id, self),
            PTRACE_DETACH => {
                let thread = tracee?;
                let signal = u32::try_from(data).ok().filter(|&signal| signal <= signal::LAST).ok_or(Errno::EIO)?;
                tracer.detach(|it| it.id.get() == id, self);
                if signal == 0 { Ok(()) } else { send(thread, signal) }
            }
            PTRACE_KILL => send(tracee?, SIGKILL),
            PTRACE_GETREGS => write_set(&*tracee?, NT_PRSTATUS, whole, self).map(drop),
            PTRACE_GETFPREGS => write_set(&*tracee?, NT_PRFPREG, whole, self).map(drop),
            PTRACE_GETREGSET => {
                let (thread, vector) = (tracee?, UserPtr::<Segment>::new(data));
                let room =
                    Some(vector.read(self)?).filter(|room| room.length.is_multiple_of(8)).ok_or(Errno::EINVAL)?;
                vector.write(Segment { length: write_set(&thread, address, room, self)?, ..room }, self)
            }
            _ => lacking(__NR_ptrace, ", with this request,", self),
        }
    }
}

calls! {
    __NR_ptrace => Task::ptrace,
}
