//! Sandboxes: calls that a process and its descendants are denied, and memory that they are kept from.

use alloc::collections::BTreeSet;
use core::cell::{Cell, RefCell};

use libos_launch::{CallSet, ImageSandbox};

use super::{Process, process, thread};
use crate::arch::VectorState;
use crate::memory::Portion;
use crate::{Errno, Result, kernel, log};

/// A child starts with a copy of its parent's. Nothing takes a call out of one.
#[derive(Clone, Default)]
pub struct Sandbox {
    denied: RefCell<CallSet>,
    /// 0 outside any. A process that enters one gets a new number.
    number: Cell<u64>,
    /// It is in the image's, which applies once.
    is_in_images: Cell<bool>,
}

#[derive(Default)]
pub struct State {
    last_number: Cell<u64>,
    has_warned: Cell<bool>,
    /// The denied calls that have been named.
    named: RefCell<BTreeSet<u32>>,
}

impl Sandbox {
    #[inline]
    pub fn denies(&self, call: u32) -> bool {
        self.number.get() != 0 && self.denied.borrow().has(call)
    }

    pub fn number(&self) -> u64 {
        self.number.get()
    }

    /// Whether a process in this one may look into one in `other`, whose descriptors and environment it could take.
    pub fn reaches(&self, other: &Self) -> bool {
        self.number.get() == 0 || self.number == other.number
    }
}

/// Whether this is the first time that the call has been denied.
pub fn note_denial(call: u32) -> bool {
    kernel().sandboxes.named.borrow_mut().insert(call)
}

/// Says so once, if a program could rewrite the library OS.
pub fn warn_unless_enforced() {
    let machine = &kernel().machine;
    if !machine.scans_code && !kernel().sandboxes.has_warned.replace(true) {
        let weakness = if machine.wall.entry == 0 { "without protection keys" } else { "with --x-exec-heap" };
        log!("running {weakness}, so the sandbox stops a child's mistakes but not hostile code");
    }
}

/// For the current process. After an error its calls are denied, but it may have memory that it wasn't to have.
pub fn enter(denied: &CallSet, portions: &[Portion]) -> Result<()> {
    let process = process();
    // The child of a `vfork` would take the memory from its parent.
    if process.memory.is_borrowed() {
        return Err(Errno::EINVAL);
    }
    process.memory.check_portions(portions)?;
    warn_unless_enforced();
    confine(&process, denied);
    // `memcpy` leaves what it last copied in these.
    thread().frame.xmm.take();
    VectorState::initial().load();
    process.memory.keep_portions(portions)
}

fn confine(process: &Process, denied: &CallSet) {
    let last_number = &kernel().sandboxes.last_number;
    process.sandbox.denied.borrow_mut().deny(denied);
    last_number.set(last_number.get() + 1);
    process.sandbox.number.set(last_number.get());
}

/// Puts a new child in the image's sandbox, if that is for this parent's children. Then it must [`settle`] there.
pub(super) fn confine_by_image(parent: &Process, child: &Process) -> Option<&'static ImageSandbox> {
    let rules = kernel().machine.launch.sandbox.as_ref().filter(|_| !parent.sandbox.is_in_images.get())?;
    let runs_one = || parent.program.borrow().file.as_ref().is_some_and(|it| rules.parents.contains(&it.file.name()));
    let applies = if rules.parents.is_empty() { parent.is_first() } else { runs_one() };
    applies.then(|| {
        confine(child, &rules.denied);
        child.sandbox.is_in_images.set(true);
        rules
    })
}

/// Before the child of a fork runs its first instruction.
pub(super) fn settle(rules: &ImageSandbox) -> Result<()> {
    let process = process();
    if rules.withholds_environment {
        let environment = process.program.borrow().environment.clone();
        process.memory.wipe(&environment)?;
    }
    process.memory.withhold_where(|is_shared, file| {
        is_shared && rules.withholds_shared || file.is_some_and(|it| rules.withheld_files.contains(&it.file.name()))
    })
}
