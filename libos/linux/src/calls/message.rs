//! Sending and receiving on sockets.

use alloc::vec::Vec;
use core::mem::offset_of;

use linux_raw_sys::general::{UIO_MAXIOV, timespec};
use linux_raw_sys::net::{MSG_CMSG_CLOEXEC, MSG_CTRUNC, MSG_DONTWAIT};

use super::Task;
use super::socket::{LONGEST_ADDRESS, read_address, with_socket, write_address};
use crate::fs::file::OpenFile;
use crate::memory::Access;
use crate::memory::user::{Segment, Sink, Source, UserPtr, read_segments};
use crate::net::{Incoming, Outgoing, SocketFile, control};
use crate::platform::convert::Integer;
use crate::platform::plain;
use crate::sched::time;
use crate::{Errno, Result};

const MSG_WAITFORONE: u32 = 0x10000;
/// Linux's `optmem_max`.
const LONGEST_CONTROL: usize = 128 << 10;

/// Linux's `struct msghdr`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Header {
    name: UserPtr,
    name_length: i32,
    vector: UserPtr<Segment>,
    segments: usize,
    control: UserPtr,
    control_length: usize,
    flags: u32,
}

/// Linux's `struct mmsghdr`.
#[repr(C)]
struct Entry {
    header: Header,
    length: u32,
}
plain!(Header);

impl Header {
    fn read(from: UserPtr<Self>, task: &Task) -> Result<(Self, Vec<Segment>)> {
        let header = from.read(task)?;
        if header.name_length < 0 && !header.name.is_null() {
            return Err(Errno::EINVAL);
        }
        if header.segments > UIO_MAXIOV as usize {
            return Err(Errno::EMSGSIZE);
        }
        Ok((header, read_segments(header.vector, header.segments, task)?))
    }
}

fn field<S, T>(of: UserPtr<S>, offset: usize) -> UserPtr<T> {
    of.cast::<u8>().at(offset).cast()
}

/// Returns the bytes sent, and whether that was all.
fn send_message(
    open: &OpenFile,
    socket: &SocketFile,
    message: UserPtr<Header>,
    flags: u32,
    task: &mut Task,
) -> Result<(usize, bool)> {
    let (header, segments) = Header::read(message, task)?;
    let named = !header.name.is_null() && header.name_length != 0;
    let name = named
        .then(|| read_address(header.name, header.name_length.min(LONGEST_ADDRESS.saturate::<i32>()), task))
        .transpose()?;
    if header.control_length > LONGEST_CONTROL {
        return Err(Errno::ENOBUFS);
    }
    let control = control::parse(&header.control.read_vec(header.control_length, task)?, task)?;
    let mut data = Source::segments(&segments, task)?;
    let length = data.remaining();
    socket
        .send(open, &mut data, Outgoing { flags, name, control, buffer: None }, task)
        .map(|sent| (sent, sent == length))
}

fn receive_message(
    open: &OpenFile,
    socket: &SocketFile,
    message: UserPtr<Header>,
    flags: u32,
    task: &mut Task,
) -> Result<usize> {
    // These are written when the message has left its queue.
    message.prepare(1, Access::Write, task);
    let (header, segments) = Header::read(message, task)?;
    header.name.prepare(LONGEST_ADDRESS.min(header.name_length.saturate::<usize>()), Access::Write, task);
    header.control.prepare(LONGEST_CONTROL.min(header.control_length), Access::Write, task);
    let mut incoming = Incoming { flags, ..Incoming::default() };
    let length = socket.receive(open, &mut Sink::segments(&segments, task)?, &mut incoming, task)?;
    if !header.name.is_null() {
        write_address(&incoming.name, header.name, field(message, offset_of!(Header, name_length)), task)?;
    }
    let room = if header.control.is_null() { 0 } else { header.control_length };
    let (bytes, cut) = control::deliver(incoming.control, room, flags & MSG_CMSG_CLOEXEC != 0, task);
    header.control.write_slice(&bytes, task)?;
    field(message, offset_of!(Header, control_length)).write(bytes.len(), task)?;
    let outcome = incoming.outcome | flags & MSG_CMSG_CLOEXEC | if cut { MSG_CTRUNC } else { 0 };
    field(message, offset_of!(Header, flags)).write(outcome, task).map(|()| length)
}

