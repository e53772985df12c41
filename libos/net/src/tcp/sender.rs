//! The outgoing half of a connection: what to send next, and what was lost.

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use core::ops::Range;

use super::congestion::Congestion;
use super::round_trip::RoundTrip;
use super::segment::Numbering;
use super::{FIRST_BUFFER, LARGEST_BUFFER, ORIGIN};
use crate::pages::{Buffer, Pool};
use crate::ranges::Ranges;
use crate::{Loan, Options, Time};

/// This many later segments must arrive before an earlier one counts as lost.
const REORDERING: usize = 3;

struct Recovery {
    /// It is over when all before this is acknowledged.
    until: usize,
    /// What the peer lacks before this is lost.
    lost_end: usize,
    /// What is lost before this has been sent again.
    resent: usize,
    /// How far we had sent at the last retransmission. If later data arrives first, that was lost too.
    mark: usize,
    /// The next retransmission doesn't wait for the congestion window.
    urgent: bool,
    after_timeout: bool,
    suspect_timeout: Option<Box<SuspectTimeout>>,
}

/// A time-out with no other sign of a loss. Perhaps the path has only become slower (after RFC 5682).
struct SuspectTimeout {
    /// As it was before.
    congestion: Congestion,
    /// The end of the one segment that a time-out sends again.
    first_end: usize,
    /// When an acknowledgement let more than that be sent again.
    answered: Option<Time>,
}

/// The bytes of a write.
pub enum Bytes<'a> {
    /// A function that fills the slices it is given and returns how much. Less than all ends the write.
    Copied(&'a mut dyn FnMut(&mut [u8]) -> usize),
    Lent(Loan),
}

/// When the last part of the data, which fills no segment, may go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tail {
    Now,
    /// Unless another small segment is under way.
    Nagle,
    Corked,
    /// Nor does anything else that is less than a burst.
    Gathering,
}

pub struct Sender {
    pub numbering: Numbering,
    buffer: Buffer,
    /// The parts of the data that aren't in the buffer, each with its position.
    loans: VecDeque<(usize, Loan)>,
    /// The positions of the data.
    data: Range<usize>,
    /// A FIN follows the data.
    pub finished: bool,
    pub acknowledged: usize,
    pub sent: usize,
    /// The most data in one segment.
    pub segment: usize,
    pub scale: u8,
    pub selective: bool,
    pub window_end: usize,
    pub largest_window: usize,
    /// The end of the last small segment.
    small_end: usize,
    /// What the peer has, beyond what is acknowledged.
    received: Ranges,
    duplicates: usize,
    recovery: Option<Recovery>,
    pub congestion: Congestion,
    /// Since it last grew, the congestion window has held data back.
    limited_until: usize,
    pub round_trip: RoundTrip,
    /// The end of the segment that is being timed, and when it left.
    timed: Option<(usize, Time)>,
    pub retransmissions: u32,
    /// The end of the latest urgent data.
    pub urgent_end: usize,
}

impl Sender {
    pub fn new(first: u32, segment: usize) -> Self {
        Self {
            numbering: Numbering { first },
            buffer: Buffer::default(),
            loans: VecDeque::new(),
            data: ORIGIN + 1..ORIGIN + 1,
            finished: false,
            acknowledged: ORIGIN,
            sent: ORIGIN,
            segment,
            scale: 0,
            selective: true,
            window_end: ORIGIN,
            largest_window: 0,
            small_end: 0,
            received: Ranges::default(),
            duplicates: 0,
            recovery: None,
            congestion: Congestion::new(segment),
            limited_until: 0,
            round_trip: RoundTrip::UNKNOWN,
            timed: None,
            retransmissions: 0,
            urgent_end: 0,
        }
    }

    pub fn queued(&self) -> usize {
        self.data.len()
    }

    pub fn data_end(&self) -> usize {
        self.data.end
    }

    pub fn unsent(&self) -> usize {
        self.data.end.saturating_sub(self.sent.max(self.data.start))
    }

    pub fn outstanding(&self) -> usize {
        self.sent - self.acknowledged
    }

    pub fn is_fin_acknowledged(&self) -> bool {
        self.acknowledged > self.data.end
    }

