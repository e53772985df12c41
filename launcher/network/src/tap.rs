//! A tap that lasts as long as its descriptor.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, OwnedFd};

use libos_launch::Network;
use tender_loader::Wire;

use crate::routing::Routing;
use crate::{Error, Link, cannot, guard};

/// Frames that may wait for the guest. A thousand connections can each send one at once.
const QUEUE: u32 = 4096;
/// The place of the guard among the tap's filters.
pub const GUARD: u16 = 1;

pub struct Tap {
    descriptor: OwnedFd,
    pub index: u32,
    offloads: bool,
}

impl Tap {
    /// Takes over one of that name that nobody has open.
    pub fn open(name: &str, offloads: bool) -> io::Result<Self> {
        let descriptor = tender_loader::make_tap(name, offloads)?;
        // SAFETY: it takes a number.
        if unsafe { libc::ioctl(descriptor.as_raw_fd(), libc::TUNSETPERSIST, 0_u64) } != 0 {
            return Err(io::Error::last_os_error());
        }
        let socket = Routing::open()?;
        Ok(Self { index: rustix::net::netdevice::name_to_index(&socket.0, name)?, descriptor, offloads })
    }

    /// Brings it up for a guest that may send only as `mac` and the addresses in `settings`.
    pub fn start(self, netlink: &Routing, mac: [u8; 6], mtu: u16, settings: Network) -> Result<Link, Error> {
        let addresses: Vec<IpAddr> = settings.subnets().map(|subnet| subnet.address).collect();
        netlink
            .filter(self.index, GUARD, &guard::program(mac, &addresses))
            .map_err(cannot("filter the tap with the kernel's sch_ingress and cls_bpf"))?;
        netlink.remove_queue(self.index).map_err(cannot("set the tap's queue"))?;
        netlink.raise(self.index, mtu, QUEUE).map_err(cannot("bring the tap up"))?;
        let wire = if self.offloads { Wire::TapWithOffloads } else { Wire::Tap };
        Ok(Link { descriptor: self.descriptor, mac, mtu, settings, wire, held: None, server: None })
    }
}
