//! All that the server does for one address: that of a guest, and of its sidecars.

mod input;

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::AsFd;

use libos_net::{Message, NEVER, Time};
use net_job::door::Refusal;
use net_job::{Job, Way};
use rustix::event::epoll::EventFlags;
use rustix::net::{RecvFlags, recv};
use rustix::rand::{GetRandomFlags, getrandom};

use crate::budget::{Budget, Ticket};
use crate::claims::{self, Claims};
use crate::datagrams::{self, Datagrams};
use crate::dns::{self, Resolver};
use crate::egress::Egress;
use crate::inheritance::Inheritance;
use crate::journal::{Area, Kind, Pool, Records};
use crate::listeners::{self, Client, Listeners};
use crate::log::Log;
use crate::peer::Peer;
use crate::pod::{OWNER, Pod};
use crate::poller::{Happening, Poller, Token};
use crate::reach::{Locate, Reach};
use crate::switch::Switch;
use crate::tcp::{self, Streams};
use crate::timers::MILLISECOND;
use crate::uplink::Uplink;

/// After so much [effort](Switch::effort) or so many bytes for one guest, the others get a turn.
const BATCH: usize = 512;
const BATCH_BYTES: usize = 256 << 10;
/// More than a guest's socket can hold.
const LAST_BATCHES: usize = 256;

/// What all gateways of a server have.
pub struct Host {
    pub poller: Poller,
    pub locate: Locate,
    pub budget: Budget,
    /// The guest is the first process of our PID namespace, as in a container, so Linux kills us when it ends.
    pub dies_with_guest: bool,
}

pub struct Gateway {
    /// Its place in the journal.
    pub area: usize,
    pub job: Job,
    pub pod: Pod,
    reach: Reach,
    records: Records,
    pool: Pool,
    streams: Streams,
    datagrams: Datagrams,
    resolver: Resolver,
    listeners: Listeners,
    claims: Claims,
    uplink: Option<Uplink>,
    poller: Poller,
    /// What waits for the next [`work`](Self::work).
    happenings: Vec<(Token, usize)>,
    dies_with_guest: bool,
    _tickets: Vec<Ticket>,
}

