use libos_net::{Error, Family, NEVER, Options, events};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::wire::{CLIENT, Faults, SECOND, SERVER, Wire, server};

proptest! {
    #![proptest_config(ProptestConfig { cases: 96, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_stream_survives_a_bad_wire_and_leaves_nothing_behind(
        (offloads, v6, seed) in any::<(bool, bool, u8)>(),
        (loss, reordering, duplication) in (0..100u32, 0..100u32, 0..50u32),
        length in 1..600_000usize,
        budget in prop_oneof![Just(64 << 20), 100_000..400_000usize],
        buffer in prop::option::of(2304..100_000usize),
    ) {
        let mut wire = Wire::new(offloads, budget, seed);
        let listener = wire.listen(1);
        wire.stacks[SERVER].set_options(listener, Options { send_buffer: buffer, receive_buffer: buffer, ..Options::default() });
        let sockets = wire.pair(listener, if v6 { Family::V6 } else { Family::V4 });
        wire.faults = Faults { loss, reordering, duplication };
        wire.exchange(sockets, length);
        for (stack, socket) in wire.stacks.iter_mut().zip(sockets) {
            stack.close(socket);
        }
        wire.pass(1000 * SECOND);
        for stack in &wire.stacks {
            prop_assert_eq!((stack.buffered(), stack.deadline()), (0, NEVER));
        }
    }
}

#[test]
fn one_percent_loss_is_mended_without_waiting_for_time_outs() {
    let mut wire = Wire::plain();
    let listener = wire.listen(1);
    let sockets = wire.pair(listener, Family::V4);
    wire.faults.loss = 10;
    wire.exchange(sockets, 4 << 20);
    // Simulated time. About 60 segments are lost, and each time-out would take 200 ms.
    assert!(wire.stacks[CLIENT].info(sockets[CLIENT]).retransmissions > 10);
    assert!(wire.now < SECOND / 2, "{} ns", wire.now);
}

#[test]
fn idle_connections_hold_no_buffers_and_no_timers() {
    let mut wire = Wire::plain();
    let listener = wire.listen(1);
    for _ in 0..500 {
        let [client, accepted] = wire.pair(listener, Family::V4);
        wire.write(CLIENT, client, b"hello").unwrap();
        wire.settle();
        assert_eq!(wire.read(SERVER, accepted, &mut vec![]), Ok(5));
    }
    wire.pass(2 * SECOND);
    for stack in &wire.stacks {
        assert_eq!((stack.buffered(), stack.deadline()), (0, NEVER));
    }
}

#[test]
fn unread_data_keeps_to_the_budget_though_every_window_was_open() {
    let (budget, connections) = (1 << 20, 200);
    let mut wire = Wire::new(true, budget, 0);
    let listener = wire.listen(1);
    let clients: Vec<_> = (0..connections).map(|_| wire.pair(listener, Family::V4)[CLIENT]).collect();
    for client in clients {
        wire.write(CLIENT, client, &[0; 14_000]).unwrap();
        wire.settle();
        wire.stacks[CLIENT].disconnect(client);
        wire.outboxes[CLIENT].0.take();
    }
    assert!((budget..budget * 3 / 2 + connections * 4096).contains(&wire.stacks[SERVER].buffered()));
}

#[test]
fn a_full_backlog_makes_clients_wait_and_resets_none() {
    let mut wire = Wire::plain();
    let listener = wire.listen(4);
    let clients: Vec<_> = (0..12).map(|_| wire.dial(Family::V4, server(Family::V4))).collect();
    wire.settle();
    let accept_all = |wire: &mut Wire| std::iter::from_fn(|| wire.stacks[SERVER].accept(listener).ok()).count();
    assert_eq!(accept_all(&mut wire), 5);
    let later: usize = (0..8)
        .map(|_| {
            wire.pass(SECOND);
            accept_all(&mut wire)
        })
        .sum();
    assert_eq!(later, 7);
    assert!(clients.into_iter().all(|client| wire.stacks[CLIENT].poll(client) == events::OUT));
}

#[test]
fn a_connection_can_follow_one_in_time_wait() {
    let mut wire = Wire::plain();
    let listener = wire.listen(4);
    for _ in 0..3 {
        let client = wire.stacks[CLIENT].open(Family::V4, libos_net::Protocol::Tcp);
        wire.stacks[CLIENT].bind(client, "0.0.0.0:999".parse().unwrap()).unwrap();
        assert_eq!(wire.stacks[CLIENT].connect(client, server(Family::V4)), Err(Error::InProgress));
        wire.settle();
        let (accepted, _) = wire.stacks[SERVER].accept(listener).unwrap();
        for (side, socket) in [(SERVER, accepted), (CLIENT, client)] {
            wire.stacks[side].close(socket);
            wire.settle();
        }
    }
}

