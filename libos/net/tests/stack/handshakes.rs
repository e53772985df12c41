//! SYN cookies and timestamps, and a listener that gets any segments at all.

use libos_net::{Error, Family, NEVER, SocketId};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use smoltcp::wire::{Ipv4Packet, TcpPacket, TcpSeqNumber};

use crate::hostile::{IP, offset, vouch_for};
use crate::wire::{CLIENT, Faults, SECOND, SERVER, Wire, server};

const TCP: usize = IP + 20;
const MOST_HANDSHAKES: u16 = 4096;

fn tcp(frame: &mut [u8]) -> TcpPacket<&mut [u8]> {
    TcpPacket::new_unchecked(&mut frame[TCP..])
}

/// Also returns a SYN that the listener hasn't seen.
fn listening() -> (Wire, SocketId, Vec<u8>) {
    let mut wire = Wire::new(true, 1 << 20, 0);
    let listener = wire.listen(4);
    let sockets = wire.pair(listener, Family::V4);
    wire.stacks.iter_mut().zip(sockets).for_each(|(stack, socket)| stack.close(socket));
    wire.settle();
    let abandoned = wire.dial(Family::V4, server(Family::V4));
    wire.stacks[CLIENT].close(abandoned);
    let syn = wire.outboxes[CLIENT].0.take().pop_back().unwrap();
    (wire, listener, syn)
}

/// Nobody hears the answers.
fn flood(wire: &mut Wire, syn: &[u8], ports: std::ops::RangeInclusive<u16>) {
    let mut frame = syn.to_vec();
    for port in ports {
        tcp(&mut frame).set_src_port(port);
        wire.stacks[SERVER].receive(&frame);
    }
    wire.outboxes[SERVER].0.take();
}

/// The client has sent its SYN and got the answer. Also returns its acknowledgement, which is still on its way.
fn half_open(wire: &mut Wire) -> (SocketId, Vec<u8>) {
    let client = wire.dial(Family::V4, server(Family::V4));
    wire.carry();
    wire.carry();
    (client, wire.outboxes[CLIENT].0.take().pop_back().unwrap())
}

#[test]
fn a_client_gets_in_though_a_flood_outruns_its_handshake() {
    let (mut wire, listener, syn) = listening();
    flood(&mut wire, &syn, 1..=MOST_HANDSHAKES);
    let (client, acknowledgement) = half_open(&mut wire);
    flood(&mut wire, &syn, 5000..=15_000);
    assert!(wire.stacks[SERVER].list().len() < usize::from(MOST_HANDSHAKES) + 9);
    wire.stacks[SERVER].receive(&acknowledgement);
    let sockets = [client, wire.stacks[SERVER].accept(listener).unwrap().0];
    assert_eq!(wire.stacks[SERVER].info(sockets[SERVER]).segment, 1448);
    // A wrong scale or a lack of selective acknowledgements would make this slow.
    wire.faults = Faults { loss: 10, ..Faults::default() };
    wire.exchange(sockets, 1 << 20);
    assert!(wire.now < SECOND / 2, "{} ns", wire.now);
}

#[test]
fn a_cookie_is_refused_if_it_is_changed_or_old() {
    let (mut wire, listener, syn) = listening();
    flood(&mut wire, &syn, 1..=MOST_HANDSHAKES);
    let [(_, first), (_, second)] = [half_open(&mut wire), half_open(&mut wire)];
    // The ports, and both numbers.
    for bit in 0..12 * 8 {
        let mut changed = first.clone();
        changed[TCP + bit / 8] ^= 1 << (bit % 8);
        wire.stacks[SERVER].receive(&changed);
    }
    assert_eq!(wire.stacks[SERVER].accept(listener), Err(Error::WouldBlock));
    for (time, frame, is_good) in [(127, first, true), (129, second, false)] {
        wire.stacks[SERVER].set_time(time * SECOND);
        flood(&mut wire, &syn, 5000..=5000);
        wire.stacks[SERVER].receive(&frame);
        assert_eq!(wire.stacks[SERVER].accept(listener).is_ok(), is_good);
    }
}

#[test]
fn data_with_the_right_number_and_an_old_timestamp_is_dropped() {
    let (mut wire, listener, _) = listening();
    let [client, accepted] = wire.pair(listener, Family::V4);
    let mut frame_of = |text: &[u8]| {
        wire.pass(SECOND);
        wire.write(CLIENT, client, text).unwrap();
        wire.stacks[CLIENT].flush();
        let frame = wire.outboxes[CLIENT].0.borrow().back().unwrap().clone();
        wire.pass(SECOND);
        frame
    };
    for (mut frame, distance) in [(frame_of(b"old"), 6), (frame_of(b"new"), 3)] {
        let moved = tcp(&mut frame).seq_number() + distance;
        tcp(&mut frame).set_seq_number(moved);
        wire.stacks[SERVER].receive(&frame);
    }
    let mut read = vec![];
    wire.read(SERVER, accepted, &mut read).unwrap();
    assert_eq!(read, b"oldnewnew");
}

