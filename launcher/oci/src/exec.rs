//! `exec`. To the caller, a process of ours stands for the one in the guest.

use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

use nabla_host::text::Shown;
use nabla_streams::exec::{Linger, Request, Session};
use nabla_streams::terminal::{Discipline, Size};

use crate::channel::Channel;
use crate::command_line::{Arguments, Globals, Known};
use crate::config::{self, Process};
use crate::console::Console;
use crate::container::{Container, Status, replace_file};
use crate::{Result, create, failed_to, guest};

pub const OPTIONS: [Known; 12] = [
    &["--process", "-p", "="],
    &["--detach", "-d"],
    &["--tty", "-t"],
    &["--console-socket", "="],
    &["--pid-file", "="],
    &["--env", "-e", "="],
    &["--cwd", "="],
    &["--user", "-u", "="],
    &["--additional-gids", "-g", "="],
    &["--preserve-fds", "="],
    &["--no-new-privs"],
    &["--cap", "-c", "="],
];

pub fn exec(globals: &Globals, arguments: &Arguments) -> Result<u8> {
    create::refuse_descriptors(arguments)?;
    let container = Container::open(globals, arguments.leading_id()?)?;
    container.guest_if(&[Status::Running], "exec in")?;
    let process = describe(&container, arguments)?;
    let is_detached = arguments.has("--detach");
    // In the foreground, our own terminal serves.
    let needs_console = is_detached || arguments.has("--console-socket");
    let terminal = if needs_console { Console::open(&process, arguments, false, true)?.slave } else { None };
    let size = terminal.as_ref().map_or_else(|| Size::of(io::stdin()), Size::of).unwrap_or_default();
    let request = Request {
        arguments: process.args.iter().cloned().map(Into::into).collect(),
        environment: guest::environment_in(&container.record.rootfs, &process),
        working_folder: process.working_folder().into(),
        privileges: guest::privileges(&process),
        umask: process.user.umask,
        limits: guest::limits(&process)?,
        user: process.user.uid,
        group: process.user.gid,
        groups: process.user.additional_gids,
        terminal: process.terminal,
    };
    let session = Session::start(&container.folder(), &request, size).map_err(|error| error.to_string())?;

    let pid_file = arguments.path("--pid-file");
    if is_detached {
        return detach(session, terminal, pid_file);
    }
    announce(pid_file, std::process::id())?;
    attend(session, terminal, Linger::UntilClosed)
}

fn describe(container: &Container, arguments: &Arguments) -> Result<Process> {
    let text = |word: &OsStr| word.to_str().map(String::from).ok_or_else(|| format!("'{}' is not UTF-8", Shown(word)));
    let number = |word: &str| word.parse().map_err(|_| format!("'{}' is not a user's or group's number", Shown(word)));
    let mut process = match arguments.path("--process") {
        Some(path) => config::read_json(path)?,
        None => {
            let words = arguments.operands[1..].iter().skip_while(|word| **word == "--");
            let args = words.map(|word| text(word)).collect::<Result<_, _>>()?;
            Process { args, terminal: false, ..container.record.process.clone() }
        }
    };
    if process.args.is_empty() {
        return Err("there is no command; give one".to_owned().into());
    }
    let first = &container.record.process;
    let differs = |it: &Process| {
        it.scheduler.is_some() && it.scheduler != first.scheduler
            || it.io_priority.is_some() && it.io_priority != first.io_priority
    };
    if differs(&process) || !process.exec_cpu_affinity.is_empty() {
        return Err("a guest's processes share one scheduler, ioPriority and CPU affinity; leave them out"
            .to_owned()
            .into());
    }
    process.terminal |= arguments.has("--tty");
    process.no_new_privileges |= arguments.has("--no-new-privs");
    let sets = process.capabilities.get_or_insert_with(|| first.capabilities.clone().unwrap_or_default());
    for name in arguments.all("--cap").map(text) {
        let name = name?;
        for set in [&mut sets.bounding, &mut sets.effective, &mut sets.permitted, &mut sets.ambient] {
            set.push(name.clone());
        }
    }
    for variable in arguments.all("--env") {
        process.env.push(text(variable)?);
    }
    for group in arguments.all("--additional-gids") {
        process.user.additional_gids.push(number(&text(group)?)?);
    }
    if let Some(folder) = arguments.all("--cwd").last() {
        process.cwd = text(folder)?;
    }
    if let Some(both) = arguments.all("--user").last().map(text).transpose()? {
        let (user, group) = both.split_once(':').map_or((&*both, None), |(user, group)| (user, Some(group)));
        (process.user.uid, process.user.gid) = (number(user)?, group.map_or(Ok(process.user.gid), number)?);
    }
    process.check()?;
    Ok(process)
}

fn announce(pid_file: Option<&Path>, pid: impl ToString) -> Result<()> {
    pid_file.map_or(Ok(()), |path| replace_file(path, pid.to_string().as_bytes()))
}

fn attend(session: Session, terminal: Option<OwnedFd>, linger: Linger) -> Result<u8> {
    terminal
        .map(|it| nabla_streams::terminal::adopt(it, Discipline::Host))
        .transpose()
        .map_err(failed_to("take the terminal"))?;
    Ok(session.attend(true, linger).map_err(|error| error.to_string())?)
}

/// Returns in both processes.
fn detach(session: Session, terminal: Option<OwnedFd>, pid_file: Option<&Path>) -> Result<u8> {
    let (parents, childs) = UnixStream::pair().map_err(failed_to("make a socket"))?;
    // SAFETY: we have one thread.
    match unsafe { libc::fork() } {
        -1 => Err(failed_to("make a process")(io::Error::last_os_error())),
        0 => {
            drop(parents);
            _ = rustix::process::setsid();
            // Nobody would know of us if the pid file can't be written.
            if Channel(childs).wait_or_end()? { attend(session, terminal, Linger::InBackground) } else { Ok(1) }
        }
        child => {
            announce(pid_file, child)?;
            Channel(parents).proceed();
            Ok(0)
        }
    }
}
