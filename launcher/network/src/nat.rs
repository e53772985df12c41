//! A guest's table in nftables. It belongs to the socket that made it, and the kernel removes it when that closes.

use std::io;
use std::net::{IpAddr, Ipv4Addr};

use nabla_netlink::{ACKNOWLEDGE, Attributes, CREATE, EXCLUSIVE, Netlink, attribute, message, nest, text};
use net_job::{Access, DNS, METADATA_SERVICES, Segment};

use crate::{Port, Protocol};

const PREFIX: &str = "solo5-nabla-";
const SUBSYSTEM: u16 = 10;
const NEW_TABLE: u16 = SUBSYSTEM << 8;
const NEW_CHAIN: u16 = SUBSYSTEM << 8 | 3;
const GET_CHAIN: u16 = SUBSYSTEM << 8 | 4;
const NEW_RULE: u16 = SUBSYSTEM << 8 | 6;
const APPEND: u16 = 0x800;
const INET: u8 = 1;
const IPV4: u8 = 2;
const HOOK: u16 = 4;
/// Messages in one transaction, which must fit in the socket's buffer.
const BATCH: usize = 128;

const PREROUTING: u32 = 0;
const INPUT: u32 = 1;
const FORWARD: u32 = 2;
const OUTPUT: u32 = 3;
const POSTROUTING: u32 = 4;

const SOURCE: u32 = 12;
const DESTINATION: u32 = 16;
const FROM_INTERFACE: u32 = 4;
const TO_INTERFACE: u32 = 5;
const TRANSPORT: u32 = 16;
const STATE: u32 = 0;
const INVALID: u32 = 1;
const DROP: i32 = 0;
const ACCEPT: i32 = 1;
const JUMP: i32 = -3;

/// One or more expressions. Each loads register 1, or reads it.
type Steps = Vec<u8>;

fn number(kind: u16, value: u32) -> Vec<u8> {
    attribute(kind, value.to_be_bytes())
}

fn expression(name: &str, fields: &[Vec<u8>]) -> Steps {
    nest(1, &[text(1, name), nest(2, fields)])
}

fn data(kind: u16, bytes: &[u8]) -> Vec<u8> {
    nest(kind, &[attribute(1, bytes)])
}

fn compare(load: Steps, is_equal: bool, bytes: &[u8]) -> Steps {
    [load, expression("cmp", &[number(1, 1), number(2, (!is_equal).into()), data(3, bytes)])].concat()
}

/// `layer` is 1 for IP's header, and 2 for the transport's.
fn has_bytes(layer: u32, offset: u32, bytes: &[u8]) -> Steps {
    let length = u32::try_from(bytes.len()).expect("a few bytes");
    compare(expression("payload", &[number(1, 1), number(2, layer), number(3, offset), number(4, length)]), true, bytes)
}

fn has_address(offset: u32, address: Ipv4Addr) -> Steps {
    has_bytes(1, offset, &address.octets())
}

fn has_loopback(offset: u32) -> Steps {
    has_bytes(1, offset, &[127])
}

fn meta(key: u32) -> Steps {
    expression("meta", &[number(1, 1), number(2, key)])
}

fn has_meta(key: u32, bytes: &[u8]) -> Steps {
    compare(meta(key), true, bytes)
}

fn is_for_port(protocol: Protocol, port: u16) -> Steps {
    let protocol = if protocol == Protocol::Tcp { 6 } else { 17 };
    [has_meta(TRANSPORT, &[protocol]), has_bytes(2, 2, &port.to_be_bytes())].concat()
}

/// `kind` is an `RTN_` number, as the host's routes have it when the packet comes.
fn is_for(is_so: bool, kind: u8) -> Steps {
    const ADDRESS_TYPE: u32 = 3;
    const OF_DESTINATION: u32 = 2;
    let load = expression("fib", &[number(1, 1), number(2, ADDRESS_TYPE), number(3, OF_DESTINATION)]);
    compare(load, is_so, &u32::from(kind).to_ne_bytes())
}

fn is_for_this_host() -> Steps {
    is_for(true, libc::RTN_LOCAL)
}

fn is_tracked_as(key: u32, any_of: u32) -> Steps {
    let mask = [number(1, 1), number(2, 1), number(3, 4), data(4, &any_of.to_ne_bytes()), data(5, &[0; 4])];
    compare([expression("ct", &[number(1, 1), number(2, key)]), expression("bitwise", &mask)].concat(), false, &[0; 4])
}

fn verdict(code: i32, chain: Option<&str>) -> Steps {
    let fields = [number(1, code.cast_unsigned()), chain.map(|chain| text(2, chain)).unwrap_or_default()];
    expression("immediate", &[number(1, 0), nest(2, &[nest(2, &fields)])])
}

