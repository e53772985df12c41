//! Protection domains in Rust. The command line names the check.

#![no_std]

extern crate alloc;

use alloc::boxed::Box;
use alloc::string::String;
use alloc::vec::Vec;
use alloc::{format, vec};
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use solo5::domain::{Domain, Error, Reader, Value, Writer};
use solo5::{Start, println};

#[solo5::domain(stack = 64 << 10, heap = 1 << 20)]
static WORKER: Domain;

#[solo5::domain]
static LEDGER: Domain;

#[solo5::inside(WORKER)]
static CALLS: AtomicU64 = AtomicU64::new(100);

#[solo5::inside(WORKER)]
static GREETING: &str = "hello";

#[solo5::inside(WORKER)]
fn count() -> u64 {
    CALLS.fetch_add(1, Relaxed)
}

#[solo5::inside(WORKER)]
fn greet(name: &str, (times, loud): (u8, bool)) -> Result<String, i32> {
    let line = format!("{} {name} {}", core::hint::black_box(&GREETING), count().unwrap()).repeat(times.into());
    if loud { Err(-1) } else { Ok(line) }
}

#[solo5::inside(WORKER)]
fn reverse(from: &[u8], to: &mut [u8], mut owned: Vec<u8>, then_panic: bool) -> Vec<u8> {
    to.iter_mut().zip(from.iter().rev()).for_each(|(to, from)| *to += *from);
    assert!(!then_panic, "as asked");
    owned.reverse();
    owned
}

#[solo5::inside(WORKER)]
fn leak(size: usize, alignment: usize) -> usize {
    // SAFETY: the size isn't 0.
    unsafe { alloc::alloc::alloc(core::alloc::Layout::from_size_align(size, alignment).unwrap()) as usize }
}

#[solo5::inside(WORKER)]
fn double(bytes: &[u8]) -> Vec<u8> {
    bytes.repeat(2)
}

/// Panics until the domain has faulted that often.
#[solo5::inside(WORKER, retries = 2)]
fn flaky(buffer: &mut [u8], faults: u64) -> u64 {
    buffer[0] += 1;
    assert!(WORKER.faults() >= faults);
    CALLS.load(Relaxed)
}

#[solo5::inside(WORKER)]
unsafe fn poke(address: usize) {
    // SAFETY: the caller's promise.
    unsafe { (address as *mut u64).write_volatile(0) }
}

/// Writes any bytes, and is read as a `T`: the reply of a domain that has been taken over.
struct Forged<T>(Vec<u8>, Option<T>);

impl<T: Value> Value for Forged<T> {
    fn write(&self, to: &mut Writer) -> Result<(), Error> {
        to.bytes(&self.0)
    }

    fn read(from: &mut Reader) -> Result<Self, Error> {
        Ok(Self(Vec::new(), Some(T::read(from)?)))
    }
}

#[solo5::inside(WORKER)]
fn forge(bytes: Vec<u8>) -> Forged<Option<String>> {
    Forged(bytes, None)
}

#[solo5::inside(LEDGER, by = Book)]
trait Ledger {
    fn add(&mut self, amount: u32);
    fn total(&self) -> u64;
    fn share(&self, people: u64) -> u64 {
        self.total() / people
    }
}

#[derive(Default)]
struct Book(Vec<u32>);

impl Ledger for Book {
    fn add(&mut self, amount: u32) {
        self.0.push(amount);
    }

    fn total(&self) -> u64 {
        self.0.iter().copied().map(u64::from).sum()
    }
}

#[solo5::inside(WORKER)]
fn nothing() {}

solo5::entry!(main);

fn main(start: Start) {
    match start.command_line {
        "values" => values(),
        "recovery" => recovery(),
        "retry" => retry(),
        "trait" => traits(),
        "forged" => forged(),
        "poke" => {
            let mut secret = Box::new(7_u64);
            // SAFETY: the address is good; whether the domain may write it is what the test asks.
            let result = unsafe { poke(&raw mut *secret as usize) };
            println!("{result:?} {}", core::hint::black_box(&secret));
        }
        calls => (0..calls.parse().unwrap()).for_each(|_: u64| nothing().unwrap()),
    }
}

fn values() {
    assert_eq!((WORKER.name(), WORKER.is_running()), ("worker", false));
    assert_eq!(greet("wörld", (2, false)), Ok(Ok("hello wörld 100hello wörld 100".into())));
    assert_eq!((greet("", (0, true)), count()), (Ok(Err(-1)), Ok(102)));
    let mut to = [10; 3];
    assert_eq!((reverse(&[1, 2, 3], &mut to, vec![4, 5], false), to), (Ok(vec![5, 4]), [13, 12, 11]));
    assert_eq!(leak(1, 4096).map(|address| (address != 0, address % 4096)), Ok((true, 0)));
    assert_eq!(double(&vec![1; 300 << 10]), Ok(vec![1; 600 << 10]));
    assert_eq!((double(&vec![1; 400 << 10]), double(&vec![1; 1 << 20])), (Err(Error::TooLarge), Err(Error::TooLarge)));
    assert_eq!(WORKER.faults(), 0);
}

fn recovery() {
    assert_eq!(count(), Ok(100));
    assert!(leak(900 << 10, 8) != Ok(0) && leak(900 << 10, 8) == Ok(0));
    let mut to = [10];
    assert_eq!((reverse(&[1], &mut to, vec![], true), to), (Err(Error::Faulted), [10]));
    assert_eq!((count(), WORKER.is_stopped(), WORKER.faults()), (Err(Error::Stopped), true, 1));
    WORKER.restart();
    assert_eq!(count(), Ok(100));
    assert!(leak(900 << 10, 8).unwrap() != 0);
}

fn retry() {
    let mut buffer = [0];
    assert_eq!((count(), flaky(&mut buffer, 2), buffer), (Ok(100), Ok(100), [1]));
    assert_eq!((flaky(&mut buffer, 6), buffer, WORKER.faults()), (Err(Error::Faulted), [1], 5));
    assert!(!WORKER.is_stopped());
}

fn traits() {
    (1..=1000).for_each(|amount| LedgerProxy.add(amount).unwrap());
    assert_eq!((LedgerProxy.total(), LedgerProxy.share(1000)), (Ok(500_500), Ok(500)));
    assert_eq!((LedgerProxy.share(0), count()), (Err(Error::Faulted), Ok(100)));
    LEDGER.restart();
    assert_eq!(LedgerProxy.total(), Ok(0));
}

fn forged() {
    let reply = |tag: u8, length: usize, text: &[u8]| forge([&[tag], &length.to_ne_bytes()[..], text].concat());
    assert_eq!(reply(1, 2, b"ok").map(|it| it.1), Ok(Some(Some("ok".into()))));
    for bad in [reply(2, 2, b"ok"), reply(1, 3, b"ok"), reply(1, usize::MAX, b"ok"), reply(1, 2, b"\xff\xfe")] {
        assert_eq!(bad.err(), Some(Error::BadReply));
    }
}
