//! Linux's asynchronous I/O. As Linux does without `O_DIRECT`, `io_submit` reads and writes before it returns.

use alloc::rc::Rc;
use alloc::vec::Vec;

use linux_raw_sys::general::{PROT_READ, timespec};

use super::Task;
use super::extent::sync_file;
use super::io::{status_flags, unsigned};
use super::io_priority::check_priority;
use crate::fs::aio::{Event, Queue, Request};
use crate::fs::attributes::Kind;
use crate::fs::eventfd::Counter;
use crate::fs::file::OpenFile;
use crate::fs::pipe::PipeEnd;
use crate::fs::regular::RegularFile;
use crate::fs::transfer::End;
use crate::memory::user::{Segment, Sink, Source, UserPtr, read_segments};
use crate::memory::{Access, PAGE};
use crate::mm::{self, Place};
use crate::platform::convert::to_usize;
use crate::platform::plain;
use crate::sched::time;
use crate::task::signal;
use crate::{Errno, Result, memory, net};

const READ: u16 = 0;
const WRITE: u16 = 1;
const SYNC: u16 = 2;
const SYNC_DATA: u16 = 3;
const POLL: u16 = 5;
const READ_VECTOR: u16 = 7;
const WRITE_VECTOR: u16 = 8;

const HAS_EVENTFD: u32 = 1;
const HAS_PRIORITY: u32 = 2;

/// Linux's `struct iocb`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Control {
    data: u64,
    key: u32,
    transfer_flags: u32,
    operation: u16,
    priority: i16,
    descriptor: i32,
    buffer: u64,
    length: u64,
    offset: i64,
    reserved: u64,
    flags: u32,
    eventfd: i32,
}
plain!(Control);

fn key_of(control: UserPtr<Control>) -> UserPtr<u32> {
    control.cast().at(core::mem::offset_of!(Control, key) / size_of::<u32>())
}

/// Takes away the first bytes, and the segments that then have none.
fn leave_out(mut count: usize, segments: &mut Vec<Segment>) {
    segments.retain_mut(|Segment { address, length }| {
        let taken = count.min(*length);
        (*address, *length, count) = (*address + taken as u64, *length - taken, count - taken);
        *length != 0
    });
}

impl Control {
    fn segments(&self, task: &Task) -> Result<Vec<Segment>> {
        match self.operation {
            READ | WRITE => Ok(alloc::vec![Segment { address: self.buffer, length: to_usize(self.length) }]),
            _ => read_segments(UserPtr::new(self.buffer), to_usize(self.length), task),
        }
    }

    /// The outer error refuses the request, and the inner one is its result.
    fn transfer(&self, open: &OpenFile, task: &mut Task) -> Result<Result<usize>> {
        if self.flags & HAS_PRIORITY != 0 {
            check_priority(self.priority.into(), task)?;
        }
        let (flags, is_read) = (status_flags(open, self.transfer_flags)?, matches!(self.operation, READ | READ_VECTOR));
        if if is_read { !open.is_readable() } else { !open.is_writable() } {
            return Err(Errno::EBADF);
        } else if open.file.handle().is_some_and(|handle| handle.inode().kind == Kind::Directory) {
            return Err(Errno::EINVAL);
        }
        let (mut rest, mut done) = (self.segments(task)?, 0);
        let start = Some(unsigned(self.offset)?).filter(|_| open.file.wait_queue().is_none());
        // The request can't be made again, so it goes on by itself where its buffer lies in a file's unread pages.
        loop {
            let end = End { open, offset: start.map(|start| start + done as u64) };
            let outcome = match (is_read, open.downcast::<PipeEnd>(), open.downcast::<RegularFile>()) {
                (true, Some(pipe), _) => pipe.read_with(flags, &mut Sink::segments(&rest, task)?, task),
                (true, ..) => end.read(&mut Sink::segments(&rest, task)?, task),
                (_, Some(pipe), _) => pipe.write_with(flags, &mut Source::segments(&rest, task)?, task),
                (.., Some(file)) => file.write_with(flags, &mut Source::segments(&rest, task)?, end.offset, task),
                _ => end.write(&mut Source::segments(&rest, task)?, task),
            };
            let moved = outcome.unwrap_or(0);
            done += moved;
            leave_out(moved, &mut rest);
            let is_cut_short = matches!(outcome, Ok(1..) | Err(Errno::EFAULT)) && !rest.is_empty();
            if !is_cut_short || !memory::fetch_missed(moved == 0, task) {
                return Ok(if done == 0 { outcome } else { Ok(done) });
            }
        }
    }

    fn start(&self, queue: &Rc<Queue>, address: UserPtr<Self>, task: &mut Task) -> Result<()> {
        let open = task.descriptors().usable(self.descriptor, task)?;
        let eventfd = (self.flags & HAS_EVENTFD != 0).then(|| task.descriptors().usable(self.eventfd, task));
        let eventfd = eventfd.transpose()?;
        if eventfd.as_ref().is_some_and(|it| it.downcast::<Counter>().is_none()) {
            return Err(Errno::EINVAL);
        }
        key_of(address).write(0, task)?;
        let request = Request { event: Event { data: self.data, request: address.0, result: 0, unused: 0 }, eventfd };
        let has_no_range = self.length == 0 && self.offset == 0 && self.transfer_flags == 0;
        let result = match self.operation {
            READ | WRITE | READ_VECTOR | WRITE_VECTOR => self.transfer(&open, task)?,
            SYNC | SYNC_DATA if has_no_range && self.buffer == 0 => {
                match sync_file(self.descriptor, self.operation == SYNC_DATA, task) {
                    Err(Errno::EINVAL) => return Err(Errno::EINVAL),
                    outcome => outcome.map(|()| 0),
                }
            }
            POLL if has_no_range => {
                return queue.poll(open, u16::try_from(self.buffer).or(Err(Errno::EINVAL))?.into(), request, task);
            }
            _ => return Err(Errno::EINVAL),
        };
        queue.finish(&request, result.map_or_else(|it| it.without_restart().to_register(), |count| count as u64), task);
        Ok(())
    }
}

