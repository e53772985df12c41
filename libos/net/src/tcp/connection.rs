//! One connection's state, and what the program does to it.

use super::receiver::Receiver;
use super::sender::{Bytes, Sender};
use super::timestamps::{self, Timestamps};
use super::urgent::Mark;
use super::{LONGEST_BURST, Push, SMALLEST_SEGMENT, segment};
use crate::events::{ALL, HUP, IN, OUT, PRI, RDHUP};
use crate::link::{Link, header_length};
use crate::pages::Pool;
use crate::stack::{Ends, Secret};
use crate::{Error, MILLISECOND, NEVER, Options, Result, Time};

const LONGEST_CORK: Time = 200 * MILLISECOND;

/// Numbered as in Linux's `tcp_info`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum State {
    Established = 1,
    SynSent = 2,
    SynReceived = 3,
    FinWait1 = 4,
    FinWait2 = 5,
    /// Only until the table has made a note of it.
    TimeWait = 6,
    Closed = 7,
    CloseWait = 8,
    LastAck = 9,
    Closing = 11,
}

/// What a connection uses of the stack and of its socket.
pub struct Context<'a> {
    pub link: &'a mut Link,
    pub pool: &'a mut Pool,
    pub options: &'a Options,
    pub error: &'a mut Option<Error>,
    /// The program has closed the socket.
    pub orphan: bool,
    /// For the socket's waiters.
    pub events: u32,
}

/// Each is a deadline.
pub struct Timers {
    /// For a retransmission, or a probe of a lost tail or a closed window.
    pub send: Time,
    pub acknowledge: Time,
    pub uncork: Time,
    /// For keep-alive, or for giving up on an orphan.
    pub silence: Time,
}

impl Timers {
    const STOPPED: Self = Self { send: NEVER, acknowledge: NEVER, uncork: NEVER, silence: NEVER };
}

pub struct Connection {
    pub ends: Ends,
    pub(super) state: State,
    pub(super) looped: bool,
    /// `connect` has yet to report the outcome.
    pub(super) connecting: bool,
    pub(super) reading_shut: bool,
    /// The program found no room to write, and wants to hear when there is some.
    pub(super) waits_for_room: bool,
    /// No acknowledgement is delayed.
    pub(super) quick_ack: bool,
    /// The peer's urgent byte, until the program has read past it.
    pub(super) mark: Option<Mark>,
    /// How the latest write asked to be sent.
    pub(super) push: Push,
    pub(super) sender: Sender,
    pub(super) receiver: Receiver,
    pub(super) timers: Timers,
    /// `None` unless both ends use them, or we are still asking.
    pub(super) timestamps: Option<Timestamps>,
    /// The peer's position in the segment that last set its window.
    pub(super) window_source: usize,
    /// Time-outs since the last progress.
    pub(super) backoffs: u32,
    /// The send timer's next expiry is a real time-out, not a tail loss probe.
    pub(super) probed: bool,
    /// Time-outs and keep-alive probes since the peer was last heard.
    pub(super) unanswered: u32,
    pub(super) last_heard: Time,
    /// When an empty segment from outside the window was last answered on the loopback.
    pub(super) last_objection: Time,
    /// Since when data has waited without progress.
    pub(super) stalled_since: Time,
    /// From then on, a write sends a [notice](super::notice) of the user's time-out. It is 0 until one has gone.
    pub(super) next_notice: Time,
}

impl Connection {
    /// `first` is the sequence number of our SYN.
    pub(super) fn new(ends: Ends, state: State, first: u32, secret: &Secret, link: &Link, options: &Options) -> Self {
        let remote = ends.remote.ip();
        let fits = LONGEST_BURST.min(link.mtu(remote) - header_length(remote) - segment::HEADER);
        let looped = link.is_local(remote);
        // No old segment can turn up on the loopback.
        let is_exposed = !looped;
        Self {
            ends,
            state,
            looped,
            timestamps: is_exposed.then(|| Timestamps::new(secret.mix((ends, "timestamps")), link.now)),
            connecting: state == State::SynSent,
            reading_shut: false,
            waits_for_room: false,
            quick_ack: false,
            mark: None,
            push: Push::Now,
            sender: Sender::new(
                first,
                options.max_segment.map_or(fits, |most| most.clamp(SMALLEST_SEGMENT.into(), fits)),
            ),
            receiver: Receiver::new(),
            timers: Timers::STOPPED,
            window_source: 0,
            backoffs: 0,
            probed: false,
            unanswered: 0,
            last_heard: link.now,
            last_objection: NEVER,
            stalled_since: link.now,
            next_notice: 0,
        }
    }

    /// What the options of each segment take from its data, once they are settled.
    pub(super) fn overhead(&self) -> usize {
        if self.timestamps.is_some() && self.state != State::SynSent { timestamps::OVERHEAD } else { 0 }
    }

    pub fn is_closed(&self) -> bool {
        self.state == State::Closed
    }

    pub(super) fn is_in_handshake(&self) -> bool {
        matches!(self.state, State::SynSent | State::SynReceived)
    }

    pub fn is_connected(&self) -> bool {
        !self.is_in_handshake() && !self.is_closed()
    }

    pub fn unread(&self) -> usize {
        self.receiver.unread()
    }

    pub(super) fn deadline(&self) -> Time {
        let Timers { send, acknowledge, uncork, silence } = self.timers;
        send.min(acknowledge).min(uncork).min(silence)
    }

    pub(super) fn has_read_end(&self) -> bool {
        self.reading_shut || self.receiver.is_finished() || self.is_closed()
    }

    fn has_write_end(&self) -> bool {
        self.sender.finished || self.is_closed()
    }

