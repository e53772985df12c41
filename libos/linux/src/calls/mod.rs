//! The table of system calls. Each family has a file, which ends with its part of the table.

#[macro_use]
mod handler;
mod trace;

// Programs, memory, threads, signals and time
mod identity;
mod memory;
mod processes;
mod scheduling;
mod signals;
mod system;
mod threads;
mod times;

// Files
mod attributes;
mod control;
mod extent;
mod io;
mod names;
mod opening;
mod splicing;
mod status;
mod watching;

// Waiting and sockets
mod epoll;
mod event_files;
mod message;
mod poll;
mod socket;

use alloc::collections::BTreeSet;
use core::cell::RefCell;

use handler::Call;
pub use handler::{Argument, Kind};
pub use trace::trace_signal;

use crate::{Errno, Result, kernel, log};

const FAMILIES: &[&[Call]] = &[
    // Programs, memory, threads, signals and time
    identity::CALLS,
    memory::CALLS,
    processes::CALLS,
    scheduling::CALLS,
    signals::CALLS,
    system::CALLS,
    threads::CALLS,
    times::CALLS,
    // Files
    attributes::CALLS,
    control::CALLS,
    extent::CALLS,
    io::CALLS,
    names::CALLS,
    opening::CALLS,
    splicing::CALLS,
    status::CALLS,
    watching::CALLS,
    // Waiting and sockets
    epoll::CALLS,
    event_files::CALLS,
    message::CALLS,
    poll::CALLS,
    socket::CALLS,
    // Each call is in one family.
];

/// One more than the highest call number that we know.
const COUNT: usize = 470;

static TABLE: [Option<&Call>; COUNT] = {
    let mut table = [None; COUNT];
    let mut family = 0;
    while family < FAMILIES.len() {
        let mut index = 0;
        while index < FAMILIES[family].len() {
            let call = &FAMILIES[family][index];
            assert!(table[call.number as usize].is_none(), "a call is in the table twice");
            table[call.number as usize] = Some(call);
            index += 1;
        }
        family += 1;
    }
    table
};

#[derive(Default)]
pub struct State {
    /// What has been named as missing.
    named: RefCell<BTreeSet<u32>>,
}

#[inline]
pub fn dispatch(number: u32, arguments: &[u64; 6]) -> Result<u64> {
    let call = TABLE.get(number as usize).copied().flatten();
    let run = || call.map_or_else(|| absent(number), |call| (call.run)(arguments));
    if kernel().machine.launch.trace { trace::around(number, call, arguments, &run) } else { run() }
}

#[cold]
fn absent<T>(number: u32) -> Result<T> {
    lacking(number, "")
}

/// Fails with `ENOSYS`, and says so the first time. `part` is the use of the call that we lack.
fn lacking<T>(number: u32, part: &str) -> Result<T> {
    // All the numbers that Linux hasn't got count as one, which bounds the set.
    if kernel().calls.named.borrow_mut().insert(number.min(COUNT as u32)) {
        log!("the system call {}{part} is not supported; the program gets ENOSYS", trace::name(number));
    }
    Err(Errno::ENOSYS)
}
