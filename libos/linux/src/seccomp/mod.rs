//! seccomp(2) for the guest's programs: the container's profile, and the filters that they add.

mod bpf;

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::Cell;

pub use bpf::Program;
use linux_raw_sys::general::{__NR_exit, __NR_read, __NR_rt_sigreturn, __NR_write, SIGKILL, SIGSYS};
use linux_raw_sys::ptrace::*;

use crate::signal::{self, Info};
use crate::task::{self, Ending, Thread};
use crate::{Errno, Result, calls, log, memory};

/// As on Linux: the most instructions in a thread's filters, where each filter counts for a few more.
const MOST_INSTRUCTIONS: usize = 32 << 10;
const PENALTY: usize = 4;

/// A thread's newest filter, which leads to the older ones.
pub struct Filter {
    /// A bit for each call that this filter and all the older ones are known to allow, whatever its arguments.
    allowed: [Cell<u64>; 8],
    /// By the call's number. The program judges the rest.
    verdicts: &'static [Option<u32>],
    /// `None` is the strict mode.
    program: Option<Program>,
    older: Option<Rc<Self>>,
}

impl Filter {
    pub fn of_profile(profile: &'static libos_launch::Seccomp) -> Result<Self> {
        let program = Some(Program::check(&profile.program)?);
        Ok(Self { allowed: Default::default(), verdicts: &profile.verdicts, program, older: None })
    }

    pub fn strict() -> Self {
        Self { allowed: Default::default(), verdicts: &[], program: None, older: None }
    }

    pub fn over(older: Option<Rc<Self>>, program: Program) -> Result<Self> {
        let programs = older.iter().flat_map(|it| it.chain()).filter_map(|it| it.program.as_ref());
        if programs.map(|it| it.length() + PENALTY).sum::<usize>() + program.length() > MOST_INSTRUCTIONS {
            return Err(Errno::ENOMEM);
        }
        memory::ensure_room(program.bytes_taken())?;
        Ok(Self { allowed: Default::default(), verdicts: &[], program: Some(program), older })
    }

    /// This one, and then each older one.
    pub fn chain(&self) -> impl Iterator<Item = &Self> {
        core::iter::successors(Some(self), |filter| filter.older.as_deref())
    }

    /// One of `SECCOMP_MODE_*`.
    pub fn mode(&self) -> u32 {
        if self.program.is_some() { SECCOMP_MODE_FILTER } else { SECCOMP_MODE_STRICT }
    }

    #[inline]
    fn is_known_to_allow(&self, number: u32) -> bool {
        self.allowed.get(number as usize / 64).is_some_and(|word| word.get() >> (number % 64) & 1 != 0)
    }

    /// The harshest verdict counts, and of those alike the newest filter's.
    fn judge(&self, data: &bpf::Data) -> u32 {
        let number = data[0];
        let (mut harshest, mut is_constant) = (SECCOMP_RET_ALLOW, true);
        for filter in self.chain() {
            let outcome = match (filter.verdicts.get(number as usize), &filter.program) {
                (Some(&Some(verdict)), _) => bpf::Outcome { verdict, is_constant: true },
                (_, Some(program)) => program.run(data),
                (_, None) => {
                    let is_allowed = [__NR_read, __NR_write, __NR_exit, __NR_rt_sigreturn].contains(&number);
                    let verdict = if is_allowed { SECCOMP_RET_ALLOW } else { SECCOMP_RET_KILL_THREAD };
                    bpf::Outcome { verdict, is_constant: true }
                }
            };
            let rank = |verdict| (verdict & SECCOMP_RET_ACTION_FULL) as i32;
            harshest = if rank(outcome.verdict) < rank(harshest) { outcome.verdict } else { harshest };
            is_constant &= outcome.is_constant;
        }
        if let Some(word) = self.allowed.get(number as usize / 64).filter(|_| is_constant && allows(harshest)) {
            word.set(word.get() | 1 << (number % 64));
        }
        harshest
    }
}

