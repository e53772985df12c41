//! The console, and the library OS's other streams.

use tender_plan::DeviceKind;

use crate::hypercall::{Outcome, Refusal, device};
use crate::memory::GuestRange;
use crate::plan;
use crate::syscall::{self, EAGAIN, POLLIN, POLLOUT, STDERR, STDOUT, Watch};

pub fn read(handle: u64, buffer: GuestRange) -> Outcome {
    let descriptor = device(handle, &[DeviceKind::Stream])?.descriptor;
    // The input is the caller's too, so it stays as it is, and may block.
    if syscall::poll(&mut [Watch { descriptor, events: POLLIN, happened: 0 }], 0) == Ok(0) {
        return Err(Refusal::Again);
    }
    syscall::read(descriptor, buffer.writable()?).map_err(refusal)
}

fn output(stream: u64) -> Result<u32, Refusal> {
    [STDOUT, STDERR].into_iter().find(|it| u64::from(*it) == stream).ok_or(Refusal::Invalid)
}

pub fn write(stream: u64, text: GuestRange) -> Outcome {
    syscall::write_all(output(stream)?, text.readable()?).map(|_| text.length).map_err(Refusal::Host)
}

pub fn offer(stream: u64, text: GuestRange) -> Outcome {
    /// A pipe or a socket that says that it has room has this much.
    const PIPE_BUF: usize = 4096;
    let (descriptor, mut bytes) = (output(stream)?, text.readable()?);
    if plan::get().linux.blocking_outputs >> descriptor & 1 != 0 {
        if syscall::poll(&mut [Watch { descriptor, events: POLLOUT, happened: 0 }], 0) == Ok(0) {
            return Err(Refusal::Again);
        }
        bytes = &bytes[..bytes.len().min(PIPE_BUF)];
    }
    syscall::write(descriptor, bytes).map_err(refusal)
}

fn refusal(errno: u64) -> Refusal {
    if errno == EAGAIN { Refusal::Again } else { Refusal::Host(errno) }
}
