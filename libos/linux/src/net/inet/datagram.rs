//! The messages of UDP, ping and raw sockets, and their control messages.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::net::{IpAddr, SocketAddr};

use libos_net::{Datagram, Error, Failure, Overrides, Via};
use linux_raw_sys::net::*;

use super::multicast::find_interface;
use super::{Inet, address, network};
use crate::memory::user::{Sink, Source};
use crate::net::Context;
use crate::net::control::Control;
use crate::net::interfaces::index_of;
use crate::net::options::{UDP_CORK, UDP_SEGMENT};
use crate::net::socket::{Incoming, Outgoing, Socket};
use crate::platform::convert::Integer;
use crate::{Errno, Result, memory};

const LONGEST: usize = 65535;
/// `SO_EE_ORIGIN_*`.
const FROM_OURSELVES: u8 = 1;
const FROM_ICMP: u8 = 2;
const FROM_ICMP6: u8 = 3;

/// A datagram that `MSG_MORE` or `UDP_CORK` keeps open. Its first part says where it goes.
pub struct Corked {
    to: Option<SocketAddr>,
    overrides: Overrides,
    bytes: Vec<u8>,
}

/// An `int` from 0 to 255, or -1 for the socket's own setting.
fn byte(data: &[u8]) -> Result<Option<u8>> {
    match data.try_into().map(i32::from_ne_bytes) {
        Ok(-1) => Ok(None),
        Ok(value @ 0..=255) => Ok(Some(value.saturate::<u8>())),
        _ => Err(Errno::EINVAL),
    }
}

fn overrides(mut chosen: Overrides, control: &[Control], cx: &Context) -> Result<Overrides> {
    for message in control {
        let Control::Plain(name, data) = message else { continue };
        match (*name, data.as_slice()) {
            ((SOL_IP, IP_PKTINFO), &[i, j, k, l, a, b, c, d, _, _, _, _]) => {
                (chosen.source, chosen.via) = (Some([a, b, c, d].into()), find_interface([i, j, k, l], [0; 4], cx)?);
            }
            ((SOL_IPV6, IPV6_PKTINFO | IPV6_2292PKTINFO), _) if data.len() >= 20 => {
                chosen.source = data.first_chunk::<16>().map(|ip| IpAddr::from(*ip).to_canonical());
                chosen.via = find_interface(data.as_chunks().0[4], [0; 4], cx)?;
            }
            ((SOL_IP, IP_TTL) | (SOL_IPV6, IPV6_HOPLIMIT | IPV6_2292HOPLIMIT), _) => chosen.hop_limit = byte(data)?,
            ((SOL_IP, IP_TOS), &[class]) => chosen.traffic_class = Some(class),
            ((SOL_IP, IP_TOS) | (SOL_IPV6, IPV6_TCLASS), _) => chosen.traffic_class = byte(data)?,
            ((SOL_UDP, UDP_SEGMENT), &[low, high]) => chosen.segment = u16::from_ne_bytes([low, high]).into(),
            ((SOL_IP | SOL_IPV6 | SOL_UDP, _), _) => return Err(Errno::EINVAL),
            _ => {}
        }
    }
    Ok(chosen)
}

impl Inet {
    pub(super) fn send_datagram(&self, data: &mut Source, message: &Outgoing, cx: &Context) -> Result<usize> {
        if data.remaining() > LONGEST {
            return Err(Errno::EMSGSIZE);
        }
        let to = message.name.as_deref().map(|name| self.destination(name)).transpose()?.flatten();
        let segment = self.common.settings.get((SOL_UDP, UDP_SEGMENT), cx).saturate::<usize>();
        let usual = Overrides { dont_route: message.flags & MSG_DONTROUTE != 0, segment, ..Overrides::default() };
        let overrides = overrides(usual, &message.control, cx)?;
        let bytes = data.read_to_vec()?;
        let length = bytes.len();
        let mut datagram = Corked { to, overrides, bytes };
        if let Some(start) = self.corked.take() {
            datagram = Corked { bytes: [start.bytes, datagram.bytes].concat(), ..*start };
        }
        if !self.is_udp() || message.flags & MSG_MORE == 0 && !self.common.settings.is_on((SOL_UDP, UDP_CORK), cx) {
            return self.send_whole(&datagram, cx).map(|()| length);
        }
        if datagram.bytes.len() > LONGEST {
            return Err(Errno::EMSGSIZE);
        }
        if datagram.to.is_none() && self.peer_name(cx).is_err() {
            return Err(Errno::EDESTADDRREQ);
        }
        memory::ensure_room_for_records(datagram.bytes.len(), cx).or(Err(Errno::ENOBUFS))?;
        self.corked.set(Some(Box::new(datagram)));
        Ok(length)
    }

