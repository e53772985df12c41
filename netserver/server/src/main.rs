//! `solo5-netserver`: owns the host's sockets for one guest, and ends with it. See `docs/design-network.md`.

mod datagrams;
mod dhcp;
mod gateway;
mod guest;
#[cfg(test)]
mod hostile;
mod listeners;
mod outbox;
mod peer;
mod poller;
mod proxy;
mod published;
mod reach;
mod service;
mod stream;
mod streams;

use std::io;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};

use nabla_host::helpers::{NETWORK_SUPERVISOR, NETWORK_WORKER};
use nabla_host::process::{ConfineError, Pid, Role, Watch, exit};
use nabla_host::{descriptors, privileges};
use net_job::{Job, Link, Listener, Protocol, READY};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::process::{PidfdFlags, getppid, pidfd_open};
use rustix::stdio;

use crate::gateway::Gateway;
use crate::listeners::Listeners;
use crate::poller::{Poller, Token};
use crate::proxy::Proxy;
use crate::reach::Rules;
use crate::service::{Server, Service};

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("solo5-netserver is not a command; `solo5-nabla run` starts it")]
    Usage,
    #[error("the network server has failed: {0}")]
    Host(#[from] io::Error),
    #[error("the network server can't confine itself: {0}")]
    Confinement(#[from] ConfineError),
    #[error("the network server has crashed with signal {0}; the guest goes on without it")]
    Crashed(i32),
}

/// The pipe on which the launcher waits to hear of the start. Only the first worker gets it.
struct Launcher(Option<OwnedFd>);

impl Watch for Launcher {
    /// When the guest ends, its ports must be free at once, though the worker may stay to deliver what it wrote.
    fn watch(&mut self, worker: Pid) -> io::Result<bool> {
        self.0 = None;
        let (guest, worker) = (stdio::stdin(), pidfd_open(worker, PidfdFlags::empty())?);
        let mut watched = [PollFd::new(&guest, PollFlags::IN), PollFd::new(&worker, PollFlags::IN)];
        retry_on_intr(|| poll(&mut watched, None))?;
        Ok(watched[0].revents().is_empty())
    }
}

fn main() {
    let is_awaited = rustix::fs::fstat(stdio::stdout()).is_ok_and(|it| it.st_mode & libc::S_IFMT == libc::S_IFIFO);
    let mut launcher = Launcher(is_awaited.then(|| inherit(libc::STDOUT_FILENO)));
    let started = start(&mut launcher);
    if let Some(pipe) = launcher.0 {
        _ = rustix::io::write(pipe, started.as_ref().map_or_else(ToString::to_string, |_| READY.into()).as_bytes());
        if started.is_err() {
            exit(1);
        }
    }
    let mut stderr = Some(inherit(libc::STDERR_FILENO));
    // The guest's caller may be waiting for the end of stderr.
    let outcome = started.and_then(|server| Ok(server.run(|| stderr = None)?));
    if let (Err(cause), Some(stderr)) = (&outcome, stderr) {
        _ = rustix::io::write(stderr, format!("solo5-nabla: {cause}\n").as_bytes());
    }
    exit(outcome.is_err().into())
}

fn inherit(number: RawFd) -> OwnedFd {
    // SAFETY: the launcher passed it open, and names each once.
    unsafe { OwnedFd::from_raw_fd(number) }
}

/// Returns a server in each new worker.
fn start(launcher: &mut Launcher) -> Result<Server, Error> {
    let mut words = std::env::args().skip(1);
    let Job { segment, link } = words.next().and_then(|word| serde_json::from_str(&word).ok()).ok_or(Error::Usage)?;
    let (mut tcp, mut udp) = (Vec::new(), Vec::new());
    for word in words {
        let Listener(protocol, number, guest_port) = serde_json::from_str(&word).map_err(|_| Error::Usage)?;
        if protocol == Protocol::Tcp { &mut tcp } else { &mut udp }.push((inherit(number), guest_port));
    }
    descriptors::raise_limit();
    privileges::give_up().map_err(ConfineError::from)?;
    let dies_with_guest = getppid() == Some(Pid::INIT);
    match NETWORK_SUPERVISOR.run(launcher)? {
        Role::Worker => {}
        Role::Supervisor { fatal_signal: Some(signal) } => return Err(Error::Crashed(signal)),
        Role::Supervisor { fatal_signal: None } => exit(0),
    }

    let poller = Poller::new()?;
    poller.watch(stdio::stdin(), Token::Exit).map_err(io::Error::from)?;
    let service: Box<dyn Service> = match link {
        Link::Frames([frames, _], access) => {
            let reach = Rules { segment, access }.on_this_host()?;
            Box::new(Gateway::new(segment, inherit(frames), udp, reach, dies_with_guest, &poller)?)
        }
        Link::Tap { held, notices } => {
            // The kernel takes UDP's clients to the tap. The sockets only keep others from the ports.
            let held = udp.into_iter().map(|(socket, _)| socket).chain(held.into_iter().map(inherit));
            Box::new(Proxy::new(segment.guest, held.collect(), notices.map(inherit), &poller)?)
        }
    };
    let server = Server::new(Listeners::new(tcp, &poller)?, service, poller);
    NETWORK_WORKER.confine()?;
    Ok(server)
}
