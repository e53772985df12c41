//! Takes calls from the ring, and sleeps while there are none. The guest may rewrite any byte of it at any moment.

use std::convert::Infallible;
use std::os::fd::AsFd;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::{slice, thread};

use blk_client::memory::GuestMemory;
use blk_client::ring::{Ends, Mapping};
use blk_ring::pace::{self, Pacer};
use blk_ring::server::{Bounds, Outcome, Request, Server, Ticket};
use file_protocol::{Field, LONGEST_REQUEST, REPLY_SIZE, Reply};
use nabla_host::helpers::FILE_WORKER;
use nabla_host::signals::SignalFd;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{SendFlags, send};

use crate::content::Flush;
use crate::service::{Answer, Service, refusal};
use crate::{Failure, end};

/// A busy server looks at its descriptors this often, in cycles.
const LOOK_EVERY: u64 = 2_000_000;
/// As many as a guest can have under way.
const MOST_FLUSHES: usize = 64;

/// One of the two requests that make a call. Its bytes lie inside the ring.
struct Half {
    ticket: Ticket,
    data: *mut u8,
    length: usize,
}

// SAFETY: the ring is mapped for good, and is shared with another process anyway.
unsafe impl Send for Half {}

/// A thread's view of the ring.
struct View {
    server: Server,
    ends: &'static Ends,
    scratch: Vec<u8>,
}

impl View {
    fn new(memory: &'static Mapping, ends: &'static Ends) -> Self {
        let bounds = Bounds { capacity: blk_client::SERVICE_CAPACITY, sector_size: 1, read_only: false };
        // SAFETY: it is a whole ring, mapped for good.
        Self { server: unsafe { Server::resume(memory.start(), bounds) }, ends, scratch: Vec::new() }
    }

    fn reply(&mut self, asked: Ticket, to: &Half, reply: Reply) {
        self.scratch.clear();
        reply.put(&mut self.scratch);
        self.scratch.resize(REPLY_SIZE, 0);
        // SAFETY: only a read of at least that size becomes a call's second half.
        unsafe { to.data.copy_from_nonoverlapping(self.scratch.as_ptr(), REPLY_SIZE) };
        // The guest needs both, so only the second wakes it.
        self.server.complete(asked, Outcome::Done);
        self.complete(to.ticket, Outcome::Done);
    }

    fn complete(&self, ticket: Ticket, outcome: Outcome) {
        self.server.complete(ticket, outcome);
        if self.server.control().client.needs_waking() {
            self.wake();
        }
    }

    fn wake(&self) {
        // If the socket is full, it is ringing already.
        _ = send(&self.ends.wake, &[1], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    }
}

pub struct Ring {
    view: View,
    flushes: SyncSender<(Flush, Ticket, Half)>,
    /// A call's first half, and how much of it precedes the payload.
    asked: Option<(Half, usize)>,
    /// Completes when there are events.
    event_request: Option<Ticket>,
    request: Vec<u8>,
    guest_memory: Option<GuestMemory>,
    /// It is ready when the guest has been stopped for good, and this process is about to be killed with it.
    last_call: SignalFd,
}

impl Ring {
    /// Starts the thread that flushes, and puts both threads under the filter.
    pub fn seal(
        memory: &'static Mapping,
        ends: &'static Ends,
        guest_memory: Option<GuestMemory>,
        last_call: SignalFd,
    ) -> Result<Self, Failure> {
        let filter = &*Box::leak(Box::new(FILE_WORKER.filter()?));
        let (flushes, to_flush) = sync_channel(MOST_FLUSHES);
        // SAFETY: always sound. A second heap would read /sys, and map 128 MiB.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
        thread::Builder::new().stack_size(128 << 10).spawn(move || match filter.install() {
            Ok(()) => flush(View::new(memory, ends), &to_flush),
            Err(_) => end(1),
        })?;
        filter.install()?;
        Ok(Self {
            view: View::new(memory, ends),
            flushes,
            asked: None,
            event_request: None,
            request: Vec::new(),
            guest_memory,
            last_call,
        })
    }

    pub fn serve(mut self, mut service: Service) -> Result<Infallible, Failure> {
        let (mut pacer, mut last_look) = (Pacer::default(), 0);
        // An earlier server may have been killed between an answer and its wake-up.
        self.view.wake();
        loop {
            if let Some((ticket, request)) = self.view.server.take() {
                self.take(ticket, request.ok(), &mut service);
            } else {
                let start = pace::now();
                if !self.spin(&mut pacer, start) {
                    self.sleep(&mut service)?;
                    last_look = pace::now();
                    pacer.slept(last_look.wrapping_sub(start));
                }
            }
            if pace::now().wrapping_sub(last_look) > LOOK_EVERY {
                self.look(&mut service, Some(&Timespec::default()))?;
                last_look = pace::now();
            }
            if let Some(event_request) = self.event_request.take_if(|_| service.watches.has_events()) {
                self.view.complete(event_request, Outcome::Done);
            }
        }
    }

