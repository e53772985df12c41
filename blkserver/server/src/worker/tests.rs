//! The engine between real rings and a simulated disk, which finishes an operation only when a test says how.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::rc::Rc;

use blk_client::control::Limits;
use blk_client::ring::{Ends, sealed_memory};
use blk_client::{Attachment, Session};
use proptest::prelude::*;
use rustix::io::Errno;
use solo5_abi::nabla::operation::{FLUSH, READ, WRITE};
use solo5_abi::nabla::{BlockRequest, status};

use super::device::{Finished, Io, MOST_OPERATIONS, Operation};
use super::engine::Engine;
use crate::extents::{Extent, Extents};
use crate::ledger::{Action, Ledger};
use crate::orders::{Assignment, Medium, Report, Traits, View};
use crate::{seeded, to_usize};

const VOLUME: u64 = 1 << 20;

#[derive(Default)]
struct Simulation {
    /// What reads see, and what a power cut would leave.
    cache: Vec<u8>,
    platter: Vec<u8>,
    /// The cache as it was when the running sync began: no more than that is sure to be saved.
    being_synced: Vec<u8>,
    in_flight: VecDeque<Operation>,
    finished: Vec<Finished>,
    /// What the next submissions are to answer.
    script: VecDeque<Result<usize, Errno>>,
}

impl Io for Simulation {
    unsafe fn submit(&mut self, operations: &[Operation]) -> Result<usize, Errno> {
        let taken = self.script.pop_front().unwrap_or(Ok(usize::MAX))?.min(operations.len());
        if operations[..taken].iter().any(|operation| operation.action == Action::Flush) {
            self.being_synced.clone_from(&self.cache);
        }
        self.in_flight.extend(&operations[..taken]);
        Ok(taken)
    }

    fn reap(&mut self, finished: &mut Vec<Finished>) {
        finished.append(&mut self.finished);
    }
}

struct Bench {
    engine: Engine<Simulation>,
    guests: Vec<Session>,
    reports: Rc<RefCell<Vec<Report>>>,
}

impl Bench {
    /// Each tenant's volume is in two pieces, the second before the first.
    fn new(tenants: u64) -> Self {
        let blank = vec![0; to_usize(tenants * VOLUME)];
        let simulation = Simulation { cache: blank.clone(), platter: blank, ..Simulation::default() };
        let ledger = Ledger::map(sealed_memory("test", Ledger::SIZE as u64).unwrap()).unwrap();
        let reports = Rc::new(RefCell::new(Vec::new()));
        let heard = reports.clone();
        let mut engine = Engine::new(simulation, ledger, Box::new(move |report| heard.borrow_mut().push(report)));
        let mut attach = |number: u64| {
            let (Ends { ring, kick, wake: far_wake }, wake) = Ends::create().unwrap();
            let half = |start| Extent { start: number * VOLUME + start, length: VOLUME / 2 };
            let extents = Extents(vec![half(VOLUME / 2), half(0)]);
            let view =
                View { extents, capacity: VOLUME, sector_size: 512, read_only: false, account: to_usize(number) };
            let (disk, limits) =
                (Traits { id: 0, medium: Medium::Uncached, discards: false, flushes: true }, Limits::default());
            let assignment =
                Assignment { tenant: number + 1, view, disk, limits, flush_failed: false, failing_request: None };
            engine.attach(assignment, ring.try_clone().unwrap(), ring.as_fd(), far_wake).unwrap();
            Session::new(Attachment { ring, kick, wake, capacity: VOLUME, sector_size: 512 }).unwrap()
        };
        let guests = (0..tenants).map(&mut attach).collect();
        Self { engine, guests, reports }
    }

    fn disk(&mut self) -> &mut Simulation {
        &mut self.engine.device.io
    }

    /// The request's tag is its offset. False if the queue is full.
    fn submit(&mut self, tenant: usize, operation: u32, offset: u64, buffer: &mut [u8]) -> bool {
        let (length, buffer) = (buffer.len() as u64, buffer.as_mut_ptr() as u64);
        let request = BlockRequest { tag: offset, offset, buffer, length, operation, reserved: 0 };
        // SAFETY: a write is copied at once, and each test keeps a read's buffer until it has collected it.
        let taken = unsafe { self.guests[tenant].submit(&[request]) } == 1;
        self.run();
        taken
    }

