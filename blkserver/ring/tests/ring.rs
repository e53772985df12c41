//! Both ends on one thread: the server runs whenever the client would sleep.

use std::cell::{Cell, RefCell};
use std::sync::atomic::Ordering::Relaxed;

use blk_ring::layout::{DATA_START, PAGE, SIGNATURE};
use blk_ring::server::{Bounds, Outcome, Request, Server, Ticket};
use blk_ring::{Client, Doorbell, RING_SIZE};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use solo5_abi::nabla::{BlockRequest, MAX_QUEUED_LENGTH, QUEUE_DEPTH, operation, status};

const CAPACITY: usize = 2 << 20;
const BOUNDS: Bounds = Bounds { capacity: CAPACITY as u64, sector_size: 512, read_only: false };

#[derive(Clone)]
#[repr(align(4096))]
struct Page(#[expect(dead_code, reason = "reached through a pointer")] [u8; PAGE]);

struct Bench {
    ring: *mut u8,
    server: RefCell<Server>,
    disk: RefCell<Vec<u8>>,
    served: Cell<usize>,
    /// A flush is taken and never answered.
    flushes_hang: bool,
    _memory: Vec<Page>,
}

impl Bench {
    fn new() -> (Self, Box<Client>) {
        let mut memory = vec![Page([0; PAGE]); RING_SIZE / PAGE];
        let (ring, mut client) = (memory.as_mut_ptr().cast::<u8>(), Box::new(Client::DETACHED));
        // SAFETY: the memory is aligned, of the right size, and kept by the result.
        let server = unsafe {
            ring.cast::<[u8; 8]>().write(SIGNATURE);
            assert!(client.attach(ring, BOUNDS.capacity));
            RefCell::new(Server::resume(ring, BOUNDS))
        };
        let disk = RefCell::new(vec![0; CAPACITY]);
        (Self { ring, server, disk, served: Cell::new(0), flushes_hang: false, _memory: memory }, client)
    }

    fn restart(&self) {
        // SAFETY: as in `new`.
        self.server.replace(unsafe { Server::resume(self.ring, BOUNDS) });
    }

    fn serve(&self, ticket: Ticket, request: Request) {
        let at = |offset| self.disk.borrow_mut()[usize::try_from(offset).unwrap()..].as_mut_ptr();
        // SAFETY: the request has been checked.
        unsafe {
            match request {
                Request::Read { offset, length, data } => data.copy_from(at(offset), length),
                Request::Write { offset, length, data } => data.copy_to(at(offset), length),
                Request::Flush if self.flushes_hang => return,
                _ => {}
            }
        }
        self.served.set(self.served.get() + 1);
        self.server.borrow().complete(ticket, Outcome::Done);
    }
}

impl Doorbell for Bench {
    fn kick(&self) {}

    /// With nothing to serve, the server counts as gone.
    fn wait(&self) -> bool {
        let taken: Vec<_> = std::iter::from_fn(|| self.server.borrow_mut().take()).collect();
        taken.iter().for_each(|(ticket, request)| self.serve(*ticket, request.unwrap()));
        !taken.is_empty()
    }

    fn is_ringing(&self) -> bool {
        true
    }
}

fn submit(client: &mut Client, operation: u32, tag: u64, offset: usize, buffer: &mut [u8]) -> u64 {
    let (offset, length, buffer) = (offset as u64, buffer.len() as u64, buffer.as_mut_ptr() as u64);
    // SAFETY: each test keeps its buffers until it has collected them.
    unsafe { client.submit(&BlockRequest { tag, offset, buffer, length, operation, reserved: 0 }) }
}

fn collect(bench: &Bench, client: &mut Client) -> Vec<(u64, u64)> {
    let mut all = Vec::new();
    client.collect(bench, usize::MAX, |_, it| all.push((it.tag, it.status.into())));
    all
}

fn read(bench: &Bench, client: &mut Client, offset: usize, length: usize) -> (u64, Vec<u8>) {
    let mut bytes = vec![0xee; length];
    // SAFETY: the buffer has that length.
    (unsafe { client.read(bench, offset as u64, bytes.as_mut_ptr(), length as u64) }, bytes)
}

#[test]
fn sequential_sectors_are_read_ahead_and_random_ones_are_not() {
    let (bench, mut client) = Bench::new();
    (1..100).for_each(|step| drop(read(&bench, &mut client, step * 7 % 100 * 4096, 512)));
    assert_eq!(bench.served.replace(0), 99);
    (0..CAPACITY).step_by(512).for_each(|offset| assert_eq!(read(&bench, &mut client, offset, 512).0, status::OK));
    assert!(bench.served.get() < 32, "{}", bench.served.get());
}

#[test]
fn a_ping_drops_what_was_read_ahead() {
    let (bench, mut client) = Bench::new();
    (0..8).for_each(|sector| drop(read(&bench, &mut client, sector * 512, 512)));
    bench.wait();
    bench.disk.borrow_mut().fill(7);
    assert_eq!(read(&bench, &mut client, 8 * 512, 512).1, [0; 512]);
    assert_eq!(submit(&mut client, operation::PING, 0, 0, &mut []), status::OK);
    bench.wait();
    assert_eq!(collect(&bench, &mut client), [(0, status::OK)]);
    assert_eq!(read(&bench, &mut client, 9 * 512, 512).1, [7; 512]);
}

#[test]
fn a_slow_request_holds_up_no_other() {
    let (mut bench, mut client) = Bench::new();
    bench.flushes_hang = true;
    assert_eq!(submit(&mut client, operation::FLUSH, 0, 0, &mut []), status::OK);
    for tag in 1..1000 {
        assert_eq!(submit(&mut client, operation::PING, tag, 0, &mut []), status::OK);
        bench.wait();
        assert_eq!(collect(&bench, &mut client), [(tag, status::OK)]);
    }
    bench.flushes_hang = false;
    bench.restart();
    bench.wait();
    assert_eq!(collect(&bench, &mut client), [(0, status::OK)]);
}

#[test]
fn a_full_queue_says_again_and_leaves_the_waiting_calls_working() {
    let mut buffer = vec![0; MAX_QUEUED_LENGTH.try_into().unwrap()];
    for (length, fits) in [(512, QUEUE_DEPTH), (buffer.len(), 4)] {
        let (bench, mut client) = Bench::new();
        let statuses: Vec<_> =
            (0..=fits).map(|_| submit(&mut client, operation::READ, 0, 0, &mut buffer[..length])).collect();
        assert_eq!(statuses, [vec![status::OK; fits], vec![status::AGAIN]].concat());
        (0..300).for_each(|_| assert_eq!(client.flush(&bench), status::OK));
        assert_eq!(collect(&bench, &mut client).len(), fits);
    }
}

fn config() -> ProptestConfig {
    ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() }
}

