//! What a datagram socket hears of datagrams that didn't arrive: its pending error, and `IP_RECVERR`'s queue.

use alloc::vec::Vec;
use core::net::SocketAddr;

use smoltcp::wire::IpProtocol;

use crate::events::{ALL, ERR};
use crate::icmp::{self, Problem};
use crate::link::IpHeader;
use crate::sockets::Protocol;
use crate::stack::{Ends, SocketId, Stack};
use crate::{Error, MtuDiscovery, Report, raw};

#[derive(Clone, Debug)]
pub struct Failure {
    pub error: Error,
    pub destination: SocketAddr,
    /// `None` if the datagram never left.
    pub report: Option<Report>,
    /// The path's MTU if the datagram was too long, or else 0.
    pub mtu: usize,
    /// The start of the datagram.
    pub bytes: Vec<u8>,
}

impl Stack {
    /// Takes the news that a packet of ours didn't arrive. `packet` is its start, and `payload` what of that follows `ours`.
    pub(crate) fn take_icmp_error(
        &mut self,
        report: Report,
        ours: &IpHeader,
        packet: &[u8],
        payload: &[u8],
    ) -> Option<()> {
        let (&[a, b, c, d, sequence @ ..], data) = payload.split_first_chunk::<8>()?;
        let (IpHeader { source, destination, protocol, .. }, (problem, _)) = (*ours, report.problem()?);
        let (host, local) = (SocketAddr::new(destination, 0), SocketAddr::new(source, u16::from_be_bytes([a, b])));
        let ends = Ends { local, remote: SocketAddr::new(destination, u16::from_be_bytes([c, d])) };
        for id in self.raw_sockets_for(protocol.into(), source, destination) {
            let quote = if self.datagrams(id).ok()?.options.header_included { packet } else { payload };
            self.report_to(id, report, host, quote);
        }
        match protocol {
            IpProtocol::Tcp => self.take_tcp_error(&ends, u32::from_be_bytes(sequence), problem),
            IpProtocol::Udp => self.report_to(self.best_candidate(Protocol::Udp, &ends)?, report, ends.remote, data)?,
            _ if protocol == icmp::protocol(source) && raw::is_echo_request(source, payload) => {
                let id = self.ping_socket(u16::from_be_bytes([sequence[0], sequence[1]]), source, destination)?;
                self.report_to(id, report, host, payload);
            }
            _ => {}
        }
        Some(())
    }

    /// As on Linux, a socket that hasn't asked for errors hears only of the lasting ones, and only if it is connected.
    fn report_to(&mut self, id: SocketId, report: Report, destination: SocketAddr, quote: &[u8]) -> Option<()> {
        let (remote, (problem, is_lasting)) = (destination.ip(), report.problem()?);
        let (error, mtu) = match problem {
            Problem::Failed(error) => (error, 0),
            Problem::TooBig(mtu) => {
                self.link.lower_path_mtu(remote, mtu);
                if self.options(id).mtu_discovery.of(remote) == MtuDiscovery::Dont {
                    return None;
                }
                (Error::TooLong, mtu)
            }
        };
        if self.options(id).receive_errors.of(remote) || is_lasting && self.datagrams(id).ok()?.peer.is_some() {
            self.queue_failure(id, Failure { error, destination, report: Some(report), mtu, bytes: quote.into() });
            self.sockets[id.0].error = Some(error);
            self.events.push_back((id, ALL));
        }
        Some(())
    }

    /// Does nothing unless the socket has asked for errors and has room.
    pub(crate) fn queue_failure(&mut self, id: SocketId, failure: Failure) {
        if self.options(id).receive_errors.of(failure.destination.ip())
            && let Some(datagrams) = self.charge(id, &failure.bytes)
        {
            datagrams.failures.push_back(failure);
            self.events.push_back((id, ERR));
        }
    }

    /// The socket's pending error becomes that of the next in the queue.
    pub fn take_failure(&mut self, id: SocketId) -> Option<Failure> {
        let failures = &mut self.datagrams(id).ok()?.failures;
        let failure = failures.pop_front()?;
        let next = failures.front().filter(|next| next.report.is_some()).map(|next| next.error);
        if next.is_some() || failure.report.is_some() {
            self.sockets[id.0].error = next;
        }
        self.refund(id, &failure.bytes);
        Some(failure)
    }

    /// Empties the queue, and leaves the pending error.
    pub fn forget_failures(&mut self, id: SocketId) {
        let pending = self.sockets[id.0].error;
        while self.take_failure(id).is_some() {}
        self.sockets[id.0].error = pending;
    }
}
