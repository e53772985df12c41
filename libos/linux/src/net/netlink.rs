//! As much of rtnetlink as lists interfaces, addresses and routes: for `getifaddrs`, `getaddrinfo` and `ip`.
//!
//! A `sock_diag` socket answers as Linux does without that module, which sends `ss` to `/proc/net`.

use alloc::collections::VecDeque;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::any::Any;
use core::cell::Cell;
use core::net::IpAddr;

use libos_net::Subnet;
use linux_raw_sys::net::{AF_INET, AF_INET6, AF_NETLINK, SOCK_DGRAM, SOCK_RAW};
use linux_raw_sys::netlink::*;

use super::file::SocketFile;
use super::interfaces::{Interface, LOOPBACK, QUEUE_LENGTH, Route};
use super::socket::{Common, Incoming, Outgoing, Socket, Timeout, family_of};
use super::{Context, interfaces};
use crate::fs::file::OpenFile;
use crate::memory::user::{Sink, Source};
use crate::platform::convert::Integer;
use crate::sched::Lock;
use crate::sched::wait::{Events, READABLE, WRITABLE};
use crate::{Errno, Result};

/// The size of `struct nlmsghdr`.
const HEADER: usize = 16;
const LONGEST_REQUEST: usize = 64 << 10;
const MOST_ANSWERS: usize = 64;
const OPERATIONAL: u8 = 6;

pub struct Netlink {
    common: Common,
    port: Cell<u32>,
    answers: Lock<VecDeque<Vec<u8>>>,
}

fn name(port: u32) -> Vec<u8> {
    [AF_NETLINK, port, 0].map(u32::to_ne_bytes).concat()
}

fn port_of(address: &[u8]) -> Result<u32> {
    match address.as_chunks().0 {
        [_, port, _, ..] if family_of(address)? == AF_NETLINK => Ok(u32::from_ne_bytes(*port)),
        _ => Err(Errno::EINVAL),
    }
}

pub fn of(open: &OpenFile) -> Result<&Netlink> {
    let socket: &dyn Any = &*open.downcast::<SocketFile>().ok_or(Errno::ENOTSOCK)?.0;
    socket.downcast_ref().ok_or(Errno::EINVAL)
}

impl Netlink {
    /// A datagram from the kernel that answers no request.
    pub fn deliver(&self, bytes: Vec<u8>, cx: &Context) {
        if crate::memory::ensure_room_for_records(0, cx).is_ok() {
            self.answers.write(cx).push_back(bytes);
            self.announce(cx);
        }
    }

    pub fn new(kind: u32, protocol: u32, cx: &Context) -> Result<Rc<Self>> {
        match (kind, protocol) {
            (SOCK_RAW | SOCK_DGRAM, NETLINK_ROUTE | NETLINK_SOCK_DIAG) => Ok(Rc::new(Self {
                common: Common::new(AF_NETLINK, kind, protocol, cx),
                port: Cell::new(0),
                answers: Lock::default(),
            })),
            (SOCK_RAW | SOCK_DGRAM, _) => Err(Errno::EPROTONOSUPPORT),
            _ => Err(Errno::ESOCKTNOSUPPORT),
        }
    }

    fn announce(&self, cx: &Context) {
        self.common.queue.wake(READABLE, cx);
        self.common.signals.wake(READABLE, cx);
    }

    fn take_port(&self, wanted: u32) {
        if self.port.get() == 0 {
            self.port.set(if wanted == 0 { self.common.inode.low_bits::<u32>() } else { wanted });
        }
    }

