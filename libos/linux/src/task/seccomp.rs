//! Holds a thread's calls to its seccomp filters.

use alloc::rc::Rc;
use alloc::vec::Vec;

use linux_raw_sys::general::{SIGKILL, SIGSYS};
use linux_raw_sys::ptrace::*;

use super::signal::Info;
use super::{Context, Ending, Thread, signal, trace};
use crate::fs::log;
use crate::platform::convert::Integer;
use crate::security::{Filter, allows};
use crate::{Errno, Result, task};

/// What the thread's call returns in place of being made, if its filters refuse it.
#[inline]
pub fn refusal(thread: &Thread, number: u32, cx: &Context) -> Option<u64> {
    let is_allowed = thread.credentials.read(cx).filter.as_ref().is_none_or(|it| it.is_known_to_allow(number));
    if is_allowed { None } else { consult(thread, number, cx) }
}

/// What the filters leave for a tracer, if they hand the call to one.
pub fn message_for_tracer(thread: &Thread, number: u32, cx: &Context) -> Option<u32> {
    let (_, verdict) = judge(thread, number, cx)?;
    (verdict & SECCOMP_RET_ACTION_FULL == SECCOMP_RET_TRACE).then_some(verdict & SECCOMP_RET_DATA)
}

fn head(number: u32) -> u64 {
    u64::from(AUDIT_ARCH_X86_64) << 32 | u64::from(number)
}

fn judge(thread: &Thread, number: u32, cx: &Context) -> Option<(Rc<Filter>, u32)> {
    let (filter, r) = (thread.credentials.read(cx).filter.clone()?, thread.frame.registers.get());
    let words = [head(number), r.rip, r.rdi, r.rsi, r.rdx, r.r10, r.r8, r.r9];
    let verdict = filter.judge(&core::array::from_fn(|half| (words[half / 2] >> (32 * (half % 2))).low_bits::<u32>()));
    Some((filter, verdict))
}

#[inline(never)]
fn consult(thread: &Thread, number: u32, cx: &Context) -> Option<u64> {
    let ((filter, verdict), r) = (judge(thread, number, cx)?, thread.frame.registers.get());
    let detail = (verdict & SECCOMP_RET_DATA) as u16;
    let error = match verdict & SECCOMP_RET_ACTION_FULL {
        _ if allows(verdict) => return None,
        SECCOMP_RET_ERRNO => Some(Errno(detail.min(4095))),
        // No tracer has asked for these calls, and nobody can listen for them.
        SECCOMP_RET_TRACE | SECCOMP_RET_USER_NOTIF => Some(Errno::ENOSYS),
        SECCOMP_RET_TRAP => {
            const SYS_SECCOMP: i32 = 1;
            let mut info = Info::of_fault(SIGSYS, SYS_SECCOMP, r.rip);
            (info.errno, info.value) = (detail.into(), head(number));
            signal::force(info, cx);
            None
        }
        action => {
            let signal = if filter.mode() == SECCOMP_MODE_STRICT { SIGKILL } else { SIGSYS };
            kill(thread, number, signal, action == SECCOMP_RET_KILL_THREAD, cx);
            None
        }
    };
    trace::refusal(number, error, cx);
    Some(error.map_or(r.rax, Errno::to_register))
}

fn kill(thread: &Thread, number: u32, signal: u32, spares_others: bool, cx: &Context) {
    if spares_others && thread.process.threads.read(cx).iter().filter(|it| !it.signals.is_ending()).count() > 1 {
        return signal::end(thread, cx);
    }
    log!(
        cx,
        "{} was killed by its seccomp filter for calling {}",
        thread.name.read(cx).escape_ascii(),
        trace::name(number)
    );
    task::end_process(&thread.process, Ending::Killed(signal), cx);
}

/// Gives `filter` to all the threads of the current process, unless one has a filter that isn't among its older ones.
/// Then the error is that thread's id.
pub fn give_to_all_threads(filter: &Rc<Filter>, cx: &Context) -> Result<(), i32> {
    let threads: Vec<_> = cx.process().threads.get();
    let is_older = |theirs: &Rc<Filter>| filter.chain().any(|ours| core::ptr::eq(ours, &**theirs));
    if let Some(stray) = threads.iter().find(|it| !it.credentials.read(cx).filter.as_ref().is_none_or(is_older)) {
        return Err(stray.id.get());
    }
    let no_new_privileges = cx.credentials().no_new_privileges;
    for thread in threads {
        thread.change_credentials(|it| {
            it.filter = Some(filter.clone());
            it.no_new_privileges |= no_new_privileges;
        });
    }
    Ok(())
}
