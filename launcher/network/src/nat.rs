//! The rules that route a guest's tap, publish its ports and keep it off the host.

use std::ffi::{CStr, CString};
use std::io;
use std::net::{IpAddr, Ipv4Addr};

use nabla_netlink::Netlink;
use net_job::{Access, DNS, METADATA_SERVICES, Segment};
use netlink_bindings::nftables::{CmpOps, CtDirection, CtKeys, MetaKeys, PayloadBase};

use crate::nftables::{self, Hook, Item, Step};
use crate::{Port, Protocol};

const PREFIX: &str = "solo5-nabla-";
/// Where IP's header has them.
const SOURCE: u32 = 12;
const DESTINATION: u32 = 16;

/// A packet goes on to a rule's last step if it passes each of these.
type Test = Vec<Step>;

fn rule(chain: &'static CStr, tests: &[Test], action: Step) -> Item {
    Item::Rule(chain, [tests.concat(), vec![action]].concat())
}

fn is(value: Step, bytes: &[u8]) -> Test {
    vec![value, Step::Compare(CmpOps::Eq, bytes.into())]
}

fn is_not(value: Step, bytes: &[u8]) -> Test {
    vec![value, Step::Compare(CmpOps::Neq, bytes.into())]
}

fn starts_with(offset: u32, bytes: &[u8]) -> Test {
    is(Step::Payload(PayloadBase::NetworkHeader, offset, bytes.len().try_into().expect("a few bytes")), bytes)
}

fn has_address(offset: u32, address: Ipv4Addr) -> Test {
    starts_with(offset, &address.octets())
}

fn has_loopback(offset: u32) -> Test {
    starts_with(offset, &[127])
}

fn has_protocol(protocol: Protocol) -> Test {
    is(Step::Meta(MetaKeys::L4Proto), &[if protocol == Protocol::Tcp { 6 } else { 17 }])
}

fn is_for_port(protocol: Protocol, port: u16) -> Test {
    [has_protocol(protocol), is(Step::Payload(PayloadBase::TransportHeader, 2, 2), &port.to_be_bytes())].concat()
}

fn is_for_this_host() -> Test {
    is(Step::AddressType, &u32::from(libc::RTN_LOCAL).to_ne_bytes())
}

fn is_tracked_as(key: CtKeys, any_of: u32) -> Test {
    vec![Step::Tracking(key), Step::Mask(any_of), Step::Compare(CmpOps::Neq, vec![0; 4])]
}

/// Judges the guest's packets as it addressed them, before any translation.
fn access_rules(tap: u32, segment: &Segment, access: &Access, proxy_port: Option<u16>) -> Vec<Item> {
    const INVALID: u32 = 1;
    const LINK_LOCAL: [u8; 2] = [169, 254];
    let rule = |tests: &[Test], action| rule(c"access", tests, action);
    let mut rules = vec![
        rule(&[is_not(Step::Meta(MetaKeys::Iif), &tap.to_ne_bytes())], Step::Accept),
        rule(&[is(Step::Tracking(CtKeys::Direction), &[CtDirection::Reply as u8])], Step::Accept),
        // Such a packet would leave untranslated.
        rule(&[is_tracked_as(CtKeys::State, INVALID)], Step::Drop),
    ];
    for &server in access.name_servers.iter().chain([&segment.gateway]) {
        for protocol in [Protocol::Tcp, Protocol::Udp] {
            rules.push(rule(&[is_for_port(protocol, DNS), has_address(DESTINATION, server)], Step::Accept));
        }
    }
    if let Some(port) = proxy_port {
        rules.push(rule(&[is_for_port(Protocol::Udp, port), has_address(DESTINATION, segment.gateway)], Step::Accept));
    }
    // The host listens to broadcasts and multicasts too.
    let host = (!access.allows_host).then(|| is_not(Step::AddressType, &u32::from(libc::RTN_UNICAST).to_ne_bytes()));
    let metadata = METADATA_SERVICES.map(|address| has_address(DESTINATION, address));
    for closed in [starts_with(DESTINATION, &LINK_LOCAL)].into_iter().chain(metadata).chain(host) {
        rules.push(rule(&[closed.clone(), has_protocol(Protocol::Tcp)], Step::ResetTcp));
        rules.push(rule(&[closed], Step::RefuseByIcmp));
    }
    rules
}

