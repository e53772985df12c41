use std::net::SocketAddr;

use libos_net::{Error, Family, Protocol, SocketId, events};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use smoltcp::wire::{Ipv4Packet, TcpPacket};

use crate::wire::{CLIENT, SECOND, SERVER, Wire, host, server};

/// Where the IP packet starts, with offloads.
pub const IP: usize = 10 + 14;

/// Mends the IPv4 header and has the host vouch for the rest, so that a changed frame gets past the checksums.
pub fn vouch_for(frame: &mut [u8]) {
    if frame.get(IP - 2..IP) == Some(&[8, 0])
        && let Ok(mut packet) = Ipv4Packet::new_checked(&mut frame[IP..])
    {
        packet.fill_checksum();
    }
    frame.iter_mut().take(1).for_each(|flags| *flags = 2);
}

/// Leaves the server with connections that have data under way, and returns frames of every kind that it was sent.
fn record(wire: &mut Wire) -> (SocketId, Vec<Vec<u8>>) {
    wire.tape = Some(vec![]);
    let listener = wire.listen(8);
    let mut accepted = vec![];
    for family in [Family::V4, Family::V6] {
        let [client, ours] = wire.pair(listener, family);
        wire.write(CLIENT, client, &[1; 3000]).unwrap();
        wire.write(SERVER, ours, &[2; 3000]).unwrap();
        accepted.push(ours);
        let group = if family == Family::V4 { "239.1.2.3" } else { "ff15::7" }.parse().unwrap();
        for stack in &mut wire.stacks {
            let member = stack.open(family, Protocol::Udp);
            stack.join(member, None, group).unwrap();
        }
        for (side, to) in [(CLIENT, server(family)), (SERVER, SocketAddr::new(host(CLIENT, family), 9))] {
            let socket = wire.stacks[side].open(family, Protocol::Udp);
            wire.stacks[side].send_datagram(socket, Some(to), Default::default(), &[3; 2000]).unwrap();
        }
    }
    wire.settle();
    for socket in accepted {
        wire.write(SERVER, socket, &[4; 100_000]).unwrap();
    }
    wire.outboxes[SERVER].0.take();
    (listener, wire.tape.take().unwrap())
}

fn byte() -> impl Strategy<Value = u8> {
    prop_oneof![any::<u8>(), prop::sample::select(&[0, 1, 0x7f, 0x80, 0xff][..])]
}

/// How far a sequence number is from the right one.
pub fn offset(most: i32) -> impl Strategy<Value = i32> {
    prop_oneof![12 => -3000..most, 1 => prop::sample::select(&[i32::MIN, i32::MIN + 1, -4 << 20, 8 << 20, i32::MAX][..])]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 400, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn changed_frames_leave_the_stack_serving(
        changes in prop::collection::vec((any::<Index>(), prop::collection::vec((IP - 2..IP + 80, byte()), 1..4), prop::option::weighted(0.1, 0..120usize)), 150),
    ) {
        let mut wire = Wire::new(true, 1 << 20, 0);
        let (listener, tape) = record(&mut wire);
        for (which, bytes, cut) in changes {
            let mut frame = which.get(&tape).clone();
            for (at, value) in bytes {
                frame.iter_mut().skip(at).take(1).for_each(|byte| *byte = value);
            }
            frame.truncate(cut.unwrap_or(usize::MAX));
            vouch_for(&mut frame);
            wire.stacks[SERVER].receive(&frame);
        }
        // Whoever can see a connection's numbers can ruin it, so the old client is cut off.
        wire.faults.loss = 1000;
        wire.pass(100 * SECOND);
        wire.faults.loss = 0;
        while wire.stacks[SERVER].accept(listener).is_ok() {}
        let Wire { stacks: [client, _], outboxes: [outbox, _], .. } = Wire::new(true, 1 << 20, 9);
        (wire.stacks[CLIENT], wire.outboxes[CLIENT]) = (client, outbox);
        let sockets = wire.pair(listener, Family::V4);
        wire.exchange(sockets, 5000);
    }
}

#[test]
fn a_reset_must_have_the_exact_number() {
    let mut wire = Wire::new(true, 1 << 20, 0);
    let listener = wire.listen(1);
    let [client, accepted] = wire.pair(listener, Family::V4);
    wire.stacks[CLIENT].disconnect(client);
    let exact = wire.outboxes[CLIENT].0.take().pop_back().unwrap();
    let mut guessed = exact.clone();
    let mut tcp = TcpPacket::new_unchecked(&mut guessed[IP + 20..]);
    tcp.set_seq_number(tcp.seq_number() + 100);
    for (frame, outcome) in [(guessed, Error::WouldBlock), (exact, Error::Reset)] {
        wire.stacks[SERVER].receive(&frame);
        assert_eq!(wire.read(SERVER, accepted, &mut vec![]), Err(outcome));
    }
}

#[test]
fn a_datagram_is_dropped_if_it_is_corrupt_or_claims_to_be_from_loopback() {
    let mut wire = Wire::new(true, 1 << 20, 0);
    let [client, listener] = wire.stacks.each_mut().map(|stack| stack.open(Family::V4, Protocol::Udp));
    wire.stacks[SERVER].bind(listener, "0.0.0.0:80".parse().unwrap()).unwrap();
    wire.settle();
    wire.tape = Some(vec![]);
    wire.stacks[CLIENT].send_datagram(client, Some(server(Family::V4)), Default::default(), b"hello").unwrap();
    wire.settle();
    wire.stacks[SERVER].take_datagram(listener, false).unwrap();
    let honest = wire.tape.take().unwrap().pop().unwrap();

    let changed = |at: usize, vouched| {
        let mut frame = honest.clone();
        frame[IP + at] = 127;
        if vouched {
            vouch_for(&mut frame);
        }
        frame
    };
    // The source, the destination, and the data without and with the host's word for it.
    for (frame, arrives) in
        [(changed(12, true), false), (changed(16, true), false), (changed(28, false), false), (changed(28, true), true)]
    {
        wire.stacks[SERVER].receive(&frame);
        assert_eq!(wire.stacks[SERVER].poll(listener) & events::IN != 0, arrives);
    }
}
