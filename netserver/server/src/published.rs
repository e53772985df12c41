//! A published UDP port. It answers from the address that it was asked on, which a host with several wouldn't choose.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::rc::Rc;

use libos_net::{Ends, address_in, octets};
use rustix::io::{Errno, Result};
use rustix::net::addr::{SocketAddrArg, SocketAddrStorage};
use rustix::net::sockopt::socket_domain;
use rustix::net::{AddressFamily, SocketAddrAny};

pub struct Published {
    pub socket: Rc<OwnedFd>,
    pub guest_port: u16,
    is_ipv4: bool,
}

#[derive(Clone, Copy)]
pub struct Client {
    pub address: SocketAddr,
    /// The kernel's `PKTINFO` message, which has the same form for sending.
    asked_on: ([u64; 8], usize),
}

fn header(name: (*mut libc::c_void, u32), data: &mut libc::iovec, control: &mut ([u64; 8], usize)) -> libc::msghdr {
    libc::msghdr {
        msg_name: name.0,
        msg_namelen: name.1,
        msg_iov: data,
        msg_iovlen: 1,
        msg_control: control.0.as_mut_ptr().cast(),
        msg_controllen: control.1,
        msg_flags: 0,
    }
}

impl Published {
    pub fn new(socket: Rc<OwnedFd>, guest_port: u16) -> Result<Self> {
        let is_ipv4 = socket_domain(&socket)? == AddressFamily::INET;
        let (level, name) =
            if is_ipv4 { (libc::IPPROTO_IP, libc::IP_PKTINFO) } else { (libc::IPPROTO_IPV6, libc::IPV6_RECVPKTINFO) };
        // SAFETY: it reads one int.
        match unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, [1_i32].as_ptr().cast(), 4) } {
            0 => Ok(Self { socket, guest_port, is_ipv4 }),
            _ => Err(Errno::NOBUFS),
        }
    }

    pub fn receive(&self, buffer: &mut [u8]) -> Option<(usize, Client)> {
        let (mut name, mut asked_on) = (SocketAddrStorage::zeroed(), ([0; 8], 64));
        let mut data = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
        let mut message = header(((&raw mut name).cast(), 128), &mut data, &mut asked_on);
        // SAFETY: it writes within the three buffers, and leaves a whole address in `name` if it succeeds.
        let (length, address) = unsafe {
            let length = usize::try_from(libc::recvmsg(self.socket.as_raw_fd(), &raw mut message, 0)).ok()?;
            (length, SocketAddrAny::read(&raw const name, message.msg_namelen))
        };
        asked_on.1 = message.msg_controllen;
        Some((length, Client { address: address.try_into().ok()?, asked_on }))
    }

    /// The client's address and the one that it asked on, as a guest that has the host's addresses sees them.
    pub fn ends(&self, Client { address, asked_on: (words, _) }: Client) -> Ends {
        let own = match [words[2], words[3]].map(u64::to_ne_bytes) {
            [[_, _, _, _, spec_dst @ ..], _] if self.is_ipv4 => Some(spec_dst.into()),
            halves => address_in(halves.as_flattened()),
        };
        let remote = (own.unwrap_or(Ipv4Addr::UNSPECIFIED.into()), self.guest_port).into();
        Ends { local: (address.ip().to_canonical(), address.port()).into(), remote }
    }

    /// The reverse of [`ends`](Self::ends).
    pub fn client(&self, Ends { local, remote }: Ends) -> Client {
        // After a `cmsghdr`, an `in_pktinfo` or an `in6_pktinfo`.
        let header = |length, level: i32, kind: i32| {
            [length, u64::from(kind.cast_unsigned()) << 32 | u64::from(level.cast_unsigned())]
        };
        let (own, mut words) = (octets(remote.ip()), [0; 8]);
        let [high, low] = [0, 8].map(|start| u64::from_ne_bytes(std::array::from_fn(|at| own[start + at])));
        if self.is_ipv4 {
            words[..2].copy_from_slice(&header(28, libc::IPPROTO_IP, libc::IP_PKTINFO));
            words[2] = low >> 32 << 32;
            return Client { address: local, asked_on: (words, 32) };
        }
        words[..4].copy_from_slice([header(36, libc::IPPROTO_IPV6, libc::IPV6_PKTINFO), [high, low]].as_flattened());
        Client { address: (IpAddr::from(octets(local.ip())), local.port()).into(), asked_on: (words, 40) }
    }

    /// It may be lost, as any datagram.
    pub fn answer(&self, Client { address, mut asked_on }: Client, payload: &[u8]) {
        let name = address.as_any();
        let mut data = libc::iovec { iov_base: payload.as_ptr().cast_mut().cast(), iov_len: payload.len() };
        let message = header((name.as_ptr().cast_mut().cast(), name.addr_len()), &mut data, &mut asked_on);
        // SAFETY: it only reads the three buffers.
        unsafe { libc::sendmsg(self.socket.as_raw_fd(), &raw const message, 0) };
    }
}
