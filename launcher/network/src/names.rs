//! The guest's `/etc/resolv.conf`, from the host's.

use std::net::{IpAddr, Ipv4Addr};

pub struct Resolver {
    servers: Vec<IpAddr>,
    /// The lines that pass unchanged.
    settings: String,
}

fn is_out_of_reach(server: &IpAddr) -> bool {
    server.is_loopback() || server.is_ipv6()
}

impl Resolver {
    /// `servers` replace the host's, unless there are none.
    pub fn of_host(servers: &[IpAddr]) -> Self {
        Self::parse(&String::from_utf8_lossy(&std::fs::read("/etc/resolv.conf").unwrap_or_default()), servers)
    }

    fn parse(text: &str, chosen: &[IpAddr]) -> Self {
        let (mut servers, mut settings) = (chosen.to_vec(), String::new());
        for line in text.trim_start_matches('\u{feff}').lines() {
            let mut words = line.split(['#', ';']).next().unwrap_or_default().split_whitespace();
            match words.next() {
                Some("nameserver") if chosen.is_empty() => {
                    servers.extend(words.next().and_then(|it| it.parse::<IpAddr>().ok()))
                }
                Some(key @ ("search" | "domain" | "options")) => {
                    settings += &format!("{key} {}\n", words.collect::<Vec<_>>().join(" "));
                }
                _ => {}
            }
        }
        // As the C library has it.
        servers.extend(servers.is_empty().then_some(IpAddr::from(Ipv4Addr::LOCALHOST)));
        let local = |server: IpAddr| if server.is_unspecified() { Ipv4Addr::LOCALHOST.into() } else { server };
        Self { servers: servers.into_iter().map(|server| local(server.to_canonical())).collect(), settings }
    }

    /// Where questions to the guest's gateway go: the first server that the guest can't reach itself, with IPv4
    /// preferred. A unikernel knows of no server but the gateway, so there always is one.
    pub fn behind_gateway(&self) -> IpAddr {
        let best = self.servers.iter().min_by_key(|server| (server.is_ipv6(), !server.is_loopback()));
        *best.expect("there is a default")
    }

    pub fn servers(&self) -> &[IpAddr] {
        &self.servers
    }

    /// For a guest whose questions all go to its network server, at the address that Docker answers on.
    pub fn through_server(&self) -> String {
        let ndots = if self.settings.contains("ndots:") { "" } else { "options ndots:0\n" };
        format!("nameserver 127.0.0.11\n{}{ndots}", self.settings)
    }

    /// Those that the guest asks directly.
    pub fn in_reach(&self) -> Vec<Ipv4Addr> {
        let ipv4 = |server: &IpAddr| if let IpAddr::V4(address) = server { Some(*address) } else { None };
        self.servers.iter().filter(|server| !is_out_of_reach(server)).filter_map(ipv4).collect()
    }

    pub fn for_guest(&self, gateway: Ipv4Addr) -> String {
        let behind = self.behind_gateway();
        let seen = |server: &IpAddr| match is_out_of_reach(server) {
            true => (*server == behind).then_some(gateway.into()),
            false => Some(*server),
        };
        let lines = self.servers.iter().filter_map(seen).map(|server: IpAddr| format!("nameserver {server}\n"));
        lines.collect::<String>() + &self.settings
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_that_the_guest_cannot_reach_is_behind_its_gateway() {
        for (host, behind, guest) in [
            ("", "127.0.0.1", "nameserver 10.0.2.2\n"),
            (
                "\u{feff}nameserver 127.0.0.53 # stub\r\nsearch a  b\r\n",
                "127.0.0.53",
                "nameserver 10.0.2.2\nsearch a b\n",
            ),
            ("nameserver fd00::1\nnameserver 192.0.2.1", "192.0.2.1", "nameserver 192.0.2.1\n"),
            ("nameserver ::1\nnameserver x", "::1", "nameserver 10.0.2.2\n"),
            ("nameserver 192.0.2.1\nnameserver 0.0.0.0", "127.0.0.1", "nameserver 192.0.2.1\nnameserver 10.0.2.2\n"),
        ] {
            let resolver = Resolver::parse(host, &[]);
            assert_eq!(resolver.behind_gateway().to_string(), behind, "{host}");
            assert_eq!(resolver.for_guest([10, 0, 2, 2].into()), guest, "{host}");
        }
    }
}
