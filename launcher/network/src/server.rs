//! Starts a network server.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use nabla_host::descriptors;
use nabla_host::helpers::NETWORK_SUPERVISOR;
use nabla_host::process::fork_orphan;
use nabla_host::text::Shown;
use net_job::{Listener, Network, PROGRAM, READY, SERVE, Start, Task};
use rustix::fs::{FileType, fstat};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::stdio::stderr;
use rustix::thread::{CpuSet, sched_setaffinity};
use tender_loader::Installation;

use crate::{Error, Port, cannot, dormancy};

const START: &str = "start the network server";
/// Linux takes none over 128 KiB.
const LONGEST_ARGUMENT: usize = 100 << 10;

pub fn listeners(ports: &[(Port, OwnedFd)]) -> Vec<Listener> {
    ports.iter().map(|(port, socket)| Listener(port.protocol, socket.as_raw_fd(), port.guest)).collect()
}

/// Our stderr, if a write to it can't keep a server waiting.
pub fn log() -> Option<OwnedFd> {
    let is_file = fstat(stderr()).is_ok_and(|it| FileType::from_raw_mode(it.st_mode) == FileType::RegularFile);
    if is_file { stderr().try_clone_to_owned().ok() } else { descriptors::reopen_without_blocking(stderr()) }
}

fn program() -> Result<PathBuf, Error> {
    Ok(Installation::find().map_err(|cause| Error::Installation(cause.into()))?.bin.join(PROGRAM))
}

/// For this process's guest alone. Unless it has ports or a policy, that costs only a fork until the guest sends a frame.
pub fn start_own(task: Task, door: Option<&OwnedFd>) -> Result<(), Error> {
    let (program, door) = (program()?, door.map(AsRawFd::as_raw_fd));
    let lazy = match &task {
        Task::Private(job) if job.listeners.is_empty() && job.access.allowed_out.is_empty() => job.guests[0].clone(),
        _ => None,
    };
    let (reader, writer) = lazy.is_none().then(io::pipe).transpose().map_err(cannot(START))?.unzip();
    let mut start = Start { task, door, report: writer.as_ref().map(AsRawFd::as_raw_fd) };
    let kept = [start.descriptors(), vec![0, 1, 2]].concat();
    let work = move || {
        if lazy
            .is_some_and(|guest| dormancy::wait_until_needed(guest.pidfd, [Some(guest.frames[0]), door]) == Ok(false))
        {
            return 0;
        }
        let log = log().or_else(|| stderr().try_clone_to_owned().ok()).map(IntoRawFd::into_raw_fd);
        if let Task::Private(job) = &mut start.task {
            job.log = log;
        }
        become_server(start, &program, log);
        1
    };
    NETWORK_SUPERVISOR.fork(&kept, work).map_err(cannot(START))?;
    drop(writer);
    reader.map_or(Ok(()), await_report)
}

/// For all of a network's guests. It runs on `cpus`, and not only on those of the guest that happens to be first.
pub fn start_shared(network: Network, door: &OwnedFd, cpus: &[usize]) -> Result<(), Error> {
    let (program, (reader, writer)) = (program()?, io::pipe().map_err(cannot(START))?);
    let mut start =
        Start { task: Task::Network(network), door: Some(door.as_raw_fd()), report: Some(writer.as_raw_fd()) };
    let work = move || {
        // SAFETY: this process never returns to the owners of the others.
        unsafe { descriptors::close_all_but(&[start.descriptors(), vec![0, 1, 2]].concat()) };
        let mut set = CpuSet::new();
        cpus.iter().for_each(|cpu| set.set(*cpu));
        _ = sched_setaffinity(None, &set);
        become_server(start, &program, None);
    };
    fork_orphan(work).map_err(cannot(START))?;
    drop(writer);
    await_report(reader)
}

fn await_report(mut reader: io::PipeReader) -> Result<(), Error> {
    let mut report = String::new();
    reader.read_to_string(&mut report).map_err(cannot(START))?;
    match report.as_str() {
        READY => Ok(()),
        "" => Err(Error::ServerEnded),
        _ => Err(Error::ServerFailed(report)),
    }
}

/// Returns only if it fails, which it has then said in the start's report, or else in `log`.
fn become_server(mut start: Start, program: &Path, log: Option<RawFd>) {
    // SAFETY: those that are passed on are open.
    let borrow = |number| unsafe { BorrowedFd::borrow_raw(number) };
    let mut exec = || {
        start.descriptors().into_iter().try_for_each(|number| fcntl_setfd(borrow(number), FdFlags::empty()))?;
        let (text, nothing) =
            (serde_json::to_vec(&start)?, || File::options().read(true).write(true).open("/dev/null"));
        let mut command = Command::new(program);
        command.current_dir("/").env_clear().stdin(nothing()?).stdout(nothing()?).stderr(nothing()?);
        Err::<(), _>(command.arg(SERVE).args(text.chunks(LONGEST_ARGUMENT).map(OsStr::from_bytes)).exec())
    };
    let message = format!("can't run {}: {}", Shown(program), exec().expect_err("it has returned"));
    match (start.report, log) {
        (Some(report), _) => _ = rustix::io::write(borrow(report), message.as_bytes()),
        (None, Some(log)) => _ = rustix::io::write(borrow(log), format!("solo5-nabla: {message}\n").as_bytes()),
        (None, None) => {}
    }
}
