//! The options whose effect shows only on a wire.

use std::net::SocketAddr;

use libos_net::{
    Bytes, Ends, Error, Family, Message, MtuDiscovery, NEVER, Notice, Options, Overrides, PerFamily, Protocol, Push,
    Stack, Via, events,
};
use smoltcp::wire::{Icmpv4Packet, Ipv4Packet};

use crate::wire::{CLIENT, SECOND, SERVER, Wire, host, server};

const ERRORS: PerFamily<bool> = PerFamily { v4: true, v6: true };

#[test]
fn a_clamped_window_holds_the_peer_s_flight_down() {
    let mut wire = Wire::plain();
    let listener = wire.listen(1);
    wire.stacks[SERVER].set_options(listener, Options { window_clamp: Some(3000), ..Options::default() });
    let [client, _] = wire.pair(listener, Family::V4);
    wire.write(CLIENT, client, &[0; 14_000]).unwrap();
    wire.stacks[CLIENT].flush();
    assert!((11_000..14_000).contains(&wire.stacks[CLIENT].info(client).unsent));
}

#[test]
fn a_closed_socket_waits_for_the_peer_s_end_as_long_as_it_was_told() {
    let mut wire = Wire::plain();
    let listener = wire.listen(1);
    let [client, _] = wire.pair(listener, Family::V4);
    wire.stacks[CLIENT].set_options(client, Options { fin_timeout: 5 * SECOND, ..Options::default() });
    wire.stacks[CLIENT].close(client);
    for left in [1, 0] {
        wire.pass(3 * SECOND);
        assert_eq!(wire.stacks[CLIENT].list().len(), left);
    }
}

#[test]
fn a_deferred_connection_is_accepted_with_its_first_data_or_when_the_time_is_up() {
    let mut wire = Wire::plain();
    let listener = wire.listen(4);
    wire.stacks[SERVER].set_options(listener, Options { defer_accept: 127 * SECOND, ..Options::default() });
    let [talker, _silent] = [(); 2].map(|()| wire.dial(Family::V4, server(Family::V4)));
    let accepted_after = |wire: &mut Wire, seconds| {
        wire.pass(seconds * SECOND);
        std::iter::from_fn(|| wire.stacks[SERVER].accept(listener).ok()).count()
    };
    assert_eq!(accepted_after(&mut wire, 10), 0);
    wire.write(CLIENT, talker, b"request").unwrap();
    assert_eq!([1, 110, 10].map(|seconds| accepted_after(&mut wire, seconds)), [1, 0, 1]);
}

#[test]
fn a_limit_on_unsent_data_holds_the_writer_back_and_loses_nothing() {
    for limit in [1, 16384] {
        let mut wire = Wire::plain();
        let listener = wire.listen(1);
        let sockets = wire.pair(listener, Family::V4);
        let options = Options { unsent_limit: Some(limit), ..Options::default() };
        wire.stacks[CLIENT].set_options(sockets[CLIENT], options.clone());
        while wire.write(CLIENT, sockets[CLIENT], &[0; 1460]).is_ok() {}
        assert!((limit..limit + 1460).contains(&wire.stacks[CLIENT].info(sockets[CLIENT]).unsent));
        assert_eq!(wire.stacks[CLIENT].poll(sockets[CLIENT]), 0);

        let sockets = wire.pair(listener, Family::V4);
        wire.stacks[CLIENT].set_options(sockets[CLIENT], options);
        wire.exchange(sockets, 300_000);
    }
}

#[test]
fn a_hurried_acknowledgement_is_not_delayed() {
    let mut wire = Wire::plain();
    let listener = wire.listen(1);
    let [client, accepted] = wire.pair(listener, Family::V4);
    let unacknowledged = |wire: &mut Wire, bytes| {
        wire.write(CLIENT, client, bytes).unwrap();
        wire.settle();
        wire.stacks[CLIENT].info(client).queued
    };
    assert_eq!(unacknowledged(&mut wire, b"x"), 1);
    wire.stacks[SERVER].hurry_acknowledgements(accepted);
    assert_eq!([b"", &b"y"[..]].map(|bytes| unacknowledged(&mut wire, bytes)), [0, 0]);
}