    /// At cycle 0, no tenant has been idle for long enough to doze.
    fn run(&mut self) {
        while self.engine.pass(0) {}
    }

    /// Ends an operation in flight, after at most so many bytes, or with an error.
    fn finish(&mut self, index: usize, most: Result<u64, Errno>) -> Operation {
        let disk = self.disk();
        let operation = disk.in_flight.remove(index).unwrap();
        let result = most.map(|most| most.min(operation.length));
        if let Ok(length) = result {
            let range = &mut disk.cache[to_usize(operation.offset)..][..to_usize(length)];
            // SAFETY: the engine keeps the buffer until it has the result.
            unsafe {
                match operation.action {
                    Action::Read => operation.data.copy_from(range.as_ptr(), range.len()),
                    Action::Write => operation.data.copy_to(range.as_mut_ptr(), range.len()),
                    Action::Flush | Action::Discard | Action::Allocate => disk.platter.clone_from(&disk.being_synced),
                }
            }
        }
        disk.finished.push(Finished { tag: operation.tag, result });
        self.run();
        operation
    }

    fn finish_all(&mut self, most: u64) {
        while !self.disk().in_flight.is_empty() {
            self.finish(0, Ok(most));
        }
    }

    /// Tags and statuses.
    fn collect(&mut self, tenant: usize) -> Vec<(u64, u64)> {
        let mut completions = Vec::new();
        self.guests[tenant].collect(&mut completions, false);
        completions.iter().map(|completion| (completion.tag, completion.status.into())).collect()
    }
}

#[test]
fn short_transfers_are_continued_across_extents() {
    let mut bench = Bench::new(1);
    let (offset, mut written, mut read) =
        (VOLUME / 2 - 4096, (0..=250).cycle().take(8192).collect::<Vec<u8>>(), vec![0; 8192]);
    for (operation, buffer) in [(WRITE, &mut written), (READ, &mut read)] {
        bench.submit(0, operation, offset, buffer);
        bench.finish(0, Ok(1536));
        assert_eq!(bench.collect(0), []);
        bench.finish_all(1536);
        assert_eq!(bench.collect(0), [(offset, status::OK)]);
    }
    assert!(read == written && bench.disk().cache[..4096] == written[4096..]);
}

#[test]
fn a_failed_or_empty_transfer_fails_alone_and_hands_over_no_bytes() {
    for ending in [Err(Errno::IO), Err(Errno::NOSPC), Ok(0)] {
        let mut bench = Bench::new(1);
        let mut buffers = [[0xee; 1024]; 2];
        bench.submit(0, READ, 0, &mut buffers[0]);
        bench.submit(0, READ, 4096, &mut buffers[1]);
        bench.finish(0, Ok(512));
        bench.finish(1, ending);
        bench.finish_all(u64::MAX);
        assert_eq!(bench.collect(0), [(0, status::FAILED), (4096, status::OK)]);
        assert_eq!(buffers, [[0xee; 1024], [0; 1024]]);
    }
}

#[test]
fn a_refused_submission_fails_one_request_and_a_full_kernel_none() {
    let mut bench = Bench::new(1);
    bench.disk().script = [Err(Errno::AGAIN); 100].into();
    (0..3).for_each(|sector| assert!(bench.submit(0, WRITE, sector * 512, &mut [1; 512])));
    assert!(bench.engine.prepare_to_sleep().is_some_and(|timeout| timeout.as_secs() == 0));
    bench.disk().script = [Ok(1), Err(Errno::BADF)].into();
    bench.run();
    bench.finish_all(u64::MAX);
    assert_eq!(bench.collect(0), [(0, status::OK), (512, status::FAILED), (1024, status::OK)]);
}

#[test]
fn flushes_that_come_during_a_sync_share_the_next() {
    let mut bench = Bench::new(3);
    (0..3).for_each(|tenant| assert!(bench.submit(tenant, FLUSH, 0, &mut [])));
    for answered in [[1, 0, 0], [0, 1, 1]] {
        assert_eq!(bench.disk().in_flight.len(), 1);
        bench.finish(0, Ok(0));
        assert_eq!([0, 1, 2].map(|tenant| bench.collect(tenant).len()), answered);
    }
}

