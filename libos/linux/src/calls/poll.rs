//! poll and select.

use alloc::vec::Vec;

use linux_raw_sys::general::{POLLERR, POLLHUP, POLLNVAL, POLLPRI, POLLRDBAND, POLLWRBAND, pollfd, timespec, timeval};

use crate::ready::{READABLE, WRITABLE, wait_for_any};
use crate::signal::{self, SignalSet};
use crate::time::{self, MICROSECOND, MILLISECOND, Nanos, SECOND};
use crate::user::{Plain, UserPtr};
use crate::wait::Events;
use crate::{Errno, Result, descriptors};

crate::plain!(pollfd);

/// What each of select's three sets asks for.
const SELECTED: [Events; 3] = [READABLE | POLLRDBAND | POLLHUP | POLLERR, WRITABLE | POLLWRBAND | POLLERR, POLLPRI];

/// A negative number is no limit.
pub(super) fn milliseconds(timeout: i32) -> Option<Nanos> {
    u64::try_from(timeout).ok().map(|timeout| timeout * MILLISECOND)
}

fn readiness(descriptor: i32) -> Events {
    descriptors::usable(descriptor).map_or(POLLNVAL, |open| open.file.readiness())
}

/// Unlike epoll, these calls report a pending signal even when they don't wait.
fn unless_interrupted(found: usize) -> Result<usize> {
    if found == 0 && signal::is_pending() { Err(Errno::EINTR) } else { Ok(found) }
}

fn wait_for_list(list: UserPtr<pollfd>, count: u32, timeout: Option<Nanos>) -> Result<usize> {
    if count as usize > descriptors::limit() {
        return Err(Errno::EINVAL);
    }
    let asked = list.read_vec(count as usize)?;
    let mut answers = asked.clone();
    let files = || asked.iter().filter_map(|entry| descriptors::get(entry.fd).ok()).collect();
    let found = wait_for_any(timeout, files, || {
        for entry in &mut answers {
            let wanted = u32::from(entry.events as u16) | POLLERR | POLLHUP | POLLNVAL;
            entry.revents = if entry.fd < 0 { 0 } else { (readiness(entry.fd) & wanted) as i16 };
        }
        Ok(answers.iter().filter(|entry| entry.revents != 0).count())
    });
    list.write_slice(&answers).and(found).and_then(unless_interrupted)
}

fn wait_for_sets(count: i32, sets: [UserPtr<u64>; 3], timeout: Option<Nanos>) -> Result<usize> {
    let count = usize::try_from(count).map_err(|_| Errno::EINVAL)?.min(descriptors::capacity());
    let mut bits = [const { Vec::new() }; 3];
    let mut watched: Vec<(i32, usize)> = Vec::new();
    for (which, set) in sets.into_iter().enumerate().filter(|(_, set)| !set.is_null()) {
        bits[which] = set.read_vec(count.div_ceil(64))?;
        watched.extend((0..count).filter(|n| bits[which][n / 64] >> (n % 64) & 1 != 0).map(|n| (n as i32, which)));
    }
    watched.iter().try_for_each(|&(descriptor, _)| descriptors::get(descriptor).map(drop))?;

    let files = || watched.iter().filter_map(|&(descriptor, _)| descriptors::get(descriptor).ok()).collect();
    let found = wait_for_any(timeout, files, || {
        bits.iter_mut().for_each(|set| set.fill(0));
        let ready =
            watched.iter().filter(|&&(descriptor, which)| readiness(descriptor) & (SELECTED[which] | POLLNVAL) != 0);
        Ok(ready
            .inspect(|&&(descriptor, which)| bits[which][descriptor as usize / 64] |= 1 << (descriptor % 64))
            .count())
    })
    .and_then(unless_interrupted)?;
    sets.into_iter().zip(&bits).try_for_each(|(set, bits)| set.write_slice(bits))?;
    Ok(found)
}

/// Runs `wait` with the program's time limit, and leaves the time that remains in its place.
fn counting_down<T: Plain>(
    limit: UserPtr<T>,
    decode: fn(T) -> Result<Nanos>,
    encode: fn(Nanos) -> T,
    wait: impl FnOnce(Option<Nanos>) -> Result<usize>,
) -> Result<usize> {
    let timeout = limit.read_unless_null()?.map(decode).transpose()?;
    let deadline = timeout.filter(|&timeout| timeout != 0).and_then(time::after);
    let outcome = wait(timeout);
    if let Some(deadline) = deadline {
        // It may be in read-only memory.
        _ = limit.write(encode(deadline.saturating_sub(time::monotonic())));
    }
    outcome
}

fn poll(list: UserPtr<pollfd>, count: u32, timeout: i32) -> Result<usize> {
    wait_for_list(list, count, milliseconds(timeout))
}

fn ppoll(
    list: UserPtr<pollfd>,
    count: u32,
    limit: UserPtr<timespec>,
    mask: UserPtr<SignalSet>,
    size: usize,
) -> Result<usize> {
    counting_down(limit, time::from_timespec, time::to_timespec, |timeout| {
        signal::mask_during_call(mask, size)?;
        wait_for_list(list, count, timeout)
    })
}

type Set = UserPtr<u64>;

fn select(count: i32, reading: Set, writing: Set, urgent: Set, limit: UserPtr<timeval>) -> Result<usize> {
    // Only here may the microseconds exceed a second.
    fn decode(timeval { tv_sec, tv_usec }: timeval) -> Result<Nanos> {
        let second = (SECOND / MICROSECOND) as i64;
        time::from_timeval(timeval { tv_sec: tv_sec.saturating_add(tv_usec / second), tv_usec: tv_usec % second })
    }
    counting_down(limit, decode, time::to_timeval, |timeout| wait_for_sets(count, [reading, writing, urgent], timeout))
}

fn pselect(
    count: i32,
    reading: Set,
    writing: Set,
    urgent: Set,
    limit: UserPtr<timespec>,
    mask: UserPtr<[u64; 2]>,
) -> Result<usize> {
    let [mask, size] = mask.read_unless_null()?.unwrap_or_default();
    counting_down(limit, time::from_timespec, time::to_timespec, |timeout| {
        signal::mask_during_call(UserPtr::new(mask), size as usize)?;
        wait_for_sets(count, [reading, writing, urgent], timeout)
    })
}

calls! {
    __NR_poll => poll,
    __NR_ppoll => ppoll,
    __NR_select => select,
    __NR_pselect6 => pselect,
}
