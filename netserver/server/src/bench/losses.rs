//! The library OS's own stack as the guest, on a link that loses frames, to a worker that keeps being replaced.

use std::cell::RefCell;
use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::rc::Rc;

use libos_net::{Bytes, Device, Error, Family, Interface, Protocol, Push, Stack, Subnet};
use net_job::Segment;
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::{Bench, OPEN, SEGMENT};
use crate::timers::{MILLISECOND, SECOND};

const LENGTH: usize = 2 << 20;

#[derive(Clone, Default)]
struct Sent(Rc<RefCell<Vec<Vec<u8>>>>);

impl Device for Sent {
    fn transmit(&mut self, frame: &[u8]) {
        self.0.borrow_mut().push(frame.into());
    }
}

/// Each side sends the other [`LENGTH`] bytes and a FIN. The chances are in thousandths, for each frame and each turn.
fn exchange(offloads: bool, loss: u32, kills: u32, seed: u8) {
    let mut random = TestRng::from_seed(RngAlgorithm::XorShift, &[seed | 1; 16]);
    let data: Vec<_> = (0..LENGTH / 4).flat_map(|_| random.next_u32().to_le_bytes()).collect();
    let mut happens = |chance| random.next_u32() % 1000 < chance;
    let (mut bench, mtu) = (Bench::new(None), if offloads { 65520 } else { 1500 });
    let wire = bench.add(Segment { offloads, mtu, ..SEGMENT }, "", &[]);
    let (mut stack, sent) = (Stack::new([seed; 16], 64 << 20), Sent::default());
    let (subnets, gateways) =
        (vec![Subnet { address: SEGMENT.guest.into(), prefix: 24 }], vec![SEGMENT.gateway.into()]);
    let interface =
        Interface { mac: SEGMENT.mac, mtu: mtu.into(), offloads, subnets, gateways, ..Interface::default() };
    stack.attach(Interface { has_router: offloads, ..interface }, Box::new(sent.clone()));
    let id = stack.open(Family::V4, Protocol::Tcp);
    assert_eq!(stack.connect(id, (OPEN, 80).into()), Err(Error::InProgress));

    let (mut unsent, mut heard, mut has_ended) = ([&data[..]; 2], [Vec::new(), Vec::new()], [false; 2]);
    let mut buffer = vec![0; 100_000];
    while has_ended != [true; 2] || bench.server.switch.gateways[0].as_ref().unwrap().connections() != 0 {
        assert!(bench.now < 3000 * SECOND, "stuck with {:?}, seed {seed}", heard.each_ref().map(Vec::len));
        stack.set_time(bench.now);
        stack.run_timers();
        if !unsent[0].is_empty() {
            let length = unsent[0].len().min(70_000);
            let outcome = stack.write(id, length, Push::Now, Bytes::Copied(&mut |into| unsent[0].read(into).unwrap()));
            assert!(matches!(outcome, Ok(_) | Err(Error::WouldBlock)), "{outcome:?}");
            unsent[0].is_empty().then(|| stack.shutdown(id, false, true).unwrap());
        }
        // Each reader dawdles, so that windows close.
        match stack.read(id, if happens(300) { 200_000 } else { 1 }, false, &mut |piece| heard[0].write(piece).unwrap())
        {
            Ok(count) => has_ended[0] |= count == 0,
            Err(error) => assert_eq!(error, Error::WouldBlock),
        }
        stack.flush();
        let frames = sent.0.take();
        frames.iter().filter(|_| !happens(loss)).for_each(|frame| _ = wire.socket.send(frame));
        bench.turn();
        if happens(kills) {
            bench.replace_worker(None);
        }
        let answers = wire.take();
        answers.iter().filter(|_| !happens(loss)).for_each(|frame| stack.receive(frame));
        if let Some(peer) = bench.peers.first_mut() {
            if let Ok(count @ 1..) = peer.write(unsent[1]) {
                unsent[1] = &unsent[1][count..];
                unsent[1].is_empty().then(|| peer.shutdown(Shutdown::Write).unwrap());
            }
            match peer.read(&mut buffer[..if happens(300) { 100_000 } else { 1 }]) {
                Ok(0) => has_ended[1] = true,
                Ok(count) => heard[1].extend(&buffer[..count]),
                Err(cause) => assert_eq!(cause.kind(), ErrorKind::WouldBlock),
            }
        }
        bench.now += if frames.is_empty() && answers.is_empty() { 20 * MILLISECOND } else { MILLISECOND / 10 };
    }
    assert!(heard[0] == data && heard[1] == data, "seed {seed}");
    assert_eq!(bench.peers.len(), 1);
}

#[test]
fn both_streams_arrive_whole_whatever_frames_and_workers_are_lost() {
    for (seed, (loss, kills)) in (0..).zip([(0, 0), (30, 0), (0, 100), (30, 50), (150, 20), (0, 400)]) {
        [false, true].into_iter().for_each(|offloads| exchange(offloads, loss, kills, seed));
    }
}
