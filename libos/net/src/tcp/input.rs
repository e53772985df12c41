//! What a connection does with a segment (RFC 9293, with RFC 5961's defences against blind attacks).

use smoltcp::wire::TcpControl;

use super::congestion::Congestion;
use super::connection::{Connection, Context, State};
use super::segment::{self, Segment, number};
use super::{LARGEST_BUFFER, ORIGIN, SMALLEST_SEGMENT, timestamps};
use crate::events::{ALL, IN, OUT, PRI};
use crate::icmp::Problem;
use crate::link::header_length;
use crate::{Error, MILLISECOND, NEVER, Time};

/// Long enough for a reply to carry the acknowledgement, and short enough not to stall a peer that uses Nagle's rule.
const ACKNOWLEDGEMENT_DELAY: Time = 10 * MILLISECOND;
const DEFAULT_SEGMENT: u16 = 536;
/// A router can't make us work harder than this.
const SMALLEST_PATH: usize = 552;

impl Connection {
    /// Takes the peer's SYN, and settles the options.
    pub(super) fn take_syn(&mut self, syn: &Segment, now: Time) {
        self.timestamps = self.timestamps.and_then(|it| it.with(syn, now));
        let sender = &mut self.sender;
        sender.segment = sender.segment.min(syn.max_seg_size.unwrap_or(DEFAULT_SEGMENT).max(SMALLEST_SEGMENT).into());
        sender.segment -= self.timestamps.map_or(0, |_| timestamps::OVERHEAD);
        sender.congestion = Congestion::new(sender.segment);
        sender.selective = syn.sack_permitted;
        sender.largest_window = syn.window_len.into();
        sender.window_end = ORIGIN + 1 + sender.largest_window;
        match syn.window_scale {
            Some(scale) => sender.scale = scale,
            None => self.receiver.scale = 0,
        }
        self.receiver.numbering.first = number(syn.seq_number);
    }

    pub(super) fn input(&mut self, context: &mut Context, segment: &Segment) {
        let acknowledged = segment.ack_number.map(|it| self.sender.numbering.position(number(it), self.sender.sent));
        if self.state == State::SynSent {
            return self.input_syn_sent(context, segment, acknowledged);
        }
        let (next, now) = (self.receiver.next(), context.link.now);
        let is_old = self.timestamps.is_some_and(|it| it.is_old(segment, now));
        let position = self.receiver.numbering.position(number(segment.seq_number), next);
        let in_window = position + segment.segment_len() >= next && position <= self.receiver.window_end.max(next);
        match (segment.control, acknowledged) {
            // A reset that follows a FIN may have the FIN's number.
            (TcpControl::Rst, _)
                if position == next || position == self.receiver.arrived || position == self.receiver.acknowledged =>
            {
                self.fail(context, Some(if self.state == State::CloseWait { Error::BrokenPipe } else { Error::Reset }));
            }
            (TcpControl::Rst, _) if !in_window => {}
            (TcpControl::Syn, None) if self.state == State::SynReceived && position == ORIGIN => self.send_syn(context),
            (TcpControl::Syn, Some(acknowledged))
                if self.state == State::SynReceived && position == ORIGIN && acknowledged == ORIGIN + 1 =>
            {
                self.input_acknowledgement(context, segment, position, acknowledged);
            }
            (TcpControl::Rst | TcpControl::Syn, _) => self.send_acknowledgement(context),
            (_, None) => {}
            _ if is_old && !segment.is_empty() => self.send_acknowledgement(context),
            // After both windows have shrunk, each end's numbers look old to the other. Its news still counts.
            (_, Some(acknowledged))
                if (next - LARGEST_BUFFER..next).contains(&(position + segment.segment_len()))
                    && (self.sender.acknowledged + 1..=self.sender.sent).contains(&acknowledged)
                    && self.is_connected() =>
            {
                self.send_acknowledgement(context);
                self.input_acknowledgement(context, segment, position, acknowledged);
                self.output(context);
            }
            // Forged segments can set two ends answering each other's answers, which on the loopback would never return.
            _ if !in_window && self.looped && segment.is_empty() => {
                if core::mem::replace(&mut self.last_objection, now) != now {
                    self.send_acknowledgement(context);
                }
            }
            _ if !in_window => self.send_acknowledgement(context),
            (_, Some(acknowledged)) if self.state == State::SynReceived && acknowledged != ORIGIN + 1 => {
                segment::refuse(context.link, &self.ends, segment);
            }
            // At the end of the wait our SYN goes again, and the peer's answer to that is taken.
            (_, Some(acknowledged)) if segment.is_empty() && self.is_deferred(context) => {
                self.sender.measure(acknowledged, context.link.now);
                self.timers.send = self.stalled_since.saturating_add(context.options.defer_accept);
            }
            (_, Some(acknowledged))
                if acknowledged > self.sender.sent
                    || acknowledged + self.sender.largest_window < self.sender.acknowledged => {}
            (_, Some(acknowledged)) => {
                if let Some(timestamps) = &mut self.timestamps
                    && position <= self.receiver.acknowledged
                    && !is_old
                {
                    *timestamps = timestamps.with(segment, now).unwrap_or(*timestamps);
                }
                self.input_acknowledgement(context, segment, position, acknowledged);
                if self.is_connected() && self.state != State::TimeWait {
                    self.input_data(context, segment, position);
                }
            }
        }
    }

