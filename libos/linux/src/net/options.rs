//! Socket options: which exist, what they accept, and their values. Each family acts on those that concern it.

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::Cell;

use linux_raw_sys::general::{CAP_NET_ADMIN, CAP_NET_RAW, timeval};
use linux_raw_sys::net::*;
use linux_raw_sys::netlink::{
    NETLINK_BROADCAST_ERROR, NETLINK_CAP_ACK, NETLINK_EXT_ACK, NETLINK_GET_STRICT_CHK, NETLINK_NO_ENOBUFS,
    NETLINK_PKTINFO,
};

use super::control::{self, Control};
use super::socket::Common;
use super::{Context, interfaces};
use crate::memory::user::UserPtr;
use crate::platform::convert::Integer;
use crate::sched::time::{self, Nanos};
use crate::sched::{Lock, Parallel};
use crate::security::Program;
use crate::{Errno, Result, memory};

/// A level and a number.
pub type Name = (u32, u32);

pub const UDP_CORK: u32 = 1;
pub const UDP_SEGMENT: u32 = 103;
const UDP_GRO: u32 = 104;
pub const PACKET_IGNORE_OUTGOING: u32 = 23;
/// At most one of them is on.
const TIMESTAMPS: [u32; 4] = [SO_TIMESTAMP_OLD, SO_TIMESTAMPNS_OLD, SO_TIMESTAMP_NEW, SO_TIMESTAMPNS_NEW];

/// Linux's `rmem_default` and `wmem_default`.
pub const BUFFER: i32 = 212_992;
/// Linux's `rmem_max` and `wmem_max`.
pub const LARGEST_BUFFER: u32 = 4 << 20;

/// What an option that is an `int` accepts.
#[derive(Clone, Copy)]
enum Values {
    Flag,
    Between(i32, i32),
    /// Or -1 for the default.
    Optional(i32, i32),
    /// Doubled, and at least this.
    Buffer(i32),
    /// 0 counts as 1.
    Count,
    /// Seconds, rounded up to when a SYN would be sent again.
    Retries,
    /// `TCP_LINGER2`'s seconds: 0 for the default, and negative for none.
    FinTimeout,
    /// 0 for no limit, and otherwise at least this.
    Limit(i32),
}