    fn take(&mut self, ticket: Ticket, request: Option<Request>, service: &mut Service) {
        match (self.asked.take(), request) {
            (None, Some(Request::Write { offset, length, data })) if offset <= length.min(LONGEST_REQUEST) as u64 => {
                self.asked = Some((Half { ticket, data, length }, usize::try_from(offset).unwrap_or_default()));
            }
            (Some((asked, head)), Some(Request::Read { length: length @ REPLY_SIZE.., data, .. })) => {
                self.call(&asked, head, Half { ticket, data, length }, service);
            }
            // An earlier server wrote the reply, and was killed between the two halves.
            (None, Some(Request::Read { .. })) if ticket.replayed => self.view.complete(ticket, Outcome::Done),
            (None, Some(Request::Discard { .. })) if self.event_request.is_none() => self.event_request = Some(ticket),
            (asked, _) => {
                asked.inspect(|(asked, _)| self.view.complete(asked.ticket, Outcome::Invalid));
                self.view.complete(ticket, Outcome::Invalid);
            }
        }
    }

    fn call(&mut self, asked: &Half, head: usize, reply: Half, service: &mut Service) {
        let overlaps = asked.data.addr() < reply.data.addr() + reply.length
            && reply.data.addr() < asked.data.addr() + asked.length;
        let answer = if overlaps {
            Answer::Now(refusal(Errno::INVAL))
        } else {
            self.request.resize(head, 0);
            // SAFETY: both halves lie in the ring, and apart. The guest may change them meanwhile, so the request is
            // copied before it is looked at, and nothing depends on the bytes of a payload.
            let (payload, room) = unsafe {
                asked.data.copy_to_nonoverlapping(self.request.as_mut_ptr(), head);
                (
                    slice::from_raw_parts(asked.data.add(head), asked.length - head),
                    slice::from_raw_parts_mut(reply.data.add(REPLY_SIZE), reply.length - REPLY_SIZE),
                )
            };
            service.answer(asked.ticket.sequence, &self.request, payload, room)
        };
        match answer {
            Answer::Now(answer) => self.view.reply(asked.ticket, &reply, answer),
            Answer::After(flush) => self.flushes.send((flush, asked.ticket, reply)).expect("the thread never ends"),
        }
    }

    /// True if a request has come.
    fn spin(&self, pacer: &mut Pacer, start: u64) -> bool {
        let (control, mut now) = (self.view.server.control(), start);
        let budget = if control.server.shares_processor_with(&control.client) { 0 } else { pacer.budget(start) };
        while !self.view.server.has_request() {
            if now.wrapping_sub(start) >= budget {
                return false;
            }
            std::hint::spin_loop();
            let before = std::mem::replace(&mut now, pace::now());
            pacer.turned(before, now);
        }
        true
    }

    fn sleep(&self, service: &mut Service) -> Result<(), Errno> {
        let presence = &self.view.server.control().server;
        presence.announce_sleep();
        if !self.view.server.has_request() {
            self.look(service, None)?;
        }
        presence.announce_waking();
        Ok(())
    }

    /// Acts on the descriptors that are ready, or become so within `timeout`.
    fn look(&self, service: &mut Service, timeout: Option<&Timespec>) -> Result<(), Errno> {
        let ends = self.view.ends;
        let inotify = service.watches.inotify.as_ref().unwrap_or(&ends.kick).as_fd();
        let [last_call, kick, inotify] =
            [self.last_call.as_fd(), ends.kick.as_fd(), inotify].map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN));
        let mut watched = [ends.watch_guest(), last_call, kick, inotify];
        match poll(&mut watched, timeout) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error),
        }
        let [is_gone, is_over, is_kicked, has_events] = watched.map(|it| !it.revents().is_empty());
        if is_gone || is_over {
            if let Some(Err(cause)) = self.guest_memory.as_ref().map(|memory| service.save_mapped(memory)) {
                eprintln!("solo5-nabla: the guest's last stores to mapped files of the host are lost: {cause}");
            }
            end(0);
        }
        if is_kicked {
            // It never blocks: the guest's filter has no call that could change that.
            _ = rustix::io::read(&ends.kick, &mut [0; 8]);
        }
        if has_events {
            service.gather_events();
        }
        Ok(())
    }
}

fn flush(mut view: View, flushes: &Receiver<(Flush, Ticket, Half)>) {
    for (flush, asked, reply) in flushes {
        view.reply(asked, &reply, flush.carry_out().map_or_else(refusal, |()| Reply::default()));
    }
}
