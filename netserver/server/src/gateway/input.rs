//! Sorts what a guest sends. Every byte of it is hostile.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use libos_net::{
    Bundle, Ends, Marks, Message, Packet, RESOLVER, Time, echo_types, is_about_another, is_error, segment,
};
use net_job::Way;
use smoltcp::wire::{DHCP_CLIENT_PORT, DHCP_SERVER_PORT, IpProtocol, UdpPacket};

use super::Gateway;
use crate::outbox::GATEWAY;
use crate::reach::Refusal;
use crate::switch::Switch;
use crate::{claims, datagrams, dhcp, dns, peer, tcp, uplink};

pub struct Arrival<'a> {
    /// Which of the pod's guests sent it.
    pub guest: usize,
    pub switch: &'a mut Switch,
    /// Holds any datagram.
    pub spare: &'a mut [u8],
    pub now: Time,
}

impl Gateway {
    pub(super) fn take_datagram(&mut self, datagram: &[u8], mut arrival: Arrival) {
        if !self.pod.segment.offloads {
            self.take_frame(datagram, Marks::default(), &mut arrival);
            return;
        }
        for message in Bundle::messages(datagram).filter_map(Message::decode) {
            arrival.switch.effort += 1;
            let Self { records, listeners, datagrams, claims, .. } = self;
            let cx = &mut claims::Context { records, listeners, datagrams };
            match (message, &mut self.pod.guests[arrival.guest]) {
                (Message::Frame(frame), _) if matches!(self.job.way, Way::Tap(_)) => {
                    uplink::take_frame(self.uplink.as_ref(), frame, arrival.guest, &mut self.pod, arrival.spare);
                }
                (Message::Claim(claim), Some(guest)) if self.pod.namespace.is_some() => {
                    let errno = claims.claim(claim, cx).err().map_or(0, |errno| errno.raw_os_error());
                    guest.router.tell(&Message::Answer(claim, errno.try_into().unwrap_or(u8::MAX)));
                }
                (Message::Release(binding), _) => claims.release(&binding, cx),
                (Message::Frame(frame), _) => _ = self.take_frame(frame, Marks::of(frame), &mut arrival),
                (Message::Notice(notice), _) => self.streams.set_user_timeout(&notice.ends, notice.user_timeout),
                (Message::Farewell, Some(guest)) => {
                    guest.has_farewell = true;
                    if !std::mem::replace(&mut guest.is_ending, true) {
                        self.streams.take_over(arrival.guest);
                    }
                }
                _ => {}
            }
        }
    }

    fn take_frame(&mut self, frame: &[u8], marks: Marks, arrival: &mut Arrival) -> Option<()> {
        let packet = self.pod.guests[arrival.guest].as_mut()?.router.unpack(frame, arrival.now)?;
        let (source, to, segment) = (packet.ip_header.source, packet.ip_header.destination, self.pod.segment);
        if self.pod.namespace.is_some() {
            let is_for_one = !(to.is_multicast() || to.is_unspecified() || to == Ipv4Addr::BROADCAST);
            return is_for_one.then(|| self.pass_out(&packet, arrival))?;
        }
        let is_for_resolver = marks.is_looped && packet.ends().is_some_and(|ends| ends.local == RESOLVER.into());
        if marks.offered_to.is_none() {
            self.pod.note_sender(arrival.guest, packet.ends().map(|ends| ends.remote.port()));
        }
        if is_for_resolver && (source.is_loopback() || source == segment.guest) {
            return self.pass_out(&packet, arrival);
        }
        if marks != Marks::default() {
            self.pass_in_pod(&packet, marks, arrival.guest);
            return Some(());
        }
        if packet.ip_header.protocol == IpProtocol::Udp
            && packet.ends()?.local.port() == DHCP_SERVER_PORT
            && [Ipv4Addr::BROADCAST, segment.gateway].iter().any(|it| to == *it)
        {
            let (reply, to) = dhcp::answer(&segment, UdpPacket::new_checked(&*packet.payload).ok()?.payload())?;
            let ends =
                Ends { local: (segment.gateway, DHCP_SERVER_PORT).into(), remote: (to, DHCP_CLIENT_PORT).into() };
            self.pod.router(arrival.guest, &ends)?.send_datagram(&ends, &reply);
            return Some(());
        }
        let everybody = Ipv4Addr::from(segment.guest.to_bits() | u32::MAX.unbounded_shr(segment.prefix.into()));
        let is_for_all = to.is_multicast() || to == everybody || to == Ipv4Addr::BROADCAST;
        match arrival.switch.directory.area_of(to) {
            _ if !segment.is(segment.guest, source) || to.is_loopback() || to.is_unspecified() => None,
            _ if is_about_another(&packet) => None,
            _ if is_for_all && (!self.has_owner() || packet.ip_header.protocol == IpProtocol::Tcp) => None,
            _ if is_for_all => arrival.switch.flood(&packet, self.area),
            Some(area) if !segment.is(segment.gateway, to) => {
                let is_delivered =
                    self.has_owner() && area.and_then(|to| arrival.switch.forward(&packet, self.area, to)).is_some();
                if is_delivered { Some(()) } else { self.refuse(&packet, Refusal::HostUnreachable, arrival.guest) }
            }
            _ => self.pass_out(&packet, arrival),
        }
    }

