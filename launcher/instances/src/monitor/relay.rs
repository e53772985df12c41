//! The monitor's loop, which moves bytes between the guest, the log and the commands.

use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{Client, Monitor, Run};
use crate::log::{Gap, MAX_ENTRY, Stream};
use crate::message::Message;
use crate::time::Moment;

/// More reads than it takes to empty a pipe or a terminal. A helper that outlives the guest could write for ever.
const LAST_READS: usize = 256;

impl Monitor<'_> {
    pub(super) fn relay_until_end(&mut self, run: &mut Run) {
        while !self.turn(Some(run), None) {}
        _ = (0..LAST_READS).all(|_| self.pass_on_output(run));
    }

    /// `stop` cuts it short by connecting.
    pub(super) fn pause(&mut self, length: Duration) {
        let end = Instant::now() + length;
        while let Some(left) = end.checked_duration_since(Instant::now()).filter(|_| !self.is_over()) {
            self.turn(None, Some(left));
        }
    }

    /// Returns when each command has all that is meant for it.
    pub(super) fn part(&mut self, last_message: &Message) {
        self.accept();
        self.listener = None;
        self.tell_all(last_message);
        self.is_quitting = false;
        while !self.clients.iter().all(Client::is_done) && !self.is_quitting {
            self.turn(None, None);
        }
    }

    fn accept(&mut self) {
        while let Some(Ok((socket, _))) = self.listener.as_ref().map(|listener| listener.accept()) {
            self.clients.push(Client::new(socket));
        }
    }

    /// False if there was none.
    fn pass_on_output(&mut self, run: &mut Run) -> bool {
        let pieces = run.streams.read();
        let had_some = !pieces.is_empty();
        for (stream, bytes) in pieces {
            self.keep(stream, &bytes);
            let message = Message::Output(stream, bytes);
            self.clients.iter_mut().filter(|client| client.is_attached).for_each(|client| client.tell(&message));
        }
        had_some
    }

    /// A full disk costs the log its entries, and the guest nothing.
    fn keep(&mut self, stream: Stream, bytes: &[u8]) {
        if self.mark_lost_output()
            && let Err(cause) = self.log.append(stream, bytes)
        {
            self.state.lost_output = Some(Gap { since: Moment::now(), cause: cause.to_string() });
            _ = self.instance.write_state(&self.state);
        }
    }

    /// False while the log has no room to say that it has lost some.
    fn mark_lost_output(&mut self) -> bool {
        if self.state.lost_output.take_if(|gap| self.log.mark(gap).is_ok()).is_some() {
            _ = self.instance.write_state(&self.state);
        }
        self.state.lost_output.is_none()
    }

    /// Waits for something to do, and does it. True if the guest has ended.
    fn turn(&mut self, mut run: Option<&mut Run>, limit: Option<Duration>) -> bool {
        self.clients.retain(|client| !client.is_done() || client.is_owner);
        let takes_input = run.as_ref().is_none_or(|run| run.streams.pending.len() < MAX_ENTRY);
        let takes_output = !self.clients.iter().any(Client::is_behind);

        let mut waits: Vec<_> =
            self.clients.iter().map(|client| client.interest(takes_input || !client.is_attached)).collect();
        waits.push(PollFd::new(&self.signals, PollFlags::IN));
        if let Some(Run { handle, streams, .. }) = run.as_deref() {
            waits.push(PollFd::new(handle, PollFlags::IN));
            let outputs = streams.outputs.iter().filter(|_| takes_output);
            waits.extend(outputs.map(|(_, output)| PollFd::new(output, PollFlags::IN)));
            let input = streams.input.iter().filter(|_| !streams.pending.is_empty());
            waits.extend(input.map(|input| PollFd::new(input, PollFlags::OUT)));
        }
        waits.extend(self.listener.iter().map(|listener| PollFd::new(listener, PollFlags::IN)));
        _ = poll(&mut waits, limit.and_then(|limit| Timespec::try_from(limit).ok()).as_ref());
        let events: Vec<_> = waits.iter().map(PollFd::revents).collect();
        let (of_clients, others) = events.split_at(self.clients.len());

        for (client, events) in of_clients.iter().enumerate() {
            for request in self.clients[client].serve(*events) {
                match request {
                    Message::AskState => self.tell_state(client),
                    _ => self.obey(request, run.as_deref_mut()),
                }
            }
        }
        let is_signalled = !others[0].is_empty() && self.signals.next().is_ok();
        let has_lost_owner = self.clients.iter().any(|client| client.is_owner && client.is_done());
        self.clients.retain(|client| !client.is_done());
        self.is_quitting |= is_signalled || has_lost_owner;
        if self.listener.is_some() && events.last().is_some_and(|events| !events.is_empty()) {
            self.accept();
        }

        let Some(run) = run else { return false };
        if is_signalled || has_lost_owner {
            _ = run.process.signal(if has_lost_owner { libc::SIGKILL } else { self.instance.record.stop_signal });
        }
        run.streams.write();
        if takes_output {
            self.pass_on_output(run);
        }
        !others[1].is_empty()
    }

    /// A command asks when the file is of no use to it, so that is written again.
    fn tell_state(&mut self, client: usize) {
        _ = self.instance.write_state(&self.state);
        self.clients[client].tell(&Message::State(self.state.clone().into()));
    }

    fn obey(&mut self, request: Message, run: Option<&mut Run>) {
        let Some(Run { streams, handle, .. }) = run else { return };
        let record = &self.instance.record;
        match request {
            Message::Input(bytes) if record.interactive => streams.pending.extend(bytes),
            Message::EndOfInput => streams.is_ending |= record.input_once && !record.terminal,
            Message::ReaderGone(_) if record.terminal => _ = nabla_streams::terminal::report_reader_gone(handle),
            Message::ReaderGone(stream) => streams.outputs.retain(|(other, _)| *other != stream),
            Message::Resize(size) => {
                self.size = Some(size);
                streams.resize(size);
            }
            _ => {}
        }
    }
}
