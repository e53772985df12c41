//! System V's shared memory, semaphores and message queues, and POSIX's message queues.

pub mod messages;
pub mod posix;
pub mod segments;
pub mod semaphores;
mod table;
mod wait_list;

use core::cell::Cell;

use table::Table;

use crate::{sched, task};

sched::layer!(Context over task::Context, with ipc: State);

#[derive(Default)]
pub struct State {
    names: posix::Names,
    queues_made: Cell<u64>,
    queues: Table<messages::Queue>,
    segments: Table<segments::Segment>,
    sets: Table<semaphores::Set>,
}
