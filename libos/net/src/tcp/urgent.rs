//! Urgent data as Linux has it (RFC 6093): one byte, the one before the urgent pointer, can be read out of turn.

use smoltcp::wire::TcpControl;

use super::connection::{Connection, Context, State};
use super::segment::{Segment, number};
use crate::events::RDBAND;
use crate::sockets::Role;
use crate::stack::{SocketId, Stack};
use crate::{Error, Options, Result};

#[derive(Clone, Copy)]
pub struct Mark {
    position: usize,
    /// The byte has been read out of turn.
    is_taken: bool,
}

impl Connection {
    /// The last byte that was written becomes the urgent one.
    pub(super) fn send_urgently(&mut self, context: &mut Context) {
        self.sender.urgent_end = self.sender.data_end();
        self.uncork(context);
        // The news passes a closed window.
        if self.sender.sent < self.sender.urgent_end {
            self.send_acknowledgement(context);
        }
    }

    /// A later mark replaces an earlier one, whose byte becomes ordinary data unless the reader stands right at it.
    pub(super) fn input_urgent_pointer(&mut self, context: &mut Context, segment: &Segment, pointer: u16) {
        let Some(acknowledged) = segment.ack_number else { return };
        let (sender, receiver) = (&self.sender, &self.receiver);
        let acknowledged = sender.numbering.position(number(acknowledged), sender.sent);
        let start = receiver.numbering.position(number(segment.seq_number), receiver.arrived);
        let position = start + usize::from(pointer) - 1;
        let is_acceptable = self.state != State::SynSent
            && !matches!(segment.control, TcpControl::Syn | TcpControl::Rst)
            && (sender.acknowledged.saturating_sub(sender.largest_window)..=sender.sent).contains(&acknowledged)
            && start <= receiver.window_end.max(receiver.arrived);
        if is_acceptable && position >= receiver.arrived && self.mark.is_none_or(|old| position > old.position) {
            if self.would_skip_mark(context.options) {
                self.consume(context, 1);
            }
            self.mark = Some(Mark { position, is_taken: false });
            context.events |= RDBAND;
        }
    }

    /// The unread bytes before the urgent one, if that has arrived.
    pub(super) fn distance_to_mark(&self) -> Option<usize> {
        self.mark.filter(|mark| mark.position < self.receiver.arrived).map(|mark| mark.position - self.receiver.read)
    }

    pub(super) fn has_urgent_byte(&self) -> bool {
        self.mark.is_some_and(|mark| !mark.is_taken && mark.position < self.receiver.arrived)
    }

    pub(super) fn would_skip_mark(&self, options: &Options) -> bool {
        self.distance_to_mark() == Some(0) && !options.urgent_inline
    }

    pub fn unread_before_mark(&self, options: &Options) -> usize {
        self.distance_to_mark().filter(|_| !options.urgent_inline).unwrap_or(self.unread())
    }

    /// A read stops before the urgent byte, and the next one skips it. Returns its length, and what a peek skips.
    pub(super) fn reach_mark(&mut self, context: &mut Context, length: usize, peek: bool) -> (usize, usize) {
        match self.distance_to_mark() {
            Some(distance @ 1..) => return (length.min(distance), 0),
            _ if !self.would_skip_mark(context.options) => {}
            _ if peek => return (length, 1),
            _ => self.consume(context, 1),
        }
        (length, 0)
    }

    pub(super) fn consume(&mut self, context: &mut Context, length: usize) {
        self.receiver.consume(context.pool, length);
        self.mark.take_if(|mark| mark.position < self.receiver.read);
    }
}

impl Stack {
    /// `SIOCATMARK`.
    pub fn is_at_mark(&self, id: SocketId) -> bool {
        let Role::Stream(connection) = &self.sockets[id.0].role else { return false };
        connection.mark.is_some_and(|mark| mark.position == connection.receiver.read)
    }

    /// `None` if the stream ended before the byte came.
    pub fn take_urgent_byte(&mut self, id: SocketId, peek: bool) -> Result<Option<u8>> {
        let socket = &mut self.sockets[id.0];
        let Role::Stream(connection) = &mut socket.role else { return Err(Error::Invalid) };
        let mark = connection.mark.filter(|mark| !mark.is_taken && !socket.options.urgent_inline);
        let mark = mark.ok_or(Error::Invalid)?;
        let Some(distance) = connection.distance_to_mark() else {
            return if connection.has_read_end() { Ok(None) } else { Err(Error::WouldBlock) };
        };
        connection.mark = Some(Mark { is_taken: !peek, ..mark });
        Ok(connection.receiver.pieces(distance + 1).last().and_then(<[u8]>::last).copied())
    }
}