    /// Takes a packet from the loopback, or one that was offered to the guest in vain. It stays among the pod's guests,
    /// who trust each other's addresses as the programs of one host do.
    fn pass_in_pod(&mut self, packet: &Packet, marks: Marks, guest: usize) {
        marks.after(guest).into_iter().any(|marks| self.pod.deliver(packet, marks, GATEWAY, is_error(packet)));
    }

    /// For a packet that no host gets.
    fn refuse(&mut self, packet: &Packet, refusal: Refusal, guest: usize) -> Option<()> {
        let end = |address| SocketAddr::new(address, 0);
        let ends = packet
            .ends()
            .unwrap_or(Ends { local: end(packet.ip_header.destination), remote: end(packet.ip_header.source) });
        let report = refusal.report(&self.pod.segment, &ends);
        let router = self.pod.router(guest, &ends).filter(|_| !is_error(packet))?;
        match segment::parse(packet)
            .filter(|it| packet.ip_header.protocol == IpProtocol::Tcp && it.ack_number.is_some())
        {
            // As Linux would have when that guest was killed.
            Some(segment) => router.reset(&ends, &segment),
            None => router.report(report, &packet.ip_header, &packet.payload),
        }
        Some(())
    }

    /// Takes a packet for the gateway itself, or for a host beyond it.
    fn pass_out(
        &mut self,
        packet: &Packet,
        &mut Arrival { guest, ref switch, ref mut spare, now }: &mut Arrival,
    ) -> Option<()> {
        if !self.has_owner() {
            return self.refuse(packet, Refusal::NetworkUnreachable, guest);
        }
        let Self { pod, reach, records, pool, streams, datagrams, resolver, claims, .. } = self;
        let is_question = reach.reads_questions() && packet.ends().is_some_and(|ends| reach.is_resolver(ends.local));
        let (source, to) = (packet.ip_header.source, packet.ip_header.destination);
        match packet.ip_header.protocol {
            IpProtocol::Tcp => {
                let (ends, segment, cx) =
                    (packet.ends()?, segment::parse(packet)?, &mut tcp::Context { pod, pool, now });
                if streams.input(&ends, &segment, segment::urgent_pointer(packet), guest, cx) {
                    let dial = || match is_question {
                        true => resolver.open_session(),
                        false => Ok(peer::call(reach.decide(ends.local, IpProtocol::Tcp, now)?)?),
                    };
                    streams.call((ends, &segment, guest), dial, records, cx);
                }
            }
            IpProtocol::Udp => {
                let ends = packet.ends().filter(|ends| ends.local.port() != 0)?;
                let payload = UdpPacket::new_checked(&*packet.payload).ok()?.payload();
                if is_question {
                    let directory = &switch.directory;
                    resolver.take_datagram(
                        ends,
                        guest,
                        payload,
                        &mut dns::Context { pod, reach, directory, buffer: spare, now },
                    );
                } else if let Some(place) = claims.sender(ends.remote) {
                    datagrams.send_from(place, ends, payload);
                } else {
                    datagrams.send(ends, guest, payload, &mut datagrams::Context { pod, reach, records, now });
                }
            }
            protocol if protocol == if to.is_ipv4() { IpProtocol::Icmp } else { IpProtocol::Icmpv6 } => {
                let &[_, _, _, _, a, b, _, _] =
                    packet.payload.first_chunk().filter(|it| it[..2] == [echo_types(to)[0], 0])?;
                let end = |address: IpAddr, port| SocketAddr::new(address, port);
                let ends = Ends { local: end(to, 0), remote: end(source, u16::from_be_bytes([a, b])) };
                if pod.segment.is(pod.segment.gateway, to) {
                    pod.router(guest, &ends)?.send_echo_reply(&ends, &packet.payload[6..]);
                } else {
                    datagrams.send(ends, guest, &packet.payload, &mut datagrams::Context { pod, reach, records, now });
                }
            }
            _ => {}
        }
        Some(())
    }
}
