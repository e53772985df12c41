//! Another process's memory and descriptors, for a caller who could trace it.

use alloc::rc::Rc;
use core::cmp::Ordering;

use linux_raw_sys::general::{CAP_SYS_NICE, MADV_COLD, MADV_PAGEOUT, MADV_WILLNEED};

use super::Task;
use super::names::check_flags;
use crate::fs::transfer::in_steps;
use crate::memory::user::{Segment, Sink, Source, UserPtr, read_segments};
use crate::memory::{PAGE, fetch_missed};
use crate::task::remote::{self, PIECE};
use crate::task::{self, Thread, pidfd};
use crate::{Errno, Result};

type Vector = UserPtr<Segment>;

fn admitted(thread: Rc<Thread>, task: &Task) -> Result<Rc<Thread>> {
    if thread.admits_tracer(task) { Ok(thread) } else { Err(Errno::EPERM) }
}

fn by_id(id: i32, task: &Task) -> Result<Rc<Thread>> {
    if id > 0 { task::find_thread(id, task) } else { Err(Errno::ESRCH) }
}

fn by_pidfd(descriptor: i32, task: &Task) -> Result<Rc<Thread>> {
    let process = pidfd::process_of(&*task.descriptors().get(descriptor, task)?)?;
    process.threads.read(task).first().cloned().ok_or(Errno::ESRCH)
}

/// Moves up to `most` bytes. `step` moves some of those at an address of the other process, and returns how many.
fn transfer(
    id: i32,
    most: usize,
    segments: &[Segment],
    task: &mut Task,
    mut step: impl FnMut(&remote::Memory, u64, usize, &mut Task) -> Result<usize>,
) -> Result<usize> {
    if most == 0 || segments.iter().all(|segment| segment.length == 0) {
        return Ok(0);
    }
    let memory = remote::Memory::of(&admitted(by_id(id, task)?, task)?.process, false, task)?;
    let (mut rest, mut current) = (segments.iter().filter(|it| it.length != 0), Segment::default());
    in_steps(most, |done| {
        if current.length == 0 {
            let Some(next) = rest.next() else { return Ok(0) };
            current = *next;
        }
        let (length, mut is_repeated) = (current.length.min(most - done).min(PIECE), false);
        let moved = loop {
            match step(&memory, current.address, length, task) {
                // The caller's own buffer may lie in a file's unread pages.
                Err(Errno::EFAULT) if fetch_missed(is_repeated, task) => is_repeated = true,
                outcome => break outcome?,
            }
        };
        current = Segment { address: current.address.wrapping_add(moved as u64), length: current.length - moved };
        if moved == 0 { Err(Errno::EFAULT) } else { Ok(moved) }
    })
}

/// What `kcmp` compares of a thread.
fn identity(thread: &Thread, kind: u32, index: i32, task: &Task) -> Result<usize> {
    let process = &thread.process;
    Ok(match kind {
        0 => Rc::as_ptr(&process.descriptors.current().get(index, task)?).addr(),
        1 => process.memory.identity(),
        2 => Rc::as_ptr(&process.descriptors.current()).addr(),
        3 => Rc::as_ptr(&process.directories.current()).addr(),
        4 => Rc::as_ptr(&process.signals.actions.current()).addr(),
        // No thread has a context for I/O.
        5 => 0,
        6 => thread.semaphore_undo.get().map_or(0, |undo| Rc::as_ptr(&undo).addr()),
        // The files that an epoll instance watches.
        7 => return Err(Errno::EOPNOTSUPP),
        _ => return Err(Errno::EINVAL),
    })
}

impl Task {
    fn process_vm_readv(
        &mut self,
        id: i32,
        own: Vector,
        count: usize,
        theirs: Vector,
        their_count: usize,
        flags: u32,
    ) -> Result<usize> {
        check_flags(flags, 0)?;
        let (own, theirs) = (read_segments(own, count, self)?, read_segments(theirs, their_count, self)?);
        let mut to = Sink::segments(&own, self)?;
        transfer(id, to.remaining(), &theirs, self, |memory, at, length, task| {
            to.write(&memory.read(at, length, task)?)
        })
    }

    fn process_vm_writev(
        &mut self,
        id: i32,
        own: Vector,
        count: usize,
        theirs: Vector,
        their_count: usize,
        flags: u32,
    ) -> Result<usize> {
        check_flags(flags, 0)?;
        let (own, theirs) = (read_segments(own, count, self)?, read_segments(theirs, their_count, self)?);
        let mut from = Source::segments(&own, self)?;
        transfer(id, from.remaining(), &theirs, self, |memory, at, length, task| {
            memory.write(at, &from, length, task).inspect(|&written| from.skip(written))
        })
    }

    /// Its hints are those that `madvise` only checks.
    fn process_madvise(
        &mut self,
        descriptor: i32,
        vector: Vector,
        count: usize,
        advice: u32,
        flags: u32,
    ) -> Result<usize> {
        check_flags(flags, 0)?;
        let (segments, thread) = (read_segments(vector, count, self)?, by_pidfd(descriptor, self)?);
        if !matches!(advice, MADV_COLD | MADV_PAGEOUT | MADV_WILLNEED) {
            return Err(Errno::EINVAL);
        } else if !thread.process.is_open_to_caller(self) {
            return Err(Errno::EACCES);
        } else if !self.credentials().can(CAP_SYS_NICE) {
            return Err(Errno::EPERM);
        }
        let mut rest = segments.iter().filter(|it| it.length != 0);
        in_steps(usize::MAX, |_| {
            let Some(&Segment { address, length }) = rest.next() else { return Ok(0) };
            let end =
                address.checked_add(length as u64).filter(|_| address.is_multiple_of(PAGE)).ok_or(Errno::EINVAL)?;
            thread.process.memory.ensure_mapped(&(address..end), self).map(|()| length)
        })
    }

    fn pidfd_getfd(&mut self, descriptor: i32, theirs: i32, flags: u32) -> Result<i32> {
        check_flags(flags, 0)?;
        let open = admitted(by_pidfd(descriptor, self)?, self)?.process.descriptors.current().get(theirs, self)?;
        self.descriptors().add(open, true, self)
    }

    fn kcmp(&mut self, first: i32, second: i32, kind: u32, first_index: i32, second_index: i32) -> Result<u32> {
        let (first, second) = (by_id(first, self)?, by_id(second, self)?);
        let (first, second) = (admitted(first, self)?, admitted(second, self)?);
        Ok(match identity(&first, kind, first_index, self)?.cmp(&identity(&second, kind, second_index, self)?) {
            Ordering::Equal => 0,
            Ordering::Less => 1,
            Ordering::Greater => 2,
        })
    }
}

calls! {
    __NR_process_vm_readv => Task::process_vm_readv,
    __NR_process_vm_writev => Task::process_vm_writev,
    __NR_process_madvise => Task::process_madvise,
    __NR_pidfd_getfd => Task::pidfd_getfd,
    __NR_kcmp => Task::kcmp,
}
