//! System V's shared memory, semaphores and message queues, and POSIX's message queues.

pub mod messages;
pub mod posix;
pub mod segments;
pub mod semaphores;
mod table;
mod tunables;
mod wait_list;

use alloc::rc::Rc;
use core::cell::Cell;

use table::Table;

use crate::{sched, task};

pub use tunables::{Tunable, limit, tune};

sched::layer!(Context over task::Context, with ipc: State);

#[derive(Default)]
pub struct State {
    queues_made: Cell<u64>,
}

/// What one IPC namespace holds.
#[derive(Default)]
struct Objects {
    tunables: tunables::Tunables,
    names: posix::Names,
    queues: Rc<Table<messages::Queue>>,
    segments: Rc<Table<segments::Segment>>,
    sets: Rc<Table<semaphores::Set>>,
}

/// The current thread's.
fn objects(cx: &Context) -> Rc<Objects> {
    let objects = cx.ipc_namespace().objects.get_or_init(|| Rc::new(Objects::default())).clone();
    objects.downcast().expect("only this layer sets it")
}
