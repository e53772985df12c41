//! The ports that a guest's programs have bound, which the server takes in the network namespace that the guest shares.

use std::collections::HashMap;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::rc::Rc;

use libos_net::{Binding, Claim, Ends};
use nabla_spec::MOST_PORTS;
use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

use crate::datagrams::Datagrams;
use crate::journal::{Entry, Kind, Records};
use crate::listeners::Listeners;

/// The bits of a record's stage.
const UDP: u8 = 1;
const LISTENING: u8 = 2;

pub struct Context<'a> {
    pub records: &'a mut Records,
    pub listeners: &'a mut Listeners,
    pub datagrams: &'a mut Datagrams,
}

#[derive(Default)]
pub struct Claims(HashMap<Binding, (Entry, Rc<OwnedFd>)>);

/// Among the listeners or the published ports, after any of the job's.
fn place(entry: &Entry) -> usize {
    2 * MOST_PORTS + entry.place
}

fn bind(Claim { binding: Binding { is_udp, address }, is_v6_only, is_shared, .. }: Claim) -> Result<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let kind = if is_udp { SocketType::DGRAM } else { SocketType::STREAM };
    let socket = net::socket_with(family, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?;
    // The guest has its own rule for a port's old connections.
    sockopt::set_socket_reuseaddr(&socket, !is_udp || is_shared)?;
    sockopt::set_socket_reuseport(&socket, is_shared)?;
    address.is_ipv6().then(|| sockopt::set_ipv6_v6only(&socket, is_v6_only)).transpose()?;
    net::bind(&socket, &address).map(|()| socket)
}

impl Claims {
    /// Takes a record and its socket, whether they are new or an earlier worker's.
    pub fn add(&mut self, entry: Entry, socket: OwnedFd, cx: &mut Context) -> (Claim, Result<()>) {
        let (binding, stage) =
            (Binding { is_udp: entry.stage.get() & UDP != 0, address: entry.ends().local }, entry.stage.get());
        let claim = Claim { binding, is_listening: stage & LISTENING != 0, is_v6_only: false, is_shared: false };
        let socket = Rc::new(socket);
        let outcome = match (binding.is_udp, claim.is_listening) {
            (true, _) => cx.datagrams.publish(place(&entry), socket.clone(), binding.address.port()),
            (_, true) => cx.listeners.add(place(&entry), socket.clone(), binding.address.port()),
            _ => Ok(()),
        };
        self.release(&binding, cx);
        self.0.insert(binding, (entry, socket));
        (claim, outcome.inspect_err(|_| self.release(&binding, cx)))
    }

    /// It can be repeated.
    pub fn claim(&mut self, claim: Claim, cx: &mut Context) -> Result<()> {
        let Binding { is_udp, address } = claim.binding;
        if !self.0.contains_key(&claim.binding) {
            let on_ipv4 = Binding { is_udp, address: (Ipv4Addr::UNSPECIFIED, address.port()).into() };
            // The guest has IPv6 even if the host was started without.
            let socket = match bind(claim) {
                Err(Errno::AFNOSUPPORT) if !address.ip().is_unspecified() => return Err(Errno::ADDRNOTAVAIL),
                Err(Errno::AFNOSUPPORT) if claim.is_v6_only => return Ok(()),
                Err(Errno::AFNOSUPPORT) => bind(Claim { binding: on_ipv4, ..claim }),
                socket => socket,
            }?;
            let entry = cx.records.take(Ends { local: address, remote: address }, 0).ok_or(Errno::NOBUFS)?;
            entry.sockets[0].set(socket.as_raw_fd());
            entry.stage.set(if is_udp { UDP } else { 0 });
            entry.publish(Kind::Claim);
            self.add(entry, socket, cx).1?;
        }
        let (entry, socket) = &self.0[&claim.binding];
        if claim.is_listening && entry.stage.get() == 0 {
            cx.listeners.add(place(entry), socket.clone(), address.port())?;
            net::listen(socket, libc::SOMAXCONN).inspect_err(|_| cx.listeners.remove(place(entry)))?;
            entry.stage.set(LISTENING);
        }
        Ok(())
    }

    pub fn release(&mut self, binding: &Binding, cx: &mut Context) {
        if let Some((entry, _socket)) = self.0.remove(binding) {
            cx.listeners.remove(place(&entry));
            cx.datagrams.withdraw(place(&entry));
            cx.records.release(entry);
        }
    }

    pub fn release_all(&mut self, cx: &mut Context) {
        self.0.keys().copied().collect::<Vec<_>>().iter().for_each(|binding| self.release(binding, cx));
    }

    /// The place of the UDP socket that has this address.
    pub fn sender(&self, from: SocketAddr) -> Option<usize> {
        let any_ipv4 = from.is_ipv4().then_some(Ipv4Addr::UNSPECIFIED.into());
        let mut addresses = [from.ip()].into_iter().chain(any_ipv4).chain([Ipv6Addr::UNSPECIFIED.into()]);
        let find = |ip| self.0.get(&Binding { is_udp: true, address: SocketAddr::new(ip, from.port()) });
        addresses.find_map(find).map(|(entry, _)| place(entry))
    }
}