/// With the default.
fn describe(name: Name) -> Option<(Values, i32)> {
    use Values::{Between, Buffer, Count, FinTimeout, Flag, Limit, Optional, Retries};
    Some(match name {
        (SOL_SOCKET, SO_REUSEADDR | SO_REUSEPORT | SO_KEEPALIVE | SO_BROADCAST | SO_PASSCRED) => (Flag, 0),
        (SOL_SOCKET, SO_DONTROUTE | SO_OOBINLINE) | (SOL_UDP, UDP_CORK) => (Flag, 0),
        (SOL_SOCKET, SO_SNDBUF) => (Buffer(4608), BUFFER),
        (SOL_SOCKET, SO_RCVBUF) => (Buffer(2304), BUFFER),
        (SOL_SOCKET, SO_RCVLOWAT) => (Count, 1),
        (SOL_TCP, TCP_NODELAY | TCP_CORK) => (Flag, 0),
        (SOL_TCP, TCP_MAXSEG) => (Between(88, 32767), 536),
        (SOL_TCP, TCP_KEEPIDLE) => (Between(1, 32767), 7200),
        (SOL_TCP, TCP_KEEPINTVL) => (Between(1, 32767), 75),
        (SOL_TCP, TCP_KEEPCNT) => (Between(1, 127), 9),
        (SOL_TCP, TCP_SYNCNT) => (Between(1, 127), 6),
        (SOL_TCP, TCP_USER_TIMEOUT) => (Between(0, i32::MAX), 0),
        (SOL_TCP, TCP_DEFER_ACCEPT) => (Retries, 0),
        (SOL_TCP, TCP_NOTSENT_LOWAT) => (Between(i32::MIN, i32::MAX), 0),
        (SOL_TCP, TCP_LINGER2) => (FinTimeout, 60),
        (SOL_TCP, TCP_WINDOW_CLAMP) => (Limit(1152), 0),
        (SOL_UDP, UDP_SEGMENT) => (Between(0, 65535), 0),
        (SOL_TCP, TCP_QUICKACK) => (Flag, 1),
        (SOL_IP, IP_TTL) => (Optional(1, 255), 64),
        (SOL_IPV6, IPV6_UNICAST_HOPS) => (Optional(0, 255), 64),
        (SOL_IP, IP_MULTICAST_TTL) | (SOL_IPV6, IPV6_MULTICAST_HOPS) => (Optional(0, 255), 1),
        (SOL_IP, IP_TOS) | (SOL_IPV6, IPV6_TCLASS) => (Optional(0, 255), 0),
        (SOL_IP, IP_PKTINFO | IP_RECVTTL | IP_RECVTOS) => (Flag, 0),
        (SOL_IPV6, IPV6_V6ONLY | IPV6_RECVPKTINFO | IPV6_RECVHOPLIMIT | IPV6_RECVTCLASS) => (Flag, 0),
        (SOL_IP, IP_MULTICAST_LOOP | IP_MULTICAST_ALL) | (SOL_IPV6, IPV6_MULTICAST_ALL) => (Flag, 1),
        (SOL_IPV6, IPV6_MULTICAST_LOOP) => (Between(0, 1), 1),
        (SOL_IP, IP_RECVERR | IP_BIND_ADDRESS_NO_PORT) | (SOL_IPV6, IPV6_RECVERR | IPV6_DONTFRAG) => (Flag, 0),
        (SOL_IP, IP_MTU_DISCOVER) | (SOL_IPV6, IPV6_MTU_DISCOVER) => (Between(0, 5), 1),
        (SOL_IP, IP_FREEBIND | IP_RECVORIGDSTADDR | IP_HDRINCL) => (Flag, 0),
        (SOL_IPV6, IPV6_FREEBIND | IPV6_RECVORIGDSTADDR | IPV6_HDRINCL | IPV6_2292PKTINFO | IPV6_2292HOPLIMIT) => {
            (Flag, 0)
        }
        (SOL_SOCKET, SO_TIMESTAMP_OLD | SO_TIMESTAMPNS_OLD | SO_TIMESTAMP_NEW | SO_TIMESTAMPNS_NEW) => (Flag, 0),
        (SOL_SOCKET, SO_LOCK_FILTER) => (Flag, 0),
        (SOL_SOCKET, SO_BINDTOIFINDEX) => (Between(0, i32::MAX), 0),
        (SOL_NETLINK, NETLINK_PKTINFO | NETLINK_NO_ENOBUFS | NETLINK_CAP_ACK | NETLINK_GET_STRICT_CHK) => (Flag, 0),
        (SOL_PACKET, PACKET_IGNORE_OUTGOING) => (Between(0, 1), 0),

        // These allow what never happens here: a packet with IP options, a security label, merged datagrams, or a text in
        // an error.
        (SOL_IP, IP_RECVOPTS | IP_RETOPTS) | (SOL_SOCKET, SO_PASSSEC) | (SOL_UDP, UDP_GRO) => (Flag, 0),
        (SOL_NETLINK, NETLINK_EXT_ACK | NETLINK_BROADCAST_ERROR) => (Flag, 0),

        // These change nothing on Linux either, without queueing rules, a firewall, or Fast Open allowed for servers.
        (SOL_SOCKET, SO_DEBUG) => (Flag, 0),
        (SOL_SOCKET, SO_PRIORITY | SO_MARK) => (Between(i32::MIN, i32::MAX), 0),
        (SOL_TCP, TCP_FASTOPEN_CONNECT) => (Between(0, 1), 0),
        (SOL_TCP, TCP_FASTOPEN) => (Between(0, i32::MAX), 0),
        _ => return None,
    })
}

#[derive(Clone, Default)]
pub struct Settings {
    /// The options that are an `int` and have been set.
    numbers: Lock<Vec<(Name, i32)>>,
    /// 0 is no limit.
    pub send_timeout: Cell<Nanos>,
    pub receive_timeout: Cell<Nanos>,
    /// `struct linger`.
    linger: Cell<[i32; 2]>,
    pub filter: Lock<Option<Rc<Program>>>,
}

impl Settings {
    pub fn chosen(&self, name: Name, cx: &Context) -> Option<i32> {
        self.numbers.read(cx).iter().find(|(other, _)| *other == name).map(|(_, value)| *value)
    }

    pub fn get(&self, name: Name, cx: &Context) -> i32 {
        self.chosen(name, cx).or_else(|| Some(describe(name)?.1)).unwrap_or(0)
    }

