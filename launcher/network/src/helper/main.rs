//! `solo5-nabla-network`: holds one guest's ports, and carries its traffic unless the guest is on a tap.

mod datagrams;
mod frames;
mod passt;
mod proxy;
mod published;
mod relay;

use std::error::Error;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::process::ExitCode;

use nabla_network::job::{Job, Listener, READY};
use nabla_network::{Port, Protocol};
use proxy::Proxy;
use relay::Relay;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{FdFlags, fcntl_setfd, retry_on_intr};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::stdio;

type Outcome<T> = Result<T, Box<dyn Error>>;

enum Service {
    Relay(Box<Relay>),
    /// The kernel takes IPv4's clients to a tap. The UDP sockets only keep others from the ports.
    BesideTap(Proxy, Vec<(Port, OwnedFd)>),
}

fn main() -> ExitCode {
    let started = start();
    let report = started.as_ref().map_or_else(ToString::to_string, |_| READY.into());
    let is_awaited = rustix::fs::fstat(stdio::stdout()).is_ok_and(|it| it.st_mode & libc::S_IFMT == libc::S_IFIFO);
    _ = rustix::io::write(stdio::stdout(), report.as_bytes());
    _ = stdio::dup2_stdout(stdio::stderr());
    let outcome = match started {
        Ok(Service::Relay(relay)) => relay.run(),
        Ok(Service::BesideTap(proxy, held)) => stand_by(proxy, held),
        Err(_) if is_awaited => return ExitCode::FAILURE,
        Err(cause) => Err(cause),
    };
    outcome.map_err(say).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn say(message: impl std::fmt::Display) {
    _ = io::stderr().write_all(format!("solo5-nabla: {message}\n").as_bytes());
}

fn inherit(number: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: the launcher passed it open, and names each once.
    let descriptor = unsafe { OwnedFd::from_raw_fd(number) };
    fcntl_setfd(&descriptor, FdFlags::CLOEXEC)?;
    Ok(descriptor)
}

fn start() -> Outcome<Service> {
    let mut words = std::env::args().skip(1);
    let job = words.next().and_then(|word| serde_json::from_str(&word).ok());
    let Job { segment, frames } = job.ok_or("solo5-nabla-network is not a command; `solo5-nabla run` starts it")?;
    let mut ports = Vec::new();
    for word in words {
        let Listener(port, number) = serde_json::from_str(&word)?;
        ports.push((port, inherit(number)?));
    }
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    seccomp_policies::privileges::give_up()?;

    let (tcp, udp): (Vec<_>, Vec<_>) = ports.into_iter().partition(|(port, _)| port.protocol == Protocol::Tcp);
    Ok(match frames {
        Some(frames) => Service::Relay(Box::new(Relay::new(segment, inherit(frames)?, tcp, udp)?)),
        None => {
            let to_guest = |(port, socket): (Port, OwnedFd)| (socket, SocketAddr::from((segment.guest, port.guest)));
            Service::BesideTap(Proxy::new(tcp.into_iter().map(to_guest))?, udp)
        }
    })
}

fn stand_by(proxy: Proxy, held: Vec<(Port, OwnedFd)>) -> Outcome<()> {
    loop {
        let mut watched = [PollFd::from_borrowed_fd(stdio::stdin(), PollFlags::IN), PollFd::new(&proxy, PollFlags::IN)];
        retry_on_intr(|| poll(&mut watched, None))?;
        if !watched[0].revents().is_empty() {
            drop(held);
            proxy.finish();
            return Ok(());
        }
        proxy.accept()?;
    }
}
