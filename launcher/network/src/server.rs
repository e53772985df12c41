//! Starts the network server, which serves one guest and ends with it.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use nabla_host::helpers::NETWORK_SUPERVISOR;
use nabla_host::process::own_pidfd;
use nabla_host::text::{Shown, say};
use net_job::{Job, Link, Listener, PROGRAM, READY};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{FdFlags, fcntl_setfd, retry_on_intr};
use rustix::stdio::{dup2_stdin, dup2_stdout};
use tender_loader::Installation;

use crate::{Error, Port, cannot};

/// Without ports, it costs only a fork until the guest sends a frame.
pub fn start(job: &Job, ports: &[(Port, OwnedFd)]) -> Result<(), Error> {
    const START: &str = "start the network server";
    let program = Installation::find().map_err(|cause| Error::Installation(cause.into()))?.part(PROGRAM);
    let guest = own_pidfd().map_err(cannot(START))?;
    let is_awaited = !ports.is_empty() || matches!(job.link, Link::Tap { .. });
    let (reader, writer) = is_awaited.then(io::pipe).transpose().map_err(cannot(START))?.unzip();
    let mut kept = vec![0, 1, 2, guest.as_raw_fd()];
    kept.extend(writer.iter().map(AsRawFd::as_raw_fd).chain(passed(job, ports)));
    let work = move || {
        let outcome = become_server(job, &program, guest, writer.map(OwnedFd::from), ports);
        outcome.inspect_err(|cause| say(format_args!("can't run {}: {cause}", Shown(&program)))).is_err().into()
    };
    NETWORK_SUPERVISOR.fork(&kept, work).map_err(cannot(START))?;
    let Some(mut reader) = reader else { return Ok(()) };
    let mut report = String::new();
    reader.read_to_string(&mut report).map_err(cannot(START))?;
    match report.as_str() {
        READY => Ok(()),
        "" => Err(Error::ServerEnded),
        _ => Err(Error::ServerFailed(report)),
    }
}

/// The descriptors that the server's arguments name.
fn passed(job: &Job, ports: &[(Port, OwnedFd)]) -> impl Iterator<Item = RawFd> {
    let (of_link, notices) = match &job.link {
        Link::Frames(ends, _) => (&ends[..], None),
        Link::Tap { held, notices } => (&held[..], *notices),
    };
    of_link.iter().copied().chain(notices).chain(ports.iter().map(|(_, socket)| socket.as_raw_fd()))
}

fn become_server(
    job: &Job,
    program: &Path,
    guest: OwnedFd,
    report: Option<OwnedFd>,
    ports: &[(Port, OwnedFd)],
) -> io::Result<()> {
    let is_lazy = report.is_none();
    dup2_stdin(guest)?;
    dup2_stdout(report.map_or_else(|| File::create("/dev/null").map(OwnedFd::from), Ok)?)?;
    // SAFETY: those that are passed on are open.
    let borrow = |number| unsafe { BorrowedFd::borrow_raw(number) };
    if is_lazy && let Link::Frames([frames, _], _) = job.link {
        let mut watched = [frames, 0].map(|number| PollFd::from_borrowed_fd(borrow(number), PollFlags::IN));
        retry_on_intr(|| poll(&mut watched, None))?;
        if !watched[0].revents().contains(PollFlags::IN) {
            return Ok(());
        }
    }
    passed(job, ports).try_for_each(|number| fcntl_setfd(borrow(number), FdFlags::empty()))?;
    let mut command = Command::new(program);
    command.current_dir("/").arg(serde_json::to_string(job)?);
    for (port, socket) in ports {
        let protocol =
            if port.protocol == crate::Protocol::Tcp { net_job::Protocol::Tcp } else { net_job::Protocol::Udp };
        command.arg(serde_json::to_string(&Listener(protocol, socket.as_raw_fd(), port.guest))?);
    }
    Err(command.exec())
}