#[test]
fn failures_to_connect_are_told_apart() {
    for (address, loss, error) in [
        ("10.0.0.2:81", 0, Error::Refused),
        ("10.0.0.9:80", 0, Error::HostUnreachable),
        ("10.0.0.2:80", 1000, Error::TimedOut),
    ] {
        let mut wire = Wire::plain();
        let listener = wire.listen(1);
        wire.pair(listener, Family::V4);
        wire.faults.loss = loss;
        let client = wire.dial(Family::V4, address.parse().unwrap());
        let options = Options { syn_retries: 3, ..Options::default() };
        wire.stacks[CLIENT].set_options(client, options);
        wire.pass(20 * SECOND);
        assert_eq!(wire.stacks[CLIENT].take_error(client), Some(error));
    }
}

#[test]
fn keep_alive_keeps_a_live_peer_and_finds_a_dead_one() {
    let mut wire = Wire::plain();
    let listener = wire.listen(1);
    let [client, _] = wire.pair(listener, Family::V6);
    let options =
        Options { keep_alive: true, keep_idle: SECOND, keep_interval: SECOND, keep_count: 3, ..Options::default() };
    wire.stacks[CLIENT].set_options(client, options);
    wire.pass(20 * SECOND);
    assert_eq!(wire.read(CLIENT, client, &mut vec![]), Err(Error::WouldBlock));
    wire.faults.loss = 1000;
    wire.pass(5 * SECOND);
    assert_eq!(wire.read(CLIENT, client, &mut vec![]), Err(Error::TimedOut));
}

#[test]
fn a_reader_that_stalls_for_an_hour_loses_nothing() {
    let mut wire = Wire::plain();
    let listener = wire.listen(1);
    let [client, accepted] = wire.pair(listener, Family::V4);
    let mut written = 0;
    while let Ok(more) = wire.write(CLIENT, client, &[7; 100_000]) {
        written += more;
        wire.settle();
    }
    wire.pass(3600 * SECOND);
    wire.stacks[CLIENT].shutdown(client, false, true).unwrap();
    let mut read = vec![];
    // The first news of the open window is lost.
    wire.read(SERVER, accepted, &mut read).unwrap();
    wire.outboxes[SERVER].0.take();
    while wire.read(SERVER, accepted, &mut read) != Ok(0) {
        assert!(wire.step());
    }
    assert_eq!(read.len(), written);
}

#[test]
fn a_reply_and_its_fin_share_one_frame() {
    let mut wire = Wire::plain();
    let listener = wire.listen(1);
    let [_, accepted] = wire.pair(listener, Family::V4);
    wire.write(SERVER, accepted, b"header").unwrap();
    wire.write(SERVER, accepted, b"body").unwrap();
    wire.stacks[SERVER].close(accepted);
    assert_eq!(wire.outboxes[SERVER].0.borrow().len(), 1);
}

#[test]
fn with_no_delay_a_write_waits_only_while_the_next_has_always_come_at_once() {
    let mut wire = Wire::plain();
    let listener = wire.listen(1);
    let [_, accepted] = wire.pair(listener, Family::V4);
    wire.stacks[SERVER].set_options(accepted, libos_net::Options { no_delay: true, ..Default::default() });
    let leaves_at_once = |wire: &mut Wire| {
        let before = wire.outboxes[SERVER].0.borrow().len();
        wire.write(SERVER, accepted, b".").unwrap();
        wire.outboxes[SERVER].0.borrow().len() > before
    };
    assert_eq!((0..20).filter(|_| leaves_at_once(&mut wire)).count(), 16);
    wire.stacks[SERVER].set_time(u64::from(u32::MAX) << 8);
    wire.stacks[SERVER].flush();
    assert!(leaves_at_once(&mut wire));
}

#[test]
fn without_a_gateway_other_networks_are_unreachable() {
    let stack = &mut Wire::plain().stacks[CLIENT];
    let socket = stack.open(Family::V4, libos_net::Protocol::Tcp);
    assert_eq!(stack.connect(socket, "10.1.0.1:80".parse().unwrap()), Err(Error::NetworkUnreachable));
}
