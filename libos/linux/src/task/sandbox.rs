//! Sandboxes: calls that a process and its descendants are denied, and memory that they are kept from.

use alloc::collections::BTreeSet;
use core::cell::Cell;

use libos_launch::{CallSet, ImageSandbox};

use super::{Context, Process};
use crate::fs::log;
use crate::mm::Portion;
use crate::platform::arch::VectorState;
use crate::sched::Lock;
use crate::{Errno, Result};

#[derive(Default)]
pub struct State {
    last_number: Cell<u64>,
    has_warned: Cell<bool>,
    /// The denied calls that have been named.
    named: Lock<BTreeSet<u32>>,
}

/// Whether this is the first time that the call has been denied.
pub fn note_denial(call: u32, cx: &Context) -> bool {
    cx.tasks().sandboxes.named.write(cx).insert(call)
}

/// Says so once, if a program could rewrite the library OS.
pub fn warn_unless_enforced(cx: &Context) {
    let machine = &cx.machine();
    if !machine.scans_code && !cx.tasks().sandboxes.has_warned.replace(true) {
        let weakness = if machine.wall.entry == 0 { "without protection keys" } else { "with --x-exec-heap" };
        log!(cx, "running {weakness}, so the sandbox stops a child's mistakes but not hostile code");
    }
}

/// For the current process. After an error its calls are denied, but it may have memory that it wasn't to have.
pub fn enter(denied: &CallSet, portions: &[Portion], cx: &mut Context) -> Result<()> {
    let process = cx.process();
    // The child of a `vfork` would take the memory from its parent. A parent could make calls through such a child.
    if process.memory.is_borrowed() || super::borrower(&process, cx).is_some() {
        return Err(Errno::EINVAL);
    }
    process.memory.check_portions(portions, cx)?;
    warn_unless_enforced(cx);
    confine(&process, denied, cx);
    // `memcpy` leaves what it last copied in these.
    cx.thread().frame.xmm.take();
    VectorState::initial().load();
    process.memory.keep_portions(portions, cx)
}

fn confine(process: &Process, denied: &CallSet, cx: &Context) {
    // Through what they shared, it could act as a process that is outside the sandbox.
    if !process.memory.is_borrowed() {
        process.unshare_all();
    }
    let last_number = &cx.tasks().sandboxes.last_number;
    last_number.set(last_number.get() + 1);
    process.sandbox.enter(last_number.get(), denied, cx);
}

/// Puts a new child in the image's sandbox, if that is for this parent's children. Then it must [`withhold_memory`].
pub(super) fn confine_by_image(parent: &Process, child: &Process, cx: &Context) -> Option<&'static ImageSandbox> {
    let rules = cx.machine().launch.sandbox.as_ref().filter(|_| !parent.sandbox.is_in_images.get())?;
    let runs_one = || parent.program.read(cx).file.as_ref().is_some_and(|it| rules.parents.contains(&it.file.name(cx)));
    let applies = if rules.parents.is_empty() { parent.is_first() } else { runs_one() };
    applies.then(|| {
        confine(child, &rules.denied, cx);
        child.sandbox.is_in_images.set(true);
        rules
    })
}

/// Before the child of a fork runs its first instruction.
pub(super) fn withhold_memory(rules: &ImageSandbox, cx: &mut Context) -> Result<()> {
    let process = cx.process();
    if rules.withholds_environment {
        let environment = process.program.read(cx).environment.clone();
        process.memory.wipe(&environment, cx)?;
    }
    process.memory.withhold_where(cx, |is_shared, file, cx| {
        is_shared && rules.withholds_shared || file.is_some_and(|it| rules.withheld_files.contains(&it.file.name(cx)))
    })
}
