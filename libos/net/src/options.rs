//! The socket options that change what the stack does.

use crate::{SECOND, Time};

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
    pub hop_limit: u8,
    pub multicast_hop_limit: u8,
    pub traffic_class: u8,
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
            hop_limit: 64,
            multicast_hop_limit: 1,
            traffic_class: 0,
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
        }
    }
}
