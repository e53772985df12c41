//! What a connection sends, and its timers.

use core::ops::Range;

use smoltcp::wire::TcpControl;

use super::connection::{Connection, Context, State};
use super::segment::{self, Data, Segment};
use super::sender::Tail;
use super::{LONGEST_BURST, ORIGIN, Push};
use crate::events::OUT;
use crate::{Error, NEVER, Time, field};

/// Linux's `tcp_retries2`, `tcp_orphan_retries` and `tcp_synack_retries`.
const RETRIES: u32 = 15;
const ORPHAN_RETRIES: u32 = 8;
const SYN_ACK_RETRIES: u32 = 5;

impl Connection {
    /// Sends what the windows and the options allow.
    pub(super) fn output(&mut self, context: &mut Context) {
        self.output_with(
            context,
            match self.push {
                Push::Soon => Tail::Gathering,
                Push::Urgent => Tail::Now,
                _ if context.options.cork && self.timers.uncork != NEVER => Tail::Corked,
                Push::WithMore => Tail::Corked,
                Push::Now if context.options.no_delay => Tail::Now,
                Push::Now => Tail::Nagle,
            },
        );
    }

    /// Sends what was gathered.
    pub(super) fn flush(&mut self, context: &mut Context) {
        if self.push == Push::Soon {
            self.push = Push::Now;
            self.output(context);
        }
    }

    pub(super) fn uncork(&mut self, context: &mut Context) {
        (self.push, self.timers.uncork) = (Push::Now, NEVER);
        self.output_with(context, Tail::Now);
    }

    fn output_with(&mut self, context: &mut Context, tail: Tail) {
        if !self.is_connected() || self.state == State::TimeWait {
            return;
        }
        let was_idle = self.sender.outstanding() == 0;
        let segment = self.sender.segment;
        // A device would give each segment of a burst the same urgent pointer.
        let burst =
            if self.looped || context.link.interface.offloads && self.sender.urgent_end <= self.sender.acknowledged {
                LONGEST_BURST - LONGEST_BURST % segment
            } else {
                segment
            };
        while let Some(span) = self.sender.next(tail, burst, context.link.now) {
            self.send_span(context, span);
        }
        if self.timers.send == NEVER || was_idle && self.sender.outstanding() != 0 {
            self.restart_send_timer(context.link.now);
        }
        if context.options.unsent_limit.is_some() {
            self.tell_of_room(context);
        }
    }

    pub(super) fn tell_of_room(&mut self, context: &mut Context) {
        if self.waits_for_room && self.sender.is_writable(context.options, context.pool) {
            self.waits_for_room = false;
            context.events |= OUT;
        }
    }

    /// Whether the send timer's next expiry is a tail loss probe.
    fn may_probe(&self) -> bool {
        self.sender.outstanding() != 0 && !self.probed && self.backoffs == 0 && !self.sender.round_trip.has_probed
    }

    pub(super) fn restart_send_timer(&mut self, now: Time) {
        let sender = &self.sender;
        self.timers.send = match sender.outstanding() {
            0 if sender.unsent() == 0 || sender.window_end > sender.sent => NEVER,
            outstanding if self.may_probe() => now + sender.round_trip.probe_timeout(outstanding <= sender.segment),
            _ => now + sender.round_trip.timeout(self.backoffs),
        };
        if self.backoffs == 0 && !self.probed {
            self.stalled_since = now;
        }
    }

