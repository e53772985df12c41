//! The socket options that the TCP/IP stack acts on or answers.

use alloc::vec::Vec;

use libos_net::{Info, MtuDiscovery, Options, PerFamily};
use linux_raw_sys::net::*;

use super::{Inet, multicast, network};
use crate::net::options::{Name, UDP_CORK, number};
use crate::net::{Context, interfaces};
use crate::platform::convert::Integer;
use crate::sched::time::{MICROSECOND, MILLISECOND, Nanos, SECOND};
use crate::{Errno, Result};

const CONGESTION_CONTROL: &[u8; 16] = b"cubic\0\0\0\0\0\0\0\0\0\0\0";

impl Inet {
    pub(super) fn live_option(&self, name: Name, cx: &Context) -> Result<Vec<u8>> {
        let info = network(cx).look(cx, |stack| stack.info(self.id));
        match name {
            (SOL_SOCKET, SO_ERROR) => {
                number(network(cx).look(cx, |stack| stack.take_error(self.id)).map_or(0, |it| it as u16))
            }
            (SOL_SOCKET, SO_ACCEPTCONN) => number(info.listening.is_some()),
            (SOL_SOCKET, SO_SNDBUF) if info.send_buffer != 0 => number(info.send_buffer),
            (SOL_SOCKET, SO_RCVBUF) if info.receive_buffer != 0 => number(info.receive_buffer),
            (SOL_TCP, TCP_MAXSEG) if info.segment != 0 => number(info.segment),
            (SOL_TCP, TCP_INFO) if self.common.is_stream() => Ok(tcp_info(&info)),
            (SOL_TCP, TCP_CONGESTION) if self.common.is_stream() => Ok(CONGESTION_CONTROL.into()),
            (SOL_IP, IP_MTU) | (SOL_IPV6, IPV6_MTU) if self.common.has_level(name.0) => {
                number(network(cx).look(cx, |stack| stack.path_mtu(self.id))?)
            }
            (SOL_IP, IP_MULTICAST_IF) | (SOL_IPV6, IPV6_MULTICAST_IF) if self.common.has_level(name.0) => {
                Ok(self.multicast_interface(name.0))
            }
            _ if self.is_raw_option(name) => self.raw_option(name),
            // No packet has IP options. sshd asks.
            (SOL_IP, IP_OPTIONS) => Ok(Vec::new()),
            _ => self.common.option(name, cx),
        }
    }

    pub(super) fn apply_option(&self, name: Name, value: &[u8], cx: &Context) -> Result<()> {
        match name {
            (SOL_TCP, TCP_CONGESTION) if self.common.is_stream() => {
                let ours = value.split(|&byte| byte == 0).next() == Some(b"cubic");
                return if ours { Ok(()) } else { Err(Errno::ENOENT) };
            }
            (SOL_IPV6, IPV6_V6ONLY)
                if self.common.family == AF_INET6
                    && network(cx).look(cx, |stack| stack.local_address(self.id)).port() != 0 =>
            {
                return Err(Errno::EINVAL);
            }
            _ if !self.common.has_level(name.0) => return Err(Errno::ENOPROTOOPT),
            _ if self.is_raw_option(name) => self.set_raw_option(name, value)?,
            (SOL_IP, IP_OPTIONS) if value.is_empty() => {}
            (SOL_IPV6, IPV6_PKTINFO) => self.choose_interface_by_packet_info(value, cx)?,
            _ if multicast::is_membership(name) => return self.change_membership(name, value, cx),
            (SOL_IP, IP_MULTICAST_IF) | (SOL_IPV6, IPV6_MULTICAST_IF) => {
                self.choose_multicast_interface(name.0, value, cx)?
            }
            _ => self.common.set_option(name, value, cx)?,
        }
        network(cx).act(cx, |stack| stack.set_options(self.id, self.stack_options(cx)));
        if !self.common.is_stream() {
            self.pass_datagram_options(cx)?;
        }
        match (name, self.common.settings.is_on(name, cx)) {
            ((SOL_TCP, TCP_QUICKACK), true) => network(cx).act(cx, |stack| stack.hurry_acknowledgements(self.id)),
            ((SOL_IP, IP_RECVERR) | (SOL_IPV6, IPV6_RECVERR), false) => {
                network(cx).look(cx, |stack| stack.forget_failures(self.id));
            }
            // As on Linux, the option is set even if the datagram can't go.
            ((SOL_UDP, UDP_CORK), false) => _ = self.send_corked(cx),
            _ => {}
        }
        Ok(())
    }

