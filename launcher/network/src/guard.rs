//! A filter on a guest's tap that drops forged frames. A guest writes raw Ethernet, which a container without
//! `CAP_NET_RAW` can't.

use std::net::{IpAddr, Ipv6Addr};

type Program = Vec<[u8; 8]>;

/// So that the program stays within the kernel's 4096 instructions.
pub const MOST_ADDRESSES: usize = 64;

const LOAD_WORD: u16 = 0x20;
const LOAD_HALF: u16 = 0x28;
const LOAD_BYTE: u16 = 0x30;
const JUMP: u16 = 0x05;
const JUMP_IF_EQUAL: u16 = 0x15;
const RETURN: u16 = 0x06;
/// On to the next filter.
const PASS: u32 = u32::MAX;
const DROP: u32 = 2;
/// Not an offset: the kernel has taken the tag out of the frame.
const HAS_VLAN_TAG: u32 = 0xffff_f030;

const SOURCE_MAC: u32 = 6;
const ETHER_TYPE: u32 = 12;
const ARP_SENDER_MAC: u32 = 22;
const ARP_SENDER: u32 = 28;
const IPV4_SOURCE: u32 = 26;
const IPV4_DESTINATION: u32 = 30;
const IPV6_NEXT_HEADER: u32 = 20;
const IPV6_SOURCE: u32 = 22;
const ICMPV6_TYPE: u32 = 54;
const ADVERTISED_TARGET: u32 = 62;

fn instruction(code: u16, [if_so, if_not]: [u8; 2], value: u32) -> [u8; 8] {
    let ([a, b], [c, d, e, f]) = (code.to_ne_bytes(), value.to_ne_bytes());
    [a, b, if_so, if_not, c, d, e, f]
}

fn verdict(value: u32) -> Program {
    vec![instruction(RETURN, [0; 2], value)]
}

fn skip(program: &Program) -> [u8; 8] {
    instruction(JUMP, [0; 2], u32::try_from(program.len()).unwrap_or(u32::MAX))
}

/// Runs `then` if the frame has `bytes` at `offset`.
fn when(offset: u32, bytes: &[u8], then: Program) -> Program {
    let (load, width) = match bytes.len() {
        0 => return then,
        1 => (LOAD_BYTE, 1_u8),
        2 | 3 => (LOAD_HALF, 2),
        _ => (LOAD_WORD, 4),
    };
    let (head, tail) = bytes.split_at(width.into());
    let value = head.iter().fold(0, |value, byte| value << 8 | u32::from(*byte));
    let rest = when(offset + u32::from(width), tail, then);
    [vec![instruction(load, [0; 2], offset), instruction(JUMP_IF_EQUAL, [1, 0], value), skip(&rest)], rest].concat()
}

/// Drops the frame unless it has one of `choices` at `offset`.
fn require(offset: u32, choices: &[impl AsRef<[u8]>]) -> Program {
    let add = |rest: Program, bytes: &[u8]| [when(offset, bytes, vec![skip(&rest)]), rest].concat();
    choices.iter().rev().map(AsRef::as_ref).fold(verdict(DROP), add)
}

fn link_local([a, b, c, d, e, f]: [u8; 6]) -> [u8; 16] {
    [0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f]
}

/// Passes ARP, IPv4 and IPv6 from the guest's own addresses, unless it is for a loopback address or speaks as a router.
pub fn program(mac: [u8; 6], addresses: &[IpAddr]) -> Program {
    const TCP_UDP_FRAGMENT_ICMP: [[u8; 1]; 4] = [[6], [17], [44], [58]];
    const ROUTER_ADVERTISEMENT: u8 = 134;
    const NEIGHBOUR_ADVERTISEMENT: u8 = 136;
    const REDIRECT: u8 = 137;

    let (mut ipv4, mut ipv6) = (Vec::new(), Vec::new());
    for address in addresses {
        match address {
            IpAddr::V4(address) => ipv4.push(address.octets()),
            IpAddr::V6(address) => ipv6.push(address.octets()),
        }
    }
    if !ipv6.is_empty() {
        ipv6.extend([link_local(mac), Ipv6Addr::UNSPECIFIED.octets()]);
    }
    let arp = [require(ARP_SENDER_MAC, &[mac]), require(ARP_SENDER, &ipv4), verdict(PASS)];
    let version_4 = [require(IPV4_SOURCE, &ipv4), when(IPV4_DESTINATION, &[127], verdict(DROP)), verdict(PASS)];
    let discovery = [
        when(ICMPV6_TYPE, &[ROUTER_ADVERTISEMENT], verdict(DROP)),
        when(ICMPV6_TYPE, &[REDIRECT], verdict(DROP)),
        when(ICMPV6_TYPE, &[NEIGHBOUR_ADVERTISEMENT], require(ADVERTISED_TARGET, &ipv6)),
    ];
    let version_6 = [
        require(IPV6_SOURCE, &ipv6),
        // Other headers could hide a discovery message. Hosts ignore one in fragments.
        require(IPV6_NEXT_HEADER, &TCP_UDP_FRAGMENT_ICMP),
        when(IPV6_NEXT_HEADER, &[58], discovery.concat()),
        verdict(PASS),
    ];
    [
        require(HAS_VLAN_TAG, &[[0; 4]]),
        require(SOURCE_MAC, &[mac]),
        when(ETHER_TYPE, &[8, 0], version_4.concat()),
        when(ETHER_TYPE, &[8, 6], arp.concat()),
        when(ETHER_TYPE, &[0x86, 0xdd], version_6.concat()),
        verdict(DROP),
    ]
    .concat()
}
