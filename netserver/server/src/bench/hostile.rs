//! Property tests with the hostile frames of a guest that is alone with its gateway.

use std::io::{ErrorKind, Read, Write};
use std::net::Ipv4Addr;
use std::ops::{Deref, DerefMut};

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use smoltcp::wire::{IpProtocol, Ipv4Packet, TcpPacket, TcpSeqNumber};

use super::{ETHERNET, OPEN, SEGMENT, Wire};
use crate::timers::{MILLISECOND, SECOND};

const CLOSED: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);
const FIN: u8 = 1;
const SYN: u8 = 2;
const RST: u8 = 4;
const ACK: u8 = 16;
/// The guest has this many ports, from 1 up, that hostile frames use.
const PORTS: u16 = 3;

fn frame(to: Ipv4Addr, protocol: IpProtocol, payload: &[u8]) -> Vec<u8> {
    super::frame(SEGMENT.guest, to, protocol, payload)
}

fn segment(to: Ipv4Addr, port: u16, [ours, theirs]: [u32; 2], flags: u8, window: u16, data: &[u8]) -> Vec<u8> {
    let words = [u32::from(port) << 16 | 80, ours, theirs, 5 << 28 | u32::from(flags) << 16 | u32::from(window), 1];
    frame(to, IpProtocol::Tcp, &[words.map(u32::to_be_bytes).as_flattened(), data].concat())
}

fn datagram(to: Ipv4Addr, port: u16, payload: &[u8]) -> Vec<u8> {
    super::datagram(SEGMENT.guest, to, port, payload)
}

fn dhcp_discover() -> Vec<u8> {
    let message = [&[1, 1, 6, 0][..], &[0; 232], &[99, 130, 83, 99, 53, 1, 1, 255]].concat();
    datagram(Ipv4Addr::BROADCAST, 67, &message)
}

struct Bench {
    server: super::Bench,
    wire: Wire,
    /// For each of the guest's ports: its next sequence number, and the gateway's.
    numbers: [[u32; 2]; PORTS as usize + 2],
}

impl Deref for Bench {
    type Target = super::Bench;

    fn deref(&self) -> &super::Bench {
        &self.server
    }
}

impl DerefMut for Bench {
    fn deref_mut(&mut self) -> &mut super::Bench {
        &mut self.server
    }
}

impl Bench {
    fn new() -> Self {
        let mut server = super::Bench::new(None);
        Self { wire: server.add(SEGMENT, "", &[]), server, numbers: Default::default() }
    }

    fn connections(&self) -> usize {
        self.server.server.switch.gateways[0].as_ref().map_or(0, |gateway| gateway.connections())
    }

    /// Returns the frames for the guest, each of which must be for it alone.
    fn turn(&mut self) -> Vec<Vec<u8>> {
        self.server.turn();
        let frames = self.wire.take();
        for buffer in &frames {
            let length = buffer.len();
            assert!(length <= ETHERNET + usize::from(SEGMENT.mtu));
            if length < ETHERNET || buffer[12..ETHERNET] != [8, 0] {
                continue;
            }
            let packet = Ipv4Packet::new_checked(&buffer[ETHERNET..length]).unwrap();
            assert!(packet.dst_addr() == SEGMENT.guest || packet.dst_addr().is_broadcast());
            assert!(packet.verify_checksum() && !packet.src_addr().is_loopback());
            if packet.next_header() == IpProtocol::Tcp {
                let tcp = TcpPacket::new_checked(packet.payload()).unwrap();
                assert!(tcp.verify_checksum(&packet.src_addr().into(), &packet.dst_addr().into()));
                assert!(tcp.rst() || packet.src_addr() != CLOSED, "a false accept");
                if let Some(numbers) = self.numbers.get_mut(usize::from(tcp.dst_port())) {
                    let wire = |number: TcpSeqNumber| number.0.cast_unsigned();
                    *numbers = [wire(tcp.ack_number()), wire(tcp.seq_number() + tcp.segment_len())];
                }
            }
        }
        frames
    }

    fn send(&mut self, mut frame: Vec<u8>) -> Vec<Vec<u8>> {
        // A wrong checksum would hide every other change.
        if let Some(Ok(mut packet)) = frame.get_mut(ETHERNET..).map(Ipv4Packet::new_checked) {
            packet.fill_checksum();
        }
        self.wire.socket.send(&frame).unwrap();
        [self.turn(), self.turn()].concat()
    }

    fn connect(&mut self, port: u16) {
        let number = usize::from(port);
        self.numbers[number] = [0; 2];
        self.send(segment(OPEN, port, [7, 0], SYN, 9000, &[]));
        while self.numbers[number][0] != 8 {
            self.turn();
        }
        self.send(segment(OPEN, port, self.numbers[number], ACK, 9000, &[]));
    }
}

#[derive(Clone, Debug)]
enum Step {
    /// With how far its numbers are off.
    Segment {
        to: Ipv4Addr,
        port: u16,
        flags: u8,
        off: [i32; 2],
        window: u16,
        length: usize,
    },
    Frame(Vec<u8>),
    Wait(u64),
    Kill,
    PeerWrites(Index, usize),
    PeerCloses(Index),
}

