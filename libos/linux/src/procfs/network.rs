//! What `/proc/net` and `/sys/class/net` say of sockets and interfaces, in Linux's columns.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::fmt::Write;
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use libos_net::Protocol::{Ping, Raw, Tcp, Udp};
use libos_net::{Protocol, Via};

use super::Item::{Directory, Link, Report, Text};
use super::{Context, Row, Subject};
use crate::net;
use crate::net::Listed;
use crate::net::interfaces::{self, Interface, QUEUE_LENGTH, Route};

pub(super) const PROC: &[Row] = &[
    ("net", Link(|_, _| b"self/net".into())),
    ("%p/net", Directory),
    ("%p/net/arp", Report(neighbours)),
    ("%p/net/dev", Report(traffic)),
    ("%p/net/icmp", Report(|_, cx| sockets(Ping, false, cx))),
    ("%p/net/icmp6", Report(|_, cx| sockets(Ping, true, cx))),
    ("%p/net/if_inet6", Report(addresses_v6)),
    ("%p/net/igmp", Report(groups)),
    ("%p/net/igmp6", Report(groups_v6)),
    ("%p/net/ipv6_route", Report(routes_v6)),
    ("%p/net/netlink", Report(netlink_sockets)),
    ("%p/net/packet", Report(packet_sockets)),
    ("%p/net/raw", Report(|_, cx| sockets(Raw(0), false, cx))),
    ("%p/net/raw6", Report(|_, cx| sockets(Raw(0), true, cx))),
    ("%p/net/route", Report(routes)),
    ("%p/net/snmp", Report(statistics)),
    ("%p/net/sockstat", Report(totals)),
    ("%p/net/sockstat6", Report(totals_v6)),
    ("%p/net/tcp", Report(|_, cx| sockets(Tcp, false, cx))),
    ("%p/net/tcp6", Report(|_, cx| sockets(Tcp, true, cx))),
    ("%p/net/udp", Report(|_, cx| sockets(Udp, false, cx))),
    ("%p/net/udp6", Report(|_, cx| sockets(Udp, true, cx))),
    ("%p/net/unix", Report(unix_sockets)),
    ("sys/net/core/rmem_default", Report(|_, _| format!("{}\n", net::BUFFER).into())),
    ("sys/net/core/rmem_max", Report(|_, _| format!("{}\n", net::LARGEST_BUFFER).into())),
    ("sys/net/core/wmem_default", Report(|_, _| format!("{}\n", net::BUFFER).into())),
    ("sys/net/core/wmem_max", Report(|_, _| format!("{}\n", net::LARGEST_BUFFER).into())),
    ("sys/net/ipv4", Directory),
    ("sys/net/ipv4/ip_default_ttl", Text("64\n")),
    ("sys/net/ipv4/ip_forward", Text("0\n")),
    ("sys/net/ipv4/ip_local_port_range", Report(ephemeral_ports)),
    (
        "sys/net/ipv4/ip_unprivileged_port_start",
        Report(|_, cx| format!("{}\n", cx.machine().launch.restrictions.first_unprivileged_port).into()),
    ),
    (
        "sys/net/ipv4/ping_group_range",
        Report(|_, cx| (net::ping_groups(cx).map(|it| format!("{it}")).join("\t") + "\n").into()),
    ),
    ("sys/net/ipv4/tcp_available_congestion_control", Text("cubic\n")),
    ("sys/net/ipv4/tcp_congestion_control", Text("cubic\n")),
    // For clients only.
    ("sys/net/ipv4/tcp_fastopen", Text("1\n")),
    ("sys/net/ipv4/tcp_fin_timeout", Text("60\n")),
    ("sys/net/ipv4/tcp_keepalive_intvl", Text("75\n")),
    ("sys/net/ipv4/tcp_keepalive_probes", Text("9\n")),
    ("sys/net/ipv4/tcp_keepalive_time", Text("7200\n")),
    ("sys/net/ipv4/tcp_sack", Text("1\n")),
    ("sys/net/ipv4/tcp_syn_retries", Text("6\n")),
    ("sys/net/ipv6", Directory),
    ("sys/net/ipv6/bindv6only", Text("0\n")),
    ("sys/net/ipv6/conf", Directory),
    ("sys/net/ipv6/conf/%i", Directory),
    ("sys/net/ipv6/conf/%i/disable_ipv6", Text("0\n")),
    ("sys/net/ipv6/conf/all", Directory),
    ("sys/net/ipv6/conf/all/disable_ipv6", Text("0\n")),
    ("sys/net/ipv6/conf/all/forwarding", Text("0\n")),
    ("sys/net/ipv6/conf/default", Directory),
    ("sys/net/ipv6/conf/default/disable_ipv6", Text("0\n")),
];

