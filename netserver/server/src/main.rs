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

use nabla_host::helpers::NETWORK_WORKER;
use nabla_host::process::{ConfineError, exit};
use net_job::{Job, Link, Listener, Protocol, READY};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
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
}

fn main() {
    let is_awaited = rustix::fs::fstat(stdio::stdout()).is_ok_and(|it| it.st_mode & libc::S_IFMT == libc::S_IFIFO);
    let started = start();
    let report = started.as_ref().map_or_else(ToString::to_string, |_| READY.into());
    if is_awaited {
        _ = rustix::io::write(stdio::stdout(), report.as_bytes());
    }
    drop(inherit(libc::STDOUT_FILENO));
    let mut stderr = Some(inherit(libc::STDERR_FILENO));
    let outcome = match started {
        // The guest's caller may be waiting for the end of stderr.
        Ok(server) => server.run(|| stderr = None).map_err(Error::from),
        Err(_) if is_awaited => exit(1),
        Err(cause) => Err(cause),
    };
    if let (Err(cause), Some(stderr)) = (&outcome, stderr) {
        _ = rustix::io::write(stderr, format!("solo5-nabla: {cause}\n").as_bytes());
    }
    exit(outcome.is_err().into())
}

fn inherit(number: RawFd) -> OwnedFd {
    // SAFETY: the launcher passed it open, and names each once.
    unsafe { OwnedFd::from_raw_fd(number) }
}

fn start() -> Result<Server, Error> {
    let mut words = std::env::args().skip(1);
    let Job { segment, link } = words.next().and_then(|word| serde_json::from_str(&word).ok()).ok_or(Error::Usage)?;
    let (mut tcp, mut udp) = (Vec::new(), Vec::new());
    for word in words {
        let Listener(protocol, number, guest_port) = serde_json::from_str(&word).map_err(|_| Error::Usage)?;
        if protocol == Protocol::Tcp { &mut tcp } else { &mut udp }.push((inherit(number), guest_port));
    }
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).map_err(io::Error::from)?;

    let poller = Poller::new()?;
    poller.watch(stdio::stdin(), Token::Exit).map_err(io::Error::from)?;
    let service: Box<dyn Service> = match link {
        Link::Frames([frames, _], access) => {
            let reach = Rules { segment, access }.on_this_host()?;
            Box::new(Gateway::new(segment, inherit(frames), udp, reach, &poller)?)
        }
        Link::Tap(held) => {
            // The kernel takes UDP's clients to the tap. The sockets only keep others from the ports.
            let held = udp.into_iter().map(|(socket, _)| socket).chain(held.into_iter().map(inherit));
            Box::new(Proxy::new(segment.guest, held.collect(), &poller))
        }
    };
    let server = Server::new(Listeners::new(tcp, &poller)?, service, poller);
    NETWORK_WORKER.confine()?;
    Ok(server)
}
