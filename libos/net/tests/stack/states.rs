//! Forged segments for a connection in each of TCP's states. Their numbers are near those of its last answer, so that
//! they get past the first checks, and lead on to other states.

use std::net::SocketAddr;

use libos_net::{Family, Protocol, SocketId};
use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};
use smoltcp::wire::{Ipv4Packet, TcpPacket, TcpSeqNumber};

use crate::hostile::{IP, offset, vouch_for};
use crate::wire::{CLIENT, SECOND, SERVER, Wire, host, server};

const TCP: usize = IP + 20;
const FIN: u8 = 1;
const SYN: u8 = 2;
const RST: u8 = 4;
const ACK: u8 = 16;
const URG: u8 = 32;

/// With Linux's numbers.
#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    Established = 1,
    SynSent,
    SynReceived,
    FinWait1,
    FinWait2,
    TimeWait,
    Closed,
    CloseWait,
    LastAck,
    Listen,
    Closing,
}

#[derive(Clone, Debug)]
struct Forgery {
    /// These and the numbers in `options` are offsets from those of the last answer.
    sequence: i32,
    acknowledged: i32,
    flags: u8,
    window: u16,
    urgent: u16,
    options: Vec<TcpOption>,
    length: usize,
    /// What the server's program does next.
    action: u8,
}

#[derive(Clone, Debug)]
enum TcpOption {
    Received(i32, i32),
    Bytes(Vec<u8>),
}

fn near(most: i32) -> impl Strategy<Value = i32> {
    prop_oneof![2 => Just(0), 1 => -2..3, 3 => offset(most)]
}

fn forgery() -> impl Strategy<Value = Forgery> {
    let known = |kind, length: u8| {
        let bytes = prop::collection::vec(prop_oneof![Just(0), any::<u8>()], usize::from(length) - 2);
        bytes.prop_map(move |bytes| TcpOption::Bytes([vec![kind, length], bytes].concat()))
    };
    let option = prop_oneof![
        8 => (offset(40_000), offset(9000)).prop_map(|(start, span)| TcpOption::Received(start, span)),
        2 => known(2, 4),
        2 => known(3, 3),
        2 => known(4, 2),
        2 => known(8, 10),
        1 => prop::collection::vec(0..12u8, 1..6).prop_map(TcpOption::Bytes),
    ];
    let flags = prop_oneof![
        16 => Just(ACK),
        4 => Just(ACK | URG),
        4 => prop::sample::select(&[SYN, SYN | ACK, FIN | ACK][..]),
        1 => prop_oneof![Just(RST), Just(RST | ACK), any::<u8>()],
    ];
    let number = || (any::<u16>(), 0..17u32).prop_map(|(number, shift)| number.unbounded_shr(shift));
    let (options, length) = (prop::collection::vec(option, 0..4), prop_oneof![Just(0), 0..2000usize]);
    (near(6000), near(40_000), flags, number(), number(), options, length, 0..32u8).prop_map(
        |(sequence, acknowledged, flags, window, urgent, options, length, action)| Forgery {
            sequence,
            acknowledged,
            flags,
            window,
            urgent,
            options,
            length,
            action,
        },
    )
}

struct Victim {
    wire: Wire,
    listener: SocketId,
    /// The first is the one under attack, once there is one.
    sockets: Vec<SocketId>,
    /// The server's last segment.
    answer: Vec<u8>,
}

impl Victim {
    fn new(state: State) -> Self {
        let mut wire = Wire::new(true, 1 << 20, 0);
        let listener = wire.listen(4);
        // Each learns the other's address.
        let earlier = wire.pair(listener, Family::V4);
        wire.stacks[CLIENT].disconnect(earlier[CLIENT]);
        wire.settle();
        wire.stacks[SERVER].close(earlier[SERVER]);
        let mut victim = Self { wire, listener, sockets: vec![], answer: vec![] };
        victim.bring_to(state);
        match state {
            State::Listen | State::SynReceived => assert_eq!(victim.answer[TCP + 13], SYN | ACK),
            // The socket no longer has the connection.
            State::TimeWait => assert_eq!(victim.state(), State::Closed as u8),
            _ => assert_eq!(victim.state(), state as u8, "{state:?}"),
        }
        victim
    }

