//! The monitor's loop, which serves the commands and the logger, and waits for the guest's end.

use std::fs::File;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{Client, Monitor, Run};
use crate::log::{Gap, MAX_ENTRY, Stream};
use crate::logger::{Event, Logger};
use crate::message::Message;

impl Monitor<'_> {
    /// Returns when the guest has ended, and the log has all of its output.
    pub(super) fn serve_until_end(&mut self, run: &mut Run) {
        self.start_logger(std::mem::take(&mut run.streams.outputs));
        while !self.turn(Some(run), None) {}
        self.logger.iter().for_each(Logger::drain);
        while self.logger.as_ref().is_some_and(|logger| !logger.is_drained) {
            self.turn(None, None);
        }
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

    fn start_logger(&mut self, outputs: Vec<(Stream, File)>) {
        let clients: Vec<_> = self.clients.iter_mut().filter_map(Client::give_to_logger).collect();
        match Logger::start(outputs, &self.log, self.state.lost_output.clone(), &clients) {
            Ok(logger) => self.logger = Some(logger),
            Err(cause) => self.go_without_logger(format!("can't start its logger: {cause}")),
        }
    }

    /// A guest whose output nobody can read is killed.
    fn go_without_logger(&mut self, why: String) {
        self.take_back_clients();
        _ = self.state.guest.as_ref().map(|guest| guest.signal(libc::SIGKILL));
        self.state.error = why;
    }

    fn take_back_clients(&mut self) {
        self.clients.iter_mut().for_each(|client| client.has_logger = false);
    }

    fn serve_logger(&mut self, has_guest: bool) {
        let Some(event) = self.logger.as_mut().and_then(|logger| logger.serve(&mut self.log)) else { return };
        if let Event::Loss(gap) = event {
            self.state.lost_output = gap;
        } else if let (Some(logger), Event::Killed) = (self.logger.take(), event) {
            self.state.lost_output.get_or_insert_with(|| Gap::now("its logger was killed"));
            self.take_back_clients();
            self.start_logger(logger.outputs);
            self.logger.iter().filter(|_| !has_guest).for_each(Logger::drain);
        } else {
            self.go_without_logger("its logger has crashed".into());
        }
        _ = self.instance.write_state(&self.state);
    }

    /// Waits for something to do, and does it. True if the guest has ended.
    fn turn(&mut self, mut run: Option<&mut Run>, limit: Option<Duration>) -> bool {
        self.clients.retain(|client| !client.is_done() || client.is_owner);
        let takes_input = run.as_ref().is_none_or(|run| run.streams.pending.len() < MAX_ENTRY);

        let mut waits: Vec<_> =
            self.clients.iter().map(|client| client.interest(takes_input || !client.is_attached)).collect();
        waits.extend(self.logger.iter().map(|logger| PollFd::new(logger, PollFlags::IN)));
        waits.push(PollFd::new(&self.signals, PollFlags::IN));
        if let Some(Run { handle, streams, events, .. }) = run.as_deref() {
            waits.push(PollFd::new(handle, PollFlags::IN));
            waits.extend(events.iter().map(|events| PollFd::new(events, PollFlags::IN)));
            let input = streams.input.iter().filter(|_| !streams.pending.is_empty());
            waits.extend(input.map(|input| PollFd::new(input, PollFlags::OUT)));
        }
        waits.extend(self.listener.iter().map(|listener| PollFd::new(listener, PollFlags::IN)));
        _ = poll(&mut waits, limit.and_then(|limit| Timespec::try_from(limit).ok()).as_ref());
        let events: Vec<_> = waits.iter().map(PollFd::revents).collect();
        let (of_clients, others) = events.split_at(self.clients.len());
        let (of_logger, others) = others.split_at(self.logger.iter().len());

        for (client, events) in of_clients.iter().enumerate() {
            for request in self.clients[client].serve(*events) {
                match request {
                    Message::AskState => self.tell_state(client),
                    _ => self.obey(request, run.as_deref_mut()),
                }
            }
        }
        if of_logger.iter().any(|events| !events.is_empty()) {
            self.serve_logger(run.is_some());
        }
        if let Some(logger) = self.logger.as_ref().filter(|logger| !logger.is_drained) {
            self.clients.iter_mut().filter_map(Client::give_to_logger).for_each(|client| logger.attach(client));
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
        if run.take_oom_kill() {
            self.state.oom_killed = true;
            _ = self.instance.write_state(&self.state);
            crate::events::note(self.instance, "oom", &[]);
        }
        run.streams.write();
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
            Message::ReaderGone(stream) => self.logger.iter_mut().for_each(|logger| logger.close(stream)),
            Message::Resize(size) => {
                self.size = Some(size);
                streams.resize(size);
            }
            _ => {}
        }
    }
}
