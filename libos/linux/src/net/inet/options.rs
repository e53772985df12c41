//! The socket options that the TCP/IP stack acts on or answers.

use alloc::vec::Vec;

use libos_net::{Info, Options};
use linux_raw_sys::net::*;

use super::{Inet, network};
use crate::net::options::{Name, number};
use crate::time::{MICROSECOND, MILLISECOND, Nanos, SECOND};
use crate::{Errno, Result};

const CONGESTION_CONTROL: &[u8; 16] = b"cubic\0\0\0\0\0\0\0\0\0\0\0";

impl Inet {
    pub(super) fn live_option(&self, name: Name) -> Result<Vec<u8>> {
        let info = network().look(|stack| stack.info(self.id));
        match name {
            (SOL_SOCKET, SO_ERROR) => {
                number(network().look(|stack| stack.take_error(self.id)).map_or(0, |it| it as u16))
            }
            (SOL_SOCKET, SO_ACCEPTCONN) => number(info.listening.is_some()),
            (SOL_SOCKET, SO_SNDBUF) if info.send_buffer != 0 => number(info.send_buffer),
            (SOL_SOCKET, SO_RCVBUF) if info.receive_buffer != 0 => number(info.receive_buffer),
            (SOL_TCP, TCP_MAXSEG) if info.segment != 0 => number(info.segment),
            (SOL_TCP, TCP_INFO) if self.common.is_stream() => Ok(tcp_info(&info)),
            (SOL_TCP, TCP_CONGESTION) if self.common.is_stream() => Ok(CONGESTION_CONTROL.into()),
            // No packet has IP options. sshd asks.
            (SOL_IP, IP_OPTIONS) => Ok(Vec::new()),
            _ => self.common.option(name),
        }
    }

    pub(super) fn apply_option(&self, name: Name, value: &[u8]) -> Result<()> {
        match name {
            (SOL_TCP, TCP_CONGESTION) if self.common.is_stream() => {
                let ours = value.split(|&byte| byte == 0).next() == Some(b"cubic");
                return if ours { Ok(()) } else { Err(Errno::ENOENT) };
            }
            (SOL_IPV6, IPV6_V6ONLY)
                if self.common.family == AF_INET6
                    && network().look(|stack| stack.local_address(self.id)).port() != 0 =>
            {
                return Err(Errno::EINVAL);
            }
            _ => self.common.set_option(name, value)?,
        }
        network().act(|stack| stack.set_options(self.id, self.stack_options()));
        Ok(())
    }

    fn stack_options(&self) -> Options {
        let settings = &self.common.settings;
        let size = |name| settings.chosen(name).map(|size| size as usize);
        let either = |v6, v4| settings.chosen((SOL_IPV6, v6)).unwrap_or_else(|| settings.get((SOL_IP, v4))) as u8;
        let tcp = |name| settings.get((SOL_TCP, name)) as u32;
        Options {
            reuse_address: settings.is_on((SOL_SOCKET, SO_REUSEADDR)),
            reuse_port: settings.is_on((SOL_SOCKET, SO_REUSEPORT)),
            v6_only: settings.is_on((SOL_IPV6, IPV6_V6ONLY)),
            broadcast: settings.is_on((SOL_SOCKET, SO_BROADCAST)),
            send_buffer: size((SOL_SOCKET, SO_SNDBUF)),
            receive_buffer: size((SOL_SOCKET, SO_RCVBUF)),
            receive_low_water: settings.receive_low_water(),
            hop_limit: either(IPV6_UNICAST_HOPS, IP_TTL),
            multicast_hop_limit: either(IPV6_MULTICAST_HOPS, IP_MULTICAST_TTL),
            traffic_class: either(IPV6_TCLASS, IP_TOS),
            no_delay: tcp(TCP_NODELAY) != 0,
            cork: tcp(TCP_CORK) != 0,
            reset_on_close: settings.linger() == Some(0),
            max_segment: size((SOL_TCP, TCP_MAXSEG)),
            keep_alive: settings.is_on((SOL_SOCKET, SO_KEEPALIVE)),
            keep_idle: Nanos::from(tcp(TCP_KEEPIDLE)) * SECOND,
            keep_interval: Nanos::from(tcp(TCP_KEEPINTVL)) * SECOND,
            keep_count: tcp(TCP_KEEPCNT),
            user_timeout: Some(Nanos::from(tcp(TCP_USER_TIMEOUT)) * MILLISECOND).filter(|&limit| limit != 0),
            syn_retries: tcp(TCP_SYNCNT),
            ..Options::default()
        }
    }
}

/// `struct tcp_info` up to `tcpi_total_retrans`. What we don't count is zero.
fn tcp_info(info: &Info) -> Vec<u8> {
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
        bytes[offset..offset + 4].copy_from_slice(&(value as u32).to_ne_bytes());
    }
    bytes
}
