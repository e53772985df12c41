//! The system calls. Each family has a file with its methods of [`Task`], which ends with its part of the table.

#[macro_use]
mod handler;
mod entry;
mod parallel;
mod retry;
mod trace;
mod traced;

// Programs, memory, threads, signals and time
mod capabilities;
mod children;
mod identity;
mod inspecting;
mod io_priority;
mod ipc;
mod keys;
mod machine;
mod memory;
mod namespaces;
mod numa;
mod prctl;
mod processes;
mod ptrace;
mod resources;
mod restart;
mod sandbox;
mod scheduling;
mod seccomp;
mod signals;
mod system;
mod threads;
mod times;

// Files
mod aio;
mod attributes;
mod control;
mod extent;
mod io;
mod mounting;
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
mod waiting;

use alloc::collections::BTreeSet;

use handler::Call;

use crate::fs::log;
use crate::platform::convert::Integer;
use crate::sched::Lock;
use crate::{Errno, Result, procfs, sched, task};

const FAMILIES: &[&[Call]] = &[
    // Programs, memory, threads, signals and time
    capabilities::CALLS,
    children::CALLS,
    identity::CALLS,
    inspecting::CALLS,
    io_priority::CALLS,
    ipc::CALLS,
    keys::CALLS,
    machine::CALLS,
    memory::CALLS,
    namespaces::CALLS,
    numa::CALLS,
    prctl::CALLS,
    processes::CALLS,
    ptrace::CALLS,
    resources::CALLS,
    restart::CALLS,
    scheduling::CALLS,
    seccomp::CALLS,
    signals::CALLS,
    system::CALLS,
    threads::CALLS,
    times::CALLS,
    // Files
    aio::CALLS,
    attributes::CALLS,
    control::CALLS,
    extent::CALLS,
    io::CALLS,
    mounting::CALLS,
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

sched::layer! {
    /// The thread that makes a system call: the context of the highest layer.
    Task over procfs::Context, with calls: State
}

#[derive(Default)]
pub struct State {
    /// What has been named as missing.
    named: Lock<BTreeSet<u32>>,
}

#[inline(always)]
fn dispatch(number: u32, arguments: &[u64; 6], is_denied: bool, task: &mut Task) -> Result<u64> {
    let call = TABLE.get(number as usize).copied().flatten();
    let run = |task: &mut Task| match call {
        _ if is_denied => sandbox::deny(number, task),
        Some(call) => (call.run)(task, arguments),
        None => absent(number, task),
    };
    match call {
        _ if task.machine().launch.trace => trace::around(number, call, arguments, task, &run),
        Some(call) if !is_denied => (call.run)(task, arguments),
        _ => run(task),
    }
}

#[cold]
fn absent<T>(number: u32, task: &Task) -> Result<T> {
    use linux_raw_sys::general::{__NR_io_uring_setup, __NR_rseq};
    // glibc tries one, and MariaDB and node the other, and all do without. Naming them would only be noise.
    if [__NR_rseq, __NR_io_uring_setup].contains(&number) { Err(Errno::ENOSYS) } else { lacking(number, "", task) }
}

/// Fails with `ENOSYS`, and says so the first time. `part` is the use of the call that we lack.
fn lacking<T>(number: u32, part: &str, task: &Task) -> Result<T> {
    // All the numbers that Linux hasn't got count as one, which bounds the set.
    if task.calls().named.write(task).insert(number.min(COUNT.saturate::<u32>())) {
        log!(task, "the system call {}{part} is not supported; the program gets ENOSYS", task::trace::name(number));
    }
    Err(Errno::ENOSYS)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The names in a section: all that are in backquotes, or those in a table's first column.
    fn documented(heading: &str) -> Vec<&'static str> {
        let page = include_str!("../../../../docs/linux-calls.md");
        let section = page.split("\n## ").find(|section| section.starts_with(heading)).unwrap();
        let lists = section.lines().map(|line| line.split('|').nth(1).unwrap_or(line));
        lists.flat_map(|list| list.split('`').skip(1).step_by(2)).collect()
    }

    #[test]
    fn the_manual_lists_each_call_once_and_as_the_table_has_it() {
        let in_table = |wanted: bool| {
            let calls = solo5_abi::linux::CALL_NAMES.split_whitespace().zip(TABLE).filter(|(name, _)| *name != "-");
            calls.filter(|(_, call)| call.is_some() == wanted).map(|(name, _)| name).collect::<BTreeSet<_>>()
        };
        let present = [documented("Full"), documented("Partial")].concat();
        for (listed, expected) in [(present, in_table(true)), (documented("Absent"), in_table(false))] {
            let set = BTreeSet::from_iter(listed.iter().copied());
            assert_eq!(set.symmetric_difference(&expected).collect::<Vec<_>>(), Vec::<&&str>::new());
            assert_eq!(listed.len(), set.len(), "a call is listed twice");
        }
    }
}