    pub fn capacity(&self, options: &Options) -> usize {
        let useful = 2 * self.congestion.window.min(self.largest_window);
        options.send_buffer.unwrap_or(useful.clamp(FIRST_BUFFER, LARGEST_BUFFER))
    }

    /// How many more bytes the program may write.
    pub fn room(&self, options: &Options, pool: &Pool) -> usize {
        if options.unsent_limit.is_some_and(|limit| self.unsent() >= limit) {
            return 0;
        }
        self.capacity(options).min(pool.allowance()).saturating_sub(self.queued())
    }

    /// As on Linux, once a third of the buffer is free.
    pub fn is_writable(&self, options: &Options, pool: &Pool) -> bool {
        self.room(options, pool) > self.queued() / 2
            && options.unsent_limit.is_none_or(|limit| 2 * self.unsent() < limit)
    }

    /// Takes up to `length` bytes. `None` if no memory is left.
    pub fn append(&mut self, pool: &mut Pool, length: usize, bytes: &mut Bytes) -> Option<usize> {
        match bytes {
            Bytes::Copied(source) => self.fill(pool, length, source),
            Bytes::Lent(rest) => {
                let part = rest.part(0..length.min(rest.len()));
                let (wanted, mut taken) = (part.len(), part.len());
                if part.is_small() {
                    taken = self.buffer.write(pool, self.data.len(), &part);
                } else {
                    pool.charge(part.memory());
                    self.loans.push_back((self.data.end, part));
                }
                (self.data.end, *rest) = (self.data.end + taken, rest.part(taken..rest.len()));
                (taken != 0 || wanted == 0).then_some(taken)
            }
        }
    }

    fn fill(&mut self, pool: &mut Pool, length: usize, source: &mut dyn FnMut(&mut [u8]) -> usize) -> Option<usize> {
        let mut done = 0;
        while done < length {
            let Some(space) = self.buffer.space(pool, self.data.len()) else {
                return (done != 0).then_some(done);
            };
            let asked = space.len().min(length - done);
            let written = source(&mut space[..asked]);
            self.data.end += written;
            done += written;
            if written < asked {
                break;
            }
        }
        if self.data.is_empty() {
            self.buffer.clear(pool);
        }
        Some(done)
    }

    pub fn copy(&self, mut position: usize, mut into: &mut [u8]) {
        while !into.is_empty() {
            let next = self.loans.partition_point(|(start, loan)| start + loan.len() <= position);
            let (start, loan) = self.loans.get(next).map_or((self.data.end, &[][..]), |(start, loan)| (*start, loan));
            let end = if start <= position { start + loan.len() } else { start };
            let (part, rest) = into.split_at_mut(into.len().min(end - position));
            if start <= position {
                part.copy_from_slice(&loan[position - start..][..part.len()]);
            } else {
                self.buffer.read(position - self.data.start, part);
            }
            (position, into) = (position + part.len(), rest);
        }
    }

    pub fn release(&mut self, pool: &mut Pool) {
        self.data.start = self.data.end;
        core::mem::take(&mut self.loans).into_iter().for_each(|(_, loan)| pool.refund(loan.memory()));
        self.buffer.clear(pool);
    }

    /// The bytes that are still in the network.
    fn in_flight(&self) -> usize {
        if self.recovery.is_none() && self.received.is_empty() && self.duplicates == 0 {
            return self.outstanding();
        }
        let arrived = if self.selective { self.received.within(0..usize::MAX) } else { self.duplicates * self.segment };
        let lost = self.lost().map_or(0, |span| span.len() - self.received.within(span));
        self.outstanding().saturating_sub(arrived + lost)
    }

    /// The span whose gaps are to be sent again.
    fn lost(&self) -> Option<Range<usize>> {
        self.recovery.as_ref().map(|recovery| recovery.resent.max(self.acknowledged)..recovery.lost_end)
    }