    pub fn poll(&mut self, options: &Options, pool: &Pool) -> u32 {
        if self.is_in_handshake() {
            return 0;
        }
        let writable = self.has_write_end() || self.sender.is_writable(options, pool);
        self.waits_for_room |= !writable;
        let unread = self.unread() - usize::from(self.would_skip_mark(options));
        let readable = unread >= options.receive_low_water.min(self.receiver.capacity(options) / 2);
        let reading = match (self.has_read_end(), self.has_write_end()) {
            (true, true) => IN | RDHUP | HUP,
            (true, false) => IN | RDHUP,
            _ if readable => IN,
            _ => 0,
        };
        reading | if writable { OUT } else { 0 } | if self.has_urgent_byte() { PRI } else { 0 }
    }

    pub(super) fn write(
        &mut self,
        context: &mut Context,
        length: usize,
        push: Push,
        mut bytes: Bytes,
    ) -> Result<usize> {
        if let Some(error) = context.error.take() {
            return Err(error);
        }
        if self.has_write_end() {
            return Err(Error::BrokenPipe);
        }
        if self.is_in_handshake() {
            return Err(Error::WouldBlock);
        }
        if context.options.user_timeout.is_some() && context.link.now >= self.next_notice {
            self.announce_limits(context);
        }
        let mut done = 0;
        // A burst goes as soon as it is whole, while its bytes are still in the cache.
        // What is gathered would count as unsent, though nothing holds it up.
        let may_gather = context.options.unsent_limit.is_none();
        (self.push, self.quick_ack) = (if may_gather { Push::Soon } else { Push::Now }, false);
        while done < length {
            let asked = self.sender.room(context.options, context.pool).min(length - done).min(LONGEST_BURST);
            let written = match self.sender.append(context.pool, asked, &mut bytes) {
                None if done == 0 && self.sender.queued() == 0 => return Err(Error::NoBuffers),
                Some(written) if asked != 0 => written,
                _ => {
                    self.waits_for_room = true;
                    break;
                }
            };
            done += written;
            if written < asked || done == length {
                break;
            }
            self.output(context);
        }
        let blocked = self.waits_for_room && done < length;
        self.push = if blocked || push == Push::Soon && (self.looped || !may_gather) { Push::Now } else { push };
        if self.push == Push::WithMore || context.options.cork {
            self.timers.uncork = self.timers.uncork.min(context.link.now + LONGEST_CORK);
        }
        if push == Push::Urgent && done != 0 {
            self.send_urgently(context);
        }
        self.output(context);
        if done == 0 && blocked { Err(Error::WouldBlock) } else { Ok(done) }
    }

    pub(super) fn read(
        &mut self,
        context: &mut Context,
        length: usize,
        peek: bool,
        sink: &mut dyn FnMut(&[u8]) -> usize,
    ) -> Result<usize> {
        let (length, skipped) = if self.mark.is_some() { self.reach_mark(context, length, peek) } else { (length, 0) };
        if self.unread() == skipped {
            return match context.error.take_if(|_| !self.receiver.is_finished()) {
                Some(error) => Err(error),
                None if self.has_read_end() => Ok(0),
                None => Err(Error::WouldBlock),
            };
        }
        let done = self.receiver.show(skipped, length, sink);
        if !peek {
            self.consume(context, done);
            if self.is_connected() && self.receiver.has_news(context.options, context.pool, self.sender.segment) {
                self.send_acknowledgement(context);
            }
        }
        Ok(done)
    }

    pub fn shutdown(&mut self, context: &mut Context, reading: bool, writing: bool) -> Result<()> {
        match self.state {
            State::Closed => return Err(Error::NotConnected),
            State::SynSent | State::SynReceived => self.fail(context, Some(Error::Reset)),
            State::Established if writing => self.finish(context, State::FinWait1),
            State::CloseWait if writing => self.finish(context, State::LastAck),
            _ => {}
        }
        self.reading_shut |= reading;
        Ok(())
    }

    fn finish(&mut self, context: &mut Context, state: State) {
        (self.state, self.sender.finished) = (state, true);
        self.output(context);
    }

    /// Unread data is lost data, and the peer is told so.
    pub fn close(&mut self, context: &mut Context) {
        if self.unread() != 0 || context.options.reset_on_close || self.is_in_handshake() {
            self.abort(context);
        } else {
            _ = self.shutdown(context, true, true);
            self.watch_silence(context);
        }
    }

    pub fn abort(&mut self, context: &mut Context) {
        if self.push == Push::Soon {
            self.flush(context);
        }
        if !matches!(self.state, State::Closed | State::SynSent) {
            self.send_reset(context);
        }
        self.fail(context, None);
    }

    /// Ends the connection at once. What has arrived can still be read.
    pub(super) fn fail(&mut self, context: &mut Context, error: Option<Error>) {
        *context.error = error.or(*context.error);
        self.sender.release(context.pool);
        self.end(context, State::Closed);
    }

    pub(super) fn end(&mut self, context: &mut Context, state: State) {
        (self.state, self.timers) = (state, Timers::STOPPED);
        context.events = ALL;
    }

    pub fn release(&mut self, pool: &mut Pool) {
        self.sender.release(pool);
        self.receiver.release(pool);
    }

    pub fn apply_options(&mut self, context: &mut Context, before: &Options) {
        let now = context.options;
        if before.cork && !now.cork || now.no_delay && !before.no_delay {
            self.uncork(context);
        }
        if now.send_buffer != before.send_buffer
            || now.unsent_limit != before.unsent_limit
            || now.receive_low_water != before.receive_low_water
        {
            context.events |= IN | OUT;
        }
        if now.user_timeout != before.user_timeout || self.next_notice != 0 && now.keep_alive != before.keep_alive {
            self.announce_limits(context);
        }
        self.watch_silence(context);
    }
}
