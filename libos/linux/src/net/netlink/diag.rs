//! `sock_diag`, by which `ss` lists TCP, UDP and Unix sockets. For the others it turns to `/proc/net`.

use alloc::vec::Vec;
use core::net::{IpAddr, SocketAddr};

use libos_net::{Protocol, Subnet};
use linux_raw_sys::net::{AF_INET, AF_INET6, AF_UNIX, AF_UNSPEC, SOL_TCP, SOL_UDP};

use super::message::{Body, Reply, Request, octets};
use crate::net::inet::{self, tcp_info};
use crate::net::interfaces::{full_prefix, index_of};
use crate::net::{Context, Listed, as_v6, unix};
use crate::platform::convert::Integer;
use crate::{Errno, Result};

const SOCK_DIAG_BY_FAMILY: u32 = 20;
/// Linux's numbers for TCP's states, which stand for the others' too.
const ESTABLISHED: u8 = 1;
const CLOSED: u8 = 7;
const LISTEN: u8 = 10;

pub fn answer(request: &Request, cx: &Context) -> Result<Reply> {
    let mut bodies = match (request.kind, u32::from(request.split::<1>()?.0[0])) {
        (SOCK_DIAG_BY_FAMILY, AF_INET | AF_INET6) => internet(request, cx)?,
        (SOCK_DIAG_BY_FAMILY, AF_UNIX) => local(request, cx)?,
        (SOCK_DIAG_BY_FAMILY, _) => return Err(Errno::ENOENT),
        _ => return Err(Errno::EOPNOTSUPP),
    };
    if request.is_dump() {
        return Ok(Reply::Dump(SOCK_DIAG_BY_FAMILY, bodies));
    }
    Ok(Reply::One(SOCK_DIAG_BY_FAMILY, bodies.pop().ok_or(Errno::ENOENT)?))
}

fn words<const COUNT: usize>(values: [usize; COUNT]) -> Vec<u8> {
    values.map(|value| value.saturate::<u32>().to_ne_bytes()).concat()
}

/// The ports and addresses of a `struct inet_diag_sockid`.
fn identity(it: &Listed) -> Vec<u8> {
    let ends = [Some(it.socket.local), it.socket.remote];
    let mut bytes = ends.map(|end| end.map_or(0, |end| end.port()).to_be_bytes()).concat();
    for address in ends.map(|end| end.map(|end| if it.is_v6 { as_v6(end.ip()).into() } else { end.ip() })) {
        let end = bytes.len() + 16;
        bytes.extend(address.map(octets).unwrap_or_default());
        bytes.resize(end, 0);
    }
    bytes
}

fn internet(request: &Request, cx: &Context) -> Result<Vec<Vec<u8>>> {
    const BYTECODE: u32 = 1;
    const INFO: u32 = 2;
    const CONGESTION: u32 = 4;
    const V6_ONLY: u32 = 11;
    let ([family, protocol, extensions, _, a, b, c, d, wanted @ ..], attributes) = request.split::<56>()?;
    let protocol = match protocol.into() {
        SOL_TCP => Protocol::Tcp,
        SOL_UDP => Protocol::Udp,
        _ => return Err(Errno::ENOENT),
    };
    // A protocol whose number has more than 8 bits comes in an attribute.
    attributes.allow_only(&[BYTECODE]).or(Err(Errno::ENOENT))?;
    let is_v6 = u32::from(family) == AF_INET6;
    let mut bodies = Vec::new();
    for it in inet::list(cx).into_iter().filter(|it| it.socket.protocol == protocol && it.is_v6 == is_v6) {
        let (socket, identity) = (&it.socket, identity(&it));
        let is_meant = if request.is_dump() {
            u32::from_ne_bytes([a, b, c, d]) >> socket.state & 1 != 0
                && [0..2, 2..4]
                    .into_iter()
                    .all(|port| wanted[port.clone()] == [0; 2] || wanted[port.clone()] == identity[port])
                && passes(attributes.get(BYTECODE).unwrap_or_default(), socket).ok_or(Errno::EINVAL)?
        } else {
            wanted.starts_with(&identity)
        };
        if !is_meant {
            continue;
        }
        let (device, outgoing) =
            (socket.device.map_or(0, index_of), socket.info.listening.map_or(socket.outgoing, |it| it.1));
        let rest = words([0, socket.incoming, outgoing, it.user as usize, it.inode.saturate::<usize>()]);
        let head =
            [&[family, socket.state, 0, 0][..], &identity, &device.to_ne_bytes(), &it.inode.to_ne_bytes(), &rest];
        let wants = |extension: u32| {
            protocol == Protocol::Tcp && socket.info.state != 0 && extensions >> (extension - 1) & 1 != 0
        };
        let body = Body(head.concat())
            .with_any(V6_ONLY, (is_v6 && matches!(socket.state, LISTEN | CLOSED)).then_some([socket.v6_only.into()]))
            .with_any(INFO, wants(INFO).then(|| tcp_info(&socket.info)))
            .with_any(CONGESTION, wants(CONGESTION).then_some(b"cubic\0"));
        bodies.push(body.0);
    }
    Ok(bodies)
}