    pub fn is_on(&self, name: Name, cx: &Context) -> bool {
        self.get(name, cx) != 0
    }

    /// For the shared mode: `SO_SNDBUF`, unless an option asks more of a send or a receive than to move what is there.
    #[inline]
    pub fn plain_send_buffer(&self, cx: &Parallel) -> Option<usize> {
        self.numbers.peek(cx).iter().try_fold(BUFFER.saturate(), |buffer, &((level, option), value)| match option {
            _ if level != SOL_SOCKET => None,
            SO_SNDBUF => Some(value.saturate()),
            SO_RCVBUF | SO_REUSEADDR | SO_KEEPALIVE => Some(buffer),
            _ => Some(buffer).filter(|_| value == 0),
        })
    }

    pub fn receive_low_water(&self, cx: &Context) -> usize {
        self.get((SOL_SOCKET, SO_RCVLOWAT), cx).saturate::<usize>()
    }

    /// How long `close` waits, if `SO_LINGER` is on.
    pub fn linger(&self) -> Option<Nanos> {
        let [on, seconds] = self.linger.get();
        (on != 0).then_some(Nanos::from(seconds.cast_unsigned()) * time::SECOND)
    }

    /// How many of a packet's bytes the socket's filter keeps. `None` if it drops the packet.
    pub fn filtered(&self, packet: &[u8], cx: &Context) -> Option<usize> {
        let kept = self.filter.read(cx).as_ref().map_or(usize::MAX, |filter| filter.run_on_packet(packet));
        (kept != 0).then_some(kept.min(packet.len()))
    }

    /// The option that asks for the time at which a datagram arrived.
    pub fn timestamp_option(&self, cx: &Context) -> Option<u32> {
        let numbers = self.numbers.read(cx);
        let is_on = |((level, option), value): &&(Name, i32)| {
            *level == SOL_SOCKET && TIMESTAMPS.contains(option) && *value != 0
        };
        numbers.iter().find(is_on).map(|((_, option), _)| *option)
    }

    /// `value` is a `struct sock_fprog`, or `None` to detach the filter.
    fn set_filter(&self, value: Option<&[u8]>, cx: &Context) -> Result<()> {
        if self.is_on((SOL_SOCKET, SO_LOCK_FILTER), cx) {
            return Err(Errno::EPERM);
        }
        let Some(value) = value else { return self.filter.take().map(drop).ok_or(Errno::ENOENT) };
        let (&[[low, high, ..], address], []) = value.as_chunks::<8>() else { return Err(Errno::EINVAL) };
        let words = UserPtr::new(u64::from_ne_bytes(address)).read_vec(u16::from_ne_bytes([low, high]).into(), cx)?;
        let program = Program::check_for_packets(&words)?;
        memory::ensure_room_for_records(program.bytes_taken(), cx)?;
        self.filter.replace(Some(Rc::new(program)));
        Ok(())
    }

    pub fn set(&self, name: Name, value: i32, cx: &Context) -> Result<()> {
        let value = match describe(name).ok_or(Errno::ENOPROTOOPT)?.0 {
            Values::Flag => Some((value != 0).into()),
            Values::Between(low, high) | Values::Optional(low, high) if (low..=high).contains(&value) => Some(value),
            Values::Optional(..) if value == -1 => None,
            Values::Between(..) if name == (SOL_TCP, TCP_MAXSEG) && value == 0 => None,
            Values::Between(..) | Values::Optional(..) => return Err(Errno::EINVAL),
            Values::Buffer(least) => Some(least.max(2 * LARGEST_BUFFER.min(value.cast_unsigned()).cast_signed())),
            Values::Count => Some(value.cast_unsigned().clamp(1, i32::MAX as u32).cast_signed()),
            Values::FinTimeout => (value != 0).then(|| value.clamp(-1, 120)),
            Values::Limit(least) => (value != 0).then(|| value.max(least)),
            Values::Retries => (0..256).scan(0, next_retry).find(|&seconds| seconds >= value).or(Some(value)),
        };
        let mut numbers = self.numbers.write(cx);
        let is_timestamp = |(level, option): Name| level == SOL_SOCKET && TIMESTAMPS.contains(&option);
        numbers.retain(|(other, _)| *other != name && !(is_timestamp(name) && is_timestamp(*other)));
        numbers.extend(value.map(|value| (name, value)));
        Ok(())
    }
}