impl Gateway {
    /// Starts from what the journal has, whether that is only a job or all that a killed worker left.
    pub fn recover(
        (place, area): (usize, &'static Area),
        host: &Host,
        switch: &Switch,
        inheritance: &mut Inheritance,
        now: Time,
    ) -> io::Result<Self> {
        let (job, poller, budget) = (area.job()?, host.poller.for_area(place), host.budget.sibling());
        let mut last_alias = [0; 2];
        getrandom(&mut last_alias, GetRandomFlags::empty())?;
        let (namespace, tap) = match &job.way {
            Way::Gateway => (None, None),
            Way::Namespace { addresses, .. } => (Some(addresses.clone()), None),
            Way::Tap(uplink) => (None, uplink.tap.map(|number| inheritance.claim(number)).transpose()?),
        };
        let is_open = namespace.is_some();
        let mut pod = Pod::new(job.segment, namespace, u16::from_ne_bytes(last_alias), &poller);
        let log = Log::new(job.log.map(|number| inheritance.claim(number)).transpose()?);
        let [tcp, udp] = listeners::claim(&job.listeners, inheritance)?;
        for (place, guest) in job.guests.iter().enumerate() {
            guest.iter().try_for_each(|guest| pod.add(place, guest, inheritance))?;
        }
        let (segment, mut access, network) = (job.segment, job.access.clone(), switch.directory.network.clone());
        let allowed = Some(std::mem::take(&mut access.allowed_out)).filter(|it| !it.is_empty());
        let egress = allowed.map(|allowed| Egress::recover(allowed, area));
        let interrupted = area.conclude_last_transfer();
        let (records, left) = Records::recover(area, budget.clone());
        let mut gateway = Self {
            area: place,
            _tickets: job.clone().descriptors().map(|_| budget.force()).collect(),
            job,
            pod,
            reach: Reach { segment, access, is_open, network, egress, log, locate: host.locate.clone() },
            records,
            pool: Pool::recover(area),
            streams: Streams::new(&poller),
            datagrams: Datagrams::new(udp, &poller, now)?,
            resolver: Resolver::new(&poller, &budget),
            listeners: Listeners::new(tcp, &poller)?,
            claims: Claims::default(),
            uplink: tap.map(|tap| Uplink::new(tap, &poller)),
            poller,
            happenings: Vec::new(),
            dies_with_guest: host.dies_with_guest,
        };
        let Self { pod, reach, records, pool, streams, datagrams, listeners, claims, .. } = &mut gateway;
        for (kind, entry) in left {
            let socket = inheritance.claim(entry.sockets[0].get())?;
            if kind == Kind::Flow {
                datagrams.add(entry, socket, &mut datagrams::Context { pod, reach, records, now });
            } else if kind == Kind::Claim {
                // The guest releases it again if it no longer has it.
                if let (claim, Ok(())) =
                    claims.add(entry, socket, &mut claims::Context { records, listeners, datagrams })
                {
                    pod.tell(&Message::Answer(claim, 0));
                }
            } else {
                let peer = Peer::resume(socket, &entry.record().marks[0], interrupted == Some(entry.place));
                streams.resume(entry, peer, records, &mut tcp::Context { pod, pool, now });
            }
        }
        pool.end_recovery();
        gateway.drop_orphans(now);
        gateway.apply_mode();
        // The last worker may have been killed before it could tell of one.
        gateway.pod.tell(&Message::Departure(Ipv4Addr::UNSPECIFIED.into()));
        Ok(gateway)
    }

    /// The last step of a recovery, once every gateway has claimed its sockets.
    pub fn admit_stray(&mut self, inheritance: &mut Inheritance, now: Time) {
        let Self { pod, reach, records, pool, streams, listeners, .. } = self;
        if let Some(client) = listeners.find_stray(records, inheritance) {
            admit(client, streams, reach, records, &mut tcp::Context { pod, pool, now });
        }
        records.area.accepting.set(0);
    }

    pub fn has_owner(&self) -> bool {
        self.pod.guest(OWNER).is_some()
    }

    pub fn connections(&self) -> usize {
        self.streams.len() + self.datagrams.len()
    }

    /// Its guests have ended, and all that they wrote is delivered.
    pub fn is_over(&self) -> bool {
        self.pod.places().next().is_none() && self.streams.len() == 0
    }

    pub fn save_job(&self) -> io::Result<()> {
        self.records.area.set_job(&self.job)
    }

    /// Whether the guest drives its own tap.
    pub fn is_direct(&self) -> bool {
        matches!(&self.job.way, Way::Tap(uplink) if uplink.is_direct)
    }

    pub fn set_direct(&mut self, is_direct: bool) -> Result<(), Refusal> {
        match &mut self.job.way {
            _ if is_direct && self.uplink.is_none() => return Err(Refusal::NoTap),
            _ if is_direct && self.pod.places().any(|place| place != OWNER) => return Err(Refusal::HasSidecars),
            Way::Tap(uplink) => uplink.is_direct = is_direct,
            Way::Gateway | Way::Namespace { .. } => return Ok(()),
        }
        self.save_job().map(|()| self.apply_mode()).or(Err(Refusal::Failed))
    }

    fn apply_mode(&mut self) {
        let is_direct = self.is_direct();
        self.uplink.iter_mut().for_each(|uplink| uplink.set_direct(is_direct, &self.pod));
    }

    /// Only takes note.
    pub fn notice(&mut self, Happening { token, place, flags, .. }: Happening) {
        match token {
            Token::Frames => self.pod.guests[place].iter_mut().for_each(|it| it.has_frames |= flags != EventFlags::OUT),
            Token::Peer => self.streams.notice(place, flags),
            Token::Listener => self.listeners.notice(place),
            Token::Session => self.resolver.notice_session(place),
            _ => self.happenings.push((token, place)),
        }
    }

    /// False if it has read all.
    fn read_frames(&mut self, guest: usize, switch: &mut Switch, buffers: &mut [Vec<u8>; 2], now: Time) -> bool {
        let (Some(socket), [buffer, spare]) = (self.pod.guest(guest).map(|it| it.frames.clone()), buffers) else {
            return false;
        };
        let mut bytes = 0;
        switch.effort = 0;
        while switch.effort < BATCH && bytes < BATCH_BYTES {
            let Ok((length, _)) = recv(&socket, &mut buffer[..], RecvFlags::empty()) else { return false };
            self.take_datagram(&buffer[..length], input::Arrival { guest, switch, spare, now });
            (switch.effort, bytes) = (switch.effort + 1, bytes + length);
        }
        true
    }

    /// Does what can be done, and returns when there is more to do though no event comes.
    pub fn work(&mut self, switch: &mut Switch, buffers: &mut [Vec<u8>; 2], now: Time) -> Time {
        let dies_with_guest = self.dies_with_guest;
        self.pod.flush(true);
        for place in 0..self.pod.guests.len() {
            if self.pod.guests[place].as_mut().is_some_and(|guest| std::mem::take(&mut guest.has_frames)) {
                self.read_frames(place, switch, buffers, now);
            }
        }
        for (token, place) in std::mem::take(&mut self.happenings) {
            let (Self { pod, reach, records, datagrams, resolver, uplink, .. }, [buffer, _]) =
                (&mut *self, &mut *buffers);
            match token {
                Token::Tap => uplink.iter().for_each(|uplink| uplink.receive(pod, buffer)),
                Token::Flow => datagrams.receive(place, buffer, &mut datagrams::Context { pod, reach, records, now }),
                Token::Published => {
                    datagrams.receive_published(place, buffer, &mut datagrams::Context { pod, reach, records, now })
                }
                Token::Lookup => {
                    resolver.advance(place, &mut dns::Context { pod, reach, directory: &switch.directory, buffer, now })
                }
                _ => self.lose_guest(place, switch, buffers, now),
            }
        }
        let (Self { pod, reach, records, pool, streams, datagrams, resolver, listeners, .. }, [buffer, _]) =
            (&mut *self, buffers);
        let for_names = resolver.work(&mut dns::Context { pod, reach, directory: &switch.directory, buffer, now });
        let cx = &mut tcp::Context { pod, pool, now };
        let for_clients = listeners.accept(records, now, |client, records| admit(client, streams, reach, records, cx));
        let for_streams = streams.work(reach, cx);
        for guest in cx.pod.guests.iter_mut().flatten() {
            if std::mem::take(&mut guest.has_farewell) && (!dies_with_guest || streams.are_handed_on()) {
                guest.router.tell(&Message::Farewell);
            }
        }
        cx.pod.flush(false);
        streams.sweep(records, cx);
        // The room that they wait for may have come with the flush, of which no event tells.
        let may_go_on = streams.is_held_back() && !pod.guests.iter().flatten().any(|it| it.outbox.is_blocked());
        let for_room = if may_go_on { now + MILLISECOND } else { NEVER };
        let deadlines = [
            reach.log.work(now),
            for_names,
            for_clients,
            for_streams,
            for_room,
            datagrams.forget_idle(records, now),
            pool.trim(now),
        ];
        deadlines.into_iter().fold(NEVER, Time::min)
    }

    /// From now on it only delivers what that guest has written.
    fn lose_guest(&mut self, place: usize, switch: &mut Switch, buffers: &mut [Vec<u8>; 2], now: Time) {
        // So that a reset among its last frames counts.
        _ = (0..LAST_BATCHES).all(|_| self.read_frames(place, switch, buffers, now));
        self.streams.work(&mut self.reach, &mut tcp::Context { pod: &mut self.pod, pool: &mut self.pool, now });
        self.job.guests.get_mut(place).into_iter().for_each(|guest| *guest = None);
        if place == OWNER {
            (self.job.listeners, self.job.log) = Default::default();
            if let Way::Tap(uplink) = &mut self.job.way {
                uplink.tap = None;
            }
        }
        self.save_job().expect("it has become shorter");
        self.pod.remove(place);
        if place == OWNER {
            // The ports are free at once, for whoever waits to take them.
            let Self { records, listeners, datagrams, claims, .. } = self;
            claims.release_all(&mut claims::Context { records, listeners, datagrams });
            listeners.close();
            (self.uplink, self.reach.log, self._tickets) = Default::default();
            self.resolver = Resolver::new(&self.poller, &self.records.budget);
            self.datagrams.close(&mut self.records);
            switch.directory.remove(self.area);
        }
        self.drop_orphans(now);
        switch.announce_departure(&self.pod);
    }

    fn drop_orphans(&mut self, now: Time) {
        self.streams.lose_guests(self.has_owner(), &mut tcp::Context { pod: &mut self.pod, pool: &mut self.pool, now });
    }
}

fn admit(client: Client, streams: &mut Streams, reach: &Reach, records: &mut Records, cx: &mut tcp::Context) {
    let canonical = |address: SocketAddr| SocketAddr::new(address.ip().to_canonical(), address.port());
    let own = cx.pod.namespace.as_ref().and_then(|_| listeners::own_address(client.socket.as_fd()));
    let (seen_as, remote) = match own {
        Some(own) => (Some(canonical(client.address)), cx.pod.known_to_guest(canonical(own))),
        None => (reach.visible_address(client.address), (cx.pod.segment.guest, client.guest_port).into()),
    };
    streams.admit(client.socket, seen_as, remote, records, cx);
}