    fn send_whole(&self, Corked { to, overrides, bytes }: &Corked, cx: &Context) -> Result<()> {
        Ok(network(cx).act(cx, |stack| stack.send_datagram(self.id, *to, *overrides, bytes))?)
    }

    pub(super) fn send_corked(&self, cx: &Context) -> Result<()> {
        self.corked.take().map_or(Ok(()), |datagram| self.send_whole(&datagram, cx))
    }

    /// The control message is a `struct sock_extended_err`, and the address of whoever reported the error.
    pub(super) fn receive_bounced(&self, room: &mut Sink, message: &mut Incoming, cx: &Context) -> Result<usize> {
        let Failure { error, destination, report, mtu, bytes } =
            network(cx).look(cx, |stack| stack.take_failure(self.id)).ok_or(Errno::EAGAIN)?;
        message.name = self.encode(destination);
        let (cause, reporter) = match report {
            None => ([FROM_OURSELVES, 0, 0, 0], alloc::vec![0; message.name.len()]),
            Some(it) => {
                let origin = if it.from.is_ipv4() { FROM_ICMP } else { FROM_ICMP6 };
                ([origin, it.kind, it.code, 0], self.encode((it.from, 0).into()))
            }
        };
        // For a bad header, it is the place of the bad field.
        let info = match report {
            Some(it) if error == Error::WrongProtocol => it.info >> if it.from.is_ipv4() { 24 } else { 0 },
            _ => mtu.saturate::<u32>(),
        };
        let details = [(error as u32).to_ne_bytes(), cause, info.to_ne_bytes(), [0; 4]];
        let name = if self.common.family == AF_INET { (SOL_IP, IP_RECVERR) } else { (SOL_IPV6, IPV6_RECVERR) };
        message.control.push(Control::Plain(name, [details.as_flattened(), &reporter].concat()));
        (message.outcome, message.flags) = (MSG_ERRQUEUE, message.flags & !MSG_TRUNC);
        message.take_datagram(&bytes, room)
    }

    pub(super) fn receive_datagram(&self, room: &mut Sink, message: &mut Incoming, cx: &Context) -> Result<usize> {
        let Some(datagram) = network(cx).look(cx, |stack| stack.take_datagram(self.id, message.peeks()))? else {
            return Ok(0);
        };
        message.name = self.encode(datagram.source);
        message.control = self.describe(&datagram, cx);
        message.take_datagram(&datagram.bytes, room)
    }

    /// The control messages that the socket's options ask for.
    fn describe(&self, datagram: &Datagram, cx: &Context) -> Vec<Control> {
        let mut messages = Vec::from_iter(self.common.note_arrival(datagram.arrived, cx));
        let mut offer = |level, option, kind, parts: &[&[u8]]| {
            if self.common.settings.is_on((level, option), cx) {
                messages.push(Control::Plain((level, kind), parts.concat()));
            }
        };
        let interface = index_of(Via::of(datagram.local)).to_ne_bytes();
        let [hops, class] = [datagram.hop_limit, datagram.traffic_class].map(|it| i32::from(it).to_ne_bytes());
        let (to, port) = (
            address::as_v6(datagram.destination).octets(),
            network(cx).look(cx, |stack| stack.local_address(self.id)).port().to_be_bytes(),
        );
        offer(SOL_IPV6, IPV6_RECVPKTINFO, IPV6_PKTINFO, &[&to, &interface]);
        if let (IpAddr::V4(local), IpAddr::V4(destination)) = (datagram.local, datagram.destination) {
            offer(SOL_IP, IP_PKTINFO, IP_PKTINFO, &[&interface, &local.octets(), &destination.octets()]);
            offer(SOL_IP, IP_RECVTTL, IP_TTL, &[&hops]);
            offer(SOL_IP, IP_RECVTOS, IP_TOS, &[&[datagram.traffic_class]]);
            offer(SOL_IP, IP_RECVORIGDSTADDR, IP_ORIGDSTADDR, &[&[2, 0], &port, &destination.octets(), &[0; 8]]);
        } else {
            offer(SOL_IPV6, IPV6_RECVHOPLIMIT, IPV6_HOPLIMIT, &[&hops]);
            offer(SOL_IPV6, IPV6_RECVTCLASS, IPV6_TCLASS, &[&class]);
            offer(SOL_IPV6, IPV6_2292PKTINFO, IPV6_2292PKTINFO, &[&to, &interface]);
            offer(SOL_IPV6, IPV6_2292HOPLIMIT, IPV6_2292HOPLIMIT, &[&hops]);
            offer(SOL_IPV6, IPV6_RECVORIGDSTADDR, IPV6_ORIGDSTADDR, &[&[10, 0], &port, &[0; 4], &to, &[0; 4]]);
        }
        messages
    }
}