/// Moves on to the time of a SYN's next copy, and returns the one before.
fn next_retry(seconds: &mut i32, _: u32) -> Option<i32> {
    Some(core::mem::replace(seconds, *seconds + (*seconds + 1).min(120)))
}

fn check_privilege(name: Name, value: i32, cx: &Context) -> Result<()> {
    let can = |capability| cx.credentials().can(capability);
    match name {
        (SOL_SOCKET, SO_DEBUG) if value != 0 && !can(CAP_NET_ADMIN) => Err(Errno::EACCES),
        (SOL_SOCKET, SO_PRIORITY) if (0..=6).contains(&value) => Ok(()),
        (SOL_SOCKET, SO_PRIORITY | SO_MARK) if !can(CAP_NET_RAW) && !can(CAP_NET_ADMIN) => Err(Errno::EPERM),
        (SOL_SOCKET, SO_SNDBUFFORCE | SO_RCVBUFFORCE) if !can(CAP_NET_ADMIN) => Err(Errno::EPERM),
        _ => Ok(()),
    }
}

pub fn number(value: impl TryInto<i32>) -> Result<Vec<u8>> {
    Ok(value.try_into().unwrap_or(i32::MAX).to_ne_bytes().to_vec())
}

/// The start of an option's value, as `COUNT` integers of `SIZE` bytes.
pub fn integers<const SIZE: usize, const COUNT: usize>(value: &[u8]) -> Result<[[u8; SIZE]; COUNT]> {
    value.as_chunks().0.first_chunk().copied().ok_or(Errno::EINVAL)
}

fn read_timeout(value: &[u8]) -> Result<Nanos> {
    let [tv_sec, tv_usec] = integers(value)?.map(i64::from_ne_bytes);
    let timeout = time::from_timeval(timeval { tv_sec: tv_sec.max(0), tv_usec }).map_err(|_| Errno::EDOM)?;
    Ok(if tv_sec < 0 { 1 } else { timeout })
}

fn write_timeout(timeout: Nanos) -> Result<Vec<u8>> {
    let timeval { tv_sec, tv_usec } = time::to_timeval(timeout);
    Ok([tv_sec, tv_usec].map(i64::to_ne_bytes).concat())
}

impl Common {
    pub fn has_level(&self, level: u32) -> bool {
        match level {
            SOL_SOCKET => true,
            SOL_IP => matches!(self.family, AF_INET | AF_INET6),
            SOL_IPV6 => self.family == AF_INET6,
            SOL_TCP => self.has_level(SOL_IP) && self.is_stream(),
            SOL_UDP => self.has_level(SOL_IP) && (self.kind, self.protocol) == (SOCK_DGRAM, SOL_UDP),
            SOL_RAW => self.has_level(SOL_IP) && self.kind == SOCK_RAW,
            SOL_ICMPV6 => self.family == AF_INET6 && self.kind == SOCK_RAW,
            SOL_NETLINK => self.family == AF_NETLINK,
            SOL_PACKET => self.family == AF_PACKET,
            _ => false,
        }
    }

    /// Notes when the datagram that is being read arrived, and returns that as a control message if it is wanted.
    pub fn note_arrival(&self, moment: Nanos, cx: &Context) -> Option<Control> {
        self.last_arrival.set(Some(moment));
        let option = self.settings.timestamp_option(cx)?;
        let has_nanoseconds = matches!(option, SO_TIMESTAMPNS_OLD | SO_TIMESTAMPNS_NEW);
        Some(Control::Plain((SOL_SOCKET, option), control::timestamp(moment, has_nanoseconds, cx)))
    }

    /// The interface that it is bound to, or 0.
    pub fn device(&self, cx: &Context) -> u32 {
        self.settings.get((SOL_SOCKET, SO_BINDTOIFINDEX), cx).cast_unsigned()
    }

    fn bind_to_device(&self, index: u32, cx: &Context) -> Result<()> {
        if index != 0 {
            interfaces::by_index(index, cx)?;
        }
        if self.device(cx) != 0 && !cx.credentials().can(CAP_NET_RAW) {
            return Err(Errno::EPERM);
        }
        self.settings.set((SOL_SOCKET, SO_BINDTOIFINDEX), index.cast_signed(), cx)
    }

