use linux_raw_sys::net::{AF_INET, SOCK_STREAM};
use proptest::prelude::*;
use proptest::sample::select;

use super::message::Body;
use super::*;
use crate::net::inet::network;
use crate::net::{interfaces, socket};

struct Nowhere;

impl libos_net::Device for Nowhere {
    fn transmit(&mut self, _: &[u8]) {}
}

/// Mostly small numbers, families and prefixes, or hardly a request would get past its first check.
fn bytes(length: impl Into<prop::collection::SizeRange>) -> impl Strategy<Value = Vec<u8>> {
    let likely = select(&[0, 0, 0, 0, 0, 0, 0, 1, 2, 2, 4, 6, 8, 10, 24, 64, 128, 254, 255][..]);
    prop::collection::vec(prop_oneof![9 => likely, 1 => any::<u8>()], length)
}

fn request() -> impl Strategy<Value = (bool, Vec<u8>)> {
    let data = prop_oneof![Just(vec![2, 0, 0, 0]), bytes(4), bytes(6), bytes(16), bytes(0..40)];
    let attributes = prop::collection::vec((0..9_u32, data), 0..3);
    let thing = select(&[(16, 16), (20, 8), (24, 12), (28, 12), (32, 12), (20, 56), (20, 24)][..]);
    let parts =
        (thing, 0..4_u32, select(&[1, 5, 0x301, 0x505, 0x605][..]), select(&[1, 2, 2, 10][..]), bytes(56), 0..3_u8);
    (parts, attributes).prop_map(|(((thing, size), action, flags, family, mut head, index), attributes)| {
        let is_diag = size > 16;
        head[0] = family;
        match size {
            56 => head[1..8].copy_from_slice(&[6, 0xff, 0, 0xff, 0xff, 0, 0]),
            _ if thing == 24 => head[2..8].copy_from_slice(&[0, 0, 254, 0, 0, 1]),
            _ => head[2..8].copy_from_slice(&[0, 0, index, 0, 0, 0]),
        }
        head.truncate(size);
        let body = attributes.into_iter().fold(Body(head), |body, (kind, data)| body.with(kind, data));
        (is_diag, message::encode(if is_diag { thing } else { thing + action }, flags, 7, 0, &body.0))
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 150, ..crate::testing::seeded() })]
    #[test]
    fn any_requests_get_well_formed_answers_and_leave_the_stack_routing(
        requests in prop::collection::vec((request(), prop::option::weighted(0.1, 0..90_usize)), 40),
    ) {
        let task = crate::testing::start();
        task.thread().change_credentials(|it| it.capabilities.effective = u64::MAX);
        let cx: &mut Context = task;
        let subnets = vec![libos_net::Subnet { address: [10, 0, 0, 2].into(), prefix: 8 }];
        let interface = libos_net::Interface { mtu: 1500, subnets, ..Default::default() };
        network(cx).act(cx, |stack| stack.attach(interface, Box::new(Nowhere)));
        network(cx).look(cx, |stack| stack.loopback_subnets().clear());
        let listener = socket(AF_INET, SOCK_STREAM, 0, cx).unwrap();
        listener.listen(1, cx).unwrap();
        let sockets = [NETLINK_ROUTE, NETLINK_SOCK_DIAG].map(|protocol| Netlink::new(SOCK_RAW, protocol, cx).unwrap());
        sockets[0].groups.set(u64::MAX);
        for ((is_diag, mut bytes), cut) in requests {
            bytes.truncate(cut.unwrap_or(usize::MAX));
            let (length, socket) = (bytes.len().saturate::<u32>().to_ne_bytes(), &sockets[usize::from(is_diag)]);
            bytes.iter_mut().zip(length).for_each(|(byte, value)| *byte = value);
            prop_assert_eq!(socket.send(&mut Source::slice(&bytes), &mut Outgoing::default(), cx), Ok(bytes.len()));
            let mut answer = [0; 4096];
            while let Ok(length) = socket.receive(&mut Sink::slice(&mut answer), &mut Incoming::default(), cx) {
                prop_assert_eq!(message::requests(&answer[..length]).map(|it| it.whole.len().next_multiple_of(4)).sum::<usize>(), length);
            }
        }
        for route in interfaces::by_index(interfaces::ETHERNET, cx).unwrap().routes {
            network(cx).act(cx, |stack| {
                let id = stack.open(libos_net::Family::V6, libos_net::Protocol::Udp);
                _ = stack.send_datagram(id, Some((route.to.address, 9).into()), Default::default(), &[0; 2000]);
                stack.close(id);
            });
        }
        sockets.into_iter().for_each(|socket| socket.close(cx));
        listener.close(cx);
    }
}