pub(super) const SYS: &[Row] = &[
    ("class", Directory),
    ("class/net", Directory),
    (
        "class/net/%i",
        Link(|of, cx| about(of, cx, |it| format!("../../devices/virtual/net/{}", it.name)).trim_ascii().into()),
    ),
    ("devices/virtual", Directory),
    ("devices/virtual/net", Directory),
    ("devices/virtual/net/%i", Directory),
    ("devices/virtual/net/%i/addr_len", Text("6\n")),
    ("devices/virtual/net/%i/address", Report(|of, cx| about(of, cx, |it| mac(it.mac)))),
    ("devices/virtual/net/%i/broadcast", Report(|of, cx| about(of, cx, |it| mac(it.everyone())))),
    ("devices/virtual/net/%i/carrier", Text("1\n")),
    ("devices/virtual/net/%i/flags", Report(|of, cx| about(of, cx, |it| format!("{:#x}", it.flags & SETTABLE_FLAGS)))),
    ("devices/virtual/net/%i/ifindex", Report(|of, cx| about(of, cx, |it| it.index))),
    ("devices/virtual/net/%i/iflink", Report(|of, cx| about(of, cx, |it| it.index))),
    ("devices/virtual/net/%i/mtu", Report(|of, cx| about(of, cx, |it| it.mtu))),
    (
        "devices/virtual/net/%i/operstate",
        Report(|of, cx| about(of, cx, |it| if it.via == Via::Loopback { "unknown" } else { "up" })),
    ),
    ("devices/virtual/net/%i/statistics", Directory),
    ("devices/virtual/net/%i/statistics/rx_bytes", Report(|of, cx| about(of, cx, |it| it.traffic(cx)[0].bytes))),
    ("devices/virtual/net/%i/statistics/rx_packets", Report(|of, cx| about(of, cx, |it| it.traffic(cx)[0].packets))),
    ("devices/virtual/net/%i/statistics/tx_bytes", Report(|of, cx| about(of, cx, |it| it.traffic(cx)[1].bytes))),
    ("devices/virtual/net/%i/statistics/tx_packets", Report(|of, cx| about(of, cx, |it| it.traffic(cx)[1].packets))),
    ("devices/virtual/net/%i/tx_queue_len", Report(|of, cx| about(of, cx, |_| QUEUE_LENGTH))),
    ("devices/virtual/net/%i/type", Report(|of, cx| about(of, cx, |it| it.hardware))),
];

/// All but `IFF_RUNNING` and `IFF_LOWER_UP`.
const SETTABLE_FLAGS: u32 = 0xffbf;
/// Linux's numbers for TCP's states.
const ESTABLISHED: u8 = 1;
const TIME_WAIT: u8 = 6;
const CLOSE_WAIT: u8 = 8;

fn about<T: core::fmt::Display>(of: &Subject, cx: &Context, fact: impl Fn(Interface) -> T) -> Vec<u8> {
    let interface = interfaces::all(cx).into_iter().find(|it| it.index == of.descriptor.cast_unsigned());
    interface.map(|it| format!("{}\n", fact(it)).into()).unwrap_or_default()
}

fn mac(bytes: [u8; 6]) -> String {
    bytes.map(|byte| format!("{byte:02x}")).join(":")
}

/// Each four bytes as the number that they are in memory.
fn words(bytes: &[u8]) -> String {
    bytes.as_chunks().0.iter().map(|word| format!("{:08X}", u32::from_ne_bytes(*word))).collect()
}