#[test]
fn an_urgent_byte_behind_much_data_is_found_despite_losses() {
    for offloads in [false, true] {
        let mut wire = Wire::new(offloads, 64 << 20, 0);
        let listener = wire.listen(1);
        let [client, accepted] = wire.pair(listener, Family::V4);
        wire.faults.loss = 30;
        assert_eq!(wire.write(CLIENT, client, &[1; 200_000]), Ok(200_000));
        let mut source = |into: &mut [u8]| std::io::Read::read(&mut &b"!"[..], into).unwrap();
        wire.stacks[CLIENT].write(client, 1, Push::Urgent, Bytes::Copied(&mut source)).unwrap();
        wire.write(CLIENT, client, &[1; 10]).unwrap();
        let mut read = vec![];
        while wire.stacks[SERVER].poll(accepted) & events::PRI == 0 {
            _ = wire.read(SERVER, accepted, &mut read);
            assert!(wire.step());
        }
        assert_eq!(wire.stacks[SERVER].take_urgent_byte(accepted, false), Ok(Some(b'!')));
        wire.pass(10 * SECOND);
        while wire.read(SERVER, accepted, &mut read).is_ok() {}
        assert!(read == [1; 200_010]);
    }
}

#[test]
fn a_silent_neighbour_is_an_error_only_for_who_asks() {
    let mut wire = Wire::plain();
    let nobody: SocketAddr = "10.0.0.9:53".parse().unwrap();
    let stack = &mut wire.stacks[CLIENT];
    let [asking, other] = [(); 2].map(|()| stack.open(Family::V4, Protocol::Udp));
    stack.set_options(asking, Options { receive_errors: ERRORS, ..Options::default() });
    for socket in [asking, other] {
        stack.send_datagram(socket, Some(nobody), Default::default(), b"question").unwrap();
    }
    wire.pass(5 * SECOND);
    let stack = &mut wire.stacks[CLIENT];
    assert_eq!([asking, other].map(|socket| stack.poll(socket) & events::ERR), [events::ERR, 0]);
    let failure = stack.take_failure(asking).unwrap();
    assert_eq!(
        (failure.error, failure.destination, &*failure.bytes),
        (Error::HostUnreachable, nobody, &b"question"[..])
    );
    assert_eq!((stack.poll(asking), stack.buffered()), (events::OUT, 0));
}

#[test]
fn a_path_s_mtu_is_learnt_and_then_refuses_or_cuts_a_datagram() {
    let mut wire = Wire::plain();
    let [client, listener] = wire.stacks.each_mut().map(|stack| stack.open(Family::V4, Protocol::Udp));
    wire.stacks[SERVER].bind(listener, server(Family::V4)).unwrap();
    wire.stacks[CLIENT].connect(client, server(Family::V4)).unwrap();
    let send = |wire: &mut Wire, v4, length| {
        let options = Options { mtu_discovery: PerFamily { v4, v6: v4 }, receive_errors: ERRORS, ..Options::default() };
        wire.stacks[CLIENT].set_options(client, options);
        wire.stacks[CLIENT].send_datagram(client, None, Default::default(), &vec![0; length])?;
        wire.tape = Some(vec![]);
        wire.settle();
        Ok(Vec::from_iter(wire.tape.take().unwrap().into_iter().filter(|frame| frame[12..14] == [8, 0])))
    };
    assert_eq!(send(&mut wire, MtuDiscovery::Do, 1473), Err(Error::TooLong));
    assert_eq!(wire.stacks[CLIENT].take_failure(client).unwrap().mtu, 1500);
    let frame = send(&mut wire, MtuDiscovery::Do, 1472).unwrap().remove(0);
    assert!(Ipv4Packet::new_unchecked(&frame[14..]).dont_frag());

    let (ours, too_big) = (host(CLIENT, Family::V4), [3, 4, 0, 0, 0, 0, 4, 0]);
    let raw = wire.stacks[SERVER].open(Family::V4, Protocol::Raw(1));
    let mut message = [&too_big, &frame[14..100]].concat();
    Icmpv4Packet::new_unchecked(&mut message).fill_checksum();
    wire.stacks[SERVER].send_datagram(raw, Some((ours, 0).into()), Default::default(), &message).unwrap();
    wire.settle();
    assert_eq!(wire.stacks[CLIENT].take_failure(client).unwrap().mtu, 1024);
    assert_eq!(wire.stacks[CLIENT].path_mtu(client), Ok(1024));
    let frames = [MtuDiscovery::Probe, MtuDiscovery::Want, MtuDiscovery::Do]
        .map(|it| send(&mut wire, it, 1400).map(|it| it.len()));
    assert_eq!(frames, [Ok(1), Ok(2), Err(Error::TooLong)]);
}

