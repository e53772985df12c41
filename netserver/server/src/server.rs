//! The worker's loop, and the gateways that it serves.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Instant;

use libos_net::{LONGEST_FRAME, NEVER, Time};

use crate::directory::Directory;
use crate::door::Door;
use crate::gateway::{Gateway, Host};
use crate::inheritance::Inheritance;
use crate::journal::Journal;
use crate::log::say;
use crate::poller::{Happening, Poller, Token};
use crate::proxy::Proxy;
use crate::switch::Switch;
use crate::timers::Timers;

/// It is the same for all of a server's workers.
#[derive(Clone, Copy)]
pub struct Clock(pub Instant);

impl Clock {
    pub fn now(self) -> Time {
        self.0.elapsed().as_nanos().try_into().unwrap_or(NEVER)
    }
}

pub fn run(server: &mut Server, poller: &Poller, clock: Clock) -> io::Result<()> {
    let (mut events, mut limit) = (Vec::new(), 0);
    loop {
        let happenings = poller.wait(&mut events, limit)?;
        let now = clock.now();
        happenings.for_each(|happening| server.notice(happening, now));
        let Some(deadline) = server.work(now) else { return Ok(()) };
        limit = if deadline == NEVER { NEVER } else { deadline.saturating_sub(clock.now()) };
    }
}

pub struct Server {
    pub journal: Journal,
    pub host: Host,
    pub switch: Switch,
    pub worker_pid: u32,
    /// For a guest on a tap. It has the journal's last area.
    pub proxy: Option<Proxy>,
    door: Option<Door>,
    count: usize,
    timers: Timers,
    buffers: [Vec<u8>; 2],
}

impl Server {
    /// `crash` is the signal by which the last worker crashed, if it did.
    pub fn recover(
        (journal, host, directory): (Journal, Host, Directory),
        (door, worker_pid): (Option<OwnedFd>, u32),
        crash: Option<i32>,
        inheritance: &mut Inheritance,
        now: Time,
    ) -> io::Result<Self> {
        let door = door.map(|socket| Door::new(socket, &host.poller)).transpose()?;
        let (switch, buffers) = (Switch::new(directory, journal.areas.len()), [(); 2].map(|()| vec![0; LONGEST_FRAME]));
        let mut server =
            Self { journal, host, switch, worker_pid, proxy: None, door, count: 0, timers: Timers::default(), buffers };
        crash.map(|signal| server.expel(signal, inheritance)).transpose()?;
        for area in journal.used() {
            // It has lost its network, and the others go on.
            _ = server.start(area, inheritance, now);
        }
        server.switch.gateways.iter_mut().flatten().for_each(|gateway| gateway.admit_stray(inheritance, now));
        Ok(server)
    }

    /// Drops the guest that the last worker was busy with. If it did that on purpose, it gets no second try.
    fn expel(&self, signal: i32, inheritance: &mut Inheritance) -> io::Result<()> {
        let area = self.journal.root.serving.get().checked_sub(1).filter(|area| *area < self.journal.areas.len());
        let area = area.ok_or(io::ErrorKind::Other)?;
        self.journal.root.serving.set(0);
        if let Some(log) = self.journal.areas[area].job().ok().and_then(|job| inheritance.claim(job.log?).ok()) {
            say(log, format_args!("the network server has crashed with signal {signal}; the guest goes on without it"));
        }
        self.journal.leave(area);
        Ok(())
    }

    /// Serves an area of the journal, or else leaves it.
    pub fn start(&mut self, area: usize, inheritance: &mut Inheritance, now: Time) -> io::Result<()> {
        self.journal.root.serving.set(area + 1);
        let gateway = Gateway::recover((area, &self.journal.areas[area]), &self.host, &self.switch, inheritance, now);
        self.journal.root.serving.set(0);
        let gateway = gateway.inspect_err(|_| self.journal.leave(area))?;
        if gateway.has_owner() {
            self.switch.directory.enter(area, &gateway.job);
        }
        self.switch.gateways[area] = Some(gateway.into());
        self.count += 1;
        self.switch.wake(area);
        Ok(())
    }

    fn serve_due(&mut self, now: Time) {
        for area in self.switch.take_due() {
            let Some(mut gateway) = self.switch.take(area) else { continue };
            self.journal.root.serving.set(area + 1);
            self.timers.set(area, gateway.work(&mut self.switch, &mut self.buffers, now));
            self.journal.root.serving.set(0);
            if gateway.is_over() {
                drop(gateway);
                self.journal.leave(area);
                self.count -= 1;
            } else {
                self.switch.gateways[area] = Some(gateway);
            }
        }
    }

    pub fn notice(&mut self, happening: Happening, now: Time) {
        match (happening.token, &mut self.door, &mut self.proxy) {
            (Token::Door | Token::Visitor, Some(door), _) => door.notice(happening),
            (_, _, Some(proxy)) if happening.area + 1 == self.journal.areas.len() => proxy.notice(happening, now),
            _ => self.switch.wake(happening.area).into_iter().next().map_or((), |gateway| gateway.notice(happening)),
        }
    }

    /// Does what can be done. Returns when there is more to do though no event comes, or None if all is over.
    pub fn work(&mut self, now: Time) -> Option<Time> {
        while let Some(area) = self.timers.pop(now) {
            self.switch.wake(area);
        }
        self.serve_due(now);
        // After the guests that have ended, whose addresses may be wanted.
        let mut door = self.door.take();
        let for_door = door.as_mut().map_or(NEVER, |door| door.work(self, now));
        self.door = door;
        // Those that were sent frames by a later one. They read nothing now, so no more become due.
        self.serve_due(now);
        let for_proxy = self.proxy.as_mut().and_then(|proxy| proxy.work(now));
        let is_needed = self.count != 0 || for_proxy.is_some() || self.door.as_ref().is_some_and(Door::has_visitors);
        is_needed.then_some(self.timers.next().min(for_door).min(for_proxy.unwrap_or(NEVER)))
    }
}