fn socket_address(address: Option<SocketAddr>, is_v6: bool) -> String {
    let ip = match address.map(|it| it.ip()) {
        Some(IpAddr::V4(ip)) if !is_v6 => words(&ip.octets()),
        Some(ip) => words(&net::as_v6(ip).octets()),
        None => "0".repeat(if is_v6 { 32 } else { 8 }),
    };
    format!("{ip}:{:04X}", address.map_or(0, |it| it.port()))
}

fn heading(protocol: Protocol, is_v6: bool) -> String {
    let addresses = match (protocol, is_v6) {
        (_, true) => "  sl  local_address                         remote_address                       ",
        (Udp, false) => "   sl  local_address rem_address  ",
        _ => "  sl  local_address rem_address  ",
    };
    let more = if protocol == Tcp { "" } else { " ref pointer drops" };
    format!("{addresses} st tx_queue rx_queue tr tm->when retrnsmt   uid  timeout inode{more}\n")
}

/// Raw sockets are of one kind, whatever their protocol.
fn is_of_kind(it: &Listed, protocol: Protocol, is_v6: bool) -> bool {
    core::mem::discriminant(&it.socket.protocol) == core::mem::discriminant(&protocol) && it.is_v6 == is_v6
}

/// Timers aren't shown, and neither are kernel addresses.
fn sockets(protocol: Protocol, is_v6: bool, cx: &Context) -> Vec<u8> {
    let mut report = heading(protocol, is_v6);
    let chosen = net::list(cx).into_iter().filter(|it| is_of_kind(it, protocol, is_v6));
    for (slot, Listed { socket, inode, user, .. }) in chosen.enumerate() {
        let libos_net::Listed { state, outgoing, incoming, drops, .. } = socket;
        let [local, remote] = [Some(socket.local), socket.remote].map(|it| socket_address(it, is_v6));
        let (width, rest) =
            (if protocol == Udp { 5 } else { 4 }, if protocol == Tcp { String::new() } else { format!(" {drops}") });
        _ = writeln!(
            report,
            "{slot:width$}: {local} {remote} {state:02X} {outgoing:08X}:{incoming:08X} 00:00000000 00000000 {user:5} \
             {:8} {inode} 1 0000000000000000{rest}",
            0
        );
    }
    report.into()
}

fn unix_sockets(_: &Subject, cx: &mut Context) -> Vec<u8> {
    const ACCEPTS: u32 = 1 << 16;
    let mut report = Vec::from(b"Num       RefCount Protocol Flags    Type St Inode Path\n");
    for it in net::list_unix(cx) {
        let (flags, kind) = (if it.listening.is_some() { ACCEPTS } else { 0 }, it.kind);
        let (state, inode) = if it.is_accepted { (if it.peer.is_some() { 3 } else { 1 }, it.inode) } else { (2, 0) };
        report.extend(format!("{:016}: 00000002 00000000 {flags:08X} {kind:04X} {state:02X} {inode:5}", 0).bytes());
        report.extend((!it.name.is_empty()).then_some(b' '));
        report.extend(it.name.iter().map(|&byte| if byte == 0 { b'@' } else { byte }));
        report.push(b'\n');
    }
    report
}

fn netlink_sockets(_: &Subject, cx: &mut Context) -> Vec<u8> {
    let mut report =
        String::from("sk               Eth Pid        Groups   Rmem     Wmem     Dump  Locks    Drops    Inode\n");
    for it in net::netlink::list(cx).into_iter().filter(|it| it.port.get() != 0) {
        let (protocol, port, groups) = (it.common.protocol, it.port.get(), it.groups.get() & 0xffff_ffff);
        let (charged, inode) = (it.charged.get(), it.common.inode);
        _ = writeln!(
            report,
            "{0:016} {protocol:<3} {port:<10} {groups:08x} {charged:<8} {0:<8} {0:<5} {1:<8} {0:<8} {inode:<8}",
            0, 2
        );
    }
    report.into()
}

fn packet_sockets(_: &Subject, cx: &mut Context) -> Vec<u8> {
    let mut report = String::from("sk               RefCnt Type Proto  Iface R Rmem   User   Inode\n");
    for it in net::list_packet(cx) {
        let (kind, protocol, interface) = (it.common.kind, u16::from_be_bytes(it.protocol.get()), it.interface.get());
        let (runs, charged, user, inode) =
            (u8::from(protocol != 0), it.charged.get(), it.common.owner.0, it.common.inode);
        _ = writeln!(
            report,
            "{:016} 3      {kind:<4} {protocol:04x}   {interface:<5} {runs} {charged:<6} {user:<6} {inode:<6}",
            0
        );
    }
    report.into()
}

