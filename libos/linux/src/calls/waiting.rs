//! Waiting for many files at once, for `poll`, `select` and epoll.

use alloc::rc::Rc;
use alloc::vec::Vec;

use super::Task;
use crate::fs::file::OpenFile;
use crate::sched::time::{self, Deadline, Nanos};
use crate::sched::wait;
use crate::{Errno, Result, net, sched};

/// Repeats `scan` until it counts something, and gives 0 once `timeout` is over. It sleeps on the files that `files`
/// lists, which it asks for only if it has to.
pub fn wait_for_any(
    timeout: Option<Nanos>,
    task: &mut Task,
    files: impl Fn(&Task) -> Vec<Rc<OpenFile>>,
    mut scan: impl FnMut(&Task) -> Result<usize>,
) -> Result<usize> {
    net::flush(task);
    if let found @ 1.. = scan(task)? {
        return Ok(found);
    }
    if timeout == Some(0) {
        // A program that polls in a loop may be waiting for one of its own threads.
        sched::yield_now(task);
        return scan(task);
    }
    // A busy server has frames waiting, and is spared the host's `ppoll`.
    if net::receive_if_busy(task)
        && let found @ 1.. = scan(task)?
    {
        return Ok(found);
    }
    let deadline = timeout.and_then(|it| time::after(it, task));
    loop {
        let woken = sleep_on(&files(task), deadline, task);
        match (scan(task)?, woken) {
            (0, Ok(())) => {}
            (0, Err(Errno::RESTART)) => return Err(Errno::EINTR),
            (found, _) => return Ok(found),
        }
    }
}

fn sleep_on(files: &[Rc<OpenFile>], deadline: Deadline, task: &mut Task) -> Result<()> {
    let watcher = wait::current_watcher(task);
    let queues = || files.iter().filter_map(|open| open.file.wait_queue());
    queues().for_each(|queue| queue.add(watcher.clone(), task));
    let woken = sched::sleep(deadline, task);
    queues().for_each(|queue| queue.remove(&watcher, task));
    woken
}