    fn state(&self) -> u8 {
        self.wire.stacks[SERVER].info(self.sockets[0]).state
    }

    fn bring_to(&mut self, state: State) {
        if state == State::SynSent {
            self.sockets.push(self.wire.stacks[SERVER].open(Family::V4, Protocol::Tcp));
            _ = self.wire.stacks[SERVER].connect(self.sockets[0], SocketAddr::new(host(CLIENT, Family::V4), 9));
            return drop(self.take_answers());
        }
        let client = self.wire.dial(Family::V4, server(Family::V4));
        self.take_turns();
        if state == State::Listen {
            // Another port of the client's.
            self.answer[TCP + 2] ^= 1;
        }
        if matches!(state, State::Listen | State::SynReceived) {
            return;
        }
        self.take_turns();
        let ours = self.wire.stacks[SERVER].accept(self.listener).unwrap().0;
        self.sockets.push(ours);
        if state == State::Closed {
            self.wire.stacks[CLIENT].disconnect(client);
            return self.take_turns();
        }
        // Each side that shuts down, and whether the other hears of it.
        let steps: &[(usize, bool)] = match state {
            State::FinWait1 => &[(SERVER, false)],
            State::FinWait2 => &[(SERVER, true)],
            State::TimeWait => &[(SERVER, true), (CLIENT, true)],
            State::Closing => &[(SERVER, false), (CLIENT, true)],
            State::CloseWait => &[(CLIENT, true)],
            State::LastAck => &[(CLIENT, true), (SERVER, false)],
            _ => &[],
        };
        self.wire.write(SERVER, ours, &[1; 5000]).unwrap();
        for &(side, is_heard) in steps {
            self.wire.stacks[side].shutdown([client, ours][side], false, true).unwrap();
            if is_heard {
                (0..3).for_each(|_| self.take_turns());
            } else {
                self.take_answers();
            }
        }
        self.take_answers();
    }

    /// The server gets what the client has sent, and then the other way round.
    fn take_turns(&mut self) {
        self.wire.outboxes[CLIENT].0.take().iter().for_each(|frame| self.wire.stacks[SERVER].receive(frame));
        self.take_answers().iter().for_each(|frame| self.wire.stacks[CLIENT].receive(frame));
    }

    fn take_answers(&mut self) -> Vec<Vec<u8>> {
        self.wire.stacks[SERVER].flush();
        let frames = Vec::from(self.wire.outboxes[SERVER].0.take());
        let is_segment = |frame: &&Vec<u8>| frame[IP - 2..IP] == [8, 0] && frame[IP + 9] == 6;
        // A reset has only the numbers of what it refuses.
        if let Some(last) = frames.iter().filter(is_segment).rfind(|frame| frame[TCP + 13] & RST == 0) {
            self.answer.clone_from(last);
        }
        frames
    }

