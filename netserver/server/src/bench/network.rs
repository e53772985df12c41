//! Guests on one network, of which one is hostile.

use std::net::Ipv4Addr;

use libos_net::{Bundle, Message};
use net_job::{Network, Segment};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Name, Packet, Question, RCODE, TYPE};
use smoltcp::wire::{IpProtocol, Ipv4Packet};

use super::{Bench, ETHERNET, OPEN, SEGMENT, Wire, datagram, frame};
use crate::pod::GATEWAY_MAC;

const ADDRESSES: [Ipv4Addr; 3] = [Ipv4Addr::new(10, 0, 2, 3), Ipv4Addr::new(10, 0, 2, 4), Ipv4Addr::new(10, 0, 2, 5)];
const PAYLOAD: usize = ETHERNET + 28;

/// The first guest has offloads if that is asked for, and an egress policy.
fn three_guests(offloads: bool) -> (Bench, [Wire; 3]) {
    let (subnet, gateway, ipv6_prefix) = ("10.0.2.0/24".parse().unwrap(), SEGMENT.gateway, SEGMENT.ipv6.unwrap());
    let network = Network { name: "App".into(), subnet, gateway, ipv6_prefix, has_ipv6: false, is_internal: false };
    let mut bench = Bench::new(Some(network));
    let wires = [0, 1, 2].map(|it| {
        let segment = Segment { guest: ADDRESSES[it], offloads: offloads && it == 0, ..SEGMENT };
        bench.add(segment, ["a", "B", "c"][it], &["*.test"][..usize::from(it == 0)])
    });
    (bench, wires)
}

fn query(name: &str, kind: TYPE) -> Vec<u8> {
    let mut query = Packet::new_query(7);
    query.questions.push(Question::new(Name::new_unchecked(name), kind.into(), CLASS::IN.into(), false));
    query.build_bytes_vec().unwrap()
}

/// The first guest asks.
fn ask(bench: &mut Bench, wire: &Wire, name: &str, kind: TYPE) -> (RCODE, Vec<String>) {
    wire.socket.send(&datagram(ADDRESSES[0], SEGMENT.gateway, 53, &query(name, kind))).unwrap();
    bench.turn();
    let frame = wire.take().pop().unwrap();
    let reply = Packet::parse(&frame[PAYLOAD..]).unwrap();
    let text = |data: &RData| match data {
        RData::A(it) => Ipv4Addr::from(it.address).to_string(),
        RData::PTR(it) => it.0.to_string(),
        other => panic!("{other:?}"),
    };
    let mut answers: Vec<_> = reply.answers.iter().map(|it| text(&it.rdata)).collect();
    answers.sort();
    (reply.rcode(), answers)
}

#[test]
fn names_are_answered_in_any_case_and_by_any_worker_until_their_guest_ends() {
    let (mut bench, mut wires) = three_guests(false);
    bench.replace_worker(None);
    let found = |answers: &[&str]| (RCODE::NoError, answers.iter().map(ToString::to_string).collect());
    for name in ["b", "B.app"] {
        assert_eq!(ask(&mut bench, &wires[0], name, TYPE::A), found(&["10.0.2.4"]));
    }
    assert_eq!(ask(&mut bench, &wires[0], "b", TYPE::AAAA), found(&[]));
    assert_eq!(ask(&mut bench, &wires[0], "5.2.0.10.in-addr.arpa", TYPE::PTR), found(&["c.App"]));
    assert_eq!(ask(&mut bench, &wires[0], "all", TYPE::A), found(&["10.0.2.3", "10.0.2.4", "10.0.2.5"]));
    // The policy allows it, and there is no server to ask.
    assert_eq!(ask(&mut bench, &wires[0], "x.test", TYPE::A).0, RCODE::ServerFailure);
    wires[1].life = None;
    bench.turn();
    for name in ["b", "4.2.0.10.in-addr.arpa", "test", "x.test.example"] {
        assert_eq!(ask(&mut bench, &wires[0], name, TYPE::A), (RCODE::NameError, Vec::new()), "{name}");
    }
}

