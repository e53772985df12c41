//! Waiting for many files at once, and the files that exist only to be waited for.

pub mod epoll;
pub mod eventfd;
pub mod sigio;
pub mod timerfd;

use alloc::rc::Rc;
use alloc::vec::Vec;

use linux_raw_sys::general::{POLLIN, POLLOUT, POLLRDNORM, POLLWRNORM};

use crate::file::OpenFile;
use crate::time::{self, Deadline, Nanos};
use crate::wait::{self, Events};
use crate::{Errno, Result, net, sched};

pub const READABLE: Events = POLLIN | POLLRDNORM;
pub const WRITABLE: Events = POLLOUT | POLLWRNORM;

/// Repeats `scan` until it counts something, and gives 0 once `timeout` is over. It sleeps on the files that `files`
/// lists, which it asks for only if it has to.
pub fn wait_for_any(
    timeout: Option<Nanos>,
    files: impl Fn() -> Vec<Rc<OpenFile>>,
    mut scan: impl FnMut() -> Result<usize>,
) -> Result<usize> {
    net::flush();
    if let found @ 1.. = scan()? {
        return Ok(found);
    }
    if timeout == Some(0) {
        // A program that polls in a loop may be waiting for one of its own threads.
        sched::yield_now();
        return scan();
    }
    // A busy server has frames waiting, and is spared the host's `ppoll`.
    if net::receive_if_busy()
        && let found @ 1.. = scan()?
    {
        return Ok(found);
    }
    let deadline = timeout.and_then(time::after);
    loop {
        let woken = sleep_on(&files(), deadline);
        match (scan()?, woken) {
            (0, Ok(())) => {}
            (0, Err(Errno::RESTART)) => return Err(Errno::EINTR),
            (found, _) => return Ok(found),
        }
    }
}

fn sleep_on(files: &[Rc<OpenFile>], deadline: Deadline) -> Result<()> {
    let watcher = wait::current_watcher();
    let queues = || files.iter().filter_map(|open| open.file.wait_queue());
    queues().for_each(|queue| queue.add(watcher.clone()));
    let woken = sched::sleep(deadline);
    queues().for_each(|queue| queue.remove(&watcher));
    woken
}