/// Runs a filter of `struct inet_diag_bc_op`s, which passes a socket by jumping to its very end. `None` if it is wrong.
fn passes(code: &[u8], socket: &libos_net::Listed) -> Option<bool> {
    let (local, remote, mut at) = (Some(socket.local), socket.remote, 0);
    while at < code.len() {
        let (&[operation, if_so, low, high], operand) = code[at..].split_first_chunk()?;
        let compare = |end: Option<SocketAddr>| {
            let &[_, _, low, high] = operand.first_chunk()?;
            Some(end.map_or(0, |end| end.port()).cmp(&u16::from_ne_bytes([low, high])))
        };
        let holds = match operation {
            0 => true,
            1 => false,
            2 => compare(local)?.is_ge(),
            3 => compare(local)?.is_le(),
            4 => compare(remote)?.is_ge(),
            5 => compare(remote)?.is_le(),
            7 => meets(operand, local)?,
            8 => meets(operand, remote)?,
            9 => u32::from_ne_bytes(*operand.first_chunk()?) == socket.device.map_or(0, index_of),
            11 => compare(local)?.is_eq(),
            12 => compare(remote)?.is_eq(),
            _ => return None,
        };
        at += Some(if holds { if_so.into() } else { usize::from(u16::from_ne_bytes([low, high])) })
            .filter(|&step| step >= 4)?;
    }
    Some(at == code.len())
}

/// `condition` is a `struct inet_diag_hostcond`.
fn meets(condition: &[u8], end: Option<SocketAddr>) -> Option<bool> {
    let (&[family, prefix, _, _, port @ ..], address) = condition.split_first_chunk::<8>()?;
    let has_port = [-1, end.map_or(0, |end| end.port()).into()].contains(&i32::from_ne_bytes(port));
    let address: IpAddr = match family.into() {
        AF_UNSPEC => return Some(has_port),
        AF_INET => (*address.first_chunk::<4>()?).into(),
        AF_INET6 => (*address.first_chunk::<16>()?).into(),
        _ => return None,
    };
    let network = (prefix <= full_prefix(address)).then_some(Subnet { address, prefix })?;
    let is_within = |ip: IpAddr| network.contains(ip) || network.contains(as_v6(ip).into());
    Some(has_port && end.map_or(prefix == 0 || address.is_unspecified(), |end| is_within(end.ip())))
}

fn local(request: &Request, cx: &Context) -> Result<Vec<Vec<u8>>> {
    const NAME: u32 = 0;
    const PEER: u32 = 2;
    const QUEUES: u32 = 4;
    const SHUTDOWN: u32 = 6;
    const USER: u32 = 7;
    let (head, _) = request.split::<24>()?;
    let [states, inode, shown] = [1, 2, 3].map(|word| u32::from_ne_bytes(head.as_chunks().0[word]));
    let shows = |attribute: u32| shown >> attribute.min(SHUTDOWN) & 1 != 0;
    let describe = |it: unix::Listed| {
        let state = it.listening.map_or(it.peer.map_or(CLOSED, |_| ESTABLISHED), |_| LISTEN);
        let is_meant = if request.is_dump() { states >> state & 1 != 0 } else { it.inode == inode.into() };
        let start = [AF_UNIX.low_bits::<u8>(), it.kind.low_bits::<u8>(), state, 0];
        let (incoming, outgoing) = it.listening.unwrap_or((it.unread, it.undelivered));
        // A path ends with a zero.
        let name = it.name.first().map(|&first| [&it.name, &[0][..usize::from(first != 0)]].concat());
        let body = Body([&start[..], &it.inode.low_bits::<u32>().to_ne_bytes(), &it.inode.to_ne_bytes()].concat())
            .with_any(NAME, name.filter(|_| shows(NAME)))
            .with_any(PEER, it.peer.filter(|_| shows(PEER)).map(|peer| peer.low_bits::<u32>().to_ne_bytes()))
            .with_any(QUEUES, shows(QUEUES).then(|| words([incoming, outgoing])))
            .with(SHUTDOWN, [u8::from(it.is_shut[0]) | u8::from(it.is_shut[1]) << 1])
            .with_any(USER, shows(USER).then_some(it.user.to_ne_bytes()));
        (is_meant && it.is_accepted).then_some(body.0)
    };
    Ok(unix::list(cx).into_iter().filter_map(describe).collect())
}
