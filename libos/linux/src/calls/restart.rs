//! Calls that a tracer has cut short.
//!
//! Otherwise only a signal with a handler does that, and then these calls fail with `EINTR`. A tracer's stop must go
//! unnoticed, so they start again, and those with a span of time wait only for the rest of it.

use linux_raw_sys::general::*;

use super::{Task, dispatch};
use crate::memory::user::UserPtr;
use crate::platform::convert::Integer;
use crate::sched::time::{self, MILLISECOND, Nanos};
use crate::task::Thread;
use crate::task::futex::Futex;
use crate::{Errno, Result, sched};

/// What a traced thread's call gives in place of `EINTR`.
#[allow(non_upper_case_globals, reason = "Linux's names")]
pub fn error_for_tracee(thread: &Thread, number: u32) -> Errno {
    let r = thread.frame.registers.get();
    let has_span = match number {
        __NR_restart_syscall => return Errno::RESUME,
        __NR_nanosleep | __NR_poll => true,
        __NR_clock_nanosleep => {
            r.rsi & u64::from(TIMER_ABSTIME) == 0
                && matches!(r.rdi.low_bits(), CLOCK_REALTIME | CLOCK_MONOTONIC | CLOCK_BOOTTIME | CLOCK_TAI)
        }
        __NR_futex => r.rsi.low_bits::<u32>() & !(FUTEX_PRIVATE_FLAG | FUTEX_CLOCK_REALTIME) == FUTEX_WAIT,
        __NR_pause | __NR_rt_sigsuspend | __NR_ppoll | __NR_select | __NR_pselect6 | __NR_msgrcv | __NR_msgsnd
        | __NR_mq_timedreceive | __NR_mq_timedsend | __NR_io_pgetevents => false,
        _ => return Errno::EINTR,
    };
    match thread.sched.missed_deadline.get().filter(|_| has_span) {
        Some(deadline) => {
            thread.unfinished_wait.set(Some((number, deadline)));
            Errno::RESUME
        }
        None => Errno::RESTART_UNLESS_HANDLED,
    }
}

fn sleep_until(deadline: Nanos, remainder: u64, task: &mut Task) -> Result<u64> {
    loop {
        match sched::sleep(Some(deadline), task) {
            Ok(()) => {}
            Err(Errno::ETIMEDOUT) => return Ok(0),
            Err(_) => {
                let left = time::to_timespec(deadline.saturating_sub(time::monotonic(task)));
                return UserPtr::new(remainder).write_unless_null(left, task).and(Err(Errno::EINTR));
            }
        }
    }
}

impl Task {
    /// The registers still hold the first call's arguments.
    #[allow(non_upper_case_globals, reason = "Linux's names")]
    fn restart_syscall(&mut self, first: u64, second: u64, third: u64, fourth: u64) -> Result<u64> {
        let thread = self.thread();
        let Some((number, deadline)) = thread.unfinished_wait.take() else {
            // As a result, and not as an error: no signal has come.
            return Ok(Errno::EINTR.to_register());
        };
        let outcome = match number {
            __NR_nanosleep => sleep_until(deadline, second, self),
            __NR_clock_nanosleep => sleep_until(deadline, fourth, self),
            __NR_poll => {
                let left = deadline.saturating_sub(time::monotonic(self)).div_ceil(MILLISECOND);
                dispatch(number, &[first, second, left, 0, 0, 0], false, self)
            }
            _ => {
                let (word, is_private) = (UserPtr::new(first), second & u64::from(FUTEX_PRIVATE_FLAG) != 0);
                let futex = if is_private { Futex::private(word, self) } else { Futex::shared(word, self) }?;
                futex.wait(third.low_bits(), u32::MAX, self, |_| Some(deadline)).map(|()| 0)
            }
        };
        if outcome == Err(Errno::EINTR) {
            thread.unfinished_wait.set(Some((number, deadline)));
        }
        outcome
    }
}

calls! {
    __NR_restart_syscall => Task::restart_syscall,
}
