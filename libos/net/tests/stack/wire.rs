use std::cell::RefCell;
use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;

use libos_net::{Bytes, Device, Error, Family, Interface, Loan, NEVER, Protocol, Push, SocketId, Stack, Subnet, Time};
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

pub const SECOND: Time = 1_000_000_000;
pub const CLIENT: usize = 0;
pub const SERVER: usize = 1;

#[derive(Clone, Default)]
pub struct Outbox(pub Rc<RefCell<VecDeque<Vec<u8>>>>);

impl Device for Outbox {
    fn transmit(&mut self, frame: &[u8]) {
        self.0.borrow_mut().push_back(frame.to_vec());
    }
}

/// In thousandths.
#[derive(Clone, Copy, Debug, Default)]
pub struct Faults {
    pub loss: u32,
    pub reordering: u32,
    pub duplication: u32,
}

pub struct Wire {
    pub stacks: [Stack; 2],
    pub outboxes: [Outbox; 2],
    pub now: Time,
    pub faults: Faults,
    /// The frames that the server was sent.
    pub tape: Option<Vec<Vec<u8>>>,
    pub random: TestRng,
}

pub fn host(side: usize, family: Family) -> IpAddr {
    let text = if family == Family::V4 { format!("10.0.0.{}", side + 1) } else { format!("fd00::{}", side + 1) };
    text.parse().unwrap()
}

pub fn server(family: Family) -> SocketAddr {
    SocketAddr::new(host(SERVER, family), 80)
}

impl Wire {
    pub fn new(offloads: bool, budget: usize, seed: u8) -> Self {
        let outboxes = [Outbox::default(), Outbox::default()];
        let stacks = [0u8, 1].map(|number| {
            let side = usize::from(number);
            let subnets = [(Family::V4, 24), (Family::V6, 64)]
                .map(|(family, prefix)| Subnet { address: host(side, family), prefix });
            let interface = Interface {
                mac: [2, 0, 0, 0, 0, number],
                mtu: 1500,
                offloads,
                subnets: subnets.into(),
                ..Interface::default()
            };
            let mut stack = Stack::new([seed ^ number; 16], budget);
            stack.attach(interface, Box::new(outboxes[side].clone()));
            stack
        });
        let random = TestRng::from_seed(RngAlgorithm::XorShift, &[seed | 1; 16]);
        Self { stacks, outboxes, now: 0, faults: Faults::default(), tape: None, random }
    }

    pub fn plain() -> Self {
        Self::new(false, 64 << 20, 0)
    }

    fn happens(&mut self, chance: u32) -> bool {
        self.random.next_u32() % 1000 < chance
    }

    /// Carries the frames that wait, which takes 100 µs. False if there were none.
    pub fn carry(&mut self) -> bool {
        self.advance(self.now + 100_000);
        let batches = self.outboxes.each_ref().map(|outbox| outbox.0.take());
        let any = batches.iter().any(|batch| !batch.is_empty());
        for (from, batch) in batches.into_iter().enumerate() {
            for frame in batch {
                let (late, twice) = (self.happens(self.faults.reordering), self.happens(self.faults.duplication));
                if !late && !self.happens(self.faults.loss) {
                    self.stacks[1 - from].receive(&frame);
                    self.tape.iter_mut().filter(|_| from == CLIENT).for_each(|tape| tape.push(frame.clone()));
                }
                if late || twice {
                    self.outboxes[from].0.borrow_mut().push_back(frame);
                }
            }
        }
        any
    }

    fn advance(&mut self, now: Time) {
        self.now = self.now.max(now);
        for stack in &mut self.stacks {
            stack.set_time(self.now);
            stack.flush();
            stack.run_timers();
        }
    }

    pub fn settle(&mut self) {
        while self.carry() {}
    }

    fn deadline(&self) -> Time {
        self.stacks[0].deadline().min(self.stacks[1].deadline())
    }

    /// Waits for the next frame or timer. False if there will be none.
    pub fn step(&mut self) -> bool {
        self.carry()
            || self.deadline() != NEVER && {
                self.advance(self.deadline());
                true
            }
    }

