//! `TCP_USER_TIMEOUT` through a [router](crate::router).
//!
//! The router acknowledges a guest's data before the real peer has, so the guest never sees a peer fall silent. It tells
//! the router its limit, which the host's socket then keeps, and the router tells it when the limit has been passed.
//!
//! Both send a notice: a frame that names the connection, and is too short for a tap to take or to deliver.

use core::net::{Ipv4Addr, SocketAddr};

use super::connection::{Connection, Context};
use crate::stack::{Ends, SocketId, Stack};
use crate::{Error, MILLISECOND, SECOND, Time};

/// The sender's address and port, the receiver's, and the limit in milliseconds or 0 for none. All are big-endian.
type Notice = [u8; 16];

/// In a router's notice, in place of the limit. A guest's is at most `i32::MAX`.
const EXPIRED: u32 = u32::MAX;
/// A notice can be lost as any frame, so a write repeats it when it is this old.
const REPEAT_AFTER: Time = SECOND;

fn encode(ends: &Ends, milliseconds: u32) -> Option<Notice> {
    let (SocketAddr::V4(local), SocketAddr::V4(remote)) = (ends.local, ends.remote) else { return None };
    let [local, remote] = [local, remote].map(|it| u128::from(it.ip().to_bits()) << 16 | u128::from(it.port()));
    Some((local << 80 | remote << 32 | u128::from(milliseconds)).to_be_bytes())
}

/// The ends as the receiver has them.
fn decode(notice: Notice) -> (Ends, u32) {
    let end = |[address @ .., a, b]: [u8; 6]| SocketAddr::from((Ipv4Addr::from(address), u16::from_be_bytes([a, b])));
    let [a, b, c, d, e, f, local @ .., w, x, y, z] = notice;
    (Ends { local: end(local), remote: end([a, b, c, d, e, f]) }, u32::from_be_bytes([w, x, y, z]))
}

impl Connection {
    /// Only a tap or a router has offloads. Whatever else carries the frames might pass a notice on.
    #[cold]
    pub(super) fn announce_user_timeout(&mut self, context: &mut Context) {
        let link = &mut *context.link;
        let milliseconds = context.options.user_timeout.map_or(0, |limit| limit.div_ceil(MILLISECOND));
        if self.is_connected() && !self.looped && link.interface.offloads && !link.is_router {
            self.next_notice = link.now + REPEAT_AFTER;
            encode(&self.ends, i32::try_from(milliseconds).map_or(0, i32::cast_unsigned))
                .inspect(|notice| link.transmit_as_is(notice));
        }
    }
}

impl Stack {
    /// If `frame` is a notice: its connection, and the limit in milliseconds, which is 0 for none.
    pub fn user_timeout_in(&self, frame: &[u8]) -> Option<(SocketId, u32)> {
        let (ends, milliseconds) = decode(frame.try_into().ok()?);
        Some((self.tcp.live(&ends)?, milliseconds))
    }

    /// For a router, whose guest has sent a notice: the reset that follows stands for a time-out.
    pub fn report_timeout(&mut self, id: SocketId) {
        self.drive(id, |it, context| encode(&it.ends, EXPIRED).inspect(|notice| context.link.transmit_as_is(notice)));
    }

    /// Takes any frame that holds no packet.
    pub(crate) fn receive_notice(&mut self, frame: &[u8]) {
        if let Some((id, EXPIRED)) = self.user_timeout_in(frame).filter(|_| self.link.interface.offloads) {
            self.drive(id, |connection, context| connection.fail(context, Some(Error::TimedOut)));
        }
    }
}
