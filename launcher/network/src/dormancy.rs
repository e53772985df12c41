//! Waits until a guest needs its network server. Most short commands never do.

use std::os::fd::{AsFd, BorrowedFd, RawFd};

use nabla_host::helpers::{NETWORK_STANDBY, NETWORK_SUPERVISOR};
use nabla_host::process::{fork_and_continue, own_pidfd, wait};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{PidfdFlags, Signal, kill_process, pidfd_open};
use rustix::thread::set_name;

/// After this long, a second process waits too, to take over if this one is killed.
const ALONE: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

/// The first of them that is readable, or None after `limit`.
fn first_ready(watched: &[BorrowedFd], limit: Option<&Timespec>) -> Result<Option<usize>, Errno> {
    let mut watched: Vec<_> = watched.iter().map(|it| PollFd::from_borrowed_fd(*it, PollFlags::IN)).collect();
    retry_on_intr(|| poll(&mut watched, limit))?;
    Ok(watched.iter().position(|it| !it.revents().is_empty()))
}

/// True once one of `needs` is readable, and false if the guest with that pidfd has ended first.
pub fn wait_until_needed(guest: RawFd, needs: [Option<RawFd>; 2]) -> Result<bool, Errno> {
    let numbers = needs.into_iter().flatten().chain([guest]);
    // SAFETY: the caller keeps them open.
    let watched: Vec<_> = numbers.map(|number| unsafe { BorrowedFd::borrow_raw(number) }).collect();
    let (guests, mut ready) = (watched.len() - 1, first_ready(&watched, Some(&ALONE))?);
    loop {
        if let Some(place) = ready.filter(|place| *place <= guests) {
            return Ok(place != guests);
        }
        ready = match (own_pidfd(), fork_and_continue()) {
            (_, Ok(Some(standby))) => {
                let other = pidfd_open(standby, PidfdFlags::empty());
                let ready = other.and_then(|other| first_ready(&[&watched[..], &[other.as_fd()]].concat(), None));
                _ = (kill_process(standby, Signal::KILL), wait(standby));
                ready?
            }
            (Ok(elder), Ok(None)) => {
                set_name(NETWORK_STANDBY.name)?;
                first_ready(&[elder.as_fd()], None)?;
                set_name(NETWORK_SUPERVISOR.name)?;
                first_ready(&watched, Some(&Timespec::default()))?
            }
            (Err(_), Ok(None)) => first_ready(&watched[guests..], None)?.map(|_| guests),
            (_, Err(_)) => first_ready(&watched, None)?,
        };
    }
}
