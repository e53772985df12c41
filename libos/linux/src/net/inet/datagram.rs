//! UDP's messages, and their control messages.

use alloc::vec::Vec;
use core::net::IpAddr;

use libos_net::{Datagram, Overrides};
use linux_raw_sys::net::*;

use super::{Inet, address, network};
use crate::net::control::Control;
use crate::net::interfaces::{ETHERNET, LOOPBACK};
use crate::net::socket::{Incoming, Outgoing};
use crate::user::{Sink, Source};
use crate::{Errno, Result};

const LONGEST: usize = 65535;

/// An `int` from 0 to 255, or -1 for the socket's own setting.
fn byte(data: &[u8]) -> Result<Option<u8>> {
    match data.try_into().map(i32::from_ne_bytes) {
        Ok(-1) => Ok(None),
        Ok(value @ 0..=255) => Ok(Some(value as u8)),
        _ => Err(Errno::EINVAL),
    }
}

fn overrides(control: &[Control]) -> Result<Overrides> {
    let mut chosen = Overrides::default();
    for message in control {
        let Control::Plain(name, data) = message else { continue };
        match (*name, data.as_slice()) {
            ((SOL_IP, IP_PKTINFO), &[_, _, _, _, a, b, c, d, _, _, _, _]) => chosen.source = Some([a, b, c, d].into()),
            ((SOL_IPV6, IPV6_PKTINFO), _) if data.len() >= 20 => {
                chosen.source = data.first_chunk::<16>().map(|ip| IpAddr::from(*ip).to_canonical());
            }
            ((SOL_IP, IP_TTL) | (SOL_IPV6, IPV6_HOPLIMIT), _) => chosen.hop_limit = byte(data)?,
            ((SOL_IP, IP_TOS), &[class]) => chosen.traffic_class = Some(class),
            ((SOL_IP, IP_TOS) | (SOL_IPV6, IPV6_TCLASS), _) => chosen.traffic_class = byte(data)?,
            ((SOL_IP | SOL_IPV6 | SOL_UDP, _), _) => return Err(Errno::EINVAL),
            _ => {}
        }
    }
    Ok(chosen)
}

impl Inet {
    pub(super) fn send_datagram(&self, data: &mut Source, message: &Outgoing) -> Result<usize> {
        if data.remaining() > LONGEST {
            return Err(Errno::EMSGSIZE);
        }
        let to = message.name.as_deref().map(|name| self.peer(name)).transpose()?;
        let (overrides, bytes) = (overrides(&message.control)?, data.read_to_vec()?);
        network().act(|stack| stack.send_datagram(self.id, to, overrides, &bytes))?;
        Ok(bytes.len())
    }

    pub(super) fn receive_datagram(&self, room: &mut Sink, message: &mut Incoming) -> Result<usize> {
        let Some(datagram) = network().look(|stack| stack.take_datagram(self.id, message.peeks()))? else {
            return Ok(0);
        };
        message.name = self.encode(datagram.source);
        message.control = self.describe(&datagram);
        message.take_datagram(&datagram.bytes, room)
    }

    /// The control messages that the socket's options ask for.
    fn describe(&self, datagram: &Datagram) -> Vec<Control> {
        let mut messages = Vec::new();
        let mut offer = |level, option, kind, parts: &[&[u8]]| {
            if self.common.settings.is_on((level, option)) {
                messages.push(Control::Plain((level, kind), parts.concat()));
            }
        };
        let interface = if datagram.destination.is_loopback() { LOOPBACK } else { ETHERNET }.to_ne_bytes();
        let [hops, class] = [datagram.hop_limit, datagram.traffic_class].map(|it| i32::from(it).to_ne_bytes());
        offer(SOL_IPV6, IPV6_RECVPKTINFO, IPV6_PKTINFO, &[&address::as_v6(datagram.destination).octets(), &interface]);
        if let IpAddr::V4(destination) = datagram.destination {
            offer(SOL_IP, IP_PKTINFO, IP_PKTINFO, &[&interface, &destination.octets(), &destination.octets()]);
            offer(SOL_IP, IP_RECVTTL, IP_TTL, &[&hops]);
            offer(SOL_IP, IP_RECVTOS, IP_TOS, &[&[datagram.traffic_class]]);
        } else {
            offer(SOL_IPV6, IPV6_RECVHOPLIMIT, IPV6_HOPLIMIT, &[&hops]);
            offer(SOL_IPV6, IPV6_RECVTCLASS, IPV6_TCLASS, &[&class]);
        }
        messages
    }
}