proptest! {
    #![proptest_config(config())]

    /// Most steps are near the sequential reader, where a stale read-ahead would show.
    #[test]
    fn reads_see_the_last_write_across_restarts(steps in prop::collection::vec((0..12_u8, 0..40_usize, 1..700_usize), 1..200)) {
        let (bench, mut client) = Bench::new();
        let (mut model, mut cursor) = (vec![0; CAPACITY], 0);
        for (fill, (kind, ahead, sectors)) in (1..=255).cycle().zip(steps) {
            let length = 512 * if sectors > 650 { sectors } else { sectors % 4 + 1 };
            let offset = (cursor + if kind < 3 { ahead * 512 } else { 0 }) % (CAPACITY - length);
            let mut bytes = vec![fill; length];
            match kind {
                // SAFETY: the buffer has that length.
                0 => prop_assert_eq!(unsafe { client.write(&bench, offset as u64, bytes.as_ptr(), length as u64) }, status::OK),
                1 | 2 => {
                    prop_assert_eq!(submit(&mut client, operation::WRITE, 7, offset, &mut bytes), status::OK);
                    if kind == 2 {
                        bench.server.borrow_mut().take();
                        bench.restart();
                    }
                    bench.wait();
                    prop_assert_eq!(collect(&bench, &mut client), [(7, status::OK)]);
                }
                _ => {
                    prop_assert!(read(&bench, &mut client, offset, length) == (status::OK, model[offset..][..length].to_vec()));
                    cursor = offset + length;
                    continue;
                }
            }
            model[offset..][..length].fill(fill);
        }
    }

    #[test]
    fn the_server_takes_nothing_out_of_bounds(slots in prop::collection::vec((0..6_u32, edge(), edge(), 0..1200_u32), 256)) {
        let (bench, _) = Bench::new();
        for ((index, slot), (operation, offset, length, page)) in (1..).zip(&bench.server.borrow().control().slots.0).zip(slots) {
            slot.operation.store(operation, Relaxed);
            slot.offset.store(offset, Relaxed);
            slot.length.store(length, Relaxed);
            slot.page.store(page, Relaxed);
            slot.request.store(index << 8, Relaxed);
        }
        bench.restart();
        let requests: Vec<_> = std::iter::from_fn(|| bench.server.borrow_mut().take()).collect();
        prop_assert_eq!(requests.len(), 256);
        for (_, request) in requests {
            if let Ok(Request::Read { offset, length, data } | Request::Write { offset, length, data }) = request {
                prop_assert!(u128::from(offset) + length as u128 <= CAPACITY as u128 && offset % 512 == 0 && length % 512 == 0);
                prop_assert!((DATA_START..=RING_SIZE - length).contains(&(data.addr() - bench.ring.addr())));
            }
        }
    }

    #[test]
    fn the_client_survives_any_reply(replies in prop::collection::vec((0..40_u64, any::<u8>()), 256)) {
        let (bench, mut client) = Bench::new();
        let mut buffers = [[0; 512]; 32];
        (0..).zip(&mut buffers).for_each(|(tag, buffer)| assert_eq!(submit(&mut client, operation::READ, tag, 0, buffer), status::OK));
        while bench.server.borrow_mut().take().is_some() {}
        for (slot, (sequence, byte)) in bench.server.borrow().control().slots.0.iter().zip(replies) {
            slot.reply.store(sequence << 8 | u64::from(byte), Relaxed);
        }
        let mut completions = Vec::new();
        while client.is_pending() {
            completions.extend(collect(&bench, &mut client));
        }
        completions.sort_unstable();
        prop_assert!(completions.iter().map(|it| it.0).eq(0..32));
        prop_assert!(completions.iter().all(|it| [status::OK, status::INVALID, status::FAILED].contains(&it.1)));
    }
}

fn edge() -> impl Strategy<Value = u64> {
    prop_oneof![
        (0..4100_u64).prop_map(|it| it * 512),
        (0..4100_u64).prop_map(|it| (it * 512).wrapping_neg()),
        any::<u64>()
    ]
}
