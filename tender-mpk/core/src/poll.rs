//! Sleeps until a device is ready or the time is up.

use blk_ring::Client;
use solo5_abi::manifest::MAX_ENTRIES;
use tender_plan::{Device, DeviceKind};

use crate::block::{Bell, Disk, Path};
use crate::host::{self, POLLIN, Watch};
use crate::plan;

/// `ppoll` passes over a negative descriptor.
const UNWATCHED: Watch = Watch { descriptor: u32::MAX, events: POLLIN, happened: 0 };

/// The client of a ring with queued requests still to be collected.
fn pending(device: &'static Device) -> Option<&'static mut Client> {
    match Disk::of(device).ok()?.path {
        Path::Ring(client) if client.is_pending() => Some(client),
        _ => None,
    }
}

fn is_watched_itself(device: &Device) -> bool {
    matches!(device.kind, DeviceKind::Net | DeviceKind::Stream)
}

fn is_ready(device: &'static Device) -> bool {
    Disk::of(device).is_ok_and(|disk| match disk.path {
        Path::Ring(client) => client.is_pending() && client.is_ready(),
        Path::Direct(direct) => direct.is_ready(),
    })
}

/// Returns the set of ready handles. Taps and streams in the set `ignored` are left out.
#[inline(never)]
pub fn wait(mut nanoseconds: u64, ignored: u64) -> u64 {
    let devices = plan::array(plan::get().devices);
    if devices.iter().any(is_ready) || devices.iter().find_map(pending).is_some_and(|it| it.spin(nanoseconds)) {
        nanoseconds = 0;
    }
    let ready_disks = nanoseconds == 0 && devices.iter().any(is_ready);

    let mut watches = [UNWATCHED; MAX_ENTRIES];
    let watches = &mut watches[..devices.len()];
    for (handle, (device, watch)) in devices.iter().zip(&mut *watches).enumerate() {
        if is_watched_itself(device) && ignored >> handle & 1 == 0 {
            watch.descriptor = device.descriptor;
        } else if !ready_disks && let Some(client) = pending(device) {
            watch.descriptor = device.wake;
            if !client.arm() {
                nanoseconds = 0;
            }
        }
    }
    if nanoseconds != 0 || watches.iter().any(|watch| watch.descriptor != UNWATCHED.descriptor) {
        _ = host::poll(watches, nanoseconds);
    }

    let mut ready = 0;
    for (handle, (device, watch)) in devices.iter().zip(watches).enumerate() {
        let rang = watch.happened != 0;
        if !ready_disks && let Some(client) = pending(device) {
            client.disarm(&Bell(device), rang);
        }
        ready |= u64::from(if is_watched_itself(device) { rang } else { is_ready(device) }) << handle;
    }
    ready
}