fn submit(queue: &Rc<Queue>, slot: UserPtr<UserPtr<Control>>, task: &mut Task) -> Result<()> {
    slot.prepare(1, Access::Read, task);
    let address = slot.read(task)?;
    address.prepare(1, Access::Write, task);
    let control = Some(address.read(task)?).filter(|it| it.reserved == 0 && it.length.cast_signed() >= 0);
    let control = control.ok_or(Errno::EINVAL)?;
    memory::ensure_room_for_records(0, task).or(Err(Errno::EAGAIN))?;
    queue.with_room(|| control.start(queue, address, task))
}

impl Task {
    fn io_setup(&mut self, count: u32, to: UserPtr<u64>) -> Result<()> {
        /// Linux's ring can be no larger.
        const LARGEST: u32 = 1 << 22;
        if to.read(self)? != 0 || !(1..=LARGEST).contains(&count) {
            return Err(Errno::EINVAL);
        }
        let (queue, process) = (Queue::new(count as usize, self)?, self.process());
        // Libraries look for a ring at this address. They find no magic number, and so make the call.
        let page = mm::Request { label: "/[aio] (deleted)", ..mm::Request::anonymous(Place::Hint(0), PAGE, PROT_READ) };
        let id = process.memory.map(page, self)?;
        process.aio.insert(id, queue, self);
        to.write(id, self).inspect_err(|_| _ = self.io_destroy(id))
    }

    fn io_destroy(&mut self, id: u64) -> Result<()> {
        let process = self.process();
        process.aio.destroy(id, self).map(|()| process.memory.unmap(&(id..id + PAGE), self))
    }

    fn io_submit(&mut self, id: u64, count: i64, list: UserPtr<UserPtr<Control>>) -> Result<usize> {
        let (count, queue) = (to_usize(unsigned(count)?), self.process().aio.get(id, self)?);
        for done in 0..count {
            if let Err(error) = submit(&queue, list.at(done), self) {
                return if done == 0 { Err(error) } else { Ok(done) };
            }
        }
        Ok(count)
    }

    fn io_cancel(&mut self, id: u64, control: UserPtr<Control>, _: UserPtr<Event>) -> Result<()> {
        let is_found = key_of(control).read(self)? == 0 && self.process().aio.get(id, self)?.cancel(control.0, self);
        // Its event comes as any other does.
        Err(if is_found { Errno::EINPROGRESS } else { Errno::EINVAL })
    }

    fn io_getevents(
        &mut self,
        id: u64,
        least: i64,
        most: i64,
        to: UserPtr<Event>,
        span: UserPtr<timespec>,
    ) -> Result<usize> {
        let span = span.read_unless_null(self)?;
        let span =
            span.map(|it| time::clamped(i128::from(it.tv_sec) * i128::from(time::SECOND) + i128::from(it.tv_nsec)));
        let (queue, deadline) = (self.process().aio.get(id, self)?, span.and_then(|it| time::after(it, self)));
        let least = Some(least).filter(|least| (0..=most).contains(least)).ok_or(Errno::EINVAL)?;
        let ([least, most], mut done) = ([least, most].map(|it| to_usize(it.cast_unsigned())), 0);
        net::flush(self);
        let outcome = queue.changed.retry(deadline, self, |task| {
            while let Some(event) = queue.oldest(task).filter(|_| done < most) {
                to.at(done).write(event, task)?;
                queue.forget_oldest(task);
                done += 1;
            }
            match () {
                () if queue.is_destroyed.get() => Err(Errno::EINVAL),
                () if done < least => Err(Errno::EAGAIN),
                () => Ok(()),
            }
        });
        match outcome {
            Err(error) if done == 0 && error != Errno::EAGAIN => Err(error.without_restart()),
            _ => Ok(done),
        }
    }

    fn io_pgetevents(
        &mut self,
        id: u64,
        least: i64,
        most: i64,
        to: UserPtr<Event>,
        span: UserPtr<timespec>,
        mask: UserPtr<Segment>,
    ) -> Result<usize> {
        let Segment { address, length } = mask.read_unless_null(self)?.unwrap_or_default();
        signal::mask_during_call(UserPtr::new(address), length, self)?;
        self.io_getevents(id, least, most, to, span)
    }
}

calls! {
    __NR_io_setup => Task::io_setup,
    __NR_io_destroy => Task::io_destroy,
    __NR_io_submit => Task::io_submit,
    __NR_io_cancel => Task::io_cancel,
    __NR_io_getevents => Task::io_getevents,
    __NR_io_pgetevents => Task::io_pgetevents,
}
