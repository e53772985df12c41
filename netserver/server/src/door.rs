//! Carries out the requests of the launcher, which alone can reach the [door](net_job::door).

use std::io::{self, ErrorKind};
use std::os::fd::{OwnedFd, RawFd};

use libos_net::{NEVER, Time};
use net_job::door::{self, Attached, Incoming, Refusal, Reply, Request, Status};
use net_job::{Guest, Job, MOST_SIDECARS};
use rustix::io::Errno;
use rustix::net::sockopt::set_socket_send_buffer_size;
use rustix::net::{SocketFlags, accept_with};
use slab::Slab;

use crate::gateway::Gateway;
use crate::inheritance::Inheritance;
use crate::pod::OWNER;
use crate::poller::{Happening, Poller, Token};
use crate::server::Server;
use crate::timers::MILLISECOND;

/// After the host has run out of descriptors.
const PAUSE: Time = 100 * MILLISECOND;

pub struct Door {
    socket: OwnedFd,
    is_knocked_at: bool,
    visitors: Slab<(OwnedFd, Incoming)>,
    due: Vec<usize>,
}

impl Door {
    pub fn new(socket: OwnedFd, poller: &Poller) -> io::Result<Self> {
        poller.watch(&socket, Token::Door, 0)?;
        Ok(Self { socket, is_knocked_at: true, visitors: Slab::new(), due: Vec::new() })
    }

    pub fn has_visitors(&self) -> bool {
        !self.visitors.is_empty()
    }

    pub fn notice(&mut self, Happening { token, place, .. }: Happening) {
        if token == Token::Door { self.is_knocked_at = true } else { self.due.push(place) }
    }

    /// Returns when it is next due.
    pub fn work(&mut self, server: &mut Server, now: Time) -> Time {
        for place in std::mem::take(&mut self.due) {
            let Some((socket, incoming)) = self.visitors.get_mut(place) else { continue };
            match incoming.read::<Request>(&*socket) {
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => continue,
                Err(_) => {}
                Ok((mut request, passed)) => {
                    let reply =
                        if request.adopt(passed) { carry_out(request, server, now) } else { Err(Refusal::Failed) };
                    _ = set_socket_send_buffer_size(&*socket, door::LONGEST_MESSAGE);
                    _ = door::send(&*socket, &reply.unwrap_or_else(Reply::Refused), &[]);
                }
            }
            self.visitors.remove(place);
        }
        while self.is_knocked_at {
            match accept_with(&self.socket, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK) {
                Ok(socket) if server.host.poller.watch(&socket, Token::Visitor, self.visitors.vacant_key()).is_ok() => {
                    self.visitors.insert((socket, Incoming::default()));
                }
                Err(Errno::AGAIN) => self.is_knocked_at = false,
                _ => return now + PAUSE,
            }
        }
        NEVER
    }
}

fn carry_out(mut request: Request, server: &mut Server, now: Time) -> Result<Reply, Refusal> {
    let passed: Vec<RawFd> = request.descriptors().into_iter().map(|number| *number).collect();
    let inheritance = &mut Inheritance::new(&[]);
    let reply = match request {
        Request::Join(job) => join(*job, server, inheritance, now),
        Request::Share(id, guest) => share(&id, guest, server, inheritance),
        Request::Rename { id, name } => rename(&id, name, server),
        Request::Mode(id, wanted) => mode(&id, wanted, server),
        Request::Status => Ok(status(server)),
    };
    // Those that have found no use.
    passed.into_iter().for_each(|number| drop(inheritance.claim(number)));
    reply
}

/// The gateway with such a guest, and the guest's place there.
fn find(server: &Server, fits: impl Fn(&Guest) -> bool) -> Option<(&Gateway, usize)> {
    let place = |gateway: &Gateway| gateway.job.guests.iter().position(|guest| guest.as_ref().is_some_and(&fits));
    server.switch.gateways.iter().flatten().find_map(|gateway| Some((&**gateway, place(gateway)?)))
}

/// None unless the guest is being served, as it is too if the last worker was killed before its reply.
fn joined(token: u64, server: &Server) -> Option<Reply> {
    let (gateway, place) = find(server, |guest| guest.token == token)?;
    Some(Reply::Joined(gateway.job.segment, gateway.job.way.clone(), place.try_into().ok()?))
}

fn join(mut job: Job, server: &mut Server, inheritance: &mut Inheritance, now: Time) -> Result<Reply, Refusal> {
    let token = job.guests.iter().flatten().next().ok_or(Refusal::Failed)?.token;
    if joined(token, server).is_none() {
        job.segment.guest = server.switch.directory.choose(job.segment.guest)?;
        let area = server.journal.vacancy().ok_or(Refusal::Full)?;
        server
            .journal
            .enter(area, &job)
            .and_then(|()| server.start(area, inheritance, now))
            .or(Err(Refusal::Failed))?;
    }
    joined(token, server).ok_or(Refusal::Failed)
}

/// That of the instance with this id, if its pod's owner hasn't ended. It now has work to do.
fn running<'a>(id: &str, server: &'a mut Server) -> Result<&'a mut Gateway, Refusal> {
    let area = find(server, |it| it.id == id).filter(|(it, _)| it.has_owner()).map(|(gateway, _)| gateway.area);
    area.and_then(|area| server.switch.wake(area)).ok_or(Refusal::NotRunning)
}

fn mode(id: &str, wanted: Option<bool>, server: &mut Server) -> Result<Reply, Refusal> {
    let gateway = running(id, server)?;
    wanted.map(|is_direct| gateway.set_direct(is_direct)).transpose()?;
    Ok(Reply::Mode(gateway.is_direct()))
}

fn share(id: &str, guest: Guest, server: &mut Server, inheritance: &mut Inheritance) -> Result<Reply, Refusal> {
    let token = guest.token;
    if joined(token, server).is_none() {
        let gateway = running(id, server)?;
        let place =
            (1..=MOST_SIDECARS).find(|place| gateway.pod.guest(*place).is_none()).ok_or(Refusal::TooManySidecars)?;
        gateway.set_direct(false)?;
        gateway.pod.add(place, &guest, inheritance).or(Err(Refusal::Failed))?;
        gateway.job.guests.resize(gateway.job.guests.len().max(place + 1), None);
        gateway.job.guests[place] = Some(guest);
        gateway.save_job().or(Err(Refusal::Failed))?;
    }
    joined(token, server).ok_or(Refusal::Failed)
}

fn rename(id: &str, name: String, server: &mut Server) -> Result<Reply, Refusal> {
    let area = find(server, |it| it.id == id).filter(|(_, place)| *place == OWNER).map(|(gateway, _)| gateway.area);
    if let Some(gateway) = area.and_then(|area| server.switch.gateways[area].as_mut()) {
        gateway.job.names.instance = name;
        gateway.save_job().or(Err(Refusal::Failed))?;
        server.switch.directory.enter(gateway.area, &gateway.job);
    }
    Ok(status(server))
}

fn status(server: &Server) -> Reply {
    let describe = |gateway: &Gateway| {
        let (Job { guests, names, segment, .. }, connections) = (&gateway.job, gateway.connections());
        Some(Attached {
            id: guests.get(OWNER)?.as_ref()?.id.clone(),
            name: names.instance.clone(),
            segment: *segment,
            connections,
        })
    };
    let guests = server.switch.gateways.iter().flatten().filter_map(|gateway| describe(gateway)).collect();
    Reply::Status(Status {
        worker_pid: server.worker_pid,
        restarts: server.journal.root.workers.get().saturating_sub(1),
        guests,
    })
}
