//! `TCP_USER_TIMEOUT` and keep-alive, where the network server stands in for the real peer.
//!
//! The server acknowledges a guest's data before the real peer has, so the guest never sees a peer fall silent. It tells
//! the server its limits, which the host's socket then keeps, and the server tells it when one has been passed.
//!
//! Both send a notice, which names the connection. With a [router](crate::router) it is a frame of its own, too short
//! for a tap to take or to deliver. With a [proxy](crate::Interface::proxy) behind a tap it is a UDP datagram.

use alloc::vec::Vec;
use core::net::{Ipv4Addr, SocketAddr};

use smoltcp::wire::IpProtocol;

use super::connection::{Connection, Context};
use crate::link::{IpHeader, Link};
use crate::stack::{Ends, SocketId, Stack};
use crate::{Error, MILLISECOND, SECOND, Time, udp};

/// In the server's notice, in place of the limit. A guest's is at most `i32::MAX`.
const EXPIRED: u32 = u32::MAX;
/// A notice can be lost as any frame, so a write repeats it when it is this old.
const REPEAT_AFTER: Time = SECOND;

/// It is written as the sender's address and port, the receiver's, and then the other fields. All are big-endian.
pub struct Notice {
    /// As whoever holds the notice has them.
    pub ends: Ends,
    /// In milliseconds, or 0 for none.
    pub user_timeout: u32,
    /// The seconds before the first probe, those between probes, and their number. A router sees the probes instead.
    pub keep_alive: Option<[u16; 3]>,
}

impl Notice {
    /// The reset that follows it stands for a time-out.
    pub fn expired(ends: Ends) -> Self {
        Self { ends, user_timeout: EXPIRED, keep_alive: None }
    }

    /// `None` for IPv6, which the server doesn't speak with a guest.
    pub fn encode(&self) -> Option<Vec<u8>> {
        let Ends { local: SocketAddr::V4(local), remote: SocketAddr::V4(remote) } = self.ends else { return None };
        let [local, remote] = [local, remote].map(|it| u128::from(it.ip().to_bits()) << 16 | u128::from(it.port()));
        let head = (local << 80 | remote << 32 | u128::from(self.user_timeout)).to_be_bytes();
        Some(head.into_iter().chain(self.keep_alive.into_iter().flatten().flat_map(u16::to_be_bytes)).collect())
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let end = |[ip @ .., a, b]: [u8; 6]| SocketAddr::from((Ipv4Addr::from(ip), u16::from_be_bytes([a, b])));
        let (&[a, b, c, d, e, f, local @ .., w, x, y, z], rest) = bytes.split_first_chunk::<16>()?;
        let keep_alive = match rest.as_chunks() {
            ([], []) => None,
            (&[idle, interval, count], []) => Some([idle, interval, count].map(u16::from_be_bytes)),
            _ => return None,
        };
        let ends = Ends { local: end(local), remote: end([a, b, c, d, e, f]) };
        Some(Self { ends, user_timeout: u32::from_be_bytes([w, x, y, z]), keep_alive })
    }

    fn send(&self, link: &mut Link) {
        let Some(bytes) = self.encode() else { return };
        match link.interface.proxy {
            Some(proxy) => {
                let ip_header = IpHeader::new(self.ends.local.ip(), (*proxy.ip()).into(), IpProtocol::Udp);
                udp::send(link, &ip_header, [proxy.port(); 2], &bytes);
            }
            None => link.transmit_as_is(&bytes),
        }
    }
}

impl Connection {
    /// Whether the peer has the proxy's address.
    pub(super) fn may_be_proxied(&self, link: &Link) -> bool {
        link.interface.proxy.is_some_and(|proxy| self.ends.remote.ip() == *proxy.ip())
    }

    /// Only a tap or a router has offloads. Whatever else carries the frames might pass a notice on.
    #[cold]
    pub(super) fn announce_limits(&mut self, Context { link, options, .. }: &mut Context) {
        let is_proxied = self.may_be_proxied(link);
        let may_be_relayed = link.interface.offloads && link.interface.proxy.is_none() && !link.is_router;
        if self.is_connected() && !self.looped && (is_proxied || may_be_relayed) {
            self.next_notice = link.now + REPEAT_AFTER;
            let milliseconds = options.user_timeout.map_or(0, |limit| limit.div_ceil(MILLISECOND));
            let times = [options.keep_idle / SECOND, options.keep_interval / SECOND, options.keep_count.into()];
            let keep_alive = (is_proxied && options.keep_alive).then(|| times.map(|it| it.try_into().unwrap_or(0)));
            let user_timeout = i32::try_from(milliseconds).map_or(0, i32::cast_unsigned);
            Notice { ends: self.ends, user_timeout, keep_alive }.send(link);
        }
    }
}

impl Stack {
    /// If `frame` is a notice: its connection, and the limit in milliseconds, which is 0 for none.
    pub fn user_timeout_in(&self, frame: &[u8]) -> Option<(SocketId, u32)> {
        let notice = Notice::decode(frame)?;
        Some((self.tcp.live(&notice.ends)?, notice.user_timeout))
    }

    /// For a router, whose guest has sent a notice.
    pub fn report_timeout(&mut self, id: SocketId) {
        self.drive(id, |connection, context| Notice::expired(connection.ends).send(context.link));
    }

    /// Takes any frame that holds no packet, and any datagram from the proxy.
    pub(crate) fn receive_notice(&mut self, bytes: &[u8]) {
        if let Some((id, EXPIRED)) = self.user_timeout_in(bytes).filter(|_| self.link.interface.offloads) {
            self.drive(id, |connection, context| connection.fail(context, Some(Error::TimedOut)));
        }
    }
}
