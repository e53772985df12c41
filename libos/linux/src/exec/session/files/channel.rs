//! A session's packets as two streams of bytes. Whatever waits fails once the client is gone.

use alloc::vec::Vec;

use libos_launch::exec::{FromGuest, PIECE, WINDOW};
use libos_launch::files::Header;

use super::Session;
use crate::sched::time::{self, MILLISECOND};
use crate::tty::Context;
use crate::{Errno, Result, sched};

pub struct Channel<'a> {
    session: &'a Session,
    /// Less than a packet.
    output: Vec<u8>,
    /// The last packet of input, and how much of it has been taken.
    input: Vec<u8>,
    taken: usize,
    has_input_ended: bool,
}

impl<'a> Channel<'a> {
    pub fn new(session: &'a Session) -> Self {
        Self { session, output: Vec::new(), input: Vec::new(), taken: 0, has_input_ended: false }
    }

    fn wait(&self, cx: &mut Context, is_ready: impl Fn(&Context) -> bool) -> Result<()> {
        let Session { changed, has_hung_up, .. } = self.session;
        changed.wait_uninterruptibly(cx, |cx| has_hung_up.get() || is_ready(cx));
        if has_hung_up.get() { Err(Errno::EPIPE) } else { Ok(()) }
    }

    /// Lets the other threads run.
    pub fn give_way(&self, cx: &mut Context) -> Result<()> {
        sched::yield_now(cx);
        self.wait(cx, |_| true)
    }

    /// Other sessions may have filled the device.
    pub fn send(&self, packet: FromGuest, cx: &mut Context) -> Result<()> {
        let packet = packet.encode(self.session.number);
        loop {
            match self.session.device.send(&packet) {
                Err(Errno::EAGAIN) => sched::sleep_uninterruptibly(time::after(MILLISECOND, cx), cx),
                outcome => return outcome,
            }
        }
    }

    pub fn write(&mut self, mut bytes: &[u8], cx: &mut Context) -> Result<()> {
        while let Some(piece) = bytes.split_off(..PIECE - self.output.len()) {
            self.output.extend(piece);
            self.flush(cx)?;
        }
        self.output.extend(bytes);
        Ok(())
    }

    pub fn write_header(&mut self, header: &Header, cx: &mut Context) -> Result<()> {
        self.write(&header.encode().ok_or(Errno::E2BIG)?, cx)
    }

    pub fn flush(&mut self, cx: &mut Context) -> Result<()> {
        let unacknowledged = &self.session.unacknowledged;
        if !self.output.is_empty() {
            self.wait(cx, |_| unacknowledged.get() < WINDOW)?;
            unacknowledged.update(|count| count + 1);
            self.send(FromGuest::Output(&self.output), cx)?;
            self.output.clear();
        }
        Ok(())
    }

    fn has_input(&mut self, cx: &mut Context) -> Result<bool> {
        if self.taken == self.input.len() && !self.has_input_ended {
            self.wait(cx, |cx| !self.session.input.read(cx).is_empty())?;
            (self.input, self.taken) = (self.session.input.write(cx).pop_front().unwrap_or_default(), 0);
            self.has_input_ended = self.input.is_empty();
            self.send(FromGuest::InputTaken, cx)?;
        }
        Ok(!self.has_input_ended)
    }

    /// At least one byte.
    pub fn read(&mut self, most: usize, cx: &mut Context) -> Result<&[u8]> {
        if !self.has_input(cx)? {
            return Err(Errno::EPIPE);
        }
        let start = self.taken;
        self.taken += most.min(self.input.len() - start);
        Ok(&self.input[start..self.taken])
    }

    fn read_exactly(&mut self, length: usize, cx: &mut Context) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(length);
        while bytes.len() < length {
            bytes.extend(self.read(length - bytes.len(), cx)?);
        }
        Ok(bytes)
    }

    /// None at the end.
    pub fn read_header(&mut self, cx: &mut Context) -> Result<Option<Header>> {
        if !self.has_input(cx)? {
            return Ok(None);
        }
        let length = self.read_exactly(4, cx)?.try_into().ok().and_then(Header::length).ok_or(Errno::EPROTO)?;
        Header::decode(&self.read_exactly(length, cx)?).map(Some).ok_or(Errno::EPROTO)
    }
}