/// `transfer` returns a message's length, and whether to go on. An error after the first message only ends the list.
fn each_entry(
    entries: UserPtr<Entry>,
    count: u32,
    task: &mut Task,
    mut transfer: impl FnMut(usize, UserPtr<Header>, &mut Task) -> Result<(usize, bool)>,
) -> Result<usize> {
    let count = count.min(UIO_MAXIOV) as usize;
    for index in 0..count {
        let entry = entries.at(index);
        let outcome = transfer(index, entry.cast(), task);
        let noted = |(length, more): (usize, _)| {
            field(entry, offset_of!(Entry, length)).write(length.saturate::<u32>(), task).map(|()| more)
        };
        match outcome.and_then(noted) {
            Ok(true) => {}
            Ok(false) => return Ok(index + 1),
            Err(error) if index == 0 => return Err(error),
            Err(_) => return Ok(index),
        }
    }
    Ok(count)
}

impl Task {
    fn sendto(
        &mut self,
        descriptor: i32,
        buffer: UserPtr,
        length: usize,
        flags: u32,
        address: UserPtr,
        size: i32,
    ) -> Result<usize> {
        let mut data = Source::user(buffer, length, self)?;
        with_socket(descriptor, self, |open, socket, task| {
            let name = if address.is_null() { None } else { Some(read_address(address, size, task)?) };
            socket.send(open, &mut data, Outgoing { flags, name, ..Outgoing::default() }, task)
        })
    }

    fn recvfrom(
        &mut self,
        descriptor: i32,
        buffer: UserPtr,
        length: usize,
        flags: u32,
        address: UserPtr,
        size: UserPtr<i32>,
    ) -> Result<usize> {
        let mut room = Sink::user(buffer, length, self)?;
        with_socket(descriptor, self, |open, socket, task| {
            let mut incoming = Incoming { flags, ..Incoming::default() };
            let length = socket.receive(open, &mut room, &mut incoming, task)?;
            if !address.is_null() {
                write_address(&incoming.name, address, size, task)?;
            }
            Ok(length)
        })
    }

    fn sendmsg(&mut self, descriptor: i32, message: UserPtr<Header>, flags: u32) -> Result<usize> {
        with_socket(descriptor, self, |open, socket, task| Ok(send_message(open, socket, message, flags, task)?.0))
    }

    fn recvmsg(&mut self, descriptor: i32, message: UserPtr<Header>, flags: u32) -> Result<usize> {
        with_socket(descriptor, self, |open, socket, task| receive_message(open, socket, message, flags, task))
    }

    fn sendmmsg(&mut self, descriptor: i32, entries: UserPtr<Entry>, count: u32, flags: u32) -> Result<usize> {
        with_socket(descriptor, self, |open, socket, task| {
            each_entry(entries, count, task, |_, message, task| send_message(open, socket, message, flags, task))
        })
    }

    /// As on Linux, the time limit is looked at only after each message.
    fn recvmmsg(
        &mut self,
        descriptor: i32,
        entries: UserPtr<Entry>,
        count: u32,
        flags: u32,
        limit: UserPtr<timespec>,
    ) -> Result<usize> {
        let deadline =
            limit.read_unless_null(self)?.map(time::from_timespec).transpose()?.and_then(|it| time::after(it, self));
        let received = with_socket(descriptor, self, |open, socket, task| {
            each_entry(entries, count, task, |index, message, task| {
                let nonblocking = if index > 0 && flags & MSG_WAITFORONE != 0 { MSG_DONTWAIT } else { 0 };
                let length = receive_message(open, socket, message, flags | nonblocking, task)?;
                Ok((length, deadline.is_none_or(|deadline| deadline > time::monotonic(task))))
            })
        })?;
        if let Some(deadline) = deadline {
            limit.write(time::to_timespec(deadline.saturating_sub(time::monotonic(self))), self)?;
        }
        Ok(received)
    }
}

calls! {
    __NR_sendto => Task::sendto,
    __NR_recvfrom => Task::recvfrom,
    __NR_sendmsg => Task::sendmsg,
    __NR_recvmsg => Task::recvmsg,
    __NR_sendmmsg => Task::sendmmsg,
    __NR_recvmmsg => Task::recvmmsg,
}