fn translate(end: u32, address: Ipv4Addr, port: Option<u16>) -> Steps {
    let load = |register, bytes: &[u8]| expression("immediate", &[number(1, register), data(2, bytes)]);
    let (load_port, with_port) = port.map(|port| (load(2, &port.to_be_bytes()), number(5, 2))).unwrap_or_default();
    let fields = [number(1, (end == DESTINATION).into()), number(2, IPV4.into()), number(3, 1), with_port];
    [load(1, &address.octets()), load_port, expression("nat", &fields)].concat()
}

/// Judges the guest's packets as it addressed them, before any translation.
fn access_rules(tap: u32, segment: &Segment, access: &Access) -> Vec<Vec<Steps>> {
    const DIRECTION: u32 = 1;
    const REPLY: u8 = 1;
    const LINK_LOCAL: [u8; 2] = [169, 254];
    const RESET: u32 = 1;
    const PORT_UNREACHABLE: u8 = 3;
    let is_reply = compare(expression("ct", &[number(1, 1), number(2, DIRECTION)]), true, &[REPLY]);
    let mut rules = vec![
        vec![compare(meta(FROM_INTERFACE), false, &tap.to_ne_bytes()), verdict(ACCEPT, None)],
        vec![is_reply, verdict(ACCEPT, None)],
        // Such a packet would leave untranslated.
        vec![is_tracked_as(STATE, INVALID), verdict(DROP, None)],
    ];
    for &server in access.name_servers.iter().chain([&segment.gateway]) {
        for protocol in [Protocol::Tcp, Protocol::Udp] {
            rules.push(vec![is_for_port(protocol, DNS), has_address(DESTINATION, server), verdict(ACCEPT, None)]);
        }
    }
    // The host listens to broadcasts and multicasts too.
    let host = (!access.allows_host).then(|| is_for(false, libc::RTN_UNICAST));
    let metadata = METADATA_SERVICES.map(|address| has_address(DESTINATION, address));
    for closed in [has_bytes(1, DESTINATION, &LINK_LOCAL)].into_iter().chain(metadata).chain(host) {
        rules.push(vec![closed.clone(), has_meta(TRANSPORT, &[6]), expression("reject", &[number(1, RESET)])]);
        rules.push(vec![closed, expression("reject", &[number(1, 0), attribute(2, [PORT_UNREACHABLE])])]);
    }
    rules
}

fn rules(tap: u32, segment: &Segment, ports: &[Port]) -> Vec<(&'static str, Vec<Steps>)> {
    const ESTABLISHED_OR_RELATED: u32 = 6;
    const STATUS: u32 = 2;
    const PUBLISHED: u32 = 32;
    let [from_tap, to_tap] = [FROM_INTERFACE, TO_INTERFACE].map(|key| move || has_meta(key, &tap.to_ne_bytes()));
    let masquerade = || expression("masq", &[]);
    let from_client = if segment.has_default_route { has_loopback(SOURCE) } else { Vec::new() };
    let mut rules = vec![
        // A neighbour can address a packet to 127.0.0.1, and mustn't reach a port that is published only there.
        ("arriving", vec![has_loopback(DESTINATION), verdict(ACCEPT, None)]),
        ("arriving", vec![is_for_this_host(), verdict(JUMP, Some("ports"))]),
        ("local", vec![is_for_this_host(), verdict(JUMP, Some("ports"))]),
        ("leaving", vec![has_address(SOURCE, segment.guest), masquerade()]),
        ("leaving", vec![to_tap(), from_client, masquerade()]),
        ("passing", vec![to_tap(), is_tracked_as(STATE, ESTABLISHED_OR_RELATED), verdict(ACCEPT, None)]),
        ("passing", vec![to_tap(), is_tracked_as(STATUS, PUBLISHED), verdict(ACCEPT, None)]),
        ("passing", vec![to_tap(), verdict(DROP, None)]),
        // A name server on the loopback may answer only clients there.
        ("delivered", vec![from_tap(), has_loopback(DESTINATION), translate(SOURCE, Ipv4Addr::LOCALHOST, None)]),
    ];
    if let IpAddr::V4(server) = segment.name_server {
        for protocol in [Protocol::Tcp, Protocol::Udp] {
            let question = [from_tap(), has_address(DESTINATION, segment.gateway), is_for_port(protocol, DNS)].concat();
            rules.insert(0, ("questions", vec![question, translate(DESTINATION, server, None)]));
        }
    }
    for port in ports {
        let IpAddr::V4(address) = port.address else { continue };
        let address = if address.is_unspecified() { Vec::new() } else { has_address(DESTINATION, address) };
        let to_guest = translate(DESTINATION, segment.guest, Some(port.guest));
        rules.push(("ports", vec![is_for_port(port.protocol, port.host), address, to_guest]));
    }
    rules
}

