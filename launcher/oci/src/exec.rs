//! `exec`. To the caller, a process of ours stands for the one in the guest.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

use nabla_host::process::fork_and_continue;
use nabla_streams::exec::{Linger, Request, Session};
use nabla_streams::terminal::{Discipline, Size};

use crate::channel::Channel;
use crate::command_line::{Exec, Globals};
use crate::config::{self, Process};
use crate::console::Console;
use crate::container::{Container, Status, replace_file};
use crate::{Error, Result, bundle, failed_to};

pub fn exec(globals: &Globals, options: &Exec) -> Result<u8> {
    let container = Container::open(globals, &options.id)?;
    container.guest_if(&[Status::Running], "exec in")?;
    let process = configure(&container.record.process, options)?;
    let described = bundle::process::describe(&process, &bundle::View::of_root(&container.record.rootfs))?;
    let (socket, pid_file) = (options.console_socket.as_deref(), options.pid_file.as_deref());
    // In the foreground, our own terminal serves.
    let needs_console = options.detach || socket.is_some();
    let terminal = if needs_console { Console::open(&process, socket, false, true)?.slave } else { None };
    let size = terminal.as_ref().map_or_else(|| Size::of(io::stdin()), Size::of).unwrap_or_default();
    let session = Session::start(&container.folder(), &request(described), size)?;
    if options.detach {
        return detach(session, terminal, pid_file);
    }
    write_pid_file(pid_file, std::process::id())?;
    relay(session, terminal, Linger::UntilClosed)
}

fn request(process: nabla_spec::Process) -> Request {
    Request {
        environment: process.whole_environment(),
        arguments: process.arguments.into_iter().map(|word| word.0).collect(),
        working_folder: process.working_folder.0,
        privileges: process.privileges,
        umask: process.umask,
        limits: process.limits,
        user: process.user.id,
        group: process.user.group,
        groups: process.user.groups,
        terminal: process.terminal,
    }
}

/// `first` is the container's own.
fn configure(first: &Process, options: &Exec) -> Result<Process> {
    let mut process = match &options.process {
        Some(path) => config::read_json(path)?,
        None => Process { args: options.command.clone(), terminal: false, ..first.clone() },
    };
    if process.args.is_empty() {
        return Err(Error::NoCommand);
    }
    let differs = |it: &Process| {
        it.scheduler.is_some() && it.scheduler != first.scheduler
            || it.io_priority.is_some() && it.io_priority != first.io_priority
    };
    if differs(&process) || !process.exec_cpu_affinity.is_empty() {
        return Err(Error::ExecScheduling);
    }
    process.terminal |= options.tty;
    process.no_new_privileges |= options.no_new_privileges;
    let sets = process.capabilities.get_or_insert_with(|| first.capabilities.clone().unwrap_or_default());
    for set in [&mut sets.bounding, &mut sets.effective, &mut sets.permitted, &mut sets.ambient] {
        set.extend_from_slice(&options.capabilities);
    }
    process.env.extend_from_slice(&options.environment);
    process.user.additional_gids.extend(&options.groups);
    process.cwd = options.working_folder.clone().unwrap_or(process.cwd);
    if let Some((user, group)) = options.user {
        (process.user.uid, process.user.gid) = (user, group.unwrap_or(process.user.gid));
    }
    process.check()?;
    Ok(process)
}

fn write_pid_file(pid_file: Option<&Path>, pid: impl ToString) -> Result<()> {
    pid_file.map_or(Ok(()), |path| replace_file(path, pid.to_string().as_bytes()))
}

fn relay(session: Session, terminal: Option<OwnedFd>, linger: Linger) -> Result<u8> {
    terminal
        .map(|it| nabla_streams::terminal::adopt(it, Discipline::Host))
        .transpose()
        .map_err(failed_to("take the terminal"))?;
    if linger == Linger::InChild {
        session.relay_in_background(true, linger);
    }
    Ok(session.relay(true, linger)?)
}

/// Returns in the parent, and in a child that fails before it relays.
fn detach(session: Session, terminal: Option<OwnedFd>, pid_file: Option<&Path>) -> Result<u8> {
    let (parents, childs) = UnixStream::pair().map_err(failed_to("make a socket"))?;
    match fork_and_continue().map_err(failed_to("make a process"))? {
        None => {
            drop(parents);
            _ = rustix::process::setsid();
            // Nobody would know of us if the pid file can't be written.
            if Channel(childs).wait_or_end()? { relay(session, terminal, Linger::InChild) } else { Ok(1) }
        }
        Some(child) => {
            write_pid_file(pid_file, child)?;
            Channel(parents).proceed();
            Ok(0)
        }
    }
}