    fn stack_options(&self, cx: &Context) -> Options {
        let settings = &self.common.settings;
        let size = |name| settings.chosen(name, cx).map(|size| size.saturate::<usize>());
        let byte = |name| settings.get(name, cx).low_bits::<u8>();
        let either = |v6, v4| PerFamily { v4: byte((SOL_IP, v4)), v6: byte((SOL_IPV6, v6)) };
        let tcp = |name| settings.get((SOL_TCP, name), cx).cast_unsigned();
        let flags = |v4, v6| PerFamily { v4: settings.is_on((SOL_IP, v4), cx), v6: settings.is_on((SOL_IPV6, v6), cx) };
        // IPv6 has the same numbers.
        let discovery = |name @ (level, _)| match settings.get(name, cx).cast_unsigned() {
            IP_PMTUDISC_DO => MtuDiscovery::Do,
            IP_PMTUDISC_PROBE | IP_PMTUDISC_INTERFACE => MtuDiscovery::Probe,
            _ if level == SOL_IPV6 && settings.is_on((SOL_IPV6, IPV6_DONTFRAG), cx) => MtuDiscovery::Do,
            IP_PMTUDISC_WANT => MtuDiscovery::Want,
            _ => MtuDiscovery::Dont,
        };
        Options {
            reuse_address: settings.is_on((SOL_SOCKET, SO_REUSEADDR), cx),
            reuse_port: settings.is_on((SOL_SOCKET, SO_REUSEPORT), cx),
            v6_only: settings.is_on((SOL_IPV6, IPV6_V6ONLY), cx),
            broadcast: settings.is_on((SOL_SOCKET, SO_BROADCAST), cx),
            send_buffer: size((SOL_SOCKET, SO_SNDBUF)),
            receive_buffer: size((SOL_SOCKET, SO_RCVBUF)),
            receive_low_water: settings.receive_low_water(cx),
            hop_limit: either(IPV6_UNICAST_HOPS, IP_TTL),
            multicast_hop_limit: either(IPV6_MULTICAST_HOPS, IP_MULTICAST_TTL),
            traffic_class: either(IPV6_TCLASS, IP_TOS),
            no_delay: tcp(TCP_NODELAY) != 0,
            cork: tcp(TCP_CORK) != 0,
            reset_on_close: settings.linger() == Some(0),
            max_segment: size((SOL_TCP, TCP_MAXSEG)),
            keep_alive: settings.is_on((SOL_SOCKET, SO_KEEPALIVE), cx),
            keep_idle: Nanos::from(tcp(TCP_KEEPIDLE)) * SECOND,
            keep_interval: Nanos::from(tcp(TCP_KEEPINTVL)) * SECOND,
            keep_count: tcp(TCP_KEEPCNT),
            user_timeout: Some(Nanos::from(tcp(TCP_USER_TIMEOUT)) * MILLISECOND).filter(|&limit| limit != 0),
            syn_retries: tcp(TCP_SYNCNT),
            fin_timeout: tcp(TCP_LINGER2).cast_signed().saturate::<Nanos>() * SECOND,
            window_clamp: size((SOL_TCP, TCP_WINDOW_CLAMP)).filter(|&most| most != 0),
            defer_accept: Nanos::from(tcp(TCP_DEFER_ACCEPT)) * SECOND,
            unsent_limit: Some(tcp(TCP_NOTSENT_LOWAT) as usize).filter(|&limit| limit != 0),
            urgent_inline: settings.is_on((SOL_SOCKET, SO_OOBINLINE), cx),
            bind_without_port: settings.is_on((SOL_IP, IP_BIND_ADDRESS_NO_PORT), cx),
            free_bind: settings.is_on((SOL_IP, IP_FREEBIND), cx) || settings.is_on((SOL_IPV6, IPV6_FREEBIND), cx),
            device: interfaces::via_of(self.common.device(cx)),
            dont_route: settings.is_on((SOL_SOCKET, SO_DONTROUTE), cx),
            receive_errors: flags(IP_RECVERR, IPV6_RECVERR),
            mtu_discovery: PerFamily {
                v4: discovery((SOL_IP, IP_MTU_DISCOVER)),
                v6: discovery((SOL_IPV6, IPV6_MTU_DISCOVER)),
            },
            multicast_via: self.multicast.get().via,
            multicast_loop: flags(IP_MULTICAST_LOOP, IPV6_MULTICAST_LOOP),
            multicast_all: flags(IP_MULTICAST_ALL, IPV6_MULTICAST_ALL),
        }
    }
}

/// `struct tcp_info` up to `tcpi_total_retrans`. What we don't count is zero.
pub fn tcp_info(info: &Info) -> Vec<u8> {
    use core::mem::offset_of;

    let segments = |bytes: usize| bytes.div_ceil(info.segment.max(1)).min(i32::MAX as usize);
    let microseconds = |time: Nanos| (time / MICROSECOND) as usize;
    let (unacked, sacked) = info.listening.unwrap_or((segments(info.queued - info.unsent), 0));
    let mut bytes = alloc::vec![0; offset_of!(tcp_info, tcpi_pacing_rate)];
    bytes[0] = info.state;
    for (offset, value) in [
        (offset_of!(tcp_info, tcpi_rto), microseconds(info.timeout)),
        (offset_of!(tcp_info, tcpi_snd_mss), info.segment),
        (offset_of!(tcp_info, tcpi_rcv_mss), info.segment),
        (offset_of!(tcp_info, tcpi_unacked), unacked),
        (offset_of!(tcp_info, tcpi_sacked), sacked),
        (offset_of!(tcp_info, tcpi_rtt), microseconds(info.round_trip)),
        (offset_of!(tcp_info, tcpi_rttvar), microseconds(info.variation)),
        (offset_of!(tcp_info, tcpi_snd_ssthresh), segments(info.threshold)),
        (offset_of!(tcp_info, tcpi_snd_cwnd), segments(info.congestion_window)),
        (offset_of!(tcp_info, tcpi_rcv_space), info.receive_buffer),
        (offset_of!(tcp_info, tcpi_total_retrans), info.retransmissions as usize),
    ] {
        bytes[offset..offset + 4].copy_from_slice(&value.saturate::<u32>().to_ne_bytes());
    }
    bytes
}
