//! The multicast groups that a datagram socket is in.

use core::net::IpAddr;

use crate::sockets::Role;
use crate::stack::{SocketId, Stack};
use crate::{Error, Result, Via};

/// For one socket.
const MOST_MEMBERSHIPS: usize = 256;

impl Stack {
    /// With no interface named, it is the device.
    pub fn join(&mut self, id: SocketId, via: Option<Via>, group: IpAddr) -> Result<()> {
        let Role::Datagrams(datagrams) = &mut self.sockets[id.0].role else { return Err(Error::WrongProtocol) };
        let via = via.unwrap_or(Via::Ethernet);
        match &mut datagrams.groups {
            _ if !group.is_multicast() => Err(Error::Invalid),
            _ if via == Via::Ethernet && !self.link.is_attached() => Err(Error::NoDevice),
            groups if groups.contains(&(via, group)) => Err(Error::AddressInUse),
            groups if groups.len() >= MOST_MEMBERSHIPS => Err(Error::NoBuffers),
            groups => self.link.join(via, group).map(|()| groups.push((via, group))),
        }
    }

    /// With no interface named, any will do.
    pub fn leave(&mut self, id: SocketId, via: Option<Via>, group: IpAddr) -> Result<()> {
        let Role::Datagrams(datagrams) = &mut self.sockets[id.0].role else { return Err(Error::WrongProtocol) };
        let index = datagrams.groups.iter().position(|&(on, it)| it == group && via.is_none_or(|via| via == on));
        let (via, _) = datagrams.groups.remove(index.ok_or(Error::NoSuchAddress)?);
        self.link.leave(via, group);
        Ok(())
    }

    /// Whether a socket on the right port gets what an interface took for a group.
    pub(crate) fn hears(&self, id: SocketId, via: Via, group: IpAddr) -> bool {
        let socket = &self.sockets[id.0];
        !group.is_multicast()
            || socket.options.multicast_all.of(group) && self.link.is_member(via, group)
            || matches!(&socket.role, Role::Datagrams(datagrams) if datagrams.groups.contains(&(via, group)))
    }
}