    pub fn pass(&mut self, time: Time) {
        let end = self.now + time;
        while self.now < end {
            self.settle();
            self.advance(self.deadline().min(end));
        }
    }

    pub fn listen(&mut self, backlog: usize) -> SocketId {
        let stack = &mut self.stacks[SERVER];
        let listener = stack.open(Family::V6, Protocol::Tcp);
        stack.bind(listener, "[::]:80".parse().unwrap()).unwrap();
        stack.listen(listener, backlog).unwrap();
        listener
    }

    pub fn dial(&mut self, family: Family, address: SocketAddr) -> SocketId {
        let socket = self.stacks[CLIENT].open(family, Protocol::Tcp);
        assert_eq!(self.stacks[CLIENT].connect(socket, address), Err(Error::InProgress));
        socket
    }

    /// The client's socket and the server's.
    pub fn pair(&mut self, listener: SocketId, family: Family) -> [SocketId; 2] {
        let client = self.dial(family, server(family));
        self.settle();
        [client, self.stacks[SERVER].accept(listener).unwrap().0]
    }

    pub fn write(&mut self, side: usize, socket: SocketId, mut bytes: &[u8]) -> Result<usize, Error> {
        let length = bytes.len();
        let mut source = |into: &mut [u8]| std::io::Read::read(&mut bytes, into).unwrap();
        self.stacks[side].write(socket, length, Push::Soon, Bytes::Copied(&mut source))
    }

    pub fn read(&mut self, side: usize, socket: SocketId, into: &mut Vec<u8>) -> Result<usize, Error> {
        self.stacks[side].read(socket, usize::MAX, false, &mut |piece| {
            into.extend_from_slice(piece);
            piece.len()
        })
    }

    /// Sends `length` bytes each way and shuts down, acting only on events, as an edge-triggered program does.
    pub fn exchange(&mut self, sockets: [SocketId; 2], length: usize) {
        let mut bytes = vec![0; length];
        self.random.fill_bytes(&mut bytes);
        let bytes: &'static [u8] = bytes.leak();
        let (mut written, mut read, mut ended, mut woken) = ([0; 2], [vec![], vec![]], [false; 2], [true; 2]);
        while ended != [true; 2] {
            for (side, socket) in sockets.into_iter().enumerate() {
                while let Some((id, _)) = self.stacks[side].take_event() {
                    woken[side] |= id == socket;
                }
                if !std::mem::take(&mut woken[side]) {
                    continue;
                }
                if written[side] < length {
                    let rest = &bytes[written[side]..];
                    let outcome = if self.happens(500) {
                        self.write(side, socket, rest)
                    } else {
                        let buffer = Rc::<[u8]>::from(
                            &bytes[written[side].saturating_sub(7)..length.min(written[side] + 20_000)],
                        );
                        let shared = Loan::Shared(buffer.clone(), written[side].min(7)..buffer.len());
                        let loan = if self.happens(500) { Loan::Lasting(rest) } else { shared };
                        let outcome =
                            self.stacks[side].write(socket, loan.len(), Push::Soon, Bytes::Lent(loan.clone()));
                        woken[side] = outcome == Ok(loan.len());
                        outcome
                    };
                    match outcome {
                        Err(Error::WouldBlock) => {}
                        outcome => written[side] += outcome.unwrap(),
                    }
                    if written[side] == length {
                        self.stacks[side].shutdown(socket, false, true).unwrap();
                    }
                }
                while !ended[side] {
                    match self.read(side, socket, &mut read[side]) {
                        Err(Error::WouldBlock) => break,
                        outcome => ended[side] = outcome.unwrap() == 0,
                    }
                }
            }
            assert!(ended == [true; 2] || woken.contains(&true) || self.step(), "stalled after writing {written:?}");
            assert!(self.now < 1000 * SECOND, "no end after writing {written:?}");
        }
        assert!(read[0] == bytes && read[1] == bytes);
    }
}
