//! The table of system calls. Each family has a file, which ends with its part of the table.

#[macro_use]
mod handler;

// Programs, memory, threads, signals and time
mod identity;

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

use handler::Call;
pub use handler::{Argument, Kind};

const FAMILIES: &[&[Call]] = &[
    // Programs, memory, threads, signals and time
    identity::CALLS,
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
pub struct State {}

pub fn dispatch(number: u64, arguments: &[u64; 6]) -> crate::Result<u64> {
    match TABLE.get(number as usize) {
        Some(Some(call)) => (call.run)(arguments),
        _ => Err(crate::Errno::ENOSYS),
    }
}
