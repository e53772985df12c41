//! Which process is killed when the guest's memory is used up.

use alloc::rc::Rc;

use linux_raw_sys::general::SIGKILL;
use solo5_abi::linux::report;

use super::{Context, Ending, Process};
use crate::fs::log;
use crate::memory::limit;
use crate::task;

/// The `oom_score_adj` of a process that is killed only when there is nobody else.
pub const SPARED: i32 = -1000;

/// The process's share of `--mem` in thousandths, plus its `oom_score_adj`, times `--mem`. None if it is spared.
fn badness(process: &Process, cx: &Context) -> Option<i128> {
    let adjustment = Some(process.settings.oom_adjustment.get()).filter(|&it| it != SPARED)?;
    Some(1000 * i128::from(process.memory.footprint.resident()) + i128::from(adjustment) * limit(cx) as i128)
}

/// `/proc/PID/oom_score`
pub fn score(process: &Process, cx: &Context) -> i128 {
    badness(process, cx).map_or(0, |badness| (1000 + badness / limit(cx) as i128) * 2 / 3)
}

pub fn kills(cx: &Context) -> u64 {
    cx.tasks().oom_kills.get()
}

fn is_ending(process: &Process, cx: &Context) -> bool {
    process.threads.read(cx).iter().all(|thread| thread.signals.is_ending())
}

/// One that is on its way out anyway comes first.
fn choose_victim(cx: &Context) -> Option<Rc<Process>> {
    let holders =
        task::processes(cx).into_iter().filter(|it| !it.memory.shares_vcpu() && it.memory.footprint.resident() != 0);
    let ranked = holders.map(|process| ((is_ending(&process, cx), badness(&process, cx)), process));
    ranked.filter(|(rank, _)| *rank != (false, None)).max_by_key(|(rank, _)| *rank).map(|(_, process)| process)
}

/// Returns whether the current process is still there to use what has been freed.
pub(super) fn kill_for_memory(cx: &Context) -> bool {
    let caller = cx.process();
    if is_ending(&caller, cx) {
        return false;
    }
    let victim = choose_victim(cx).unwrap_or_else(|| caller.clone());
    if let Some(leader) = victim.leader(cx).filter(|_| !is_ending(&victim, cx)) {
        let (name, size, held) = (leader.name.get(), limit(cx) >> 20, victim.memory.footprint.resident() >> 20);
        log!(
            cx,
            "{} was killed: the guest's {size} MiB of memory are used up; raise its memory limit \
             (out of memory: process {} had {held} MiB)",
            name.escape_ascii(),
            victim.id
        );
        cx.tasks().oom_kills.update(|count| count + 1);
        cx.platform().report(report::OOM_KILL);
        task::end_process(&victim, Ending::Killed(SIGKILL), cx);
    }
    if !victim.memory.shares_vcpu() {
        victim.memory.write_off(cx);
    }
    // A child of `vfork` goes with the memory that it has borrowed.
    let has_lost_memory = caller.memory.footprint.is_written_off();
    if has_lost_memory {
        task::end_process(&caller, Ending::Killed(SIGKILL), cx);
    }
    !has_lost_memory && victim.id != caller.id
}
