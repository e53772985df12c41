//! Netlink sockets. They talk only to the kernel, which answers a request before `send` returns.

mod diag;
mod message;
mod route;
mod route_changes;
#[cfg(test)]
mod tests;

use alloc::collections::{BTreeMap, VecDeque};
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::any::Any;
use core::cell::Cell;

use linux_raw_sys::general::POLLERR;
use linux_raw_sys::net::{
    AF_NETLINK, AF_UNSPEC, SO_ERROR, SO_RCVBUF, SO_SNDBUF, SOCK_DGRAM, SOCK_RAW, SOL_NETLINK, SOL_SOCKET,
};
use linux_raw_sys::netlink::*;
use message::{HEADER, Reply, Request};
pub use route::{Change, announce};

use super::Context;
use super::control::Control;
use super::file::SocketFile;
use super::options::{Name, integers, number};
use super::socket::{Common, Incoming, Outgoing, Socket, Timeout, family_of};
use crate::fs::file::OpenFile;
use crate::memory::user::{Sink, Source};
use crate::platform::convert::Integer;
use crate::sched::Lock;
use crate::sched::wait::{Events, READABLE, WRITABLE};
use crate::{Errno, Result, memory};

/// A part of a dump fits in the page that programs read it into.
const LONGEST_PART: usize = 3776;
/// What a queued datagram costs beyond its bytes.
const OVERHEAD: usize = 256;

/// By inode.
pub type Sockets = Lock<BTreeMap<u64, Rc<Netlink>>>;

pub struct Netlink {
    pub common: Common,
    pub port: Cell<u32>,
    /// The lowest bit is for group 1.
    pub groups: Cell<u64>,
    /// Each with the group that it was sent to, or 0.
    datagrams: Lock<VecDeque<(Rc<[u8]>, u32)>>,
    pub charged: Cell<usize>,
    /// A datagram has found no room, and the program has yet to hear of it.
    has_overrun: Cell<bool>,
}

fn name(port: u32, groups: u32) -> Vec<u8> {
    [AF_NETLINK, port, groups].map(u32::to_ne_bytes).concat()
}

/// The port and the groups.
fn decode(address: &[u8]) -> Result<[u32; 2]> {
    match address.as_chunks().0 {
        [_, port, groups, ..] if family_of(address)? == AF_NETLINK => Ok([*port, *groups].map(u32::from_ne_bytes)),
        _ => Err(Errno::EINVAL),
    }
}

pub fn of(open: &OpenFile) -> Result<&Netlink> {
    let socket: &dyn Any = &*open.downcast::<SocketFile>().ok_or(Errno::ENOTSOCK)?.0;
    socket.downcast_ref().ok_or(Errno::EINVAL)
}

pub fn list(cx: &Context) -> Vec<Rc<Netlink>> {
    cx.net().netlink.read(cx).values().cloned().collect()
}

/// Sends a message to the routing sockets in a group.
fn broadcast(group: u32, kind: u32, body: &[u8], cx: &Context) {
    let is_member = |it: &Rc<Netlink>| it.common.protocol == NETLINK_ROUTE && it.groups.get() >> (group - 1) & 1 != 0;
    for socket in list(cx).into_iter().filter(is_member) {
        if socket.has_room(cx) {
            socket.queue(&message::encode(kind, 0, 0, 0, body), group, cx);
        }
    }
}

impl Netlink {
    /// No device ever comes or goes, so a socket for such events hears nothing.
    pub fn new(kind: u32, protocol: u32, cx: &Context) -> Result<Rc<Self>> {
        match (kind, protocol) {
            (SOCK_RAW | SOCK_DGRAM, NETLINK_ROUTE | NETLINK_SOCK_DIAG | NETLINK_KOBJECT_UEVENT) => {
                let (port, groups, datagrams, charged, has_overrun) = Default::default();
                let common = Common::new(AF_NETLINK, kind, protocol, cx);
                let socket = Rc::new(Self { common, port, groups, datagrams, charged, has_overrun });
                cx.net().netlink.write(cx).insert(socket.common.inode, socket.clone());
                Ok(socket)
            }
            (SOCK_RAW | SOCK_DGRAM, _) => Err(Errno::EPROTONOSUPPORT),
            _ => Err(Errno::ESOCKTNOSUPPORT),
        }
    }

