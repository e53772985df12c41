//! The socket options that change what the stack does.

use core::net::IpAddr;

use crate::{SECOND, Time, Via};

/// An IPv6 socket has IPv4's options too, for its IPv4 peers.
#[derive(Clone, Copy, Debug, Default)]
pub struct PerFamily<T> {
    pub v4: T,
    pub v6: T,
}

impl<T: Copy> PerFamily<T> {
    fn both(value: T) -> Self {
        Self { v4: value, v6: value }
    }

    pub fn of(&self, address: IpAddr) -> T {
        if address.is_ipv4() { self.v4 } else { self.v6 }
    }
}

/// What becomes of a packet that is too long for its path.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MtuDiscovery {
    /// Routers may cut any packet up.
    Dont,
    /// A datagram is cut up, and a stream's segments get shorter.
    #[default]
    Want,
    /// A datagram is refused.
    Do,
    /// As `Do`, but only the interface's MTU counts.
    Probe,
}

/// An accepted socket starts with its listener's.
#[derive(Clone, Debug)]
pub struct Options {
    pub reuse_address: bool,
    pub reuse_port: bool,
    pub v6_only: bool,
    pub broadcast: bool,
    /// `None` lets the buffer grow with the traffic.
    pub send_buffer: Option<usize>,
    pub receive_buffer: Option<usize>,
    pub receive_low_water: usize,
    pub hop_limit: PerFamily<u8>,
    pub multicast_hop_limit: PerFamily<u8>,
    pub traffic_class: PerFamily<u8>,
    pub no_delay: bool,
    pub cork: bool,
    /// `SO_LINGER` with no time.
    pub reset_on_close: bool,
    pub max_segment: Option<usize>,
    pub keep_alive: bool,
    pub keep_idle: Time,
    pub keep_interval: Time,
    pub keep_count: u32,
    /// How long sent data may stay unacknowledged.
    pub user_timeout: Option<Time>,
    pub syn_retries: u32,
    /// How long a closed socket waits for the peer's FIN.
    pub fin_timeout: Time,
    /// The largest window that is offered.
    pub window_clamp: Option<usize>,
    /// How long a listener keeps a connection from the program while it has brought no data.
    pub defer_accept: Time,
    /// A write waits while this much hasn't been sent.
    pub unsent_limit: Option<usize>,
    /// An urgent byte stays in the stream.
    pub urgent_inline: bool,
    /// Binding to port 0 leaves the choice of a port until it is needed.
    pub bind_without_port: bool,
    /// It may be bound to an address that isn't ours.
    pub free_bind: bool,
    /// It sends and receives on this interface alone.
    pub device: Option<Via>,
    /// No IPv4 packet goes through a gateway.
    pub dont_route: bool,
    /// Every ICMP error is told, and a datagram socket queues them.
    pub receive_errors: PerFamily<bool>,
    pub mtu_discovery: PerFamily<MtuDiscovery>,
    pub multicast_via: PerFamily<Option<Via>>,
    /// Our own sockets hear what this one sends to a group.
    pub multicast_loop: PerFamily<bool>,
    /// It also hears the groups that only other sockets have joined.
    pub multicast_all: PerFamily<bool>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            reuse_address: false,
            reuse_port: false,
            v6_only: false,
            broadcast: false,
            send_buffer: None,
            receive_buffer: None,
            receive_low_water: 1,
            hop_limit: PerFamily::both(64),
            multicast_hop_limit: PerFamily::both(1),
            traffic_class: PerFamily::default(),
            no_delay: false,
            cork: false,
            reset_on_close: false,
            max_segment: None,
            keep_alive: false,
            keep_idle: 7200 * SECOND,
            keep_interval: 75 * SECOND,
            keep_count: 9,
            user_timeout: None,
            syn_retries: 6,
            fin_timeout: 60 * SECOND,
            window_clamp: None,
            defer_accept: 0,
            unsent_limit: None,
            urgent_inline: false,
            bind_without_port: false,
            free_bind: false,
            device: None,
            dont_route: false,
            receive_errors: PerFamily::default(),
            mtu_discovery: PerFamily::default(),
            multicast_via: PerFamily::default(),
            multicast_loop: PerFamily::both(true),
            multicast_all: PerFamily::both(true),
        }
    }
}
