//! Sockets. Each family is a [`Socket`], which never blocks to move data; [`SocketFile`] makes an open file of one.

pub mod control;
mod file;
mod inet;
pub mod interfaces;
pub mod netlink;
mod options;
mod packet;
mod socket;
mod unix;

use alloc::rc::Rc;
use core::cell::{Cell, OnceCell};

use linux_raw_sys::net::{AF_INET, AF_INET6, AF_MAX, AF_NETLINK, AF_PACKET, AF_UNIX};

use crate::{Errno, Result, mm, sched};

pub use file::SocketFile;
pub use inet::address::as_v6;
pub use inet::{Listed, list, network, receive_if_busy, start};
pub use options::{BUFFER, LARGEST_BUFFER};
pub use packet::list as list_packet;
pub use socket::{Incoming, Outgoing, Socket};
pub use unix::list as list_unix;

/// Linux's `somaxconn`.
pub fn longest_backlog(cx: &Context) -> u32 {
    cx.machine().launch.restrictions.longest_backlog.unwrap_or(4096)
}

/// The first and the last group that may open ping sockets. Docker allows all.
pub fn ping_groups(cx: &Context) -> [u32; 2] {
    let restrictions = &cx.machine().launch.restrictions;
    restrictions.ping_groups.map_or([0, i32::MAX.cast_unsigned()], |it| [it.first, it.last])
}

/// One more than the highest `SOCK_*`.
const KINDS: u32 = 11;

sched::layer!(Context over mm::Context, with net: State);
#[derive(Default)]
pub struct State {
    /// Made on first use.
    network: OnceCell<Rc<inet::Network>>,
    unix: unix::State,
    netlink: netlink::Sockets,
    packet: packet::Sockets,
    last_inode: Cell<u64>,
    /// The stack has held something back since the last [`flush`].
    may_hold_back: Cell<bool>,
}

/// Sends what TCP has held back in the hope of more.
pub fn flush(cx: &Context) {
    cx.net().may_hold_back.set(false);
    inet::flush(cx);
}

/// Whether [`flush`] is sure to have nothing to do.
pub fn is_flushed(cx: &sched::Parallel) -> bool {
    !cx.state::<Context>().own.may_hold_back.get()
}

pub fn socket(family: u32, kind: u32, protocol: u32, cx: &Context) -> Result<Rc<dyn Socket>> {
    match family {
        _ if kind >= KINDS && family < AF_MAX => Err(Errno::EINVAL),
        AF_UNIX => Ok(unix::Unix::new(kind, protocol, cx)?),
        AF_INET | AF_INET6 => Ok(inet::Inet::new(family, kind, protocol, cx)?),
        AF_NETLINK => Ok(netlink::Netlink::new(kind, protocol, cx)?),
        AF_PACKET => Ok(packet::Packet::new(kind, protocol, cx)?),
        _ => Err(Errno::EAFNOSUPPORT),
    }
}

pub fn pair(family: u32, kind: u32, protocol: u32, cx: &Context) -> Result<[Rc<dyn Socket>; 2]> {
    if family == AF_UNIX && kind < KINDS {
        return Ok(unix::Unix::pair(kind, protocol, cx)?.map(|socket| socket as _));
    }
    socket(family, kind, protocol, cx)?.close(cx);
    Err(Errno::EOPNOTSUPP)
}
