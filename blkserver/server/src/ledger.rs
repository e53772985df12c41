//! Memory that the worker writes and the supervisor reads, and that outlives each worker. It holds only numbers.

use std::io;
use std::ops::Deref;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

use blk_client::control::{Counts, Latency};
use blk_client::ring::Mapping;

pub const ACCOUNTS: usize = 4096;
/// Each doubling of the latency has this many buckets.
const STEPS: u64 = 8;
const BUCKETS: usize = 320;

#[repr(C)]
pub struct Pages {
    /// A robust futex: the kernel marks it as the worker's main thread starts to exit.
    pub liveness: AtomicU32,
    /// No fewer than the results that the worker's eventfd has counted or will yet count.
    pub promised: Promised,
    pub current_request: CurrentRequest,
    accounts: [Account; ACCOUNTS],
}

/// The operations that the worker has left to the kernel or to another thread.
pub struct Promised(AtomicU64);

impl Promised {
    /// Counts `most` before `start` runs, since the worker may die in it, and then only as many as it did start.
    pub fn around<E>(&self, most: usize, start: impl FnOnce() -> Result<usize, E>) -> Result<usize, E> {
        let before = self.0.fetch_add(most as u64, SeqCst);
        let started = start();
        self.0.store(before + *started.as_ref().unwrap_or(&0) as u64, Release);
        started
    }

    /// For the supervisor, once the worker has stopped running.
    pub fn take(&self) -> u64 {
        self.0.swap(0, SeqCst)
    }
}

/// The request that the worker is busy with, to be suspected if it dies.
#[repr(C, align(128))]
pub struct CurrentRequest {
    tenant: AtomicU64,
    sequence: AtomicU64,
}

impl CurrentRequest {
    pub fn set(&self, tenant: u64, sequence: u64) {
        self.sequence.store(sequence, Relaxed);
        self.tenant.store(tenant, Relaxed);
    }

    /// No tenant has the number 0.
    pub fn clear(&self) {
        self.tenant.store(0, Relaxed);
    }

    pub fn take(&self) -> (u64, u64) {
        (self.tenant.swap(0, Relaxed), self.sequence.load(Relaxed))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Read,
    Write,
    Flush,
    Discard,
    Allocate,
}

#[repr(C, align(64))]
pub struct Account {
    /// Both by [`Action`].
    requests: [AtomicU64; 5],
    bytes: [AtomicU64; 5],
    errors: AtomicU64,
    restarts: AtomicU64,
    latency_sum: AtomicU64,
    latencies: [AtomicU64; BUCKETS],
}

/// Each counter has one writer, so this needs no locked instruction.
fn add(counter: &AtomicU64, amount: u64) {
    counter.store(counter.load(Relaxed).wrapping_add(amount), Relaxed);
}

impl Account {
    pub fn count(&self, action: Action, bytes: u64) {
        add(&self.requests[action as usize], 1);
        add(&self.bytes[action as usize], bytes);
    }

    pub fn count_error(&self) {
        add(&self.errors, 1);
    }

    pub fn count_restart(&self) {
        add(&self.restarts, 1);
    }

    pub fn count_latency(&self, nanoseconds: u64) {
        add(&self.latency_sum, nanoseconds);
        add(&self.latencies[bucket(nanoseconds)], 1);
    }

    pub fn reset(&self) {
        let singles = [&self.errors, &self.restarts, &self.latency_sum];
        let all = self.requests.iter().chain(&self.bytes).chain(&self.latencies).chain(singles);
        all.for_each(|counter| counter.store(0, Relaxed));
    }

    pub fn read(&self) -> Counts {
        let [reads, writes, flushes, discards, _] = self.requests.each_ref().map(|counter| counter.load(Relaxed));
        let [bytes_read, bytes_written, ..] = self.bytes.each_ref().map(|counter| counter.load(Relaxed));
        let mut count = 0_u64;
        let running = self.latencies.each_ref().map(|bucket| {
            count = count.saturating_add(bucket.load(Relaxed));
            count
        });
        let quantile = |thousandths| {
            let rank = count.saturating_mul(thousandths).div_ceil(1000);
            upper_edge(running.partition_point(|&seen| seen < rank))
        };
        let sum = self.latency_sum.load(Relaxed);
        let latency_ns = Latency { p50: quantile(500), p99: quantile(990), p999: quantile(999), sum, count };
        let (errors, restarts) = (self.errors.load(Relaxed), self.restarts.load(Relaxed));
        Counts { reads, writes, flushes, discards, errors, bytes_read, bytes_written, restarts, latency_ns }
    }
}

fn bucket(nanoseconds: u64) -> usize {
    let shift = (nanoseconds | STEPS).ilog2() - STEPS.ilog2();
    crate::to_usize(u64::from(shift) * STEPS + (nanoseconds >> shift)).min(BUCKETS - 1)
}

fn upper_edge(bucket: usize) -> u64 {
    let shift = (bucket as u64 / STEPS).saturating_sub(1);
    ((bucket as u64 - shift * STEPS + 1) << shift) - 1
}

pub struct Ledger(Mapping);

impl Ledger {
    pub const SIZE: usize = size_of::<Pages>();

    /// `memory` is sealed at [`Self::SIZE`]. It stays mapped for the rest of the process.
    pub fn map(memory: impl AsFd) -> io::Result<&'static Self> {
        Ok(Box::leak(Box::new(Self(Mapping::new(memory, Self::SIZE)?))))
    }

    pub fn account(&self, index: usize) -> &Account {
        &self.accounts[index]
    }
}

impl Deref for Ledger {
    type Target = Pages;

    fn deref(&self) -> &Pages {
        // SAFETY: the mapping has that size, and `Pages` holds only atomics.
        unsafe { &*self.0.start().cast() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_at_most_an_eighth_too_high() {
        let ledger = Ledger::map(blk_client::ring::sealed_memory("test", Ledger::SIZE as u64).unwrap()).unwrap();
        (1..=10_000).for_each(|micros| ledger.account(0).count_latency(micros * 1000));
        let Latency { p50, p99, p999, count, .. } = ledger.account(0).read().latency_ns;
        assert_eq!(count, 10_000);
        for (shown, exact) in [(p50, 5_000_000), (p99, 9_900_000), (p999, 9_990_000)] {
            assert!((exact..=exact + exact / 8).contains(&shown), "{shown} for {exact}");
        }
        assert_eq!(ledger.account(1).read().latency_ns.p99, 0);
    }
}