fn in_use(all: &[Listed], protocol: Protocol, is_v6: bool) -> usize {
    all.iter().filter(|it| is_of_kind(it, protocol, is_v6) && it.socket.state != TIME_WAIT).count()
}

fn totals(_: &Subject, cx: &mut Context) -> Vec<u8> {
    let all = net::list(cx);
    let [tcp, udp, raw] = [Tcp, Udp, Raw(0)].map(|protocol| in_use(&all, protocol, false));
    let held = all.iter().filter(|it| it.inode != 0).count()
        + net::list_unix(cx).len()
        + net::netlink::list(cx).len()
        + net::list_packet(cx).len();
    let waiting = all.iter().filter(|it| it.socket.state == TIME_WAIT).count();
    let (orphans, allocated) = (all.iter().filter(|it| it.socket.is_orphan).count(), tcp + in_use(&all, Tcp, true));
    let [tcp_pages, udp_pages] = [Tcp, Udp].map(|protocol| {
        let sockets = all.iter().map(|it| &it.socket).filter(|it| it.protocol == protocol);
        sockets.map(|it| it.incoming + it.outgoing).sum::<usize>().div_ceil(crate::memory::PAGE_SIZE)
    });
    format!(
        "sockets: used {held}\nTCP: inuse {tcp} orphan {orphans} tw {waiting} alloc {allocated} mem {tcp_pages}\n\
         UDP: inuse {udp} mem {udp_pages}\nRAW: inuse {raw}\n"
    )
    .into()
}

fn totals_v6(_: &Subject, cx: &mut Context) -> Vec<u8> {
    let all = net::list(cx);
    let [tcp, udp, raw] = [Tcp, Udp, Raw(0)].map(|protocol| in_use(&all, protocol, true));
    format!("TCP6: inuse {tcp}\nUDP6: inuse {udp}\nRAW6: inuse {raw}\n").into()
}

/// Each figure has its name above it, so those that aren't counted are left out.
fn statistics(_: &Subject, cx: &mut Context) -> Vec<u8> {
    let all = net::list(cx).into_iter().filter(|it| it.socket.protocol == Tcp);
    let open = all.filter(|it| matches!(it.socket.state, ESTABLISHED | CLOSE_WAIT)).count();
    format!(
        "Ip: Forwarding DefaultTTL\nIp: 2 64\nTcp: RtoAlgorithm RtoMin RtoMax MaxConn CurrEstab\nTcp: 1 200 120000 -1 {open}\n"
    )
    .into()
}

fn traffic(_: &Subject, cx: &mut Context) -> Vec<u8> {
    let mut report = String::from(
        "Inter-|   Receive                                                |  Transmit\n face |bytes    packets errs \
         drop fifo frame compressed multicast|bytes    packets errs drop fifo colls carrier compressed\n",
    );
    for it in interfaces::all(cx) {
        let [received, sent] =
            it.traffic(cx).map(|way| format!("{:7} {:7}    0    0    0     0", way.bytes, way.packets));
        _ = writeln!(report, "{:>6}: {received}          0         0  {sent}       0          0", it.name);
    }
    report.into()
}

/// `RTF_UP`, `RTF_GATEWAY` and `RTF_HOST`.
fn route_flags(route: &Route) -> u32 {
    1 | u32::from(route.gateway.is_some()) << 1 | u32::from(route.to.address.is_ipv4() && route.to.prefix == 32) << 2
}

fn routes(_: &Subject, cx: &mut Context) -> Vec<u8> {
    let mut report =
        format!("{:127}\n", "Iface\tDestination\tGateway \tFlags\tRefCnt\tUse\tMetric\tMask\t\tMTU\tWindow\tIRTT");
    for it in interfaces::all(cx) {
        for route in &it.routes {
            let IpAddr::V4(to) = route.to.address else { continue };
            let gateway = if let Some(IpAddr::V4(gateway)) = route.gateway { gateway } else { Ipv4Addr::UNSPECIFIED };
            let [to, gateway, mask] = [to, gateway, interfaces::netmask(route.to.prefix)].map(|ip| words(&ip.octets()));
            let line = format!("{}\t{to}\t{gateway}\t{:04X}\t0\t0\t0\t{mask}\t0\t0\t0", it.name, route_flags(route));
            _ = writeln!(report, "{line:127}");
        }
    }
    report.into()
}

