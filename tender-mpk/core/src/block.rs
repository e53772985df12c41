//! Block devices: checks each request, then hands it to the ring or to direct mode.

use blk_ring::{Client, Doorbell};
use solo5_abi::nabla::{BlockCompletion, BlockRequest, MAX_QUEUED_LENGTH, operation, status};
use tender_plan::{DISK_STATE_SIZE, Device, DeviceKind, Plan};

use crate::direct::Direct;
use crate::fork::{self, DevicesLocked};
use crate::hypercall::{Outcome, Refusal, device};
use crate::memory::{self, GuestRange};
use crate::syscall::{self, POLLIN, Watch, index};
use crate::{fatal, plan};

const _: () = assert!(size_of::<Client>() <= index(DISK_STATE_SIZE) && size_of::<Direct>() <= index(DISK_STATE_SIZE));

pub struct Disk {
    device: &'static Device,
    pub path: Path,
    _locked: DevicesLocked,
}

pub enum Path {
    Ring(&'static mut Client),
    Direct(&'static mut Direct),
}

/// The two descriptors by which the core and a ring's server wake each other.
pub struct Server(pub &'static Device);

impl Doorbell for Server {
    fn kick(&self) {
        _ = syscall::write(self.0.descriptor, &1u64.to_ne_bytes());
    }

    fn wait(&self) -> bool {
        syscall::read(self.0.wake, &mut [0; 64]).is_ok_and(|length| length != 0)
    }

    fn is_ringing(&self) -> bool {
        syscall::poll(&mut [Watch { descriptor: self.0.wake, events: POLLIN, happened: 0 }], 0) != Ok(0)
    }
}

pub fn attach(plan: &Plan) {
    for device in plan::array(plan.devices) {
        if let Ok(Disk { path: Path::Ring(client), .. }) = Disk::of(device)
            // SAFETY: the steps have mapped a new ring there, for good.
            && !unsafe { client.attach(device.ring as *mut u8, device.capacity) }
        {
            fatal::refuse_start("a storage ring is of another version than the tender");
        }
    }
}

fn outcome(status: u64) -> Outcome {
    match status {
        status::OK => Ok(0),
        status::AGAIN => Err(Refusal::Again),
        status::INVALID => Err(Refusal::Invalid),
        _ => Err(Refusal::Failed),
    }
}

impl Disk {
    pub fn get(handle: u64) -> Result<Self, Refusal> {
        Self::of(device(handle, &[DeviceKind::Ring, DeviceKind::Direct])?)
    }

    /// The caller drops one `Disk` before it makes the next. Meanwhile the guest's other processes can make none.
    pub fn of(device: &'static Device) -> Result<Self, Refusal> {
        // SAFETY: the state is mapped for good, and starts as zeroes, which both types allow.
        let path = unsafe {
            match device.kind {
                DeviceKind::Ring => Path::Ring(&mut *(device.state as *mut Client)),
                DeviceKind::Direct => Path::Direct(&mut *(device.state as *mut Direct)),
                _ => return Err(Refusal::Invalid),
            }
        };
        Ok(Self { device, path, _locked: fork::lock_devices() })
    }

    fn check(&self, offset: u64, length: u64, changes: bool) -> Result<(), Refusal> {
        let Device { capacity, sector_size, read_only, .. } = *self.device;
        let whole_sectors = (offset | length) & (sector_size - 1) == 0 && length != 0;
        let inside = length <= capacity && offset <= capacity - length;
        if whole_sectors && inside && !(changes && read_only != 0) { Ok(()) } else { Err(Refusal::Invalid) }
    }

    pub fn read(self, offset: u64, buffer: GuestRange) -> Outcome {
        self.check(offset, buffer.length, false)?;
        let bytes = buffer.writable()?;
        match self.path {
            Path::Ring(client) => {
                // SAFETY: the bytes are that long.
                outcome(unsafe { client.read(&Server(self.device), offset, bytes.as_mut_ptr(), buffer.length) })
            }
            Path::Direct(_) => Direct::read(self.device, offset, bytes),
        }
    }

    pub fn write(self, offset: u64, buffer: GuestRange) -> Outcome {
        self.check(offset, buffer.length, true)?;
        let bytes = buffer.readable()?;
        match self.path {
            Path::Ring(client) => {
                // SAFETY: the bytes are that long.
                outcome(unsafe { client.write(&Server(self.device), offset, bytes.as_ptr(), buffer.length) })
            }
            Path::Direct(_) => Direct::write(self.device, offset, bytes),
        }
    }

    pub fn flush(self) -> Outcome {
        match self.path {
            Path::Ring(client) => outcome(client.flush(&Server(self.device))),
            Path::Direct(direct) => direct.flush(self.device),
        }
    }

    pub fn allocate(self, offset: u64, length: u64) -> Outcome {
        self.check(offset, length, true)?;
        let Path::Ring(client) = self.path else { return Err(Refusal::Invalid) };
        outcome(client.allocate(&Server(self.device), offset, length))
    }

    pub fn submit(mut self, requests: u64, count: u64, taken: &mut u64) -> Outcome {
        GuestRange::of::<BlockRequest>(requests, count).readable()?;
        let result = (0..count).try_for_each(|at| {
            // SAFETY: a request is all integers.
            self.queue(&unsafe { memory::load(requests + at * size_of::<BlockRequest>() as u64) }?)?;
            *taken += 1;
            Ok(())
        });
        if let Path::Ring(client) = self.path {
            client.notify(&Server(self.device));
        }
        result.map(|()| 0)
    }

    fn queue(&mut self, request: &BlockRequest) -> Outcome {
        let &BlockRequest { offset, length, .. } = request;
        let buffer = GuestRange { start: request.buffer, length };
        match request.operation {
            _ if request.reserved != 0 => Err(Refusal::Invalid),
            operation::READ | operation::WRITE if length > MAX_QUEUED_LENGTH => Err(Refusal::Invalid),
            operation::READ => buffer.writable().and(self.check(offset, length, false)),
            operation::WRITE => buffer.readable().and(self.check(offset, length, true)),
            operation::DISCARD => self.check(offset, length, true),
            operation::FLUSH | operation::PING => Ok(()),
            _ => Err(Refusal::Invalid),
        }?;
        match &mut self.path {
            // SAFETY: the buffer is the guest's, and stays so.
            Path::Ring(client) => outcome(unsafe { client.submit(request) }),
            Path::Direct(direct) => direct.submit(self.device, request),
        }
    }

    pub fn collect(self, completions: u64, room: u64) -> Outcome {
        let first = GuestRange::of::<BlockCompletion>(completions, room).writable()?.as_mut_ptr();
        // SAFETY: both paths store at most `room`.
        let store = |at, completion| unsafe { first.cast::<BlockCompletion>().add(at).write_unaligned(completion) };
        let count = match self.path {
            Path::Ring(client) => client.collect(&Server(self.device), index(room), store),
            Path::Direct(direct) => direct.collect(index(room), store),
        };
        Ok(count as u64)
    }
}