    fn answer(&self, header: &[u8; HEADER], body: &[u8], cx: &Context) {
        let &[_, _, _, _, a, b, c, d, e, f, g, h, ..] = header;
        let (kind, flags, sequence) = (u16::from_ne_bytes([a, b]), u32::from(u16::from_ne_bytes([c, d])), [e, f, g, h]);
        let message = |kind: u32, flags: u32, body: &[u8]| {
            let length = (HEADER + body.len()).saturate::<u32>();
            [
                &length.to_ne_bytes(),
                &(kind | flags << 16).to_ne_bytes(),
                &sequence,
                &self.port.get().to_ne_bytes(),
                body,
            ]
            .concat()
        };
        let mut answers = self.answers.write(cx);
        let is_routing = self.common.protocol == NETLINK_ROUTE;
        match dump(kind, body.first().copied().unwrap_or(0), cx).filter(|_| is_routing && flags & NLM_F_DUMP != 0) {
            Some((kind, bodies)) => {
                let list: Vec<u8> = bodies.iter().flat_map(|body| message(kind, NLM_F_MULTI, body)).collect();
                answers
                    .extend([list, message(NLMSG_DONE, NLM_F_MULTI, &[0; 4])].into_iter().filter(|it| !it.is_empty()));
            }
            None => {
                let error = -i32::from(if is_routing { Errno::EOPNOTSUPP } else { Errno::ENOENT }.0);
                answers.push_back(message(NLMSG_ERROR, 0, &[&error.to_ne_bytes()[..], header].concat()));
            }
        }
    }
}

/// The type of the answer's messages, and their bodies.
fn dump(request: u16, family: u8, cx: &Context) -> Option<(u32, Vec<Vec<u8>>)> {
    let all = interfaces::all(cx);
    let (kind, mut bodies): (_, Vec<_>) = match request {
        _ if request == RTM_GETLINK as u16 => {
            return Some((RTM_NEWLINK as u32, all.iter().map(|it| link(it, cx)).collect()));
        }
        _ if request == RTM_GETADDR as u16 => {
            (RTM_NEWADDR, all.iter().flat_map(|it| it.subnets.iter().map(|subnet| address(it, subnet))).collect())
        }
        _ if request == RTM_GETROUTE as u16 => {
            (RTM_NEWROUTE, all.iter().flat_map(|it| it.routes.iter().map(|to| route(it, to))).collect())
        }
        _ => return None,
    };
    bodies.retain(|body| body[0] == family || !matches!(family.into(), AF_INET | AF_INET6));
    bodies.sort_by_key(|body| body[0]);
    Some((kind as u32, bodies))
}

fn attribute(body: &mut Vec<u8>, kind: u32, data: &[u8]) {
    body.extend(((4 + data.len().saturate::<u32>()) | kind << 16).to_ne_bytes());
    body.extend(data);
    body.resize(body.len().next_multiple_of(4), 0);
}

fn family_and_bytes(ip: IpAddr) -> (u8, Vec<u8>) {
    match ip {
        IpAddr::V4(ip) => (AF_INET.low_bits::<u8>(), ip.octets().into()),
        IpAddr::V6(ip) => (AF_INET6.low_bits::<u8>(), ip.octets().into()),
    }
}

fn link(it: &Interface, cx: &Context) -> Vec<u8> {
    let mut body = [u32::from(it.hardware) << 16, it.index, it.flags, 0].map(u32::to_ne_bytes).concat();
    attribute(&mut body, IFLA_IFNAME as u32, &[it.name.as_bytes(), &[0]].concat());
    attribute(&mut body, IFLA_MTU as u32, &it.mtu.to_ne_bytes());
    attribute(&mut body, IFLA_TXQLEN as u32, &QUEUE_LENGTH.to_ne_bytes());
    attribute(&mut body, IFLA_OPERSTATE as u32, &[if it.index == LOOPBACK { 0 } else { OPERATIONAL }]);
    attribute(&mut body, IFLA_ADDRESS as u32, &it.mac);
    attribute(&mut body, IFLA_BROADCAST as u32, &it.everyone());
    let [received, sent] = it.traffic(cx);
    let mut counts = [0; size_of::<rtnl_link_stats64>() / 8];
    counts[..4].copy_from_slice(&[received.packets, sent.packets, received.bytes, sent.bytes]);
    attribute(&mut body, IFLA_STATS64 as u32, counts.map(u64::to_ne_bytes).as_flattened());
    attribute(&mut body, IFLA_STATS as u32, counts.map(|count| count.low_bits::<u32>().to_ne_bytes()).as_flattened());
    body
}

