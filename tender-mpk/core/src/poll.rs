//! Sleeps until a device is ready or the time is up.

use blk_ring::{Client, Doorbell};
use solo5_abi::fork::WOKEN;
use solo5_abi::manifest::MAX_ENTRIES;
use tender_plan::fork::EXTRA_WATCHES;
use tender_plan::{Device, DeviceKind};

use crate::block::{Disk, Path, Server};
use crate::syscall::{self, POLLIN, POLLOUT, Watch};
use crate::{fork, lease, plan};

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
pub fn wait(mut nanoseconds: u64, ignored: u64, eventfds: u64) -> u64 {
    let all = plan::array(plan::get().devices);
    let devices = || all.iter().enumerate().filter(|(handle, _)| ignored >> handle & 1 == 0);
    let any_is_ready = || devices().any(|(_, device)| is_ready(device));
    if any_is_ready() || devices().find_map(|(_, it)| if_pending(it, |client| client.spin(nanoseconds))) == Some(true) {
        nanoseconds = 0;
    }
    let ready_disks = nanoseconds == 0 && any_is_ready();

    let mut watches = [UNWATCHED; MAX_ENTRIES + EXTRA_WATCHES];
    let watches = &mut watches[..all.len() + if fork::has_forked() { EXTRA_WATCHES } else { 0 }];
    watches[all.len()..].iter_mut().zip(fork::watches(eventfds)).for_each(|(place, watch)| *place = watch);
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
        _ = syscall::poll(watches, nanoseconds);
    }

    let mut ready = 0;
    if let [eventfd, init] = watches[all.len()..] {
        lease::catch_up();
        fork::check_init(init);
        ready = if eventfd.happened != 0 { WOKEN } else { 0 };
    }
    for (handle, device) in devices() {
        let (happened, server) = (watches[handle].happened != 0, Server(device));
        // Another process may still be asleep on the ring, or may have taken the wake-up already.
        if !ready_disks && (happened || !fork::has_forked()) {
            if_pending(device, |client| {
                client.disarm(&server, happened && (!fork::has_forked() || server.is_ringing()))
            });
        }
        ready |= u64::from(if is_watched_itself(device) { happened } else { is_ready(device) }) << handle;
    }
    ready
}
