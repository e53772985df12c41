//! The console, and the library OS's other streams.

use tender_plan::DeviceKind;

use crate::host::{self, EAGAIN, POLLIN, STDERR, STDOUT, Watch};
use crate::hypercall::{Outcome, Refusal, device};
use crate::memory::GuestRange;

pub fn read(handle: u64, buffer: GuestRange) -> Outcome {
    let descriptor = device(handle).ok().filter(|it| it.kind == DeviceKind::Stream).ok_or(Refusal::Invalid)?.descriptor;
    // The input is the caller's too, so it stays as it is, and may block.
    if host::poll(&mut [Watch { descriptor, events: POLLIN, happened: 0 }], 0) == Ok(0) {
        return Err(Refusal::Again);
    }
    host::read(descriptor, buffer.writable()?)
        .map_err(|errno| if errno == EAGAIN { Refusal::Again } else { Refusal::Host(errno) })
}

pub fn write(stream: u64, text: GuestRange) -> Outcome {
    let descriptor = [STDOUT, STDERR].into_iter().find(|it| u64::from(*it) == stream).ok_or(Refusal::Invalid)?;
    host::write_all(descriptor, text.readable()?).map(|_| text.length).map_err(Refusal::Host)
}
