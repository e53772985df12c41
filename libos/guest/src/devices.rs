//! The devices of the manifest.

use alloc::rc::Rc;
use core::ffi::CStr;

use libos::platform::convert::to_usize;
use libos::platform::errno::Result;
use libos::platform::{BlockCompletion, BlockDevice, BlockRequest, ExecChannel, Machine, NetDevice, RequestQueue};
use solo5_abi::linux::{self, KIND_EXEC, KIND_FOLDERS, KIND_INPUT, KIND_READER_GONE, KIND_ROOM, KIND_SIGNALS};
use solo5_abi::manifest::{self, Entry, Header, KIND_BLOCK, KIND_NET};
use solo5_abi::nabla::{Reply, call, status};

use crate::tender::{errno, hypercall, info};

struct Device<Properties> {
    name: &'static str,
    handle: u32,

    properties: Properties,
}

/// In place of the properties of the channel for `exec`, which has none.
struct Exec;

fn entries() -> impl Iterator<Item = (u32, &'static Entry)> {
    let header = info().boot.manifest as *const Header;
    // SAFETY: the tender's copy of the manifest stays readable.
    let entries: &[Entry] = unsafe { core::slice::from_raw_parts(header.add(1).cast(), (*header).entries as usize) };
    (0..).zip(entries)
}

/// Only an instance has somebody to report to.
pub fn report(event: u64) {
    if let Some((handle, _)) = entries().find(|(_, entry)| entry.kind == linux::KIND_REPORTS) {
        _ = hypercall(linux::call::EXEC_WRITE, [handle.into(), &raw const event as u64, 8, 0]);
    }
}

pub fn find() -> Machine {
    let (mut machine, mut output) = (Machine::default(), 0);
    for (handle, entry) in entries() {
        let name = CStr::from_bytes_until_nul(&entry.name).ok().and_then(|name| name.to_str().ok()).unwrap_or("");
        // SAFETY: both kinds of properties are all integers.
        let (net, block) = unsafe { (entry.properties.net, entry.properties.block) };
        match entry.kind {
            KIND_NET => machine.nets.push(Rc::new(Device { name, handle, properties: net })),
            KIND_BLOCK => machine.blocks.push(Rc::new(Device { name, handle, properties: block })),
            KIND_FOLDERS => machine.folders = Some(Rc::new(Device { name, handle, properties: block })),
            KIND_EXEC => machine.exec = Some(Rc::new(Device { name, handle, properties: Exec })),
            KIND_INPUT => machine.input = handle,
            KIND_SIGNALS => machine.signals = handle,
            KIND_ROOM => machine.outputs[output].room = handle,
            KIND_READER_GONE => {
                machine.outputs[output].reader_gone = handle;
                output += 1;
            }
            _ => {}
        }
    }
    machine
}

impl<Properties> Device<Properties> {
    fn call(&self, number: u64, a: u64, b: u64, c: u64) -> Result<usize, Reply> {
        hypercall(number, [self.handle.into(), a, b, c]).map(to_usize)
    }
}

impl NetDevice for Device<manifest::Net> {
    fn name(&self) -> &str {
        self.name
    }

    fn handle(&self) -> u32 {
        self.handle
    }

    fn mac(&self) -> [u8; 6] {
        self.properties.mac
    }

    fn mtu(&self) -> usize {
        self.properties.mtu.into()
    }

    fn has_offloads(&self) -> bool {
        info().offloads >> self.handle & 1 != 0
    }

    fn receive(&self, frame: &mut [u8]) -> Option<usize> {
        self.call(call::NET_READ, frame.as_mut_ptr() as u64, frame.len() as u64, 0).ok()
    }

    fn send(&self, frame: &[u8]) -> Result<()> {
        self.call(call::NET_WRITE, frame.as_ptr() as u64, frame.len() as u64, 0).map(drop).map_err(errno)
    }
}

impl ExecChannel for Device<Exec> {
    fn handle(&self) -> u32 {
        self.handle
    }

    fn receive(&self, packet: &mut [u8]) -> Option<usize> {
        self.call(linux::call::EXEC_READ, packet.as_mut_ptr() as u64, packet.len() as u64, 0).ok()
    }

    fn send(&self, packet: &[u8]) -> Result<()> {
        self.call(linux::call::EXEC_WRITE, packet.as_ptr() as u64, packet.len() as u64, 0).map(drop).map_err(errno)
    }
}

impl BlockDevice for Device<manifest::Block> {
    fn name(&self) -> &str {
        self.name
    }

    fn capacity(&self) -> u64 {
        self.properties.capacity
    }

    fn sector_size(&self) -> usize {
        self.properties.block_size.into()
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.call(call::BLOCK_READ, offset, buffer.as_mut_ptr() as u64, buffer.len() as u64).map(drop).map_err(errno)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.call(call::BLOCK_WRITE, offset, bytes.as_ptr() as u64, bytes.len() as u64).map(drop).map_err(errno)
    }

    fn flush(&self) -> Result<()> {
        self.call(call::BLOCK_FLUSH, 0, 0, 0).map(drop).map_err(errno)
    }

    fn allocate(&self, offset: u64, length: u64) -> Result<()> {
        self.call(linux::call::BLOCK_ALLOCATE, offset, length, 0).map(drop).map_err(errno)
    }
}

impl RequestQueue for Device<manifest::Block> {
    fn handle(&self) -> u32 {
        self.handle
    }

    unsafe fn submit(&self, requests: &[BlockRequest]) -> Result<usize> {
        self.call(call::BLOCK_SUBMIT, requests.as_ptr() as u64, requests.len() as u64, 0).or_else(|reply| {
            if reply.status == status::AGAIN || reply.value != 0 {
                Ok(to_usize(reply.value))
            } else {
                Err(errno(reply))
            }
        })
    }

    fn collect(&self, completions: &mut [BlockCompletion]) -> usize {
        self.call(call::BLOCK_COLLECT, completions.as_mut_ptr() as u64, completions.len() as u64, 0).unwrap_or(0)
    }
}
