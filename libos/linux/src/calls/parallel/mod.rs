//! The calls that are first tried in the kernel lock's shared mode. See [`crate::sched::parallel`].
//!
//! Whatever is wrong or unusual about a call is left to its ordinary method.

#[cfg(test)]
mod tests;

use linux_raw_sys::general::*;
use linux_raw_sys::net::{MSG_DONTWAIT, MSG_NOSIGNAL};

use super::Task;
use crate::fs::file::OpenFile;
use crate::fs::parallel::Transfer;
use crate::memory::user::{Segment, Sink, Source};
use crate::mm::code;
use crate::net::SocketFile;
use crate::platform::convert::{Integer, to_usize};
use crate::sched::parallel::{self, Parallel};
use crate::sched::usage;
use crate::security::Credentials;
use crate::task::{self, Thread};
use crate::{Errno, Result};

/// A longer vector would need the heap.
const MOST_SEGMENTS: usize = 8;
/// A call that gives up may have copied this much in vain.
const MOST_BYTES: usize = 1 << 20;

struct Call<'a> {
    thread: &'a Thread,
    credentials: &'a Credentials,
    arguments: [u64; 6],
    cx: &'a Parallel<'a>,
}

type Method = fn(&Call) -> Option<Result<u64>>;

#[inline]
#[allow(non_upper_case_globals, reason = "Linux's names")]
fn method(number: u32) -> Option<Method> {
    Some(match number {
        __NR_read => |call| call.read(&[call.buffer()], None, 0),
        __NR_write => |call| call.write(&[call.buffer()], None, 0),
        __NR_pread64 => |call| call.read(&[call.buffer()], Some(call.offset()?), 0),
        __NR_pwrite64 => |call| call.write(&[call.buffer()], Some(call.offset()?), 0),
        __NR_readv => |call| call.with_vector(|all| call.read(all, None, 0)),
        __NR_writev => |call| call.with_vector(|all| call.write(all, None, 0)),
        __NR_preadv => |call| call.with_vector(|all| call.read(all, Some(call.offset()?), 0)),
        __NR_pwritev => |call| call.with_vector(|all| call.write(all, Some(call.offset()?), 0)),
        __NR_recvfrom => |call| call.read(&[call.buffer()], None, call.socket_flags()?),
        __NR_sendto => |call| call.write(&[call.buffer()], None, call.socket_flags()?),
        __NR_lseek => |call| call.seek(),
        __NR_getpid => |call| Some(Ok(call.thread.process.id.low_bits())),
        __NR_gettid => |call| Some(Ok(call.thread.id.get().low_bits())),
        __NR_getuid => |call| Some(Ok(call.credentials.user.real.into())),
        __NR_geteuid => |call| Some(Ok(call.credentials.user.effective.into())),
        __NR_getgid => |call| Some(Ok(call.credentials.group.real.into())),
        __NR_getegid => |call| Some(Ok(call.credentials.group.effective.into())),
        _ => return None,
    })
}

/// Returns whether the thread's call has been made. The caller doesn't hold the kernel lock.
#[inline(never)]
pub(super) fn attempt(task: &Task) -> bool {
    let vcpu = task.own_vcpu();
    task::with_running(vcpu, task, |thread| {
        let number = thread.frame.registers.get().rax.low_bits::<u32>();
        let Some(method) = method(number).filter(|_| !task.machine().launch.trace) else { return false };
        let result = Parallel::attempt(vcpu, task, |cx| make(thread, number, method, cx));
        result.map(|result| thread.frame.set_result(result.unwrap_or_else(Errno::to_register))).is_some()
    })
}

