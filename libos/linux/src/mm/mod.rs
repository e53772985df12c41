//! Address spaces: a process's mappings, the faults in them, and the patches to its code.

mod area;
pub mod code;
mod coherence;
mod cow;
mod evict;
mod fault;
mod file;
mod flip;
pub mod footprint;
mod fork;
mod grant;
mod listing;
mod mlock;
mod page_tables;
mod place;
mod policy;
mod prefetch;
mod publish;
mod remap;
mod shmem;
mod shootdown;
mod space;
mod stack;
mod stale;
mod withhold;
mod writeback;

use alloc::rc::Rc;
use core::ops::Range;

use crate::memory::Access;
use crate::sched::vcpu::HostProcess;
use crate::security::Sandbox;
use crate::{Errno, Result, fs, memory, sched};

pub use area::Traits;
pub use coherence::is_mapped_for_stores;
pub use fault::Fault;
pub(crate) use fork::clear_host;
pub use fork::{Inheritance, ProcessMemory};
pub use grant::is_charged_at_once;
pub use listing::{Mapping, Resident, Use, memory_use};
pub use mlock::Locking;
pub use place::Place;
pub use policy::Policy;

pub use remap::Move;
pub use space::{AddressSpace, Commit, EVERYTHING, READ_WRITE, Request};
pub use withhold::Portion;
pub use writeback::save_all;

sched::layer!(Context over fs::Context, with mm: State);

pub struct State {
    tasks: &'static dyn Tasks,
    unsaved: writeback::Unsaved,
    totals: footprint::Totals,
    changes: &'static stale::Changes,
}

impl State {
    pub fn new(tasks: &'static dyn Tasks) -> Self {
        let changes = sched::process_local!(stale::Changes);
        Self { tasks, unsaved: Default::default(), totals: Default::default(), changes }
    }
}

/// What this layer asks of the task layer.
pub trait Tasks {
    fn current(&self, cx: &Context) -> Rc<dyn Process>;

    /// The process whose memory it holds.
    fn owner_of(&self, host: &HostProcess) -> Option<Rc<dyn Process>>;

    /// Kills a process for its memory. Returns whether the current one is still there to use it.
    fn kill_for_memory(&self, cx: &Context) -> bool;
}

pub trait Process {
    fn id(&self) -> i32;
    fn memory(&self) -> &ProcessMemory;
    fn sandbox(&self) -> &Sandbox;
    fn kill(&self, cx: &Context);
    /// One of its threads should have got `SIGSEGV`. It does nothing if that has a handler.
    fn end_for_stray_store(&self, cx: &Context);
}

impl Context {
    /// The current process's.
    fn address_space(&self) -> Rc<AddressSpace> {
        self.mm().tasks.current(self).memory().in_use().clone()
    }
}

/// Answers the memory layer's questions.
pub struct Spaces;

impl memory::AddressSpaces for Spaces {
    fn resolve_copy_fault(&self, rest: Range<u64>, access: Access, cx: &memory::Context) -> Result<()> {
        let cx = Context::of(cx);
        cx.address_space().resolve_copy_fault(rest, access, cx).or(Err(Errno::EFAULT))
    }

    fn prefetch(&self, range: Range<u64>, access: Access, cx: &mut memory::Context) -> u64 {
        let cx = Context::of_mut(cx);
        cx.address_space().fetch_for_call(&range, access, cx)
    }

    fn resume_transfer(&self, cx: &memory::Context) -> (usize, u64) {
        let cx = Context::of(cx);
        (cx.address_space().bytes_transferred(cx), file::largest_window(cx))
    }

    fn fetch_missed(&self, keeps_held: bool, cx: &mut memory::Context) -> bool {
        let cx = Context::of_mut(cx);
        cx.address_space().fetch_missed_in_call(keeps_held, cx)
    }

    fn evict(&self, bytes: usize, cx: &memory::Context) {
        evict::evict(bytes, Context::of(cx));
    }
}