    /// A datagram from the kernel that answers no request.
    pub fn deliver(&self, bytes: Vec<u8>, cx: &Context) {
        self.queue(&bytes, 0, cx);
    }

    fn queue(&self, bytes: &[u8], group: u32, cx: &Context) {
        let Some(kept) = self.common.settings.filtered(bytes, cx) else { return };
        if memory::ensure_room_for_records(kept, cx).is_err() {
            return self.overrun(cx);
        }
        self.charged.update(|charged| charged + kept + OVERHEAD);
        self.datagrams.write(cx).push_back((bytes[..kept].into(), group));
        self.common.announce_arrival(cx);
    }

    fn overrun(&self, cx: &Context) {
        self.has_overrun.set(!self.is_on(NETLINK_NO_ENOBUFS, cx));
        self.common.queue.wake(READABLE | POLLERR, cx);
    }

    /// If it hasn't, the program is told that it has missed something.
    fn has_room(&self, cx: &Context) -> bool {
        let has_room = self.charged.get() < self.common.settings.get((SOL_SOCKET, SO_RCVBUF), cx).saturate::<usize>();
        if !has_room {
            self.overrun(cx);
        }
        has_room
    }

    fn is_on(&self, option: u32, cx: &Context) -> bool {
        self.common.settings.is_on((SOL_NETLINK, option), cx)
    }

    fn is_taken(&self, port: u32, cx: &Context) -> bool {
        let sockets = cx.net().netlink.read(cx);
        sockets.values().any(|other| other.common.protocol == self.common.protocol && other.port.get() == port)
    }

    /// As on Linux, a process's first socket gets its id.
    fn ensure_port(&self, cx: &Context) {
        if self.port.get() == 0 {
            let others = (1 << 31..=u32::MAX - self.common.inode.low_bits::<u32>() % (1 << 30)).rev();
            let mut ports = [cx.process_id().cast_unsigned()].into_iter().chain(others);
            self.port.set(ports.find(|&port| !self.is_taken(port, cx)).unwrap_or(0));
        }
    }

    fn answer(&self, request: &Request, cx: &Context) {
        let reply = match self.common.protocol {
            _ if request.flags & NLM_F_REQUEST == 0 || request.kind < NLMSG_MIN_TYPE => Ok(Reply::Done),
            NETLINK_ROUTE => route::answer(request, self.is_on(NETLINK_GET_STRICT_CHK, cx), cx),
            NETLINK_SOCK_DIAG => diag::answer(request, cx),
            _ => Err(Errno::EPERM),
        };
        let encode = |kind, flags, body: &[u8]| message::encode(kind, flags, request.sequence, self.port.get(), body);
        let error = match reply {
            _ if !self.has_room(cx) => return,
            Ok(Reply::Dump(kind, bodies)) => {
                let mut part = Vec::new();
                for message in bodies.iter().map(|body| encode(kind, NLM_F_MULTI, body)) {
                    if part.len() + message.len() > LONGEST_PART {
                        self.queue(&core::mem::take(&mut part), 0, cx);
                    }
                    part.extend(message);
                }
                if !part.is_empty() {
                    self.queue(&part, 0, cx);
                }
                return self.queue(&encode(NLMSG_DONE, NLM_F_MULTI, &[0; 4]), 0, cx);
            }
            Ok(Reply::One(kind, body)) => {
                self.queue(&encode(kind, 0, &body), 0, cx);
                0
            }
            Ok(Reply::Done) => 0,
            Err(Errno(number)) => -i32::from(number),
        };
        if error != 0 || request.flags & NLM_F_ACK != 0 {
            let is_capped = error == 0 || self.is_on(NETLINK_CAP_ACK, cx);
            let (flags, quote) = if is_capped { (NLM_F_CAPPED, &request.whole[..HEADER]) } else { (0, request.whole) };
            self.queue(&encode(NLMSG_ERROR, flags, &[&error.to_ne_bytes(), quote].concat()), 0, cx);
        }
    }
}

impl Socket for Netlink {
    fn common(&self) -> &Common {
        &self.common
    }