#[inline]
#[allow(non_upper_case_globals, reason = "Linux's names")]
fn make(thread: &Thread, number: u32, method: Method, cx: &Parallel) -> Option<Result<u64>> {
    let (r, credentials) = (thread.frame.registers.get(), &**thread.credentials.peek(cx));
    let is_plain = !thread.is_traced()
        && !thread.signals.need_attention()
        && credentials.filter.as_ref().is_none_or(|filter| filter.is_known_to_allow(number))
        && !thread.process.sandbox.denies_in_parallel(number, cx)
        && !code::has_moved(&thread.process.memory, r.rip, cx);
    let call = Call { thread, credentials, arguments: [r.rdi, r.rsi, r.rdx, r.r10, r.r8, r.r9], cx };
    let result = is_plain.then(|| method(&call))??;
    let add = |[calls, bytes]: &mut [u64; 2]| (*calls, *bytes) = (*calls + 1, *bytes + result.unwrap_or(0));
    match number {
        __NR_read | __NR_pread64 | __NR_readv | __NR_preadv => cx.count(|tally| add(&mut tally.reads)),
        __NR_write | __NR_pwrite64 | __NR_writev | __NR_pwritev => cx.count(|tally| add(&mut tally.writes)),
        _ => {}
    }
    Some(result)
}

/// For a thread that has come from the program and taken the exclusive mode.
#[inline]
pub(super) fn book(task: &Task) {
    if let Some(tally) = parallel::take_tally(task) {
        let process = task.process();
        process.reads.add(tally.reads);
        process.writes.add(tally.writes);
        if tally.for_disks != 0 {
            usage::count_written(tally.for_disks, task);
        }
    }
}

impl Call<'_> {
    #[inline]
    fn open(&self) -> Option<&OpenFile> {
        self.thread.process.descriptors.peek(self.cx).peek(self.arguments[0].low_bits(), self.cx)
    }

    fn buffer(&self) -> Segment {
        Segment { address: self.arguments[1], length: to_usize(self.arguments[2]) }
    }

    fn offset(&self) -> Option<u64> {
        Some(self.arguments[3]).filter(|offset| offset.cast_signed() >= 0)
    }

    fn with_vector(&self, transfer: impl FnOnce(&[Segment]) -> Option<Result<u64>>) -> Option<Result<u64>> {
        let mut room = [Segment::default(); MOST_SEGMENTS];
        let segments = room.get_mut(..to_usize(self.arguments[2]))?;
        Segment::read_in_parallel(self.arguments[1], segments, self.cx)?;
        transfer(segments)
    }

    /// The status flags that stand for those of `send` or `recv`, if it names no address.
    fn socket_flags(&self) -> Option<u32> {
        let flags = self.arguments[3].low_bits::<u32>();
        self.open()?.downcast::<SocketFile>()?;
        (self.arguments[4] == 0 && flags & !(MSG_DONTWAIT | MSG_NOSIGNAL) == 0)
            .then_some(if flags & MSG_DONTWAIT == 0 { 0 } else { O_NONBLOCK })
    }

    #[inline]
    fn transfer(&self, open: &OpenFile, length: usize, offset: Option<u64>, flags: u32) -> Option<Transfer<'_>> {
        let Self { thread, credentials, cx, .. } = *self;
        let (process, limits, flags) = (thread.process.id, &thread.process.limits, open.flags.get() | flags);
        (1..=MOST_BYTES).contains(&length).then_some(Transfer { cx, process, credentials, limits, flags, offset })
    }

    #[inline]
    fn read(&self, segments: &[Segment], offset: Option<u64>, flags: u32) -> Option<Result<u64>> {
        let (open, mut to) = (self.open().filter(|open| open.is_readable())?, Sink::in_parallel(segments, self.cx)?);
        let transfer = self.transfer(open, to.remaining(), offset, flags)?;
        Some(open.file.read_in_parallel(&mut to, &transfer)?.map(|count| count as u64))
    }

    #[inline]
    fn write(&self, segments: &[Segment], offset: Option<u64>, flags: u32) -> Option<Result<u64>> {
        let open = self.open().filter(|open| open.is_writable())?;
        let mut from = Source::in_parallel(segments, self.cx)?;
        let transfer = self.transfer(open, from.remaining(), offset, flags)?;
        Some(open.file.write_in_parallel(&mut from, &transfer)?.map(|count| count as u64))
    }

    fn seek(&self) -> Option<Result<u64>> {
        let open = self.open().filter(|open| open.flags.get() & O_PATH == 0)?;
        open.file.seek_in_parallel(self.arguments[1].cast_signed(), self.arguments[2].low_bits(), self.cx).map(Ok)
    }
}