#[test]
fn without_routing_only_neighbours_are_reached() {
    let mut wire = Wire::plain();
    let stack = &mut wire.stacks[CLIENT];
    let mut interface = stack.interface().unwrap().clone();
    interface.gateways.push(host(SERVER, Family::V4));
    stack.attach(interface, Box::new(wire.outboxes[CLIENT].clone()));
    let (far, socket) = ("10.1.0.1:80".parse().unwrap(), stack.open(Family::V4, Protocol::Udp));
    let mut send =
        |to, dont_route| stack.send_datagram(socket, Some(to), Overrides { dont_route, ..Default::default() }, b"");
    assert_eq!(
        [send(far, false), send(server(Family::V4), true), send(far, true)],
        [Ok(()), Ok(()), Err(Error::NetworkUnreachable)]
    );
    let stream = stack.open(Family::V4, Protocol::Tcp);
    stack.set_options(stream, Options { dont_route: true, ..Options::default() });
    assert_eq!(stack.connect(stream, far), Err(Error::NetworkUnreachable));
}

#[test]
fn the_user_s_time_out_ends_a_connection_on_time() {
    let mut wire = Wire::plain();
    let listener = wire.listen(1);
    let [client, _] = wire.pair(listener, Family::V4);
    wire.stacks[CLIENT].set_options(client, Options { user_timeout: Some(7 * SECOND), ..Options::default() });
    wire.faults.loss = 1000;
    wire.write(CLIENT, client, b"lost").unwrap();
    for (time, error) in [(SECOND * 69 / 10, None), (SECOND / 5, Some(Error::TimedOut))] {
        wire.pass(time);
        assert_eq!(wire.stacks[CLIENT].take_error(client), error);
    }
}

#[test]
fn a_router_is_told_of_the_user_s_time_out_and_can_report_its_end() {
    for (has_router, family) in [(false, Family::V4), (true, Family::V4), (true, Family::V6)] {
        let mut wire = Wire::new(true, 1 << 20, 0);
        wire.stacks[CLIENT].interface_mut().unwrap().has_router = has_router;
        let listener = wire.listen(1);
        let [client, _] = wire.pair(listener, family);
        let ends = Ends { local: server(family), remote: wire.stacks[CLIENT].local_address(client) };
        let told = |wire: &mut Wire| {
            let read = |frame: &Vec<u8>| match Message::decode(frame)? {
                Message::Notice(notice) => Some((notice.ends, notice.user_timeout)),
                _ => None,
            };
            Vec::from_iter(wire.outboxes[CLIENT].0.take().iter().filter_map(read))
        };
        let notice = |milliseconds| Vec::from_iter(has_router.then_some((ends, milliseconds)));
        wire.stacks[CLIENT].set_options(client, Options { user_timeout: Some(3 * SECOND), ..Options::default() });
        assert_eq!(told(&mut wire), notice(3000));
        wire.pass(2 * SECOND);
        [b"x", b"y"].into_iter().for_each(|bytes| assert_eq!(wire.write(CLIENT, client, bytes), Ok(1)));
        assert_eq!(told(&mut wire), notice(3000));
        wire.stacks[CLIENT].set_options(client, Options::default());
        assert_eq!(told(&mut wire), notice(0));

        wire.stacks[CLIENT].receive(&Message::Notice(Notice::expired(ends)).encode());
        assert_eq!(wire.stacks[CLIENT].take_error(client), has_router.then_some(Error::TimedOut));
    }
}

#[test]
fn the_most_extreme_options_carry_a_stream() {
    for (size, time) in [(1, NEVER), (usize::MAX, NEVER - 1)] {
        let mut wire = Wire::new(true, usize::MAX, 0);
        let options = Options {
            send_buffer: Some(size.max(4096)),
            receive_buffer: Some(size.max(4096)),
            max_segment: Some(size - 1),
            unsent_limit: Some(size),
            keep_alive: true,
            keep_idle: time,
            keep_interval: time,
            user_timeout: Some(time),
            ..Options::default()
        };
        let listener = wire.listen(usize::MAX);
        wire.stacks[SERVER].set_options(listener, options.clone());
        let sockets = wire.pair(listener, Family::V4);
        wire.stacks[CLIENT].set_options(sockets[CLIENT], options);
        wire.faults.loss = 20;
        wire.exchange(sockets, 50_000);
    }
}

#[test]
fn a_group_on_loopback_has_its_mtu_without_a_device() {
    for v4 in [MtuDiscovery::Do, MtuDiscovery::Probe] {
        let mut stack = Stack::new([0; 16], 1 << 20);
        let socket = stack.open(Family::V4, Protocol::Udp);
        stack.set_options(socket, Options { mtu_discovery: PerFamily { v4, v6: v4 }, ..Options::default() });
        let (to, overrides) =
            ("239.1.2.3:80".parse().ok(), Overrides { via: Some(Via::Loopback), ..Default::default() });
        let outcomes = [65_507, 65_508].map(|length| stack.send_datagram(socket, to, overrides, &vec![0; length]));
        assert_eq!(outcomes, [Ok(()), Err(Error::TooLong)]);
    }
}