    fn header(&mut self, context: &Context, control: TcpControl, position: usize) -> Segment<'static> {
        let acknowledged = (self.state != State::SynSent).then(|| self.receiver.numbering.wire(self.receiver.next()));
        let mut header = segment::bare(&self.ends, control, self.sender.numbering.wire(position), acknowledged);
        header.window_len =
            self.receiver.advertise(context.options, context.pool, self.sender.segment, control == TcpControl::Syn);
        header.timestamp = self.timestamps.map(|it| it.option(context.link.now));
        self.timers.acknowledge = NEVER;
        header
    }

    fn send_span(&mut self, context: &mut Context, span: Range<usize>) {
        let data_end = self.sender.data_end();
        let control = match span.end {
            end if end > data_end => TcpControl::Fin,
            end if end == data_end => TcpControl::Psh,
            _ => TcpControl::None,
        };
        let header = self.header(context, control, span.start);
        let fill = |into: &mut [u8]| self.sender.copy(span.start, into);
        let urgent = self.sender.urgent_end.saturating_sub(span.start);
        let data = Data { length: span.end.min(data_end) - span.start, segment: self.sender.segment, urgent, fill };
        segment::send(context.link, &self.ends, context.options, &header, data);
    }

    pub(super) fn send_syn(&mut self, context: &mut Context) {
        let mut header = self.header(context, TcpControl::Syn, ORIGIN);
        header.max_seg_size = Some(field(self.sender.segment + self.overhead()));
        header.window_scale = Some(self.receiver.scale).filter(|&scale| scale != 0);
        header.sack_permitted = self.sender.selective;
        segment::send_empty(context.link, &self.ends, context.options, &header);
        if self.sender.sent == ORIGIN {
            self.sender.record(ORIGIN + 1, context.link.now);
        } else {
            self.sender.record_retransmission();
        }
        self.timers.send = context.link.now + self.sender.round_trip.timeout(self.backoffs);
    }

    /// Leaves it as after a [`send_syn`](Self::send_syn) at an unknown time.
    pub(super) fn assume_syn_sent(&mut self, context: &mut Context) {
        self.header(context, TcpControl::Syn, ORIGIN);
        self.sender.sent = ORIGIN + 1;
        self.timers.send = context.link.now + self.sender.round_trip.timeout(0);
    }

    pub(crate) fn send_acknowledgement(&mut self, context: &mut Context) {
        // Beyond the peer's window it would be refused.
        self.send_empty(context, self.sender.sent.min(self.sender.window_end.max(self.sender.acknowledged)));
    }

    /// An old sequence number makes the peer answer.
    fn send_probe(&mut self, context: &mut Context) {
        self.send_empty(context, self.sender.acknowledged - 1);
    }

    fn send_empty(&mut self, context: &mut Context, position: usize) {
        let mut header = self.header(context, TcpControl::None, position);
        if self.sender.selective && self.receiver.has_gaps() {
            header.sack_ranges = self.receiver.selective_acknowledgements();
        }
        // A pointer that is cut short would name the wrong byte.
        let urgent = Some(self.sender.urgent_end.saturating_sub(position)).filter(|&it| it <= u16::MAX.into());
        segment::send(context.link, &self.ends, context.options, &header, segment::nothing(urgent.unwrap_or(0)));
    }

    pub(super) fn send_reset(&mut self, context: &mut Context) {
        let header = self.header(context, TcpControl::Rst, self.sender.sent);
        segment::send_empty(context.link, &self.ends, context.options, &header);
    }

    pub fn run_timers(&mut self, context: &mut Context) {
        let now = context.link.now;
        if self.timers.uncork <= now {
            self.uncork(context);
        }
        if self.timers.send <= now {
            self.on_send_timer(context);
        }
        if self.timers.acknowledge <= now {
            self.send_acknowledgement(context);
        }
        if self.timers.silence <= now {
            self.on_silence(context);
        }
    }

    fn has_timed_out(&self, context: &Context) -> bool {
        match (self.state, context.options.user_timeout) {
            (State::SynReceived, _) => self.backoffs >= SYN_ACK_RETRIES,
            (_, Some(limit)) => context.link.now - self.stalled_since >= limit,
            (State::SynSent, None) => self.backoffs >= context.options.syn_retries,
            // A peer that answers with a closed window can keep a connection, but not an orphan.
            _ => self.unanswered >= RETRIES || context.orphan && self.backoffs >= ORPHAN_RETRIES,
        }
    }

    fn on_send_timer(&mut self, context: &mut Context) {
        if self.has_timed_out(context) {
            return self.fail(context, Some(Error::TimedOut));
        }
        if self.is_in_handshake() {
            self.backoffs += 1;
            self.send_syn(context);
            return self.clamp_to_user_timeout(context);
        }
        if self.may_probe() {
            self.probed = true;
            if let Some(span) = self.sender.probe() {
                self.send_span(context, span);
            }
        } else {
            self.backoffs += 1;
            self.unanswered += 1;
            if self.sender.outstanding() == 0 {
                self.send_probe(context);
            } else {
                self.sender.time_out();
            }
        }
        self.output(context);
        self.restart_send_timer(context.link.now);
        self.clamp_to_user_timeout(context);
    }

    /// As on Linux, a long backoff doesn't put off the end.
    fn clamp_to_user_timeout(&mut self, context: &Context) {
        if let Some(limit) = context.options.user_timeout
            && self.state != State::SynReceived
            && self.timers.send != NEVER
        {
            self.timers.send = self.timers.send.min(self.stalled_since.saturating_add(limit));
        }
    }

    pub(super) fn watch_silence(&mut self, context: &Context) {
        self.timers.silence = match self.state {
            State::FinWait2 if context.orphan => {
                self.timers.silence.min(context.link.now + context.options.fin_timeout)
            }
            _ if self.is_connected() && context.options.keep_alive => {
                self.last_heard.saturating_add(context.options.keep_idle)
            }
            _ => NEVER,
        };
    }

    fn on_silence(&mut self, context: &mut Context) {
        let now = context.link.now;
        if self.state == State::FinWait2 && context.orphan {
            return self.fail(context, None);
        }
        self.timers.silence = now.saturating_add(context.options.keep_interval);
        // Data under way has its own time-out.
        if self.timers.send != NEVER {
            return;
        }
        let expired = match context.options.user_timeout {
            Some(limit) => self.unanswered != 0 && now - self.last_heard >= limit,
            None => self.unanswered >= context.options.keep_count,
        };
        if expired {
            self.send_reset(context);
            return self.fail(context, Some(Error::TimedOut));
        }
        self.unanswered += 1;
        self.send_probe(context);
        // Not before, since most connections that ask for keep-alive end long before their first probe.
        if self.may_be_proxied(context.link) {
            self.announce_limits(context);
        }
    }
}