    /// The positions to send now, at most `burst` bytes and perhaps the FIN. They count as sent.
    pub fn next(&mut self, tail: Tail, burst: usize, now: Time) -> Option<Range<usize>> {
        let flight = self.in_flight();
        let room = self.congestion.window.saturating_sub(flight);
        if let Some(gap) = self.lost().and_then(|span| self.received.first_gap(span)) {
            return self.retransmit(gap, room.min(burst), flight);
        }
        let length = self.new_length(tail, burst, room, flight);
        let fin = self.finished && self.sent + length == self.data.end;
        let span = self.sent..self.sent + length + usize::from(fin);
        if span.is_empty() {
            return None;
        }
        if length < self.segment {
            self.small_end = span.end;
        }
        self.record(span.end, now);
        Some(span)
    }

    /// Notes that all before `end` has been sent, for the first time.
    pub fn record(&mut self, end: usize, now: Time) {
        self.sent = end;
        self.timed.get_or_insert((end, now));
        if 2 * self.outstanding() >= self.congestion.window {
            self.limited_until = end;
        }
    }

    /// An acknowledgement can't tell which copy it answers, so nothing under way is timed any more.
    pub fn record_retransmission(&mut self) {
        self.timed = None;
        self.retransmissions = self.retransmissions.saturating_add(1);
    }

    fn retransmit(&mut self, gap: Range<usize>, room: usize, flight: usize) -> Option<Range<usize>> {
        let recovery = self.recovery.as_mut()?;
        if !core::mem::take(&mut recovery.urgent) && room < self.segment && flight != 0 {
            return None;
        }
        let span = gap.start..gap.end.min(gap.start + (room / self.segment).max(1) * self.segment);
        (recovery.resent, recovery.mark) = (span.end, self.sent);
        self.record_retransmission();
        Some(span)
    }

    fn new_length(&self, tail: Tail, burst: usize, room: usize, flight: usize) -> usize {
        let unsent = self.unsent();
        let length = unsent.min(self.window_end.saturating_sub(self.sent)).min(room).min(burst);
        let whole_segments = length - length % self.segment;
        match tail {
            Tail::Gathering if unsent < burst && !self.finished => 0,
            _ if length == burst => length,
            // Acknowledgements are on their way, and will let a larger burst go for the same cost.
            _ if length < unsent
                && 2 * length < flight
                && flight > 2 * self.segment
                && self.received.is_empty()
                && self.duplicates == 0 =>
            {
                0
            }
            _ if length < unsent && whole_segments == 0 && (flight == 0 || 2 * length >= self.largest_window) => length,
            _ if length < unsent => whole_segments,
            _ if self.finished => length,
            Tail::Corked => whole_segments,
            Tail::Nagle if self.small_end > self.acknowledged => whole_segments,
            _ => length,
        }
    }

    /// Takes an acknowledgement of no more than was sent. `bare` means that it brought no data and no new window.
    pub fn acknowledge(
        &mut self,
        pool: &mut Pool,
        position: usize,
        ranges: &[Option<(u32, u32)>],
        bare: bool,
        now: Time,
    ) {
        let progress = position.saturating_sub(self.acknowledged);
        if progress != 0 {
            self.advance(pool, position, now);
        } else if bare && position == self.acknowledged && self.outstanding() != 0 && !self.selective {
            self.duplicates += 1;
        }
        for &(start, end) in ranges.iter().flatten() {
            let [start, end] = [start, end].map(|number| self.numbering.position(number, self.sent));
            if self.selective && self.acknowledged < start && end <= self.sent {
                self.received.insert(start..end);
            }
        }
        self.detect_losses();
    }

    /// The peer has acknowledged all before `position`.
    pub fn measure(&mut self, position: usize, now: Time) {
        if let Some((_, left)) = self.timed.take_if(|(end, _)| *end <= position) {
            self.round_trip.add(now - left);
        }
    }

    fn advance(&mut self, pool: &mut Pool, position: usize, now: Time) {
        self.measure(position, now);
        self.undo_spurious_timeout(position, now);
        if self.acknowledged < self.limited_until && self.recovery.as_ref().is_none_or(|it| it.after_timeout) {
            self.congestion.grow(position - self.acknowledged, self.segment, now);
        }
        let start = position.clamp(self.data.start, self.data.end);
        if start == self.data.end {
            self.release(pool);
        } else {
            let passed = self.loans.partition_point(|(first, loan)| first + loan.len() <= start);
            self.loans.drain(..passed).for_each(|(_, loan)| pool.refund(loan.memory()));
            self.buffer.advance(pool, start - self.data.start);
        }
        (self.data.start, self.acknowledged, self.duplicates) = (start, position, 0);
        self.received.forget_before(position);
        self.recovery.take_if(|recovery| recovery.until <= position);
        // Without selective acknowledgements, a partial one is all that points to the next loss (RFC 6582).
        if let Some(recovery) = &mut self.recovery
            && !self.selective
            && recovery.lost_end <= position
        {
            (recovery.lost_end, recovery.urgent) = (self.sent.min(position + self.segment), true);
        }
    }

