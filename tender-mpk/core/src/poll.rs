//! Sleeps until a device is ready or the time is up.

use blk_ring::{Client, Doorbell};
use solo5_abi::fork::WOKEN;
use solo5_abi::manifest::MAX_ENTRIES;
use tender_plan::{Device, DeviceKind, FAMILY_WATCHES};

use crate::block::{Bell, Disk, Path};
use crate::host::{self, POLLIN, POLLOUT, Watch};
use crate::{family, lease, plan};

/// `ppoll` passes over a negative descriptor.
const UNWATCHED: Watch = Watch { descriptor: u32::MAX, events: POLLIN, happened: 0 };

/// Works on the client of a ring, if it has queued requests still to be collected.
fn if_pending<T>(device: &'static Device, work: impl FnOnce(&mut Client) -> T) -> Option<T> {
    match &mut Disk::of(device).ok()?.path {
        Path::Ring(client) if client.is_pending() => Some(work(client)),
        _ => None,
    }
}

fn is_watched_itself(device: &Device) -> bool {
    !matches!(device.kind, DeviceKind::None | DeviceKind::Ring | DeviceKind::Direct)
}

fn is_ready(device: &'static Device) -> bool {
    Disk::of(device).is_ok_and(|disk| match disk.path {
        Path::Ring(client) => client.is_pending() && client.is_ready(),
        Path::Direct(direct) => direct.is_ready(),
    })
}

/// Returns the set of ready handles, of those that aren't in the set `ignored`.
#[inline(never)]
pub fn wait(mut nanoseconds: u64, ignored: u64, bells: u64) -> u64 {
    let all = plan::array(plan::get().devices);
    let devices = || all.iter().enumerate().filter(|(handle, _)| ignored >> handle & 1 == 0);
    let any_is_ready = || devices().any(|(_, device)| is_ready(device));
    if any_is_ready() || devices().find_map(|(_, it)| if_pending(it, |client| client.spin(nanoseconds))) == Some(true) {
        nanoseconds = 0;
    }
    let ready_disks = nanoseconds == 0 && any_is_ready();

    let mut watches = [UNWATCHED; MAX_ENTRIES + FAMILY_WATCHES];
    let watches = &mut watches[..all.len() + if family::has_forked() { FAMILY_WATCHES } else { 0 }];
    watches[all.len()..].iter_mut().zip(family::watches(bells)).for_each(|(place, watch)| *place = watch);
    for (handle, device) in devices() {
        if is_watched_itself(device) {
            watches[handle].descriptor = device.descriptor;
            watches[handle].events = match device.kind {
                DeviceKind::Room => POLLOUT,
                DeviceKind::ReaderGone => 0,
                _ => POLLIN,
            };
        } else if !ready_disks && let Some(may_sleep) = if_pending(device, Client::arm) {
            watches[handle].descriptor = device.wake;
            if !may_sleep {
                nanoseconds = 0;
            }
        }
    }
    if nanoseconds != 0 || watches.iter().any(|watch| watch.descriptor != UNWATCHED.descriptor) {
        _ = host::poll(watches, nanoseconds);
    }

    let mut ready = 0;
    if let [bell, keeper] = watches[all.len()..] {
        family::check_keeper(keeper);
        lease::catch_up();
        ready = if bell.happened != 0 { WOKEN } else { 0 };
    }
    for (handle, device) in devices() {
        let (rang, bell) = (watches[handle].happened != 0, Bell(device));
        // Another process may still be asleep on the ring, or may have taken the wake-up already.
        if !ready_disks && (rang || !family::has_forked()) {
            if_pending(device, |client| client.disarm(&bell, rang && (!family::has_forked() || bell.is_ringing())));
        }
        ready |= u64::from(if is_watched_itself(device) { rang } else { is_ready(device) }) << handle;
    }
    ready
}
