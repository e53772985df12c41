//! System calls whose memory lies in mapped files.
//!
//! A copy to or from the program can't wait for a file, since its caller may hold locks. So what the arguments point to
//! is fetched beforehand. A call that misses a page even so is made again once that has been fetched: from its start if
//! it failed, and else for the rest of its buffer. Sockets go on by themselves, since a message is more than its bytes.

use linux_raw_sys::general::*;

use super::{Task, dispatch};
use crate::platform::convert::to_usize;
use crate::{Errno, Result};

#[inline(always)]
pub fn dispatch_with_prefetch(number: u32, arguments: &[u64; 6], is_denied: bool, task: &mut Task) -> Result<u64> {
    if !task.memory().fetched_span.is_empty() {
        begin(number, arguments, task);
    }
    let outcome = dispatch(number, arguments, is_denied, task);
    if task.memory().fetched_span.is_empty() { outcome } else { finish(number, arguments, is_denied, outcome, task) }
}

#[inline(never)]
#[allow(non_upper_case_globals, reason = "Linux's names")]
fn begin(number: u32, arguments: &[u64; 6], task: &mut Task) {
    // These name memory, and don't use it.
    let only_names =
        matches!(number, __NR_mmap..=__NR_brk | __NR_mremap..=__NR_madvise | __NR_mlock | __NR_mlock2 | __NR_munlock);
    task.process().memory.begin_call(if only_names { &[] } else { arguments }, task);
}

#[inline(never)]
fn finish(
    number: u32,
    arguments: &[u64; 6],
    is_denied: bool,
    mut outcome: Result<u64>,
    task: &mut Task,
) -> Result<u64> {
    let (process, mut arguments, mut done) = (task.process(), *arguments, 0);
    while let Some(mut miss) = process.memory.end_attempt(task) {
        match (outcome, as_transfer(number)) {
            (Err(Errno::EFAULT), _) => {}
            (Ok(moved @ 1..), Some(offset)) => {
                if let Some(index) = offset.filter(|index| arguments[*index] != u64::MAX) {
                    arguments[index] = arguments[index].saturating_add(moved);
                }
                (done, outcome) = (done + moved, Ok(0));
                miss.release_held();
            }
            _ => break,
        }
        if process.memory.fetch_missed(miss, to_usize(done), task) {
            outcome = dispatch(number, &arguments, is_denied, task);
        }
    }
    if done == 0 { outcome } else { Ok(done + outcome.unwrap_or(0)) }
}

/// Whether the call moves the bytes of one buffer, and can go on where it stopped. Then, which argument is an offset.
#[allow(non_upper_case_globals, reason = "Linux's names")]
fn as_transfer(number: u32) -> Option<Option<usize>> {
    match number {
        __NR_read | __NR_write | __NR_readv | __NR_writev | __NR_getrandom => Some(None),
        __NR_pread64 | __NR_pwrite64 | __NR_preadv | __NR_pwritev | __NR_preadv2 | __NR_pwritev2 => Some(Some(3)),
        _ => None,
    }
}