fn step() -> impl Strategy<Value = Step> {
    let to = || select(&[OPEN, OPEN, OPEN, CLOSED, SEGMENT.gateway, SEGMENT.guest, Ipv4Addr::LOCALHOST][..]);
    let off = || prop_oneof![4 => Just(0), 2 => -2..3, 1 => any::<i32>()];
    let flags = prop_oneof![4 => select(&[ACK, ACK, ACK | FIN, SYN, RST][..]), 1 => any::<u8>()];
    let bytes = || prop::collection::vec(any::<u8>(), 0..80);
    let arp = [&[0xff; 6][..], &SEGMENT.mac, &[8, 6, 0, 1, 8, 0, 6, 4, 0, 1], &[2; 20]].concat();
    let other = prop_oneof![
        select(vec![arp, dhcp_discover()]),
        (to(), select(&[0, 53, 67][..]), bytes()).prop_map(|(to, port, bytes)| datagram(to, port, &bytes)),
        (to(), bytes()).prop_map(|(to, bytes)| frame(to, IpProtocol::Icmp, &[&[8, 0][..], &bytes].concat())),
        bytes(),
    ];
    prop_oneof![
        6 => (to(), 1..=PORTS, flags, [off(), off()], select(&[0, 1, 9000][..]), select(&[0, 1, 1400][..]))
            .prop_map(|(to, port, flags, off, window, length)| Step::Segment { to, port, flags, off, window, length }),
        4 => other.prop_map(Step::Frame),
        1 => select(&[MILLISECOND, SECOND, 70 * SECOND][..]).prop_map(Step::Wait),
        2 => (any::<Index>(), 1..20_000_usize).prop_map(|(peer, length)| Step::PeerWrites(peer, length)),
        1 => any::<Index>().prop_map(Step::PeerCloses),
        1 => Just(Step::Kill),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 400, ..ProptestConfig::default() })]
    #[test]
    fn hostile_frames_harm_no_other_connection_and_leave_nothing(
        steps in prop::collection::vec((step(), prop::collection::vec(any::<(Index, u8)>(), 0..2)), 0..60),
    ) {
        let mut bench = Bench::new();
        bench.connect(PORTS + 1);
        let mut bystander = bench.peers.pop().unwrap();
        let numbers = bench.numbers[usize::from(PORTS + 1)];
        (1..PORTS).for_each(|port| bench.connect(port));
        for (step, changes) in steps {
            let mut frame = match step {
                Step::Segment { to, port, flags, off, window, length } => {
                    let numbers = [0, 1].map(|it| bench.numbers[usize::from(port)][it].wrapping_add_signed(off[it]));
                    segment(to, port, numbers, flags, window, &vec![0; length])
                }
                Step::Frame(frame) => frame,
                Step::Wait(time) => {
                    bench.now += time;
                    Vec::new()
                }
                Step::Kill => {
                    bench.replace_worker(None);
                    Vec::new()
                }
                Step::PeerWrites(peer, length) if !bench.peers.is_empty() => {
                    _ = peer.get_mut(&mut bench.peers).write(&vec![0; length]);
                    Vec::new()
                }
                Step::PeerCloses(peer) if !bench.peers.is_empty() => {
                    let place = peer.index(bench.peers.len());
                    bench.peers.swap_remove(place);
                    Vec::new()
                }
                _ => continue,
            };
            let headers = frame.len().min(64);
            for (at, byte) in changes.into_iter().filter(|_| headers != 0) {
                frame[at.index(headers)] = byte;
            }
            bench.send(frame);
        }

        bench.send(segment(OPEN, PORTS + 1, numbers, ACK | FIN, 9000, b"still here"));
        let mut heard = String::new();
        bystander.set_nonblocking(false).unwrap();
        bystander.read_to_string(&mut heard).unwrap();
        prop_assert_eq!(heard, "still here");

        bench.wire.life = None;
        bench.turn();
        bench.now += 1000 * SECOND;
        prop_assert!(!bench.server.turn());
    }
}

#[test]
fn a_guest_that_ignores_its_window_is_not_buffered_without_end() {
    let mut bench = Bench::new();
    bench.connect(1);
    let (data, mut last) = (vec![0; 60_000], 0);
    while bench.numbers[1][0] != last {
        last = bench.numbers[1][0];
        assert!(last < 64 << 20);
        bench.send(segment(OPEN, 1, bench.numbers[1], ACK, 9000, &data));
    }
}

#[test]
fn a_connection_that_the_guest_has_forgotten_is_found_and_closed() {
    let mut bench = Bench::new();
    bench.connect(1);
    bench.send(segment(OPEN, 1, bench.numbers[1], ACK | FIN, 9000, b"last"));
    bench.now += 70 * SECOND;
    assert_eq!(bench.turn().len(), 1);
    bench.send(segment(OPEN, 1, bench.numbers[1], RST, 0, &[]));
    assert_eq!(bench.connections(), 0);
    assert_eq!(std::io::read_to_string(&bench.peers[0]).unwrap(), "last");
}

#[test]
fn a_paused_guest_keeps_its_connections() {
    let mut bench = Bench::new();
    bench.connect(1);
    bench.peers[0].write_all(b"for later").unwrap();
    for _ in 0..100 {
        bench.now += 200 * SECOND;
        bench.turn();
    }
    assert_eq!(bench.peers[0].read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
    assert_eq!(bench.connections(), 1);
}

#[test]
fn a_stream_with_a_gap_does_not_end_cleanly_when_its_guest_does() {
    let mut bench = Bench::new();
    bench.connect(1);
    let [ours, theirs] = bench.numbers[1];
    bench.send(segment(OPEN, 1, [ours + 1, theirs], ACK, 9000, b"after the gap"));
    (bench.wire.life, bench.now) = (None, SECOND);
    while bench.server.turn() {}
    assert_eq!(bench.peers[0].read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
}

#[test]
fn the_next_segment_is_taken_however_many_gaps_follow_it() {
    let mut bench = Bench::new();
    bench.connect(1);
    let [ours, theirs] = bench.numbers[1];
    (1..400).chain([0]).for_each(|it| _ = bench.send(segment(OPEN, 1, [ours + 2 * it, theirs], ACK, 9000, b"x")));
    assert_eq!(bench.numbers[1][0], ours + 1);
}
