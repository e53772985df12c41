//! What a datagram socket hears of datagrams that didn't arrive: its pending error, and `IP_RECVERR`'s queue.

use alloc::vec::Vec;
use core::net::{IpAddr, SocketAddr};

use crate::events::{ALL, ERR};
use crate::link::{IcmpError, Problem};
use crate::sockets::Protocol;
use crate::stack::{Ends, SocketId, Stack};
use crate::{Error, MtuDiscovery};

/// An ICMP error's sender, type and code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Report {
    pub from: IpAddr,
    pub kind: u8,
    pub code: u8,
}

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
    /// As on Linux, a socket that hasn't asked for errors hears only of the lasting ones, and only if it is connected.
    pub(crate) fn take_udp_error(&mut self, ends: &Ends, icmp_error: IcmpError) {
        let Some(id) = self.best_candidate(Protocol::Udp, ends) else { return };
        let remote = ends.remote.ip();
        let (error, mtu) = match icmp_error.problem {
            Problem::Failed(error) => (error, 0),
            Problem::TooBig(mtu) => {
                self.link.lower_path_mtu(remote, mtu);
                if self.options(id).mtu_discovery.of(remote) == MtuDiscovery::Dont {
                    return;
                }
                (Error::TooLong, mtu)
            }
        };
        let is_lasting = matches!(error, Error::Refused | Error::TooLong);
        if self.options(id).receive_errors.of(remote) || is_lasting && self.peer_address(id).is_ok() {
            let (destination, report) = (ends.remote, Some(icmp_error.report));
            self.queue_failure(id, Failure { error, destination, report, mtu, bytes: icmp_error.rest });
            self.sockets[id.0].error = Some(error);
            self.events.push_back((id, ALL));
        }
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
