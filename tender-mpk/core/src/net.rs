//! Network devices: one frame for each call.

use tender_plan::DeviceKind;

use crate::host::{self, EAGAIN};
use crate::hypercall::{Outcome, Refusal, device};
use crate::memory::GuestRange;

fn descriptor(handle: u64) -> Result<u32, Refusal> {
    let device = device(handle)?;
    if device.kind == DeviceKind::Net { Ok(device.descriptor) } else { Err(Refusal::Invalid) }
}

pub fn read(handle: u64, frame: GuestRange) -> Outcome {
    match host::read(descriptor(handle)?, frame.writable()?) {
        Err(EAGAIN) => Err(Refusal::Again),
        // The far end of a socket has closed.
        Ok(0) | Err(_) => Err(Refusal::Failed),
        Ok(length) => Ok(length),
    }
}

pub fn write(handle: u64, frame: GuestRange) -> Outcome {
    let descriptor = descriptor(handle)?;
    match host::write(descriptor, frame.readable()?) {
        Ok(length) if length == frame.length => Ok(0),
        Err(EAGAIN) if device(handle)?.wake != 0 => {
            host::write_all(descriptor, frame.readable()?).map_err(|_| Refusal::Failed)
        }
        // A congested link drops frames, which Solo5's contract allows.
        Err(EAGAIN) => Ok(0),
        _ => Err(Refusal::Failed),
    }
}