/// Whole options with any values, and sometimes any bytes.
fn options() -> impl Strategy<Value = Vec<u8>> {
    let value = || prop_oneof![any::<u8>(), Just(0), Just(0xff)];
    let kinds = prop::sample::select(&[(2, 4), (3, 3), (4, 2), (5, 10), (5, 18), (8, 10), (8, 10), (34, 6)][..]);
    let whole = (kinds, prop::collection::vec(value(), 16))
        .prop_map(|((kind, length), bytes)| [&[kind, length], &bytes[..usize::from(length) - 2]].concat());
    let option = prop_oneof![12 => whole, 1 => prop::collection::vec(any::<u8>(), 0..6)];
    prop::collection::vec(option, 0..4).prop_map(|all| all.concat())
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 150, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    /// Each segment's numbers follow from the listener's last answer to its port, so that they reach every state.
    #[test]
    fn any_segments_leave_a_listener_serving_and_nothing_behind(
        is_flooded in prop::bool::weighted(0.03),
        segments in prop::collection::vec((
            0..3usize,
            prop_oneof![9 => prop::sample::select(&[0x02, 0x10, 0x10, 0x18, 0x18, 0x11, 0x30][..]), 2 => any::<u8>()],
            [prop_oneof![4 => Just(0), 1 => offset(3000)], prop_oneof![4 => Just(0), 1 => offset(3000)]],
            (any::<u16>(), options(), prop_oneof![Just(0), 0..3000usize]),
            0..12u8,
        ), 80),
    ) {
        let (mut wire, listener, syn) = listening();
        if is_flooded {
            flood(&mut wire, &syn, 10..=10 + MOST_HANDSHAKES);
        }
        let (mut expected, mut accepted) = ([[0i32; 2]; 3], vec![]);
        for (which, flags, distances, (window, mut options, length), action) in segments {
            options.resize(options.len().next_multiple_of(4).min(40), 1);
            let mut frame = [&syn[..TCP + 20], &options, &vec![7; length]].concat();
            let total = u16::try_from(frame.len() - IP).unwrap();
            Ipv4Packet::new_unchecked(&mut frame[IP..]).set_total_len(total);
            frame[TCP + 13] = flags;
            let [ours, theirs] = [0, 1].map(|it| TcpSeqNumber(expected[which][it].wrapping_add(distances[it])));
            let mut header = tcp(&mut frame);
            header.set_src_port([1, 2, 3][which]);
            header.set_header_len(u8::try_from(20 + options.len()).unwrap());
            header.set_seq_number(ours);
            header.set_ack_number(theirs);
            header.set_window_len(window);
            header.set_urgent_at(window >> 6);
            vouch_for(&mut frame);
            wire.stacks[SERVER].receive(&frame);
            accepted.extend(wire.stacks[SERVER].accept(listener).ok().map(|(socket, _)| socket));
            match (action, accepted.last().copied()) {
                (0 | 1, Some(socket)) => drop(wire.write(SERVER, socket, &[0; 5000])),
                (2, Some(socket)) => drop(wire.read(SERVER, socket, &mut vec![])),
                (3, Some(socket)) => drop(wire.stacks[SERVER].shutdown(socket, false, true)),
                (4, Some(_)) => wire.stacks[SERVER].close(accepted.remove(0)),
                (5, _) if !is_flooded => wire.now += SECOND / 2,
                _ => {}
            }
            wire.stacks[SERVER].set_time(wire.now);
            wire.stacks[SERVER].flush();
            wire.stacks[SERVER].run_timers();
            for mut answer in wire.outboxes[SERVER].0.take().into_iter().filter(|it| it[IP - 2..IP] == [8, 0]) {
                let answer = tcp(&mut answer);
                if let Some(numbers) = expected.get_mut(usize::from(answer.dst_port()).wrapping_sub(1)) {
                    *numbers = [answer.ack_number().0, (answer.seq_number() + answer.segment_len()).0];
                }
            }
        }
        accepted.into_iter().for_each(|socket| wire.stacks[SERVER].close(socket));
        let sockets = wire.pair(listener, Family::V4);
        wire.exchange(sockets, 5000);
        wire.stacks.iter_mut().zip(sockets).for_each(|(stack, socket)| stack.close(socket));
        wire.stacks[SERVER].close(listener);
        wire.pass(2000 * SECOND);
        let stack = &wire.stacks[SERVER];
        prop_assert_eq!((stack.buffered(), stack.deadline(), stack.list().len()), (0, NEVER, 0));
    }
}
