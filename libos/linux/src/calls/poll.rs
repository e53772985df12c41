//! poll and select.

use alloc::vec::Vec;

use linux_raw_sys::general::{POLLERR, POLLHUP, POLLNVAL, POLLPRI, POLLRDBAND, POLLWRBAND, pollfd, timespec, timeval};

use super::Task;
use super::waiting::wait_for_any;
use crate::fs::descriptors;
use crate::memory::user::UserPtr;
use crate::platform::convert::{Integer, to_usize};
use crate::platform::{Plain, plain};
use crate::sched::time::{self, MICROSECOND, MILLISECOND, Nanos, SECOND};
use crate::sched::wait::{Events, READABLE, WRITABLE};
use crate::task::signal::{self, SignalSet};
use crate::{Errno, Result};

plain!(pollfd);

/// What each of select's three sets asks for.
const SELECTED: [Events; 3] = [READABLE | POLLRDBAND | POLLHUP | POLLERR, WRITABLE | POLLWRBAND | POLLERR, POLLPRI];

/// A negative number is no limit.
pub(super) fn milliseconds(timeout: i32) -> Option<Nanos> {
    u64::try_from(timeout).ok().map(|timeout| timeout * MILLISECOND)
}

fn readiness(descriptor: i32, task: &Task) -> Events {
    task.descriptors().usable(descriptor, task).map_or(POLLNVAL, |open| open.file.readiness(task))
}

pub(super) fn answer(entry: &pollfd, ready: Events) -> i16 {
    (ready & (u32::from(entry.events.cast_unsigned()) | POLLERR | POLLHUP | POLLNVAL)).low_bits()
}

/// Unlike epoll, these calls report a pending signal even when they don't wait.
fn unless_interrupted(found: usize, task: &Task) -> Result<usize> {
    if found == 0 && signal::is_pending(task) { Err(Errno::EINTR) } else { Ok(found) }
}

fn wait_for_list(list: UserPtr<pollfd>, count: u32, timeout: Option<Nanos>, task: &mut Task) -> Result<usize> {
    if count as usize > descriptors::limit(task) {
        return Err(Errno::EINVAL);
    }
    let asked = list.read_vec(count as usize, task)?;
    let mut answers = asked.clone();
    let files = |task: &Task| asked.iter().filter_map(|entry| task.descriptors().get(entry.fd, task).ok()).collect();
    let found = wait_for_any(timeout, task, files, |task| {
        for entry in &mut answers {
            entry.revents = answer(entry, if entry.fd < 0 { 0 } else { readiness(entry.fd, task) });
        }
        Ok(answers.iter().filter(|entry| entry.revents != 0).count())
    });
    list.write_slice(&answers, task).and(found).and_then(|it| unless_interrupted(it, task))
}

fn wait_for_sets(count: i32, sets: [UserPtr<u64>; 3], timeout: Option<Nanos>, task: &mut Task) -> Result<usize> {
    let count = usize::try_from(count).map_err(|_| Errno::EINVAL)?.min(task.descriptors().capacity(task));
    let mut bits = [const { Vec::new() }; 3];
    let mut watched: Vec<(i32, usize)> = Vec::new();
    for (which, set) in sets.into_iter().enumerate().filter(|(_, set)| !set.is_null()) {
        bits[which] = set.read_vec(count.div_ceil(64), task)?;
        watched.extend(
            (0..count).filter(|n| bits[which][n / 64] >> (n % 64) & 1 != 0).map(|n| (n.saturate::<i32>(), which)),
        );
    }
    watched.iter().try_for_each(|&(descriptor, _)| task.descriptors().get(descriptor, task).map(drop))?;

    let files = |task: &Task| {
        watched.iter().filter_map(|&(descriptor, _)| task.descriptors().get(descriptor, task).ok()).collect()
    };
    let found = wait_for_any(timeout, task, files, |task| {
        bits.iter_mut().for_each(|set| set.fill(0));
        let ready = watched
            .iter()
            .filter(|&&(descriptor, which)| readiness(descriptor, task) & (SELECTED[which] | POLLNVAL) != 0);
        Ok(ready
            .inspect(|&&(descriptor, which)| bits[which][descriptor.saturate::<usize>() / 64] |= 1 << (descriptor % 64))
            .count())
    })
    .and_then(|it| unless_interrupted(it, task))?;
    sets.into_iter().zip(&bits).try_for_each(|(set, bits)| set.write_slice(bits, task))?;
    Ok(found)
}

/// Runs `wait` with the program's time limit, and leaves the time that remains in its place.
fn counting_down<T: Plain>(
    limit: UserPtr<T>,
    decode: fn(T) -> Result<Nanos>,
    encode: fn(Nanos) -> T,
    task: &mut Task,
    wait: impl FnOnce(Option<Nanos>, &mut Task) -> Result<usize>,
) -> Result<usize> {
    let timeout = limit.read_unless_null(task)?.map(decode).transpose()?;
    let deadline = timeout.filter(|&timeout| timeout != 0).and_then(|it| time::after(it, task));
    let outcome = wait(timeout, task);
    if let Some(deadline) = deadline.filter(|_| !task.process().settings.personality.get().has_sticky_timeouts()) {
        // It may be in read-only memory.
        _ = limit.write(encode(deadline.saturating_sub(time::monotonic(task))), task);
    }
    outcome
}

type Set = UserPtr<u64>;

impl Task {
    fn poll(&mut self, list: UserPtr<pollfd>, count: u32, timeout: i32) -> Result<usize> {
        wait_for_list(list, count, milliseconds(timeout), self)
    }

    fn ppoll(
        &mut self,
        list: UserPtr<pollfd>,
        count: u32,
        limit: UserPtr<timespec>,
        mask: UserPtr<SignalSet>,
        size: usize,
    ) -> Result<usize> {
        counting_down(limit, time::from_timespec, time::to_timespec, self, |timeout, task| {
            signal::mask_during_call(mask, size, task)?;
            wait_for_list(list, count, timeout, task)
        })
    }

    fn select(
        &mut self,
        count: i32,
        reading: Set,
        writing: Set,
        urgent: Set,
        limit: UserPtr<timeval>,
    ) -> Result<usize> {
        // Only here may the microseconds exceed a second.
        fn decode(timeval { tv_sec, tv_usec }: timeval) -> Result<Nanos> {
            let second = (SECOND / MICROSECOND).cast_signed();
            time::from_timeval(timeval { tv_sec: tv_sec.saturating_add(tv_usec / second), tv_usec: tv_usec % second })
        }
        counting_down(limit, decode, time::to_timeval, self, |timeout, task| {
            wait_for_sets(count, [reading, writing, urgent], timeout, task)
        })
    }

    fn pselect6(
        &mut self,
        count: i32,
        reading: Set,
        writing: Set,
        urgent: Set,
        limit: UserPtr<timespec>,
        mask: UserPtr<[u64; 2]>,
    ) -> Result<usize> {
        let [mask, size] = mask.read_unless_null(self)?.unwrap_or_default();
        counting_down(limit, time::from_timespec, time::to_timespec, self, |timeout, task| {
            signal::mask_during_call(UserPtr::new(mask), to_usize(size), task)?;
            wait_for_sets(count, [reading, writing, urgent], timeout, task)
        })
    }
}

calls! {
    __NR_poll => Task::poll,
    __NR_ppoll => Task::ppoll,
    __NR_select => Task::select,
    __NR_pselect6 => Task::pselect6,
}
