//! A socket as an open file: the waiting that all families share.

use alloc::format;
use alloc::rc::Rc;
use alloc::vec::Vec;

use linux_raw_sys::general::{POLLERR, POLLRDHUP, S_IFSOCK, SIGPIPE};
use linux_raw_sys::ioctl::{FIOGETOWN, FIONREAD, FIOSETOWN, SIOCATMARK, SIOCGPGRP, SIOCSPGRP, TIOCOUTQ};
use linux_raw_sys::net::{MSG_DONTWAIT, MSG_ERRQUEUE, MSG_NOSIGNAL, MSG_OOB, MSG_WAITALL};

use super::control::Control;
use super::interfaces;
use super::socket::{Incoming, Outgoing, Patience, Socket};
use crate::file::{File, OpenFile, Stat};
use crate::ready::sigio;
use crate::user::{Sink, Source, UserPtr};
use crate::wait::{Events, WaitQueue};
use crate::{Errno, Result, signal};

/// The device number of Linux's sockfs.
const DEVICE: u64 = 8;
const MSG_FASTOPEN: u32 = 0x2000_0000;
const SIOCOUTQNSD: u32 = 0x894b;

pub struct SocketFile(pub Rc<dyn Socket>);

fn is_impatient(open: &OpenFile, flags: u32) -> bool {
    open.is_nonblocking() || flags & MSG_DONTWAIT != 0
}

impl SocketFile {
    pub fn patience_to_send(&self, open: &OpenFile, flags: u32) -> Patience {
        Patience::new(is_impatient(open, flags), self.0.common().settings.send_timeout.get())
    }

    pub fn patience_to_receive(&self, open: &OpenFile, flags: u32) -> Patience {
        Patience::new(is_impatient(open, flags), self.0.common().settings.receive_timeout.get())
    }

    /// After some bytes have moved, an error is left for the next call.
    fn unless_failing(&self, done: usize, attempt: impl FnOnce() -> Result<usize>) -> Result<usize> {
        if done != 0 && self.0.readiness() & POLLERR != 0 { Err(Errno::EIO) } else { attempt() }
    }

    pub fn send(&self, open: &OpenFile, data: &mut Source, mut message: Outgoing) -> Result<usize> {
        let (common, patience) = (self.0.common(), self.patience_to_send(open, message.flags));
        if message.flags & MSG_OOB != 0 && !common.is_tcp() {
            return Err(Errno::EOPNOTSUPP);
        }
        // As on Linux when the server has given no cookie, the data follows an ordinary handshake.
        if message.flags & MSG_FASTOPEN != 0 && common.is_tcp() {
            self.0.connect(message.name.as_deref().unwrap_or_default(), patience)?;
        }
        let note = |error: &Errno| common.was_full.set(common.was_full.get() || *error == Errno::EAGAIN);
        let mut done = 0;
        loop {
            let attempt = || self.unless_failing(done, || self.0.send(data, &mut message));
            match patience.retry(&common.queue, attempt).inspect_err(note) {
                Ok(sent) if sent == 0 || data.remaining() == 0 || !common.is_stream() => return Ok(done + sent),
                Ok(sent) => done += sent,
                Err(_) if done != 0 => return Ok(done),
                Err(Errno::EPIPE) if common.is_stream() && message.flags & MSG_NOSIGNAL == 0 => {
                    signal::raise(SIGPIPE);
                    return Err(Errno::EPIPE);
                }
                Err(error) => return Err(error),
            }
        }
    }

    pub fn receive(&self, open: &OpenFile, room: &mut Sink, message: &mut Incoming) -> Result<usize> {
        let (common, patience) = (self.0.common(), self.patience_to_receive(open, message.flags));
        match message.flags & (MSG_OOB | MSG_ERRQUEUE) {
            0 => {}
            MSG_OOB => return self.0.receive_urgent(room, message),
            _ => return self.0.receive_failure(room, message),
        }
        let enough = match message.flags & MSG_WAITALL {
            _ if !common.is_stream() || patience == Patience::None => 0,
            0 => common.settings.receive_low_water().min(room.remaining()),
            _ => room.remaining(),
        };
        if enough > 1 && message.peeks() {
            let over = || {
                self.0.unread().is_ok_and(|unread| unread >= enough) || self.0.readiness() & (POLLRDHUP | POLLERR) != 0
            };
            _ = patience.retry(&common.queue, || if over() { Ok(()) } else { Err(Errno::EAGAIN) });
        }
        let mut done = 0;
        loop {
            match patience.retry(&common.queue, || self.unless_failing(done, || self.0.receive(room, message))) {
                Ok(0) => return Ok(done),
                Ok(received) => done += received,
                Err(error) => return if done == 0 { Err(error) } else { Ok(done) },
            }
            let has_files = || message.control.iter().any(|it| matches!(it, Control::Files(_)));
            if done >= enough || message.peeks() || has_files() || self.0.is_at_mark() {
                return Ok(done);
            }
        }
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl File for SocketFile {
    fn read(&self, open: &OpenFile, to: &mut Sink) -> Result<usize> {
        if to.remaining() == 0 { Ok(0) } else { self.receive(open, to, &mut Incoming::default()) }
    }

    fn write(&self, open: &OpenFile, from: &mut Source) -> Result<usize> {
        self.send(open, from, Outgoing::default())
    }

    fn stat(&self) -> Result<Stat> {
        let common = self.0.common();
        let (uid, gid) = common.owner;
        Ok(Stat { device: DEVICE, inode: common.inode, mode: S_IFSOCK | 0o777, links: 1, uid, gid, ..Stat::default() })
    }

    fn name(&self) -> Vec<u8> {
        format!("socket:[{}]", self.0.common().inode).into()
    }

    fn readiness(&self) -> Events {
        self.0.readiness()
    }

    fn wait_queue(&self) -> Option<&WaitQueue> {
        Some(&self.0.common().queue)
    }

    fn signal_queue(&self) -> Option<&WaitQueue> {
        Some(&self.0.common().signals)
    }

    fn descriptor_closed(&self, _: i32) {
        self.0.descriptor_closed();
    }

    fn ioctl(&self, open: &OpenFile, request: u32, argument: u64) -> Result<usize> {
        let answer = match request {
            FIONREAD => self.0.unread()? as i32,
            TIOCOUTQ => self.0.undelivered() as i32,
            SIOCOUTQNSD => self.0.unsent()? as i32,
            SIOCATMARK if self.0.common().is_stream() => self.0.is_at_mark().into(),
            FIOGETOWN | SIOCGPGRP => sigio::signed_owner(open),
            FIOSETOWN | SIOCSPGRP => return sigio::set_signed_owner(open, UserPtr::new(argument).read()?).map(|()| 0),
            _ => return interfaces::ioctl(request, UserPtr::new(argument)).map(|()| 0),
        };
        UserPtr::new(argument).write(answer).map(|()| 0)
    }
}
