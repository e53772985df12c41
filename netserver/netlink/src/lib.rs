//! A netlink socket for the requests of `netlink-bindings`, which encodes and decodes them.
//!
//! That project's own socket hides its descriptor, and a guest's nftables table lasts as long as ours does.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use netlink_bindings::builtin::Nlmsghdr;
use netlink_bindings::traits::{NetlinkChained, NetlinkRequest, Protocol};
use rustix::buffer::spare_capacity;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink, recv, send, socket_with};

/// No part of a dump is longer.
const LONGEST_REPLY: usize = 32 << 10;
/// `NLM_F_REQUEST` and `NLM_F_ACK`.
const ACKNOWLEDGED_REQUEST: u16 = 1 | 4;

#[derive(Debug)]
pub struct Netlink(OwnedFd);

impl Netlink {
    pub fn routing() -> io::Result<Self> {
        Self::open(None)
    }

    pub fn netfilter() -> io::Result<Self> {
        Self::open(Some(netlink::NETFILTER))
    }

    fn open(protocol: Option<rustix::net::Protocol>) -> io::Result<Self> {
        Ok(Self(socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?))
    }

    pub fn change(&self, request: &impl NetlinkRequest) -> io::Result<()> {
        self.change_as(kind_of(request), request)
    }

    /// For a kind of message that the bindings lack, and whose fields are those of `request`.
    pub fn change_as(&self, kind: u16, request: &impl NetlinkRequest) -> io::Result<()> {
        self.send(kind, request.flags(), request.payload())?;
        self.receive(RecvFlags::empty(), &mut |_| {})
    }

    /// Returns what `read` makes of each reply.
    pub fn ask<R: NetlinkRequest, T>(
        &self,
        request: &R,
        mut read: impl FnMut(R::ReplyType<'_>) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        let mut found = Vec::new();
        self.send(kind_of(request), request.flags(), request.payload())?;
        self.receive(RecvFlags::empty(), &mut |body| found.extend(read(R::decode_reply(body))))?;
        Ok(found)
    }

    /// Sends one transaction of nftables.
    pub fn commit(&self, batch: &impl NetlinkChained) -> io::Result<()> {
        send(self, batch.payload(), SendFlags::empty())?;
        // The kernel has answered by now. Only from Linux 6.10 on does it answer the first and the last message too.
        loop {
            match self.receive(RecvFlags::DONTWAIT, &mut |_| {}) {
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return Ok(()),
                outcome => outcome?,
            }
        }
    }

    fn send(&self, kind: u16, flags: u16, payload: &[u8]) -> io::Result<()> {
        let len = (Nlmsghdr::len() + payload.len()).try_into().map_err(io::Error::other)?;
        let header = Nlmsghdr { len, r#type: kind, flags: flags | ACKNOWLEDGED_REQUEST, seq: 0, pid: 0 };
        Ok(send(self, &[header.as_slice(), payload].concat(), SendFlags::empty()).map(drop)?)
    }

    /// Reads up to the first error, acknowledgement or end of a dump.
    fn receive(&self, flags: RecvFlags, take: &mut dyn FnMut(&[u8])) -> io::Result<()> {
        let mut buffer = Vec::with_capacity(LONGEST_REPLY);
        loop {
            buffer.clear();
            recv(self, spare_capacity(&mut buffer), flags)?;
            let mut rest = &buffer[..];
            while let Some(header) = rest.get(..Nlmsghdr::len()).and_then(Nlmsghdr::new_from_slice) {
                let length = header.len as usize;
                let body = rest.get(Nlmsghdr::len()..length).ok_or(io::ErrorKind::InvalidData)?;
                if matches!(header.r#type.into(), libc::NLMSG_ERROR | libc::NLMSG_DONE) {
                    return match body.first_chunk().copied().map_or(0, i32::from_ne_bytes) {
                        0 => Ok(()),
                        negated => Err(io::Error::from_raw_os_error(-negated)),
                    };
                }
                take(body);
                rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}

fn kind_of(request: &impl NetlinkRequest) -> u16 {
    match request.protocol() {
        Protocol::Raw { request_type, .. } => request_type,
        Protocol::Generic(_) => unreachable!("no generic family is compiled in"),
    }
}

impl AsFd for Netlink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl From<Netlink> for OwnedFd {
    fn from(netlink: Netlink) -> Self {
        netlink.0
    }
}
