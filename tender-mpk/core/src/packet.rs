//! Network devices and the relay of `exec`: one frame or packet for each call.

use tender_plan::{Device, DeviceKind};

use crate::hypercall::{Outcome, Refusal};
use crate::memory::GuestRange;
use crate::syscall::{self, EAGAIN};

pub const NET: &[DeviceKind] = &[DeviceKind::Tap, DeviceKind::NetSocket];
pub const EXEC: &[DeviceKind] = &[DeviceKind::Exec];

pub fn read(device: &Device, packet: GuestRange) -> Outcome {
    match syscall::read(device.descriptor, packet.writable()?) {
        Err(EAGAIN) => Err(Refusal::Again),
        // The far end of a socket has closed.
        Ok(0) | Err(_) => Err(Refusal::Failed),
        Ok(length) => Ok(length),
    }
}

pub fn write(device: &Device, packet: GuestRange) -> Outcome {
    match syscall::write(device.descriptor, packet.readable()?) {
        Ok(length) if length == packet.length => Ok(0),
        // A congested link drops frames, which Solo5's contract allows.
        Err(EAGAIN) if device.kind == DeviceKind::Tap => Ok(0),
        Err(EAGAIN) => syscall::write_all(device.descriptor, packet.readable()?).map_err(|_| Refusal::Failed),
        _ => Err(Refusal::Failed),
    }
}
