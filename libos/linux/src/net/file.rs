//! A socket as an open file: the waiting that all families share.

use alloc::format;
use alloc::rc::Rc;
use alloc::vec::Vec;

use linux_raw_sys::general::{POLLERR, POLLRDHUP, S_IFSOCK, SIGPIPE};
use linux_raw_sys::ioctl::{FIONREAD, SIOCATMARK, SIOCGSTAMP, TIOCOUTQ};
use linux_raw_sys::net::{MSG_DONTWAIT, MSG_ERRQUEUE, MSG_NOSIGNAL, MSG_OOB, MSG_WAITALL};

use super::control::{self, Control};
use super::socket::{Incoming, Outgoing, Socket, Timeout};
use super::{Context, interfaces};
use crate::fs::file::{File, OpenFile, Stat};
use crate::fs::parallel::Transfer;
use crate::memory::user::{Sink, Source, UserPtr};
use crate::platform::convert::Integer;
use crate::sched::KernelRef;
use crate::sched::wait::{Events, WaitQueue};
use crate::{Errno, Result, fs, memory};

/// The device number of Linux's sockfs.
const DEVICE: u64 = 8;
const MSG_FASTOPEN: u32 = 0x2000_0000;
const SIOCOUTQNSD: u32 = 0x894b;
const SIOCGSTAMPNS: u32 = 0x8907;

pub struct SocketFile(pub Rc<dyn Socket>, KernelRef);

fn is_nonblocking(open: &OpenFile, flags: u32) -> bool {
    open.is_nonblocking() || flags & MSG_DONTWAIT != 0
}

impl SocketFile {
    pub fn new(socket: Rc<dyn Socket>, cx: &Context) -> Self {
        Self(socket, cx.kernel_ref())
    }
    pub fn send_timeout(&self, open: &OpenFile, flags: u32, cx: &Context) -> Timeout {
        Timeout::new(is_nonblocking(open, flags), self.0.common().settings.send_timeout.get(), cx)
    }

    pub fn receive_timeout(&self, open: &OpenFile, flags: u32, cx: &Context) -> Timeout {
        Timeout::new(is_nonblocking(open, flags), self.0.common().settings.receive_timeout.get(), cx)
    }

    /// After some bytes have moved, an error is left for the next call.
    fn check_error(&self, done: usize, cx: &Context) -> Result<()> {
        if done != 0 && self.0.readiness(cx) & POLLERR != 0 { Err(Errno::EIO) } else { Ok(()) }
    }

    pub fn send(&self, open: &OpenFile, data: &mut Source, mut message: Outgoing, cx: &mut Context) -> Result<usize> {
        let (common, timeout) = (self.0.common(), self.send_timeout(open, message.flags, cx));
        if message.flags & MSG_OOB != 0 && !common.is_tcp() {
            return Err(Errno::EOPNOTSUPP);
        }
        // As on Linux when the server has given no cookie, the data follows an ordinary handshake.
        if message.flags & MSG_FASTOPEN != 0 && common.is_tcp() {
            self.0.connect(message.name.as_deref().unwrap_or_default(), timeout, cx)?;
        }
        let note = |error: &Errno| common.was_full.set(common.was_full.get() || *error == Errno::EAGAIN);
        let mut done = 0;
        loop {
            let attempt =
                |cx: &mut Context| self.check_error(done, cx).and_then(|()| self.0.send(data, &mut message, cx));
            match timeout.retry(&common.queue, cx, attempt).inspect_err(note) {
                Ok(sent) if sent == 0 || data.remaining() == 0 || !common.is_stream() => return Ok(done + sent),
                Ok(sent) => done += sent,
                Err(Errno::EFAULT) if done != 0 && memory::fetch_missed(false, cx) => {}
                Err(_) if done != 0 => return Ok(done),
                Err(Errno::EPIPE) if common.is_stream() && message.flags & MSG_NOSIGNAL == 0 => {
                    cx.raise(SIGPIPE);
                    return Err(Errno::EPIPE);
                }
                Err(error) => return Err(error),
            }
        }
    }

