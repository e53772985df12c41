//! Starts `solo5-nabla-network`, which serves one guest and ends with it. Its arguments are a [`Job`], and a
//! [`Listener`] for each port, in JSON.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{FdFlags, fcntl_setfd, retry_on_intr};
use rustix::process::{PidfdFlags, getpid, pidfd_open, setsid};
use serde::{Deserialize, Serialize};
use tender_loader::{Installation, Shown};

use crate::{Error, Port, cannot};

/// The helper's first descriptor is the guest's pidfd. On its second it writes this, or why it couldn't start.
pub const READY: &str = "\0";

/// The guest's link, on which it is alone with its gateway.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Segment {
    pub mac: [u8; 6],
    pub mtu: u16,
    pub guest: Ipv4Addr,
    pub prefix: u8,
    pub gateway: Ipv4Addr,
    /// Gets what is sent to the gateway's port 53.
    pub name_server: IpAddr,
    /// If not, every client must seem to be the gateway.
    pub has_default_route: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Job {
    pub segment: Segment,
    /// The socket with the guest's frames. `None` if the guest is on a tap.
    pub frames: Option<RawFd>,
}

#[derive(Serialize, Deserialize)]
pub struct Listener(pub Port, pub RawFd);

impl Job {
    /// The helper also holds `held` open. Without ports, it costs only a fork until the guest sends a frame.
    pub(crate) fn start(&self, ports: &[(Port, OwnedFd)], held: &[BorrowedFd]) -> Result<(), Error> {
        const START: &str = "start the network's helper";
        let program =
            Installation::find().map_err(|cause| Error::Refused(cause.to_string()))?.part("solo5-nabla-network");
        let guest = pidfd_open(getpid(), PidfdFlags::empty()).map_err(cannot(START))?;
        let report = (!ports.is_empty() || self.frames.is_none()).then(io::pipe).transpose().map_err(cannot(START))?;
        let (reader, writer) = report.unzip();
        // SAFETY: a process that is about to become a guest has one thread.
        match unsafe { libc::fork() } {
            ..0 => return Err(cannot(START)(io::Error::last_os_error())),
            0 => {
                let report = writer.map(OwnedFd::from);
                let sockets = ports.iter().map(|(_, socket)| socket.as_raw_fd());
                let kept = sockets.chain(held.iter().map(AsRawFd::as_raw_fd)).chain(self.frames).collect();
                if let Err(cause) = self.become_helper(&program, guest, report, kept, ports) {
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
            "" => Err(Error::Refused("the network's helper ended as it started".into())),
            _ => Err(Error::Refused(report)),
        }
    }

    fn become_helper(
        &self,
        program: &Path,
        guest: OwnedFd,
        report: Option<OwnedFd>,
        mut kept: Vec<RawFd>,
        ports: &[(Port, OwnedFd)],
    ) -> io::Result<()> {
        // The terminal's signals are for the guest, which may want its network while it shuts down.
        setsid()?;
        rustix::stdio::dup2_stdin(guest)?;
        let is_lazy = report.is_none();
        rustix::stdio::dup2_stdout(report.map_or_else(|| File::create("/dev/null").map(OwnedFd::from), Ok)?)?;
        kept.sort_unstable();
        let mut first = 3;
        for number in kept.iter().map(|number| number.cast_unsigned()).chain([u32::MAX]) {
            // SAFETY: this process uses none of them again.
            unsafe { libc::syscall(libc::SYS_close_range, first, number - 1, 0) };
            first = number.saturating_add(1);
        }
        // SAFETY: those that are kept are open.
        let borrow = |number| unsafe { BorrowedFd::borrow_raw(number) };
        if let Some(frames) = self.frames.filter(|_| is_lazy) {
            let mut watched = [frames, 0].map(|number| PollFd::from_borrowed_fd(borrow(number), PollFlags::IN));
            retry_on_intr(|| poll(&mut watched, None))?;
            if !watched[0].revents().contains(PollFlags::IN) {
                return Ok(());
            }
        }
        kept.into_iter().try_for_each(|number| fcntl_setfd(borrow(number), FdFlags::empty()))?;
        let mut command = Command::new(program);
        command.current_dir("/").arg(serde_json::to_string(self)?);
        for (port, socket) in ports {
            command.arg(serde_json::to_string(&Listener(*port, socket.as_raw_fd()))?);
        }
        Err(command.exec())
    }
}