    /// Whether `TCP_DEFER_ACCEPT` keeps a handshake from ending without data.
    fn is_deferred(&self, context: &Context) -> bool {
        self.state == State::SynReceived
            && !self.connecting
            && context.link.now - self.stalled_since < context.options.defer_accept
    }

    fn input_syn_sent(&mut self, context: &mut Context, segment: &Segment, acknowledged: Option<usize>) {
        match (segment.control, acknowledged) {
            (_, Some(acknowledged)) if acknowledged != ORIGIN + 1 => segment::refuse(context.link, &self.ends, segment),
            (TcpControl::Rst, Some(_)) => self.fail(context, Some(Error::Refused)),
            (TcpControl::Syn, Some(acknowledged)) => {
                self.take_syn(segment, context.link.now);
                self.input_acknowledgement(context, segment, ORIGIN, acknowledged);
                self.send_acknowledgement(context);
            }
            // Both ends have connected at once.
            (TcpControl::Syn, None) => {
                self.take_syn(segment, context.link.now);
                self.state = State::SynReceived;
                self.send_syn(context);
            }
            _ => {}
        }
    }

    fn input_acknowledgement(
        &mut self,
        context: &mut Context,
        segment: &Segment,
        position: usize,
        acknowledged: usize,
    ) {
        let (now, sender) = (context.link.now, &mut self.sender);
        (self.last_heard, self.unanswered) = (now, 0);
        let progress = acknowledged > sender.acknowledged;
        let window =
            usize::from(segment.window_len) << if segment.control == TcpControl::Syn { 0 } else { sender.scale };
        let bare = segment.is_empty() && acknowledged + window == sender.window_end;
        let reopened = sender.window_end <= sender.acknowledged && window != 0;
        if progress || acknowledged == sender.acknowledged && position >= self.window_source {
            self.window_source = position;
            sender.window_end = acknowledged + window;
            sender.largest_window = sender.largest_window.max(window);
        }
        sender.acknowledge(context.pool, acknowledged, &segment.sack_ranges, bare, now);
        if progress {
            sender.round_trip.keep_backoffs(self.backoffs);
        }
        if progress || reopened {
            (self.backoffs, self.probed) = (0, false);
            self.restart_send_timer(now);
        }
        self.tell_of_room(context);

        match (self.state, self.sender.is_fin_acknowledged()) {
            (State::SynSent | State::SynReceived, _) => {
                self.state = State::Established;
                context.events = ALL;
            }
            (State::FinWait1, true) => {
                (self.state, self.timers.silence) = (State::FinWait2, NEVER);
                context.events |= OUT;
            }
            (State::Closing, true) => return self.end(context, State::TimeWait),
            (State::LastAck, true) => return self.end(context, State::Closed),
            _ => {}
        }
        self.watch_silence(context);
    }

    fn input_data(&mut self, context: &mut Context, segment: &Segment, position: usize) {
        if segment.is_empty() {
            return self.output(context);
        }
        let (before, had_gaps, was_finished) =
            (self.receiver.arrived, self.receiver.has_gaps(), self.receiver.is_finished());
        // Nobody will ever read it.
        if self.reading_shut && self.sender.finished && !was_finished && position + segment.payload.len() > before {
            self.send_reset(context);
            return self.fail(context, Some(Error::Reset));
        }
        self.receiver.accept(context.pool, position, segment.payload, segment.control == TcpControl::Fin);
        if self.receiver.arrived > before {
            context.events |= IN | if self.has_urgent_byte() { PRI } else { 0 };
        }

        let ordinary =
            position == before && self.receiver.arrived == before + segment.payload.len() && !had_gaps && !was_finished;
        let finished = self.receiver.is_finished() && !was_finished;
        let lag = self.receiver.arrived.saturating_sub(self.receiver.acknowledged);
        let urgent = !ordinary
            || self.looped
            || self.quick_ack
            || lag > self.sender.segment
            || self.receiver.arrived + self.sender.segment > self.receiver.offered_end;
        self.timers.acknowledge = self.timers.acknowledge.min(context.link.now + ACKNOWLEDGEMENT_DELAY);
        self.output(context);
        // Data carries no selective acknowledgements.
        if (urgent || finished && self.state != State::Established) && self.timers.acknowledge != NEVER
            || self.receiver.has_gaps()
        {
            self.send_acknowledgement(context);
        }
        if finished {
            context.events = ALL;
            match self.state {
                State::Established => self.state = State::CloseWait,
                State::FinWait1 => self.state = State::Closing,
                _ => self.end(context, State::TimeWait),
            }
        }
    }

    /// Takes ICMP's word about a segment of ours, if it names one that is under way.
    pub(super) fn input_icmp_error(&mut self, context: &mut Context, sequence: u32, problem: Problem) {
        let position = self.sender.numbering.position(sequence, self.sender.sent);
        match problem {
            _ if !(self.sender.acknowledged..self.sender.sent).contains(&position) => {}
            Problem::Failed(error) if self.is_in_handshake() => self.fail(context, Some(error)),
            Problem::Failed(error) if context.options.receive_errors.of(self.ends.remote.ip()) => {
                (*context.error, context.events) = (Some(error), ALL);
            }
            Problem::TooBig(mtu) if self.is_connected() => {
                let headers = header_length(self.ends.remote.ip()) + segment::HEADER + self.overhead();
                self.sender.shorten_segments(mtu.max(SMALLEST_PATH) - headers);
                self.output(context);
            }
            _ => {}
        }
    }
}
