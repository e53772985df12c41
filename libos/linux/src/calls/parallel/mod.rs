//! The calls that are first tried in the kernel lock's shared mode. See [`crate::sched::parallel`].
//!
//! Whatever is wrong or unusual about a call is left to its ordinary method.

mod names;
#[cfg(test)]
mod tests;
mod waits;

use linux_raw_sys::general::*;
use linux_raw_sys::net::{MSG_DONTWAIT, MSG_NOSIGNAL};

use self::names::At;
use super::{Task, io, signals};
use crate::fs::descriptors::{Peeked, Table};
use crate::fs::file::OpenFile;
use crate::fs::parallel::Transfer;
use crate::memory::user::{Segment, Sink, Source, UserPtr};
use crate::mm::code;
use crate::net::SocketFile;
use crate::platform::convert::{Integer, to_usize};
use crate::sched::parallel::{self, Parallel};
use crate::sched::usage;
use crate::security::Credentials;
use crate::task::signal::{self, SignalSet};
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
        __NR_open => |call| call.open_path(call.here(), call.int(1)),
        __NR_openat => |call| call.open_path(call.at(), call.int(2)),
        __NR_close => |call| call.close(),
        __NR_fcntl => |call| call.control(),
        __NR_stat => |call| call.stat(call.here(), call.arguments[1], 0),
        __NR_lstat => |call| call.stat(call.here(), call.arguments[1], AT_SYMLINK_NOFOLLOW),
        __NR_fstat => |call| call.stat(At(call.arguments[0].low_bits(), 0), call.arguments[1], AT_EMPTY_PATH),
        __NR_newfstatat => |call| call.stat(call.at(), call.arguments[2], call.int(3)),
        __NR_statx => |call| call.statx(),
        __NR_access => |call| call.access(call.here(), call.int(1), 0),
        __NR_faccessat => |call| call.access(call.at(), call.int(2), 0),
        __NR_faccessat2 => |call| call.access(call.at(), call.int(2), call.int(3)),
        __NR_readlink => |call| call.read_link(call.here(), call.arguments[1], call.int(2)),
        __NR_readlinkat => |call| call.read_link(call.at(), call.arguments[2], call.int(3)),
        __NR_poll => |call| call.poll(call.int(2) == 0),
        __NR_ppoll => |call| call.ppoll(),
        __NR_epoll_wait => |call| call.epoll_wait(),
        __NR_epoll_pwait => |call| (call.arguments[4] == 0).then(|| call.epoll_wait())?,
        __NR_futex => |call| call.futex(),
        __NR_rt_sigprocmask => |call| call.change_mask(),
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
    io::count_transfer(number, [0, 1], |which| cx.count(|tally| add(&mut tally.transfers[which])));
    Some(result)
}

/// For a thread that has come from the program and taken the exclusive mode.
#[inline]
pub(super) fn book(task: &Task) {
    if let Some(tally) = parallel::take_tally(task) {
        let process = task.process();
        process.reads.add(tally.transfers[0]);
        process.writes.add(tally.transfers[1]);
        if tally.for_disks != 0 {
            usage::count_written(tally.for_disks, task);
        }
    }
}

impl<'a> Call<'a> {
    #[inline]
    fn int(&self, argument: usize) -> u32 {
        self.arguments[argument].low_bits()
    }

    #[inline]
    fn descriptors(&self) -> &'a Table {
        self.thread.process.descriptors.peek(self.cx)
    }

    #[inline]
    fn open(&self) -> Option<Peeked<'a>> {
        self.descriptors().peek(self.arguments[0].low_bits(), self.cx)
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
        UserPtr::new(self.arguments[1]).read_slice_in_parallel(segments, self.cx)?;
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
        let transfer = self.transfer(&open, to.remaining(), offset, flags)?;
        Some(open.file.read_in_parallel(&mut to, &transfer)?.map(|count| count as u64))
    }

    #[inline]
    fn write(&self, segments: &[Segment], offset: Option<u64>, flags: u32) -> Option<Result<u64>> {
        let open = self.open().filter(|open| open.is_writable())?;
        let mut from = Source::in_parallel(segments, self.cx)?;
        let transfer = self.transfer(&open, from.remaining(), offset, flags)?;
        Some(open.file.write_in_parallel(&mut from, &transfer)?.map(|count| count as u64))
    }

    fn control(&self) -> Option<Result<u64>> {
        match self.int(1) {
            F_GETFD => Some(Ok(self.open()?.close_on_exec.into())),
            F_GETFL => Some(Ok(self.open()?.flags.get().into())),
            _ => None,
        }
    }

    fn change_mask(&self) -> Option<Result<u64>> {
        let ([new, old], before) = ([1, 2].map(|it| UserPtr::new(self.arguments[it])), self.thread.signals.blocked());
        (to_usize(self.arguments[3]) == size_of::<SignalSet>() && signal::has_none_pending(self.thread))
            .then_some(())?;
        let changed = || signals::changed_mask(before, self.int(0), new.read_in_parallel(self.cx)?).ok();
        let mask = if new.is_null() { before } else { changed()? };
        if !old.is_null() {
            old.write_in_parallel(&[before], self.cx)?;
        }
        signal::set_mask_in_parallel(self.thread, mask, self.cx);
        Some(Ok(0))
    }

    fn seek(&self) -> Option<Result<u64>> {
        let open = self.open().filter(|open| open.flags.get() & O_PATH == 0)?;
        open.file.seek_in_parallel(self.arguments[1].cast_signed(), self.arguments[2].low_bits(), self.cx).map(Ok)
    }
}