/// Returns the socket that owns the table.
pub fn install(tap: u32, segment: &Segment, access: &Access, ports: &[Port]) -> io::Result<Netlink> {
    const OWNED: u32 = 2;
    const CHAINS: [(&str, &str, u32, i32); 7] = [
        // After the flow is known, and before it is translated.
        ("access", "filter", PREROUTING, -150),
        // Before another guest's port 53 on all addresses.
        ("questions", "nat", PREROUTING, -101),
        ("arriving", "nat", PREROUTING, -100),
        ("local", "nat", OUTPUT, -100),
        ("delivered", "nat", INPUT, 100),
        ("leaving", "nat", POSTROUTING, 100),
        ("passing", "filter", FORWARD, 0),
    ];
    let table = text(1, &format!("{PREFIX}{tap}"));
    let mut changes = vec![(NEW_TABLE, EXCLUSIVE, number(2, OWNED)), (NEW_CHAIN, 0, text(3, "ports"))];
    for (name, kind, hook, priority) in CHAINS {
        let hook = nest(HOOK, &[number(1, hook), number(2, priority.cast_unsigned())]);
        changes.push((NEW_CHAIN, 0, [text(3, name), hook, text(7, kind)].concat()));
    }
    let access = access_rules(tap, segment, access).into_iter().map(|steps| ("access", steps));
    for (chain, steps) in access.chain(rules(tap, segment, ports)) {
        changes.push((NEW_RULE, APPEND, [text(2, chain), nest(4, &steps)].concat()));
    }

    let netlink = open()?;
    let [begin, end] = [16, 17].map(|kind| message(kind, 0, &[vec![0, 0], SUBSYSTEM.to_be_bytes().into()]));
    for batch in changes.chunks(BATCH) {
        let mut messages = begin.clone();
        for ((kind, flags, fields), count) in batch.iter().zip(1..) {
            let flags = flags | CREATE | if count == batch.len() { ACKNOWLEDGE } else { 0 };
            messages.extend(message(*kind, flags, &[vec![IPV4, 0, 0, 0], table.clone(), fields.clone()]));
        }
        netlink.exchange(&[messages, end.clone()].concat())?;
    }
    Ok(netlink)
}

/// The kernel translates a flow as it did the first packet, so a client that went on sending while the port was closed
/// or another guest's would never reach this one.
pub fn forget_datagrams(ports: &[Port], is_local: impl Fn(Ipv4Addr) -> bool) -> io::Result<()> {
    const GET_FLOW: u16 = 1 << 8 | 1;
    const DELETE_FLOW: u16 = 1 << 8 | 2;
    const ORIGINAL: u16 = 1;
    let ports: Vec<_> = ports.iter().filter(|it| it.protocol == Protocol::Udp).map(|it| it.host).collect();
    if ports.is_empty() {
        return Ok(());
    }
    let if_ours = |body: &Vec<u8>| {
        let ends = Attributes(body.get(4..)?).inside(ORIGINAL)?;
        let (address, transport) = (ends.inside(1)?.array::<4>(2)?, ends.inside(2)?);
        let is_ours = transport.array(1)? == [17] && ports.contains(&u16::from_be_bytes(transport.array(3)?));
        (is_ours && is_local(address.into())).then(|| nest(ORIGINAL, &[ends.0.into()]))
    };
    let (netlink, header) = (open()?, vec![IPV4, 0, 0, 0]);
    for ends in netlink.dump(GET_FLOW, &header)?.iter().filter_map(if_ours) {
        // It may have expired since.
        _ = netlink.change(DELETE_FLOW, 0, &[header.clone(), ends]);
    }
    Ok(())
}

fn open() -> io::Result<Netlink> {
    Netlink::open(Some(rustix::net::netlink::NETFILTER))
}

/// Whether somebody else filters the IPv4 packets that the host passes on, or refuses those for itself by default. No
/// table can overrule another's refusal.
pub fn has_firewall() -> io::Result<bool> {
    const POLICY: u16 = 5;
    let is_in_the_way = |body: &Vec<u8>| {
        let (&[family, ..], rest) = body.split_first_chunk::<4>()?;
        let chain = Attributes(rest);
        let hook = u32::from_be_bytes(chain.inside(HOOK)?.array(1)?);
        let filters = hook == FORWARD || (hook == INPUT && chain.array(POLICY) == Some(DROP.to_be_bytes()));
        Some(matches!(family, INET | IPV4) && filters && !chain.text(1)?.starts_with(PREFIX))
    };
    Ok(open()?.dump(GET_CHAIN, &[0; 4])?.iter().filter_map(is_in_the_way).any(|is| is))
}