fn routing_rules(tap: u32, segment: &Segment, access: &Access, ports: &[Port]) -> Vec<Item> {
    const ESTABLISHED_OR_RELATED: u32 = 6;
    const PUBLISHED: u32 = 32;
    let [from_tap, to_tap] = [MetaKeys::Iif, MetaKeys::Oif].map(|key| move || is(Step::Meta(key), &tap.to_ne_bytes()));
    let from_client = if segment.has_default_route { has_loopback(SOURCE) } else { Vec::new() };
    let mut rules = vec![
        // A neighbour can address a packet to 127.0.0.1, and mustn't reach a port that is published only there.
        rule(c"arriving", &[has_loopback(DESTINATION)], Step::Accept),
        rule(c"arriving", &[is_for_this_host()], Step::Jump(c"ports")),
        rule(c"local", &[is_for_this_host()], Step::Jump(c"ports")),
        rule(c"leaving", &[has_address(SOURCE, segment.guest)], Step::Masquerade),
        rule(c"leaving", &[to_tap(), from_client], Step::Masquerade),
        rule(c"passing", &[to_tap(), is_tracked_as(CtKeys::State, ESTABLISHED_OR_RELATED)], Step::Accept),
        rule(c"passing", &[to_tap(), is_tracked_as(CtKeys::Status, PUBLISHED)], Step::Accept),
        rule(c"passing", &[to_tap()], Step::Drop),
        // A name server on the loopback may answer only clients there.
        rule(
            c"delivered",
            &[from_tap(), has_loopback(DESTINATION)],
            Step::TranslateSource(Ipv4Addr::LOCALHOST.octets()),
        ),
    ];
    if let IpAddr::V4(server) = access.forwarders[0] {
        for protocol in [Protocol::Tcp, Protocol::Udp] {
            let question = [from_tap(), has_address(DESTINATION, segment.gateway), is_for_port(protocol, DNS)];
            rules.push(rule(c"questions", &question, Step::TranslateDestination(server.octets(), None)));
        }
    }
    for port in ports {
        let IpAddr::V4(address) = port.address else { continue };
        let address = if address.is_unspecified() { Vec::new() } else { has_address(DESTINATION, address) };
        let to_guest = Step::TranslateDestination(segment.guest.octets(), Some(port.guest));
        rules.push(rule(c"ports", &[is_for_port(port.protocol, port.host), address], to_guest));
    }
    rules
}

/// Returns the socket that owns the guest's table.
pub fn install(
    tap: u32,
    segment: &Segment,
    access: &Access,
    ports: &[Port],
    proxy_port: Option<u16>,
) -> io::Result<Netlink> {
    let chain = |name, kind, hook, priority| Item::BaseChain { name, kind, hook, priority };
    let mut items = vec![
        Item::Chain(c"ports"),
        // After the flow is known, and before it is translated.
        chain(c"access", c"filter", Hook::Prerouting, -150),
        // Before another guest's port 53 on all addresses.
        chain(c"questions", c"nat", Hook::Prerouting, -101),
        chain(c"arriving", c"nat", Hook::Prerouting, -100),
        chain(c"local", c"nat", Hook::Output, -100),
        chain(c"delivered", c"nat", Hook::Input, 100),
        chain(c"leaving", c"nat", Hook::Postrouting, 100),
        chain(c"passing", c"filter", Hook::Forward, 0),
    ];
    items.extend(access_rules(tap, segment, access, proxy_port));
    items.extend(routing_rules(tap, segment, access, ports));
    nftables::make_table(&CString::new(format!("{PREFIX}{tap}"))?, &items)
}

pub fn has_firewall() -> io::Result<bool> {
    nftables::has_firewall(PREFIX)
}
