//! `solo5-netserver`: owns the host's sockets for one guest or one network, and ends with the last guest. See
//! `docs/design-network.md`.

#[cfg(test)]
mod bench;
mod budget;
mod claims;
mod datagrams;
mod dhcp;
mod directory;
mod dns;
mod door;
mod egress;
mod gateway;
mod inheritance;
mod journal;
mod listeners;
mod log;
mod outbox;
mod peer;
mod pod;
mod poller;
mod proxy;
mod published;
mod reach;
mod server;
mod status;
mod switch;
mod tcp;
mod timers;
mod uplink;

use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStringExt;
use std::rc::Rc;
use std::time::Instant;

use nabla_host::helpers::{NETWORK_STANDBY, NETWORK_SUPERVISOR, NETWORK_WORKER, POD_WORKER};
use nabla_host::process::{ConfineError, Pid, exit};
use nabla_host::text::say;
use nabla_host::{descriptors, privileges};
use nabla_netlink::Netlink;
use net_job::{MOST_GUESTS, READY, SERVE, Start, Task, Way};
use rustix::process::{Resource, getppid, getrlimit};
use rustix::thread::CapabilitySet;

use crate::budget::Budget;
use crate::directory::Directory;
use crate::gateway::Host;
use crate::inheritance::Inheritance;
use crate::journal::{Journal, Root};
use crate::poller::Poller;
use crate::proxy::Proxy;
use crate::server::{Clock, Server};

const USAGE: &str = "usage: solo5-netserver status [--json]\n\n\
                     Lists the server of each network that has guests. `solo5-nabla run` starts them.\n";
/// Descriptors that no guest gets, so that another can always join.
const RESERVE: usize = 64;

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("the network server has failed: {0}")]
    Host(#[from] io::Error),
    #[error("the network server can't confine itself: {0}")]
    Confinement(#[from] ConfineError),
}

fn main() {
    let words: Vec<_> = std::env::args_os().skip(1).map(OsStringExt::into_vec).collect();
    let print = |text: &str| io::stdout().write_all(text.as_bytes()).is_err().into();
    exit(match &words.iter().map(Vec::as_slice).collect::<Vec<_>>()[..] {
        [b"status", rest @ ..] if matches!(rest, [] | [b"--json"]) => {
            status::report(!rest.is_empty()).map_err(say).map_or(1, |text| print(&text))
        }
        [b"--help" | b"-h"] => print(USAGE),
        [first, rest @ ..] if *first == SERVE.as_bytes() => {
            serde_json::from_slice(&rest.concat()).map_err(say).map_or(1, serve)
        }
        _ => {
            eprint!("{USAGE}");
            1
        }
    })
}

fn serve(Start { task, door, report }: Start) -> u8 {
    let mut report = report.and_then(|number| Inheritance::new(&[]).claim(number).ok());
    let outcome = supervise_and_work(task, door, &mut report);
    if let (Err(cause), Some(pipe)) = (&outcome, report) {
        _ = rustix::io::write(pipe, cause.to_string().as_bytes());
    }
    outcome.is_err().into()
}

/// The last worker's are closed first, since there may be no room for more.
fn open_own(root: &Root) -> io::Result<(Poller, Netlink)> {
    for kept in &root.own {
        let number = kept.get().saturating_sub(1);
        kept.set(0);
        drop(Inheritance::new(&[]).claim(number));
    }
    let (poller, netlink) = (Poller::new()?, Netlink::routing()?);
    root.own.iter().zip([poller.number(), netlink.as_fd().as_raw_fd()]).for_each(|(kept, number)| kept.set(number + 1));
    Ok((poller, netlink))
}

/// Returns only in a worker, or if none could be started.
fn supervise_and_work(task: Task, door: Option<RawFd>, report: &mut Option<OwnedFd>) -> Result<(), Error> {
    descriptors::raise_limit();
    let (job, tap, network) = match task {
        Task::Private(job) => (Some(job), None, None),
        Task::Tap(tap, job) => (job, Some(tap), None),
        Task::Network(network) => (None, None, Some(network)),
    };
    // Low ports of the container's namespace. On a tap too, only the library OS keeps a program from them.
    let (helper, kept, group) = match job.as_ref().map(|job| &job.way) {
        Some(&Way::Namespace { ping_group, .. }) => (&POD_WORKER, CapabilitySet::NET_BIND_SERVICE, ping_group),
        _ => (&NETWORK_WORKER, CapabilitySet::empty(), None),
    };
    privileges::give_up_but(kept, group).map_err(ConfineError::from)?;
    helper.take_name();
    let (is_shared, clock) = (network.is_some(), Clock(Instant::now()));
    let journal = Journal::new(if is_shared { MOST_GUESTS } else { 1 + usize::from(tap.is_some()) })?;
    job.map(|job| journal.enter(0, &job)).transpose()?;
    let dies_with_guest = !is_shared && getppid() == Some(Pid::INIT);
    let crash = NETWORK_SUPERVISOR.run_with_standby(&NETWORK_STANDBY);
    if journal.root.workers.get() != 0 {
        // The first worker had it, and its number may be another's by now.
        std::mem::forget(report.take());
    }
    let crash = crash?;

    journal.root.workers.set(journal.root.workers.get().saturating_add(1));
    let ((poller, netlink), worker_pid) = (open_own(journal.root)?, std::process::id());
    let limit = getrlimit(Resource::Nofile).current.and_then(|it| it.try_into().ok()).unwrap_or(usize::MAX);
    helper.confine_keeping(kept)?;

    let own: Vec<_> =
        report.iter().map(AsRawFd::as_raw_fd).chain(journal.root.own.iter().map(|it| it.get() - 1)).collect();
    let (mut inheritance, descriptors) = (Inheritance::new(&own), limit.saturating_sub(RESERVE));
    let budget = Budget::new(descriptors, is_shared);
    let locate = Rc::new(move |to| reach::locate(&netlink, to));
    let parts = (journal, Host { poller: poller.clone(), locate, budget, dies_with_guest }, Directory::new(network));
    let door = door.map(|number| inheritance.claim(number)).transpose()?;
    let mut server = Server::recover(parts, (door, worker_pid), crash, &mut inheritance, clock.now())?;
    let proxy =
        |job| Proxy::recover(job, (&journal.areas[1], descriptors), &poller.for_area(1), &mut inheritance, clock.now());
    server.proxy = tap.map(proxy).transpose()?;
    inheritance.close_rest();
    report.take().map(|pipe| rustix::io::write(pipe, READY.as_bytes()));
    Ok(server::run(&mut server, &poller, clock)?)
}
