//! The monitor's loop, which moves bytes between the guest, the log and the commands.

use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{Client, Monitor, Run};
use crate::log::MAX_ENTRY;
use crate::message::Message;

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
    pub(super) fn part(&mut self, last_word: &Message) {
        self.accept();
        self.listener = None;
        self.tell_all(last_word);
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
            // A full disk costs the log its entries, and the guest nothing.
            _ = self.log.append(stream, &bytes);
            let message = Message::Output(stream, bytes);
            self.clients.iter_mut().filter(|client| client.is_attached).for_each(|client| client.tell(&message));
        }
        had_some
    }

    /// Waits for something to do, and does it. True if the guest has ended.
    fn turn(&mut self, mut run: Option<&mut Run>, limit: Option<Duration>) -> bool {
        self.clients.retain(|client| !client.is_done() || client.is_owner);
        let takes_input = run.as_ref().is_none_or(|run| run.streams.pending.len() < MAX_ENTRY);
        let takes_output = !self.clients.iter().any(Client::is_behind);

        let mut waits: Vec<_> = self.clients.iter().map(|client| client.interest(takes_input)).collect();
        waits.push(PollFd::new(&self.signals.0, PollFlags::IN));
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

        let requests = self.clients.iter_mut().zip(of_clients).flat_map(|(client, events)| client.serve(*events));
        for request in requests.collect::<Vec<_>>() {
            self.obey(request, run.as_deref_mut());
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

    fn obey(&mut self, request: Message, run: Option<&mut Run>) {
        let Some(Run { streams, .. }) = run else { return };
        let record = &self.instance.record;
        match request {
            Message::Input(bytes) if record.interactive => streams.pending.extend(bytes),
            Message::EndOfInput => streams.is_ending |= record.input_once && !record.terminal,
            Message::Resize(size) => {
                self.size = Some(size);
                streams.resize(size);
            }
            _ => {}
        }
    }
}
