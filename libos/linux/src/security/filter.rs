//! seccomp(2) for the guest's programs: the container's profile, and the filters that they add.

use alloc::rc::Rc;
use core::cell::Cell;

use linux_raw_sys::general::{__NR_exit, __NR_read, __NR_rt_sigreturn, __NR_write};
use linux_raw_sys::ptrace::*;

use super::{Program, bpf};
use crate::memory::Context;
use crate::{Errno, Result, memory};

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

    pub fn over(older: Option<Rc<Self>>, program: Program, cx: &Context) -> Result<Self> {
        let programs = older.iter().flat_map(|it| it.chain()).filter_map(|it| it.program.as_ref());
        if programs.map(|it| it.length() + PENALTY).sum::<usize>() + program.length() > MOST_INSTRUCTIONS {
            return Err(Errno::ENOMEM);
        }
        memory::ensure_room(program.bytes_taken(), cx)?;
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
    pub fn is_known_to_allow(&self, number: u32) -> bool {
        self.allowed.get(number as usize / 64).is_some_and(|word| word.get() >> (number % 64) & 1 != 0)
    }

    /// The harshest verdict counts, and of those alike the newest filter's.
    pub fn judge(&self, data: &bpf::Data) -> u32 {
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
            let rank = |verdict: u32| (verdict & SECCOMP_RET_ACTION_FULL).cast_signed();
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
pub fn allows(verdict: u32) -> bool {
    matches!(verdict & SECCOMP_RET_ACTION_FULL, SECCOMP_RET_ALLOW | SECCOMP_RET_LOG)
}