    pub fn receive(&self, open: &OpenFile, room: &mut Sink, message: &mut Incoming, cx: &mut Context) -> Result<usize> {
        let (common, timeout) = (self.0.common(), self.receive_timeout(open, message.flags, cx));
        match message.flags & (MSG_OOB | MSG_ERRQUEUE) {
            0 => {}
            MSG_OOB => return self.0.receive_urgent(room, message, cx),
            _ => return self.0.receive_failure(room, message, cx),
        }
        let enough = match message.flags & MSG_WAITALL {
            _ if !common.is_stream() || timeout == Timeout::None => 0,
            0 => common.settings.receive_low_water(cx).min(room.remaining()),
            _ => room.remaining(),
        };
        if enough > 1 && message.peeks() {
            let over = |cx: &Context| {
                self.0.unread(cx).is_ok_and(|unread| unread >= enough)
                    || self.0.readiness(cx) & (POLLRDHUP | POLLERR) != 0
            };
            _ = timeout.retry(&common.queue, cx, |cx| if over(cx) { Ok(()) } else { Err(Errno::EAGAIN) });
        }
        let (mut done, whole) = (0, room.clone());
        loop {
            match timeout.retry(&common.queue, cx, |cx| {
                self.check_error(done, cx).and_then(|()| self.0.receive(room, message, cx))
            }) {
                Ok(0) => return Ok(done),
                Ok(_) if message.peeks() && memory::fetch_missed(true, cx) => {
                    *room = whole.clone();
                    continue;
                }
                Ok(received) => done += received,
                Err(Errno::EFAULT) if common.is_stream() && memory::fetch_missed(message.peeks(), cx) => {
                    *room = whole.clone();
                    room.skip(done);
                    continue;
                }
                Err(error) => return if done == 0 { Err(error) } else { Ok(done) },
            }
            let has_files = || message.control.iter().any(|it| matches!(it, Control::Files(_)));
            if done >= enough || message.peeks() || has_files() || self.0.is_at_mark(cx) {
                return Ok(done);
            }
        }
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        self.1.enter(&self.0, |socket, cx| socket.clone().close(cx));
    }
}

impl File for SocketFile {
    fn read(&self, open: &OpenFile, to: &mut Sink, cx: &mut fs::Context) -> Result<usize> {
        let cx = Context::of_mut(cx);
        if to.remaining() == 0 { Ok(0) } else { self.receive(open, to, &mut Incoming::default(), cx) }
    }

    fn write(&self, open: &OpenFile, from: &mut Source, cx: &mut fs::Context) -> Result<usize> {
        let cx = Context::of_mut(cx);
        self.send(open, from, Outgoing::default(), cx)
    }

    fn read_in_parallel(&self, to: &mut Sink, cx: &Transfer) -> Option<Result<usize>> {
        cx.without_offset().and_then(|()| self.0.receive_in_parallel(to, cx))
    }

    fn write_in_parallel(&self, from: &mut Source, cx: &Transfer) -> Option<Result<usize>> {
        cx.without_offset().and_then(|()| self.0.send_in_parallel(from, cx)).map(Ok)
    }

    fn write_shared(
        &self,
        open: &OpenFile,
        from: &mut Source,
        buffer: &Rc<[u8]>,
        cx: &mut fs::Context,
    ) -> Result<usize> {
        let cx = Context::of_mut(cx);
        self.send(open, from, Outgoing { buffer: Some(buffer.clone()), ..Outgoing::default() }, cx)
    }

    fn stat(&self, _: &mut fs::Context) -> Result<Stat> {
        let common = self.0.common();
        let (uid, gid) = common.owner;
        Ok(Stat { device: DEVICE, inode: common.inode, mode: S_IFSOCK | 0o777, links: 1, uid, gid, ..Stat::default() })
    }

    fn name(&self, _: &fs::Context) -> Vec<u8> {
        format!("socket:[{}]", self.0.common().inode).into()
    }

    fn readiness(&self, cx: &fs::Context) -> Events {
        let cx = Context::of(cx);
        self.0.readiness(cx)
    }

    fn readiness_in_parallel(&self, cx: &crate::sched::Parallel) -> Option<Events> {
        self.0.readiness_in_parallel(cx)
    }

    fn wait_queue(&self) -> Option<&WaitQueue> {
        Some(&self.0.common().queue)
    }

    fn signal_queue(&self) -> Option<&WaitQueue> {
        Some(&self.0.common().signals)
    }

    fn descriptor_closed(&self, _: i32, cx: &fs::Context) {
        let cx = Context::of(cx);
        self.0.descriptor_closed(cx);
    }

    fn ioctl(&self, _: &OpenFile, request: u32, argument: u64, cx: &mut fs::Context) -> Result<usize> {
        let cx = Context::of_mut(cx);
        let answer = match request {
            FIONREAD => self.0.unread(cx)?.saturate::<i32>(),
            TIOCOUTQ => self.0.undelivered(cx).saturate::<i32>(),
            SIOCOUTQNSD => self.0.unsent(cx)?.saturate::<i32>(),
            SIOCATMARK if self.0.common().is_stream() => self.0.is_at_mark(cx).into(),
            SIOCGSTAMP | SIOCGSTAMPNS => {
                let arrived = self.0.common().last_arrival.get().ok_or(Errno::ENOENT)?;
                let time = control::timestamp(arrived, request == SIOCGSTAMPNS, cx);
                return UserPtr::new(argument).write_slice(&time, cx).map(|()| 0);
            }
            _ => return interfaces::ioctl(self.0.common().family, request, UserPtr::new(argument), cx).map(|()| 0),
        };
        UserPtr::new(argument).write(answer, cx).map(|()| 0)
    }
}