    /// Takes a time-out back if the peer acknowledges what no second copy can have brought it yet.
    fn undo_spurious_timeout(&mut self, position: usize, now: Time) {
        let Some(recovery) = &mut self.recovery else { return };
        let Some(mut suspect_timeout) = recovery.suspect_timeout.take() else { return };
        if position <= suspect_timeout.first_end {
            suspect_timeout.answered.get_or_insert(now);
            recovery.suspect_timeout = Some(suspect_timeout);
        } else if suspect_timeout.answered.is_none_or(|since| now - since < self.round_trip.shortest / 2) {
            (self.congestion, self.recovery) = (suspect_timeout.congestion, None);
        }
    }

    fn detect_losses(&mut self) {
        if self.received.is_empty() && self.duplicates == 0 {
            return;
        }
        let highest = self.received.end().unwrap_or(0);
        match &mut self.recovery {
            Some(recovery) => {
                (recovery.lost_end, recovery.suspect_timeout) = (recovery.lost_end.max(highest), None);
                if highest > recovery.mark {
                    (recovery.resent, recovery.mark) = (self.acknowledged, self.sent);
                }
            }
            None => {
                let overtaken = self.duplicates + self.received.within(0..usize::MAX).div_ceil(self.segment);
                // When the last segment has arrived, no more evidence will come.
                if overtaken >= REORDERING || highest == self.sent {
                    self.recover(highest.max(self.sent.min(self.acknowledged + self.segment)), false);
                }
            }
        }
    }

    fn recover(&mut self, lost_end: usize, after_timeout: bool) {
        if self.recovery.is_none() {
            self.congestion.shrink(self.segment);
        }
        let (until, resent) = (self.sent, self.acknowledged);
        let suspect_timeout = self.recovery.take().and_then(|earlier| earlier.suspect_timeout);
        self.recovery =
            Some(Recovery { until, lost_end, resent, mark: until, urgent: true, after_timeout, suspect_timeout });
    }

    /// Acknowledgements have stopped early. Returns a segment to send again, so that the answer shows what is missing.
    pub fn probe(&mut self) -> Option<Range<usize>> {
        self.round_trip.has_probed = true;
        match (&mut self.recovery, self.received.end()) {
            (Some(recovery), _) => {
                (recovery.resent, recovery.urgent) = (self.acknowledged, true);
                recovery.lost_end = recovery.lost_end.max(self.sent.min(self.acknowledged + self.segment));
            }
            (None, Some(highest)) => self.recover(highest, false),
            (None, None) => {
                self.record_retransmission();
                return Some(self.acknowledged.max(self.sent - self.segment)..self.sent);
            }
        }
        None
    }

    /// All that is outstanding counts as lost. The peer may have dropped even what it said it had.
    pub fn time_out(&mut self) {
        let is_only_sign = self.recovery.is_none() && self.received.is_empty() && self.duplicates == 0;
        let (congestion, first_end) = (self.congestion.clone(), self.acknowledged + self.segment);
        (self.received, self.duplicates) = (Ranges::default(), 0);
        self.recover(self.sent, true);
        if let Some(recovery) = self.recovery.as_mut().filter(|_| is_only_sign) {
            recovery.suspect_timeout = Some(Box::new(SuspectTimeout { congestion, first_end, answered: None }));
        }
        self.congestion.restart(self.segment);
    }

    /// The path takes smaller segments than those under way.
    pub fn shorten_segments(&mut self, segment: usize) {
        if segment < self.segment {
            self.segment = segment;
            self.recovery.iter_mut().for_each(|recovery| recovery.suspect_timeout = None);
            self.recover(self.sent, false);
        }
    }
}