impl Drop for Filter {
    /// Without recursion, since there may be thousands.
    fn drop(&mut self) {
        let mut next = self.older.take();
        while let Some(mut older) = next.and_then(Rc::into_inner) {
            next = older.older.take();
        }
    }
}

/// A guest has no audit log, so `SECCOMP_RET_LOG` only allows.
fn allows(verdict: u32) -> bool {
    matches!(verdict & SECCOMP_RET_ACTION_FULL, SECCOMP_RET_ALLOW | SECCOMP_RET_LOG)
}

/// What the thread's call returns in place of being made, if its filters refuse it.
#[inline]
pub fn refusal(thread: &Thread, number: u32) -> Option<u64> {
    let is_allowed = thread.credentials.borrow().filter.as_ref().is_none_or(|it| it.is_known_to_allow(number));
    if is_allowed { None } else { consult(thread, number) }
}

#[inline(never)]
fn consult(thread: &Thread, number: u32) -> Option<u64> {
    let (filter, r) = (thread.credentials.borrow().filter.clone()?, thread.frame.registers.get());
    let head = u64::from(AUDIT_ARCH_X86_64) << 32 | u64::from(number);
    let words = [head, r.rip, r.rdi, r.rsi, r.rdx, r.r10, r.r8, r.r9];
    let verdict = filter.judge(&core::array::from_fn(|half| (words[half / 2] >> (32 * (half % 2))) as u32));
    let detail = (verdict & SECCOMP_RET_DATA) as u16;
    let error = match verdict & SECCOMP_RET_ACTION_FULL {
        _ if allows(verdict) => return None,
        SECCOMP_RET_ERRNO => Some(Errno(detail.min(4095))),
        // No process traces another, or listens for its calls.
        SECCOMP_RET_TRACE | SECCOMP_RET_USER_NOTIF => Some(Errno::ENOSYS),
        SECCOMP_RET_TRAP => {
            const SYS_SECCOMP: i32 = 1;
            let mut info = Info::of_fault(SIGSYS, SYS_SECCOMP, r.rip);
            (info.errno, info.value) = (detail.into(), head);
            signal::force(info);
            None
        }
        action => {
            let signal = if filter.mode() == SECCOMP_MODE_STRICT { SIGKILL } else { SIGSYS };
            kill(thread, number, signal, action == SECCOMP_RET_KILL_THREAD);
            None
        }
    };
    calls::trace_refusal(number, error);
    Some(error.map_or(r.rax, Errno::to_register))
}

fn kill(thread: &Thread, number: u32, signal: u32, spares_others: bool) {
    if spares_others && thread.process.threads.borrow().iter().filter(|it| !it.signals.is_ending()).count() > 1 {
        return signal::end(thread);
    }
    log!(
        "{} was killed by its seccomp filter for calling {}",
        thread.name.borrow().escape_ascii(),
        calls::name(number)
    );
    task::end_process(&thread.process, Ending::Killed(signal));
}

/// Gives `filter` to all the threads of the current process, unless one has a filter that isn't among its older ones.
/// Then the error is that thread's id.
pub fn give_to_all_threads(filter: &Rc<Filter>) -> Result<(), i32> {
    let threads: Vec<_> = task::process().threads.borrow().clone();
    let is_older = |theirs: &Rc<Filter>| filter.chain().any(|ours| core::ptr::eq(ours, &**theirs));
    if let Some(stray) = threads.iter().find(|it| !it.credentials.borrow().filter.as_ref().is_none_or(is_older)) {
        return Err(stray.id.get());
    }
    let no_new_privileges = task::credentials().no_new_privileges;
    for thread in threads {
        thread.change_credentials(|it| {
            it.filter = Some(filter.clone());
            it.no_new_privileges |= no_new_privileges;
        });
    }
    Ok(())
}
