//! `TCP_USER_TIMEOUT` and keep-alive, where the network server stands in for the real peer.
//!
//! The server acknowledges a guest's data before the real peer has, so the guest never sees a peer fall silent. It tells
//! the server its limits, which the host's socket then keeps, and the server tells it when one has been passed.
//!
//! Both send a notice, which names the connection. With a [router](crate::router) it is a message of its own.
//! With a [proxy](crate::Interface::proxy) behind a tap it is a UDP datagram.

use alloc::vec::Vec;
use core::net::SocketAddr;

use smoltcp::wire::IpProtocol;

use super::connection::{Connection, Context};
use crate::link::{IpHeader, Link};
use crate::stack::{Ends, Stack};
use crate::{Error, MILLISECOND, Message, SECOND, Time, address_in, octets, udp};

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

    pub fn encode(&self) -> Vec<u8> {
        let ends = [self.ends.local, self.ends.remote].into_iter();
        let ends = ends.flat_map(|end| octets(end.ip()).into_iter().chain(end.port().to_be_bytes()));
        let keep_alive = self.keep_alive.into_iter().flatten().flat_map(u16::to_be_bytes);
        ends.chain(self.user_timeout.to_be_bytes()).chain(keep_alive).collect()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let end = |&[ref ip @ .., a, b]: &[u8; 18]| Some(SocketAddr::new(address_in(ip)?, u16::from_be_bytes([a, b])));
        let (remote, rest) = bytes.split_first_chunk()?;
        let (local, rest) = rest.split_first_chunk()?;
        let (user_timeout, rest) = rest.split_first_chunk()?;
        let keep_alive = match rest.as_chunks() {
            ([], []) => None,
            (&[idle, interval, count], []) => Some([idle, interval, count].map(u16::from_be_bytes)),
            _ => return None,
        };
        let ends = Ends { local: end(local)?, remote: end(remote)? };
        Some(Self { ends, user_timeout: u32::from_be_bytes(*user_timeout), keep_alive })
    }

    fn send(self, link: &mut Link) {
        match link.interface.proxy {
            Some(proxy) => {
                let ip_header = IpHeader::new(self.ends.local.ip(), (*proxy.ip()).into(), IpProtocol::Udp);
                udp::send(link, &ip_header, [proxy.port(); 2], &self.encode());
            }
            None => link.tell(&Message::Notice(self)),
        }
    }
}

impl Connection {
    /// Whether the peer has the proxy's address.
    pub(super) fn may_be_proxied(&self, link: &Link) -> bool {
        link.interface.proxy.is_some_and(|proxy| self.ends.remote.ip() == *proxy.ip())
    }

    #[cold]
    pub(super) fn announce_limits(&mut self, Context { link, options, .. }: &mut Context) {
        let is_proxied = self.may_be_proxied(link);
        if self.is_connected() && !self.looped && (is_proxied || link.interface.has_router) {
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
    pub(crate) fn receive_notice(&mut self, notice: &Notice) {
        if let Some(id) = self.tcp.live(&notice.ends).filter(|_| notice.user_timeout == EXPIRED) {
            self.drive(id, |connection, context| connection.fail(context, Some(Error::TimedOut)));
        }
    }
}