    fn forge(&self, forgery: &Forgery) -> Vec<u8> {
        let answer = TcpPacket::new_unchecked(&self.answer[TCP..]);
        let (ours, theirs) = (answer.ack_number().0, (answer.seq_number() + answer.segment_len()).0);
        let mut frame = self.answer[..TCP + 20].to_vec();
        frame[..IP - 14].fill(0);
        for (start, length) in [(IP - 14, 6), (IP + 12, 4), (TCP, 2)] {
            frame[start..start + 2 * length].rotate_left(length);
        }
        for option in &forgery.options {
            match option {
                TcpOption::Bytes(bytes) => frame.extend(bytes),
                TcpOption::Received(start, span) => {
                    let end = theirs.wrapping_sub(*start);
                    frame.extend([5, 10]);
                    frame.extend([end.wrapping_sub(*span), end].into_iter().flat_map(i32::to_be_bytes));
                }
            }
        }
        let header = (frame.len() - TCP).next_multiple_of(4);
        frame.resize(TCP + header + forgery.length, 0);
        Ipv4Packet::new_unchecked(&mut frame[IP..]).set_total_len(u16::try_from(20 + header + forgery.length).unwrap());
        frame[TCP + 13] = forgery.flags;
        let mut tcp = TcpPacket::new_unchecked(&mut frame[TCP..]);
        tcp.set_header_len(u8::try_from(header).unwrap());
        tcp.set_seq_number(TcpSeqNumber(ours.wrapping_add(forgery.sequence)));
        tcp.set_ack_number(TcpSeqNumber(theirs.wrapping_sub(forgery.acknowledged)));
        tcp.set_window_len(forgery.window);
        tcp.set_urgent_at(forgery.urgent);
        vouch_for(&mut frame);
        frame
    }

    fn suffer(&mut self, forgery: &Forgery) {
        let (frame, wire) = (self.forge(forgery), &mut self.wire);
        wire.stacks[SERVER].receive(&frame);
        self.sockets.extend(wire.stacks[SERVER].accept(self.listener).map(|(socket, _)| socket));
        match (forgery.action, self.sockets.last().copied()) {
            (0..4, _) => {
                wire.now += SECOND / 4;
                wire.stacks[SERVER].set_time(wire.now);
                wire.stacks[SERVER].run_timers();
            }
            (4..12, Some(socket)) => drop(wire.write(SERVER, socket, &[0; 9000])),
            (12..16, Some(socket)) => drop(wire.read(SERVER, socket, &mut vec![])),
            (16, Some(socket)) => drop(wire.stacks[SERVER].shutdown(socket, forgery.length % 4 == 1, true)),
            (17..20, Some(socket)) => drop(wire.stacks[SERVER].take_urgent_byte(socket, false)),
            (20..24, Some(socket)) => drop(wire.stacks[SERVER].read(socket, forgery.length, true, &mut |it| it.len())),
            (24, Some(socket)) if forgery.length == 0 => {
                wire.stacks[SERVER].close(socket);
                self.sockets.pop();
            }
            (_, socket) => drop(socket.map(|socket| wire.stacks[SERVER].poll(socket))),
        }
        self.take_answers();
    }

    /// Returns the bytes that the server still holds, long after its program has closed everything.
    fn close(mut self) -> usize {
        self.sockets.into_iter().chain([self.listener]).for_each(|socket| self.wire.stacks[SERVER].close(socket));
        self.wire.faults.loss = 1000;
        self.wire.pass(2000 * SECOND);
        self.wire.stacks[SERVER].buffered()
    }
}

#[test]
fn forged_segments_never_break_the_books_of_a_connection_in_any_state() {
    use State::*;
    const STATES: [State; 11] =
        [Established, SynSent, SynReceived, FinWait1, FinWait2, TimeWait, Closed, CloseWait, LastAck, Listen, Closing];
    let config = ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    let left = STATES.map(|_| std::cell::Cell::new(false));
    let outcome = TestRunner::new(config).run(&prop::collection::vec(forgery(), 60), |forgeries| {
        for (state, was_left) in STATES.into_iter().zip(&left) {
            let mut victim = Victim::new(state);
            let look = |victim: &Victim| (victim.sockets.len(), victim.sockets.first().map(|_| victim.state()));
            for forgery in &forgeries {
                let before = look(&victim);
                victim.suffer(forgery);
                was_left.set(was_left.get() || forgery.action > 24 && look(&victim) != before);
            }
            prop_assert_eq!(victim.close(), 0, "{:?}", state);
        }
        Ok(())
    });
    outcome.unwrap();
    // Otherwise the forgeries are all dropped unread.
    assert_eq!(left.map(std::cell::Cell::into_inner), [true; 11]);
}