fn address(it: &Interface, subnet: &Subnet) -> Vec<u8> {
    let (family, bytes) = family_and_bytes(subnet.address);
    let scope = match subnet.address {
        ip if ip.is_loopback() => rt_scope_t::RT_SCOPE_HOST,
        IpAddr::V6(ip) if ip.is_unicast_link_local() => rt_scope_t::RT_SCOPE_LINK,
        _ => rt_scope_t::RT_SCOPE_UNIVERSE,
    };
    let mut body =
        [[family, subnet.prefix, IFA_F_PERMANENT.low_bits::<u8>(), scope as u8], it.index.to_ne_bytes()].concat();
    attribute(&mut body, IFA_ADDRESS as u32, &bytes);
    if subnet.address.is_ipv4() {
        attribute(&mut body, IFA_LOCAL as u32, &bytes);
        if let Some(broadcast) = interfaces::broadcast(subnet) {
            attribute(&mut body, IFA_BROADCAST as u32, &broadcast.octets());
        }
        attribute(&mut body, IFA_LABEL as u32, &[it.name.as_bytes(), &[0]].concat());
    }
    body
}

fn route(it: &Interface, Route { to, gateway }: &Route) -> Vec<u8> {
    let (family, bytes) = family_and_bytes(to.address);
    let scope = if gateway.is_some() { rt_scope_t::RT_SCOPE_UNIVERSE } else { rt_scope_t::RT_SCOPE_LINK };
    let (table, protocol) = (rt_class_t::RT_TABLE_MAIN as u8, RTPROT_BOOT.low_bits::<u8>());
    let mut body = [family, to.prefix, 0, 0, table, protocol, scope as u8, RTN_UNICAST as u8, 0, 0, 0, 0].to_vec();
    if to.prefix != 0 {
        attribute(&mut body, rtattr_type_t::RTA_DST as u32, &bytes);
    }
    if let Some(gateway) = gateway {
        attribute(&mut body, rtattr_type_t::RTA_GATEWAY as u32, &family_and_bytes(*gateway).1);
    }
    attribute(&mut body, rtattr_type_t::RTA_OIF as u32, &it.index.to_ne_bytes());
    body
}

impl Socket for Netlink {
    fn common(&self) -> &Common {
        &self.common
    }

    /// Any groups may be joined: nothing ever changes, so they get no messages.
    fn bind(&self, address: &[u8], _: &mut Context) -> Result<()> {
        port_of(address).map(|port| self.take_port(port))
    }

    fn connect(&self, address: &[u8], _: Timeout, _: &mut Context) -> Result<()> {
        if port_of(address)? != 0 {
            return Err(Errno::EPERM);
        }
        self.take_port(0);
        Ok(())
    }

    fn name(&self, _: &Context) -> Vec<u8> {
        name(self.port.get())
    }

    fn peer_name(&self, _: &Context) -> Result<Vec<u8>> {
        Ok(name(0))
    }

    fn send(&self, data: &mut Source, message: &mut Outgoing, cx: &mut Context) -> Result<usize> {
        self.connect(message.name.as_ref().unwrap_or(&name(0)), Timeout::None, cx)?;
        if data.remaining() > LONGEST_REQUEST {
            return Err(Errno::EMSGSIZE);
        }
        let bytes = data.read_to_vec()?;
        let mut rest = bytes.as_slice();
        while let Some(header @ &[a, b, c, d, ..]) = rest.first_chunk::<HEADER>()
            && let Some(body) = rest.get(HEADER..u32::from_ne_bytes([a, b, c, d]) as usize)
        {
            if self.answers.read(cx).len() >= MOST_ANSWERS {
                return Err(Errno::ENOBUFS);
            }
            self.answer(header, body, cx);
            self.announce(cx);
            rest = rest.get(HEADER + body.len().next_multiple_of(4)..).unwrap_or_default();
        }
        Ok(bytes.len())
    }

    fn receive(&self, room: &mut Sink, message: &mut Incoming, cx: &Context) -> Result<usize> {
        let answer =
            if message.peeks() { self.answers.read(cx).front().cloned() } else { self.answers.write(cx).pop_front() };
        message.name = name(0);
        message.take_datagram(&answer.ok_or(Errno::EAGAIN)?, room)
    }

    fn readiness(&self, cx: &Context) -> Events {
        if self.answers.read(cx).is_empty() { WRITABLE } else { READABLE | WRITABLE }
    }

    fn unread(&self, _: &Context) -> Result<usize> {
        Err(Errno::ENOTTY)
    }
}
