//! Starts the network server, which serves one guest and ends with it.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use nabla_host::text::Shown;
use net_job::{Job, Link, Listener, PROGRAM, READY};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{FdFlags, fcntl_setfd, retry_on_intr};
use rustix::process::{PidfdFlags, getpid, pidfd_open, setsid};
use tender_loader::Installation;

use crate::{Error, Port, cannot};

/// Without ports, it costs only a fork until the guest sends a frame.
pub fn start(job: &Job, ports: &[(Port, OwnedFd)]) -> Result<(), Error> {
    const START: &str = "start the network server";
    let program = Installation::find().map_err(|cause| Error::Refused(cause.to_string()))?.part(PROGRAM);
    let guest = pidfd_open(getpid(), PidfdFlags::empty()).map_err(cannot(START))?;
    let report =
        (!ports.is_empty() || matches!(job.link, Link::Tap(_))).then(io::pipe).transpose().map_err(cannot(START))?;
    let (reader, writer) = report.unzip();
    // SAFETY: a process that is about to become a guest has one thread.
    match unsafe { libc::fork() } {
        ..0 => return Err(cannot(START)(io::Error::last_os_error())),
        0 => {
            let report = writer.map(OwnedFd::from);
            if let Err(cause) = become_server(job, &program, guest, report, ports) {
                _ = writeln!(io::stderr(), "solo5-nabla: can't run {}: {cause}", Shown(&program));
            }
            // SAFETY: it doesn't return.
            unsafe { libc::_exit(0) }
        }
        _ => drop(writer),
    }
    let Some(mut reader) = reader else { return Ok(()) };
    let mut report = String::new();
    reader.read_to_string(&mut report).map_err(cannot(START))?;
    match report.as_str() {
        READY => Ok(()),
        "" => Err(Error::Refused("the network server ended as it started".into())),
        _ => Err(Error::Refused(report)),
    }
}

fn become_server(
    job: &Job,
    program: &Path,
    guest: OwnedFd,
    report: Option<OwnedFd>,
    ports: &[(Port, OwnedFd)],
) -> io::Result<()> {
    // The terminal's signals are for the guest, which may want its network while it shuts down.
    setsid()?;
    rustix::stdio::dup2_stdin(guest)?;
    let is_lazy = report.is_none();
    rustix::stdio::dup2_stdout(report.map_or_else(|| File::create("/dev/null").map(OwnedFd::from), Ok)?)?;
    let mut kept = match &job.link {
        Link::Frames(ends, _) => ends.to_vec(),
        Link::Tap(held) => held.clone(),
    };
    kept.extend(ports.iter().map(|(_, socket)| socket.as_raw_fd()));
    close_all_but(3, &mut kept);
    // SAFETY: those that are kept are open.
    let borrow = |number| unsafe { BorrowedFd::borrow_raw(number) };
    if is_lazy && let Link::Frames([frames, _], _) = job.link {
        let mut watched = [frames, 0].map(|number| PollFd::from_borrowed_fd(borrow(number), PollFlags::IN));
        retry_on_intr(|| poll(&mut watched, None))?;
        if !watched[0].revents().contains(PollFlags::IN) {
            return Ok(());
        }
    }
    kept.into_iter().try_for_each(|number| fcntl_setfd(borrow(number), FdFlags::empty()))?;
    let mut command = Command::new(program);
    command.current_dir("/").arg(serde_json::to_string(job)?);
    for (port, socket) in ports {
        let protocol =
            if port.protocol == crate::Protocol::Tcp { net_job::Protocol::Tcp } else { net_job::Protocol::Udp };
        command.arg(serde_json::to_string(&Listener(protocol, socket.as_raw_fd(), port.guest))?);
    }
    Err(command.exec())
}

/// Keeps `descriptor` open until the guest ends, in a process that does nothing else.
pub fn hold(descriptor: BorrowedFd) -> io::Result<()> {
    let guest = pidfd_open(getpid(), PidfdFlags::empty())?;
    // SAFETY: a process that is about to become a guest has one thread.
    match unsafe { libc::fork() } {
        ..0 => Err(io::Error::last_os_error()),
        0 => {
            _ = setsid();
            close_all_but(0, &mut [guest.as_raw_fd(), descriptor.as_raw_fd()]);
            // If this fails, so does the server's start.
            if nabla_host::privileges::give_up().is_ok() {
                _ = retry_on_intr(|| poll(&mut [PollFd::new(&guest, PollFlags::IN)], None));
            }
            // SAFETY: it doesn't return.
            unsafe { libc::_exit(0) }
        }
        _ => Ok(()),
    }
}

/// For a forked child. It leaves those below `first` alone.
fn close_all_but(mut first: u32, kept: &mut [RawFd]) {
    kept.sort_unstable();
    for number in kept.iter().map(|number| number.cast_unsigned()).chain([u32::MAX]) {
        if number > first {
            // SAFETY: this process uses none of them again.
            unsafe { libc::syscall(libc::SYS_close_range, first, number - 1, 0) };
        }
        first = first.max(number.saturating_add(1));
    }
}