    pub fn option(&self, name: Name, cx: &Context) -> Result<Vec<u8>> {
        match name {
            (level, _) if !self.has_level(level) => {
                Err(if matches!(self.family, AF_UNIX | AF_INET) { Errno::EOPNOTSUPP } else { Errno::ENOPROTOOPT })
            }
            (SOL_SOCKET, SO_DOMAIN) => number(self.family),
            (SOL_SOCKET, SO_TYPE) => number(self.kind),
            (SOL_SOCKET, SO_PROTOCOL) => number(self.protocol),
            (SOL_SOCKET, SO_ERROR | SO_ACCEPTCONN) => number(0),
            (SOL_SOCKET, SO_COOKIE) => Ok(self.inode.to_ne_bytes().into()),
            (SOL_SOCKET, SO_BINDTODEVICE) => {
                Ok(interfaces::by_index(self.device(cx), cx).map(|it| it.terminated_name()).unwrap_or_default())
            }
            (SOL_SOCKET, SO_SNDLOWAT) => number(1),
            (SOL_SOCKET, SO_PEERCRED) => Ok([0, -1, -1].map(i32::to_ne_bytes).concat()),
            (SOL_SOCKET, SO_LINGER) => Ok(self.settings.linger.get().map(i32::to_ne_bytes).concat()),
            (SOL_SOCKET, SO_SNDTIMEO_OLD | SO_SNDTIMEO_NEW) => write_timeout(self.settings.send_timeout.get()),
            (SOL_SOCKET, SO_RCVTIMEO_OLD | SO_RCVTIMEO_NEW) => write_timeout(self.settings.receive_timeout.get()),
            _ if describe(name).is_some() => number(self.settings.get(name, cx)),
            _ => Err(Errno::ENOPROTOOPT),
        }
    }

    pub fn set_option(&self, name: Name, value: &[u8], cx: &Context) -> Result<()> {
        let settings = &self.settings;
        let number = match (name, value) {
            ((level, _), _) if !self.has_level(level) => {
                return Err(if self.family == AF_UNIX { Errno::EOPNOTSUPP } else { Errno::ENOPROTOOPT });
            }
            ((SOL_SOCKET, SO_BINDTODEVICE), [] | [0, ..]) => return self.bind_to_device(0, cx),
            ((SOL_SOCKET, SO_BINDTODEVICE), _) => {
                return self.bind_to_device(interfaces::by_name(value, cx)?.index, cx);
            }
            ((SOL_IP, _), &[byte]) => byte.into(),
            _ => i32::from_ne_bytes(integers::<4, 1>(value)?[0]),
        };
        check_privilege(name, number, cx)?;
        match name {
            (SOL_SOCKET, SO_LINGER) => {
                let [on, seconds] = integers(value)?.map(i32::from_ne_bytes);
                settings.linger.set(if on == 0 { [0, settings.linger.get()[1]] } else { [1, seconds] });
            }
            (SOL_SOCKET, SO_SNDTIMEO_OLD | SO_SNDTIMEO_NEW) => settings.send_timeout.set(read_timeout(value)?),
            (SOL_SOCKET, SO_RCVTIMEO_OLD | SO_RCVTIMEO_NEW) => settings.receive_timeout.set(read_timeout(value)?),
            (SOL_SOCKET, SO_BINDTOIFINDEX) if number >= 0 => self.bind_to_device(number.cast_unsigned(), cx)?,
            (SOL_SOCKET, SO_ATTACH_FILTER) if !self.is_tcp() && self.family != AF_UNIX => {
                settings.set_filter(Some(value), cx)?
            }
            (SOL_SOCKET, SO_DETACH_FILTER) => settings.set_filter(None, cx)?,
            (SOL_SOCKET, SO_LOCK_FILTER) if number == 0 && settings.is_on(name, cx) => return Err(Errno::EPERM),
            (SOL_SOCKET, option) if self.is_tcp() && TIMESTAMPS.contains(&option) => return Err(Errno::ENOPROTOOPT),
            (SOL_IP, IP_HDRINCL) | (SOL_IPV6, IPV6_HDRINCL) if self.kind != SOCK_RAW => return Err(Errno::ENOPROTOOPT),
            (SOL_SOCKET, SO_SNDBUFFORCE) => settings.set((SOL_SOCKET, SO_SNDBUF), number, cx)?,
            (SOL_SOCKET, SO_RCVBUFFORCE) => settings.set((SOL_SOCKET, SO_RCVBUF), number, cx)?,
            _ => settings.set(name, number, cx)?,
        }
        Ok(())
    }
}