#[test]
fn a_crash_costs_only_the_guest_that_was_being_served_its_network() {
    let (mut bench, wires) = three_guests(false);
    bench.server.journal.root.serving.set(1);
    bench.replace_worker(Some(libc::SIGABRT));
    for from in [0, 1] {
        wires[from].socket.send(&datagram(ADDRESSES[from], ADDRESSES[2], 7, &[u8::try_from(from).unwrap()])).unwrap();
    }
    bench.turn();
    assert_eq!(wires[2].take().iter().map(|frame| frame[PAYLOAD]).collect::<Vec<_>>(), [1]);
}

#[test]
fn a_long_segment_is_cut_for_a_guest_without_offloads() {
    let (mut bench, wires) = three_guests(true);
    let data: Vec<_> = (0..=255).cycle().take(5000).collect();
    let header = [1 << 16 | 2, 1000, 0, 0x5011_ffff, 0_u32].map(u32::to_be_bytes);
    let whole = frame(ADDRESSES[0], ADDRESSES[1], IpProtocol::Tcp, &[header.as_flattened(), &data].concat());
    wires[0].socket.send(&[&[0; 10], &whole[..]].concat()).unwrap();
    bench.turn();
    let mut heard = Vec::<u8>::new();
    for frame in wires[1].take() {
        let segment = smoltcp::wire::TcpPacket::new_checked(&frame[ETHERNET + 20..]).unwrap();
        assert!(frame.len() <= 1514 && segment.verify_checksum(&ADDRESSES[0].into(), &ADDRESSES[1].into()));
        assert_eq!(segment.seq_number(), smoltcp::wire::TcpSeqNumber(1000) + heard.len());
        heard.extend(segment.payload());
        assert_eq!(segment.fin(), heard.len() == data.len());
    }
    assert_eq!(heard, data);
}

fn hostile_message() -> impl Strategy<Value = Vec<u8>> {
    let all =
        [&ADDRESSES[..], &[SEGMENT.gateway, OPEN, Ipv4Addr::BROADCAST, Ipv4Addr::LOCALHOST, [127, 0, 0, 11].into()]];
    let address = || select(all.concat());
    let source = || prop_oneof![Just(ADDRESSES[0]), address()];
    let bytes = || prop::collection::vec(any::<u8>(), 0..60);
    let payload =
        prop_oneof![bytes(), select(vec![query("all", TYPE::A), query("x.test", TYPE::A), query("x", TYPE::MX)])];
    let frame = prop_oneof![
        (source(), address(), select(&[7, 53][..]), payload)
            .prop_map(|(from, to, port, it)| datagram(from, to, port, &it)),
        (source(), address(), select(&[1, 6, 58, 99][..]), bytes()).prop_map(|(from, to, kind, it)| frame(
            from,
            to,
            kind.into(),
            &it
        )),
    ];
    let flags = select(&[0, 0, 0, 1, 0x20, 0x40, 0x60, 0x80, 0x81, 0x83, 0x84][..]);
    (flags, any::<[u8; 9]>(), frame, prop::collection::vec(any::<(Index, u8)>(), 0..3)).prop_map(
        |(flags, rest, mut frame, changes)| {
            changes.into_iter().for_each(|(at, byte)| *at.get_mut(&mut frame) = byte);
            if let Ok(mut packet) = Ipv4Packet::new_checked(&mut frame[ETHERNET..]) {
                packet.fill_checksum();
            }
            [&[flags][..], &rest, &frame].concat()
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 200, ..ProptestConfig::default() })]
    #[test]
    fn a_hostile_guest_forges_no_address_hears_no_other_and_passes_no_policy(
        messages in prop::collection::vec((hostile_message(), any::<bool>()), 0..80),
    ) {
        let (mut bench, wires) = three_guests(true);
        for (message, is_bundled) in messages {
            let head = [&[0x80][..], &u16::try_from(message.len()).unwrap().to_le_bytes()].concat();
            wires[0].socket.send(&[&head[..3 * usize::from(is_bundled)], &message].concat()).unwrap();
            wires[1].socket.send(&datagram(ADDRESSES[1], ADDRESSES[2], 7, b"between us")).unwrap();
            bench.turn();
            prop_assert!(wires[0].take().iter().all(|frame| !frame.windows(10).any(|it| it == b"between us")));
            let (honest, others): (Vec<_>, _) = wires[2].take().into_iter().partition(|it| it.ends_with(b"between us"));
            prop_assert_eq!(honest.len(), 1);
            for frame in [others, wires[1].take()].concat() {
                prop_assert_eq!(Ipv4Packet::new_checked(&frame[ETHERNET..]).unwrap().src_addr(), ADDRESSES[0]);
            }
        }
        prop_assert_eq!(bench.server.switch.gateways[0].as_ref().unwrap().connections(), 0);
    }
}

