//! The settings of a [`Server`](crate::Server).

use core::net::Ipv4Addr;

use smoltcp::wire::Ipv4Cidr;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Config {
    pub(crate) address: Ipv4Cidr,
    pub(crate) gateway: Option<Ipv4Addr>,
    pub(crate) port: u16,
    /// With those still being opened or closed. Further clients are made to wait, not refused.
    pub max_connections: usize,
    /// Each connection has two buffers of this size.
    pub buffer_size: usize,
}

impl Config {
    /// Listens at 10.0.0.2/24, as Solo5's and MirageOS's examples do. The port isn't 0.
    pub fn new(port: u16) -> Self {
        assert_ne!(port, 0);
        let address = Ipv4Cidr::new(Ipv4Addr::new(10, 0, 0, 2), 24);
        Self { address, gateway: None, port, max_connections: 1024, buffer_size: 32 << 10 }
    }

    pub fn address(&self) -> core::net::SocketAddrV4 {
        core::net::SocketAddrV4::new(self.address.address(), self.port)
    }

    /// Applies `--ipv4=ADDRESS/PREFIX`, `--ipv4-gateway=ADDRESS` or `--port=N`. An error says what was expected.
    pub fn apply(&mut self, option: &str) -> Result<(), &'static str> {
        match option.split_once('=') {
            Some(("--ipv4", value)) => {
                self.address = network_address(value).ok_or("expected an address and a prefix, as in 10.0.0.2/24")?;
            }
            Some(("--ipv4-gateway", value)) => {
                self.gateway = Some(host_address(value).ok_or("expected an address, as in 10.0.0.1")?);
            }
            Some(("--port", value)) => {
                self.port = value.parse().ok().filter(|port| *port != 0).ok_or("expected a port from 1 to 65535")?;
            }
            _ => return Err("expected --ipv4=ADDRESS/PREFIX, --ipv4-gateway=ADDRESS or --port=N"),
        }
        Ok(())
    }
}

fn host_address(text: &str) -> Option<Ipv4Addr> {
    text.parse().ok().filter(|it: &Ipv4Addr| !(it.is_unspecified() || it.is_multicast() || it.is_broadcast()))
}

fn network_address(text: &str) -> Option<Ipv4Cidr> {
    let (address, prefix) = text.split_once('/')?;
    Some(Ipv4Cidr::new(host_address(address)?, prefix.parse().ok().filter(|prefix| *prefix <= 32)?))
}
