//! Gives an instance on a tap a link to a network server too, so that `network mode` can move it, and sidecars can join.

use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;

use libos_launch::Network;
use net_job::door;
use net_job::{Access, Job, Segment, TapJob, Task, Uplink, Way};
use tender_loader::Wire;

use crate::bridge::{Caller, random_mac};
use crate::served::{self, Ends};
use crate::{Error, Link, cannot, server};

/// What the library OS calls that link.
pub const SERVER_DEVICE: &str = "server";

/// For a tap of the user's. None if it can't be opened, for which the loader has the words.
pub fn connect(
    name: &str,
    settings: Network,
    resolv_conf: Option<String>,
    caller: &Caller,
) -> Result<Option<Link>, Error> {
    let Ok((descriptor, mtu)) = tender_loader::open_tap(name, true) else { return Ok(None) };
    let mut link =
        Link { descriptor, mac: random_mac()?, mtu, settings, wire: Wire::TapWithOffloads, held: None, server: None };
    start_server(&mut link, None, resolv_conf, caller)?;
    Ok(Some(link))
}

/// Starts what the guest on that tap needs of a server, which may be nothing. A sidecar gets `resolv_conf`.
pub(crate) fn start_server(
    link: &mut Link,
    proxy: Option<TapJob>,
    resolv_conf: Option<String>,
    caller: &Caller,
) -> Result<(), Error> {
    let instance = caller.instance.filter(|_| !caller.is_unikernel);
    let Some(door) = instance.and_then(|instance| door::open(instance.folder).ok()) else {
        return proxy.map_or(Ok(()), |proxy| server::start_own(Task::Tap(proxy, None), None));
    };
    let ((ends, guest), tap) = (Ends::open(caller)?, link.descriptor.try_clone().map_err(cannot("share the tap"))?);
    let Network { ipv4, ipv6, .. } = link.settings;
    let uplink = Uplink { tap: Some(tap.as_raw_fd()), is_direct: true, ipv4, ipv6, resolv_conf };
    let segment = Segment {
        mac: link.mac,
        mtu: link.mtu,
        ..served::without_gateway(ipv4.map_or(Ipv4Addr::LOCALHOST, |it| it.address))
    };
    let job = Job { segment, way: Way::Tap(uplink), ..served::job(segment, Access::default(), &[], guest) };
    let task = match proxy {
        Some(proxy) => Task::Tap(proxy, Some(job)),
        None => Task::Private(job),
    };
    server::start_own(task, Some(&door))?;
    link.server = Some(ends.into_link(&segment).descriptor);
    link.settings.server_device = Some(SERVER_DEVICE.into());
    Ok(())
}
