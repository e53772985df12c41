//! Puts the layers together.
//!
//! The global allocator's heap is memory that all of a guest's processes share, and the kernel lies in it. Keep no
//! state in statics, and no pointer to a stack in the heap: both are private to one host process.

use crate::calls::{self, Task};
use crate::platform::{Machine, Platform};
use crate::sched::{self, Layered};
use crate::{fs, ipc, memory, mm, net, procfs, task, tty};

/// Makes the kernel, and makes the caller the first thread of the first process.
///
/// # Safety
/// It is called once.
pub unsafe fn create(platform: &'static dyn Platform, machine: Machine) -> sched::Context {
    let (started, memory) = (platform.monotonic(), memory::State::new(&machine, &mm::Spaces));
    let kernel = sched::State::new(platform, machine, task::new_kernel_thread);
    let kernel = Layered { below: kernel, own: memory };
    let kernel = Layered { below: kernel, own: fs::State::new(&task::Hooks, started) };
    let kernel = Layered { below: kernel, own: mm::State::new(&task::Hooks) };
    let kernel = Layered { below: kernel, own: net::State::default() };
    let kernel = Layered { below: kernel, own: task::State::default() };
    let kernel = Layered { below: kernel, own: ipc::State::default() };
    let kernel = Layered { below: kernel, own: tty::State::default() };
    let kernel = Layered { below: kernel, own: procfs::State::default() };
    let kernel = Layered { below: kernel, own: calls::State::default() };
    // SAFETY: the caller's promise, and no layer lies above that of the calls.
    let cx = unsafe { sched::Context::start::<Task>(kernel) };
    task::start_first(started, Task::of(&cx));
    cx
}