#[test]
fn a_failed_sync_fails_every_later_flush_on_the_disk() {
    let mut bench = Bench::new(2);
    bench.submit(0, FLUSH, 0, &mut []);
    bench.finish(0, Err(Errno::IO));
    assert_eq!(bench.reports.borrow()[0], Report::FlushFailed { disk: 0 });
    bench.submit(1, FLUSH, 0, &mut []);
    assert_eq!([bench.collect(0), bench.collect(1)], [[(0, status::FAILED)]; 2]);
}

#[test]
fn a_tenant_is_let_go_only_when_its_io_has_drained() {
    let mut bench = Bench::new(1);
    bench.submit(0, WRITE, 0, &mut [1; 512]);
    bench.engine.detach(1);
    bench.submit(0, WRITE, 512, &mut [1; 512]);
    assert_eq!((bench.disk().in_flight.len(), bench.reports.borrow().len()), (1, 0));
    bench.finish_all(u64::MAX);
    assert_eq!(*bench.reports.borrow(), [Report::Detached { tenant: 1 }]);
}

/// Keeps each tenant at its depth with writes of its size, on a disk that works in order. Returns the bytes served.
fn contend(loads: &[(usize, usize)], operations: usize) -> Vec<u64> {
    let mut bench = Bench::new(loads.len() as u64);
    let (mut served, mut depths, mut buffer) = (vec![0; loads.len()], vec![0; loads.len()], vec![0; 256 << 10]);
    for round in 0..2 * operations {
        for (tenant, &(depth, size)) in loads.iter().enumerate() {
            depths[tenant] -= bench.collect(tenant).len();
            while depths[tenant] < depth && bench.submit(tenant, WRITE, 0, &mut buffer[..size]) {
                depths[tenant] += 1;
            }
        }
        assert!(bench.disk().in_flight.len() <= MOST_OPERATIONS.into());
        let operation = bench.finish(0, Ok(u64::MAX));
        // The first half lets the order of arrival wear off.
        served[to_usize(operation.offset / VOLUME)] += if round < operations { 0 } else { operation.length };
    }
    served
}

#[test]
fn tenants_that_flood_get_equal_shares_whatever_their_requests_size() {
    let served = contend(&[(128, 16 << 10), (128, 16 << 10), (128, 32 << 10), (128, 32 << 10), (128, 128 << 10)], 1500);
    assert!(served.iter().max().unwrap() * 10 < served.iter().min().unwrap() * 13, "{served:?}");
}

#[test]
fn a_light_tenant_waits_for_no_flooders_backlog() {
    let served = contend(&[(128, 4096), (1, 4096)], 1300);
    assert!(served[1] / 4096 >= 1300 / 66, "{served:?}");
}

proptest! {
    #![proptest_config(seeded(100))]

    /// Each write has a sector of its own. The disk finishes operations in any order, and the power may fail at any step.
    #[test]
    fn a_flush_saves_every_write_that_completed_before_it(steps in prop::collection::vec((0..5_u8, any::<usize>()), 1..80)) {
        let mut bench = Bench::new(1);
        let (mut completed, mut flushes) = (Vec::new(), std::collections::HashMap::new());
        for (offset, (kind, choice)) in (0..).step_by(512).zip(steps) {
            match (kind, bench.disk().in_flight.len()) {
                (0, _) => drop(bench.submit(0, WRITE, offset, &mut [1; 512])),
                (1, _) | (_, 0) => {
                    flushes.insert(offset, completed.clone());
                    bench.submit(0, FLUSH, offset, &mut []);
                }
                (_, in_flight) => drop(bench.finish(choice % in_flight, Ok(u64::MAX))),
            }
            for (tag, _) in bench.collect(0) {
                match flushes.get(&tag) {
                    Some(covered) => prop_assert!(covered.iter().all(|it| bench.disk().platter[to_usize(VOLUME / 2 + it)] == 1)),
                    None => completed.push(tag),
                }
            }
        }
    }
}