fn routes_v6(_: &Subject, cx: &mut Context) -> Vec<u8> {
    let mut report = String::new();
    for it in interfaces::all(cx) {
        for route in it.routes.iter().filter(|route| route.to.address.is_ipv6()) {
            let [to, gateway] =
                [Some(route.to.address), route.gateway].map(|ip| ip.map_or(0, |ip| net::as_v6(ip).to_bits()));
            let (prefix, metric, flags, name) = (route.to.prefix, route.metric(), route_flags(route), it.name);
            _ = writeln!(
                report,
                "{to:032x} {prefix:02x} {0:032} 00 {gateway:032x} {metric:08x} {0:08} {0:08} {flags:08x} {name:>8}",
                0
            );
        }
    }
    report.into()
}

fn addresses_v6(_: &Subject, cx: &mut Context) -> Vec<u8> {
    let mut report = String::new();
    for it in interfaces::all(cx) {
        for subnet in &it.subnets {
            let IpAddr::V6(ip) = subnet.address else { continue };
            let scope = u8::from(ip.is_loopback()) << 4 | u8::from(ip.is_unicast_link_local()) << 5;
            _ = writeln!(
                report,
                "{:032x} {:02x} {:02x} {scope:02x} 80 {:>8}",
                ip.to_bits(),
                it.index,
                subnet.prefix,
                it.name
            );
        }
    }
    report.into()
}

fn ephemeral_ports(_: &Subject, cx: &mut Context) -> Vec<u8> {
    let (first, count) = net::network(cx).look(cx, |stack| stack.ephemeral_ports());
    format!("{first}\t{}\n", u32::from(first) + count - 1).into()
}

fn neighbours(_: &Subject, cx: &mut Context) -> Vec<u8> {
    let mut report = String::from("IP address       HW type     Flags       HW address            Mask     Device\n");
    for it in interfaces::neighbours(cx).into_iter().filter(|it| it.address.is_ipv4()) {
        let flags = if it.is_fixed { 6 } else { 2 };
        _ = writeln!(report, "{:<16} 0x1         0x{flags}         {}     *        eth0", it.address, mac(it.mac));
    }
    report.into()
}

/// The groups of one family that an interface is in, each with its users. It is always in the one of all hosts.
fn memberships(interface: &Interface, all_hosts: IpAddr, cx: &Context) -> Vec<(IpAddr, usize)> {
    let mut groups = interface.groups(cx);
    groups.retain(|(group, _)| group.is_ipv4() == all_hosts.is_ipv4());
    let sockets: usize = groups.extract_if(.., |(group, _)| *group == all_hosts).map(|(_, sockets)| sockets).sum();
    groups.push((all_hosts, 1 + sockets));
    groups
}

fn groups(_: &Subject, cx: &mut Context) -> Vec<u8> {
    let mut report = String::from("Idx\tDevice    : Count Querier\tGroup    Users Timer\tReporter\n");
    for it in interfaces::all(cx) {
        let groups = memberships(&it, Ipv4Addr::new(224, 0, 0, 1).into(), cx);
        _ = writeln!(report, "{}\t{:<10}: {:5}      V2", it.index, it.name, groups.len());
        for (group, users) in groups {
            _ = writeln!(report, "\t\t\t\t{} {users:5} 0:00000000\t\t0", words(&net::as_v6(group).octets()[12..]));
        }
    }
    report.into()
}

fn groups_v6(_: &Subject, cx: &mut Context) -> Vec<u8> {
    let mut report = String::new();
    for it in interfaces::all(cx) {
        for (group, users) in memberships(&it, Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1).into(), cx) {
            _ = writeln!(
                report,
                "{:<4} {:<15} {:032x} {users:5} 00000004 0",
                it.index,
                it.name,
                net::as_v6(group).to_bits()
            );
        }
    }
    report.into()
}
