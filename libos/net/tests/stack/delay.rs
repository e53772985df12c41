//! Paths whose round trip changes. All times are simulated.

use std::collections::VecDeque;

use libos_net::{Family, Info, Options, SocketId, Time};

use crate::wire::{CLIENT, SECOND, SERVER, Wire};

const MILLISECOND: Time = SECOND / 1000;

struct Path {
    wire: Wire,
    sockets: [SocketId; 2],
    round_trip: Time,
    /// Frames that leave before this time are lost.
    outage_end: Time,
    /// For each side, the frames on their way to it, each with its time of arrival.
    frames: [VecDeque<(Time, Vec<u8>)>; 2],
}

impl Path {
    /// A connection that has learnt a round trip of 20 ms, and has a congestion window for 30 kB.
    fn new(offloads: bool) -> Self {
        let mut wire = Wire::new(offloads, 64 << 20, 0);
        let listener = wire.listen(1);
        let sockets = wire.pair(listener, Family::V4);
        wire.stacks[SERVER].set_options(sockets[SERVER], Options { no_delay: true, ..Options::default() });
        let mut path = Self { wire, sockets, round_trip: 20 * MILLISECOND, outage_end: 0, frames: Default::default() };
        (0..40).for_each(|_| _ = path.reply(30_000));
        path
    }

    fn info(&self) -> Info {
        self.wire.stacks[SERVER].info(self.sockets[SERVER])
    }

    fn tick(&mut self) {
        let wire = &mut self.wire;
        for (from, stack) in wire.stacks.iter_mut().enumerate() {
            stack.flush();
            let sent = wire.outboxes[from].0.take().into_iter().filter(|_| wire.now >= self.outage_end);
            self.frames[1 - from].extend(sent.map(|frame| (wire.now + self.round_trip / 2, frame)));
        }
        wire.now += MILLISECOND;
        for (stack, frames) in wire.stacks.iter_mut().zip(&mut self.frames) {
            stack.set_time(wire.now);
            while frames.front().is_some_and(|(arrival, _)| *arrival <= wire.now) {
                stack.receive(&frames.pop_front().unwrap().1);
            }
            stack.run_timers();
        }
    }

    /// Returns how long it took until the server knew that all had arrived.
    fn reply(&mut self, length: usize) -> Time {
        let (start, mut read) = (self.wire.now, vec![]);
        assert_eq!(self.wire.write(SERVER, self.sockets[SERVER], &vec![7; length]), Ok(length));
        while self.info().queued != 0 {
            self.tick();
            _ = self.wire.read(CLIENT, self.sockets[CLIENT], &mut read);
            assert!(self.wire.now - start < 300 * SECOND);
        }
        assert_eq!(read.len(), length);
        self.wire.now - start
    }
}

#[test]
fn a_round_trip_that_grew_is_learnt_and_replies_still_take_only_one() {
    for offloads in [false, true] {
        for (round_trip, length) in [100, 350, 2000].into_iter().flat_map(|it| [(it, 100), (it, 30_000)]) {
            let case = format!("{round_trip} ms, {length} bytes, offloads {offloads}");
            let mut path = Path::new(offloads);
            path.round_trip = round_trip * MILLISECOND;
            let times: Vec<_> = (0..20).map(|_| path.reply(length) / MILLISECOND).collect();
            assert!(times.iter().all(|&time| time < round_trip + 20), "{case}: {times:?}");

            let learnt = path.info();
            assert!(learnt.round_trip > path.round_trip * 3 / 4, "{case}: {learnt:?}");
            (0..5).for_each(|_| _ = path.reply(length));
            assert_eq!(path.info().retransmissions, learnt.retransmissions, "{case}");
        }
    }
}

#[test]
fn a_time_out_that_was_only_a_delay_leaves_the_congestion_window_alone() {
    let mut path = Path::new(false);
    let before = path.info();
    path.round_trip = 350 * MILLISECOND;
    path.reply(30_000);
    let after = path.info();
    assert!(after.retransmissions > before.retransmissions);
    assert!(after.congestion_window >= before.congestion_window && after.threshold == before.threshold, "{after:?}");
}

#[test]
fn an_outage_shrinks_the_congestion_window_and_does_not_pass_for_a_slow_path() {
    let mut path = Path::new(false);
    let before = path.info();
    path.outage_end = path.wire.now + 30 * SECOND;
    path.reply(30_000);
    let after = path.info();
    assert!(after.threshold < before.congestion_window && after.timeout <= 4 * before.timeout, "{after:?}");
    path.reply(100);
    assert!(path.info().timeout < 250 * MILLISECOND);
}