    fn bind(&self, address: &[u8], cx: &mut Context) -> Result<()> {
        let [port, groups] = decode(address)?;
        match self.port.get() {
            0 if port == 0 => self.ensure_port(cx),
            0 if self.is_taken(port, cx) => return Err(Errno::EADDRINUSE),
            0 => self.port.set(port),
            own if own != port => return Err(Errno::EINVAL),
            _ => {}
        }
        self.groups.update(|old| old & !u64::from(u32::MAX) | u64::from(groups));
        Ok(())
    }

    fn connect(&self, address: &[u8], _: Timeout, cx: &mut Context) -> Result<()> {
        if family_of(address)? != AF_UNSPEC && decode(address)? != [0; 2] {
            return Err(Errno::EPERM);
        }
        self.ensure_port(cx);
        Ok(())
    }

    fn name(&self, _: &Context) -> Vec<u8> {
        name(self.port.get(), self.groups.get().low_bits::<u32>())
    }

    fn peer_name(&self, _: &Context) -> Result<Vec<u8>> {
        Ok(name(0, 0))
    }

    fn send(&self, data: &mut Source, message: &mut Outgoing, cx: &mut Context) -> Result<usize> {
        self.connect(message.name.as_ref().unwrap_or(&name(0, 0)), Timeout::None, cx)?;
        if data.remaining() + 32 > self.common.settings.get((SOL_SOCKET, SO_SNDBUF), cx).saturate::<usize>() {
            return Err(Errno::EMSGSIZE);
        }
        memory::ensure_room_for_records(data.remaining(), cx).or(Err(Errno::ENOBUFS))?;
        let bytes = data.read_to_vec()?;
        message::requests(&bytes).for_each(|request| self.answer(&request, cx));
        Ok(bytes.len())
    }

    fn receive(&self, room: &mut Sink, message: &mut Incoming, cx: &Context) -> Result<usize> {
        if self.has_overrun.take() {
            return Err(Errno::ENOBUFS);
        }
        let (bytes, group) = self.datagrams.read(cx).front().cloned().ok_or(Errno::EAGAIN)?;
        if !message.peeks() {
            self.datagrams.write(cx).pop_front();
            self.charged.update(|charged| charged - bytes.len() - OVERHEAD);
        }
        message.name = name(0, 1_u32.unbounded_shl(group.wrapping_sub(1)));
        if self.is_on(NETLINK_PKTINFO, cx) {
            message.control.push(Control::Plain((SOL_NETLINK, NETLINK_PKTINFO), number(group)?));
        }
        message.take_datagram(&bytes, room)
    }

    fn readiness(&self, _: &Context) -> Events {
        WRITABLE | if self.charged.get() == 0 { 0 } else { READABLE } | if self.has_overrun.get() { POLLERR } else { 0 }
    }

    fn unread(&self, _: &Context) -> Result<usize> {
        Err(Errno::ENOTTY)
    }

    fn option(&self, name: Name, cx: &Context) -> Result<Vec<u8>> {
        match name {
            (SOL_SOCKET, SO_ERROR) if self.has_overrun.take() => number(Errno::ENOBUFS.0),
            (SOL_NETLINK, NETLINK_LIST_MEMBERSHIPS) => Ok(self.groups.get().to_ne_bytes().into()),
            _ => self.common.option(name, cx),
        }
    }

    fn set_option(&self, name: Name, value: &[u8], cx: &Context) -> Result<()> {
        let (SOL_NETLINK, option @ (NETLINK_ADD_MEMBERSHIP | NETLINK_DROP_MEMBERSHIP)) = name else {
            return self.common.set_option(name, value, cx);
        };
        let group = u32::from_ne_bytes(integers::<4, 1>(value)?[0]);
        let bit = 1_u64.checked_shl(group.wrapping_sub(1)).ok_or(Errno::EINVAL)?;
        self.groups.update(|groups| if option == NETLINK_ADD_MEMBERSHIP { groups | bit } else { groups & !bit });
        Ok(())
    }

    fn close(self: Rc<Self>, cx: &Context) {
        cx.net().netlink.write(cx).remove(&self.common.inode);
    }
}