#[test]
fn a_question_that_is_costly_to_parse_is_refused_unread() {
    let (mut bench, wires) = three_guests(false);
    let plain = query("b", TYPE::A);
    let with_record = [&plain[..7], &[1], &plain[8..], &[0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4, 1, 2, 3, 4]].concat();
    for bytes in [with_record, [&plain[..], &[0; 1100]].concat()] {
        wires[0].socket.send(&datagram(ADDRESSES[0], SEGMENT.gateway, 53, &bytes)).unwrap();
        bench.turn();
        assert_eq!(Packet::parse(&wires[0].take()[0][PAYLOAD..]).unwrap().rcode(), RCODE::NotImplemented);
    }
}

#[test]
fn neighbour_discovery_reaches_no_other_guest_behind_any_header() {
    let (mut bench, wires) = three_guests(false);
    let [from, to] = [0, 1].map(|it| SEGMENT.on_ipv6(ADDRESSES[it]).unwrap().octets());
    let (fragment, options) = (|next| [next, 0, 0, 0, 0, 0, 0, 7], |next| [next, 0, 1, 4, 0, 0, 0, 0]);
    let ways = [(58, vec![]), (44, vec![fragment(60), options(58)]), (44, vec![fragment(44), fragment(58)])];
    for (kind, (next, headers)) in [128, 134, 136].into_iter().flat_map(|kind| ways.iter().map(move |way| (kind, way)))
    {
        let payload = [headers.as_flattened(), &[kind], &[0; 31]].concat();
        let head = [0x86, 0xdd, 0x60, 0, 0, 0, 0, u8::try_from(payload.len()).unwrap(), *next, 255];
        wires[0].socket.send(&[&GATEWAY_MAC[..], &SEGMENT.mac, &head, &from, &to, &payload].concat()).unwrap();
        bench.turn();
        assert_eq!(wires[1].take().len(), usize::from(kind == 128 && headers.is_empty()), "{kind} {headers:?}");
    }
}

#[test]
fn a_guest_reports_errors_only_about_packets_that_were_for_it() {
    let (mut bench, wires) = three_guests(false);
    for about in [0, 2] {
        let quote = &datagram(ADDRESSES[1], ADDRESSES[about], 7, b"")[ETHERNET..];
        let error = frame(ADDRESSES[0], ADDRESSES[1], IpProtocol::Icmp, &[&[3, 3, 0, 0, 0, 0, 0, 0], quote].concat());
        wires[0].socket.send(&error).unwrap();
        bench.turn();
        assert_eq!(wires[1].take().len(), usize::from(about == 0));
    }
}

#[test]
fn a_new_worker_has_guests_look_for_peers_that_it_may_have_lost() {
    let (mut bench, wires) = three_guests(true);
    bench.turn();
    wires[0].take();
    bench.replace_worker(None);
    bench.turn();
    let expected = Message::Departure(Ipv4Addr::UNSPECIFIED.into()).encode();
    assert!(wires[0].take().iter().any(|datagram| Bundle::messages(datagram).any(|it| it == expected)));
}
