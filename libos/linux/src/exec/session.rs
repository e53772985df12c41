//! One process that the host has asked for, and the thread that carries its streams.

mod files;

use alloc::collections::VecDeque;
use alloc::format;
use alloc::rc::Rc;
use alloc::string::String;
use alloc::vec::Vec;
use core::cell::Cell;

use libos_launch::exec::{FromGuest, LARGEST_REQUEST, PIECE, Request, ToGuest, WINDOW};
use linux_raw_sys::general::{O_NONBLOCK, O_RDONLY, POLLERR, SI_USER, SIGKILL};

use super::{command, processes};
use crate::fs::attributes::Kind;
use crate::fs::dentry::Dentry;
use crate::fs::file::OpenFile;
use crate::fs::open::open_memory_file;
use crate::fs::walk::{Caller, Links, Path};
use crate::fs::{hostfs, pipe};
use crate::memory::user::{Sink, Source};
use crate::platform::ExecChannel;
use crate::sched::Lock;
use crate::sched::wait::{WaitQueue, current_watcher};
use crate::task::Process;
use crate::task::signal::{self, Info};
use crate::tty::Context;
use crate::{Errno, Result, sched, task, tty};

/// More than its pipes can have held when the process ended. A child of its may go on writing for ever.
const LAST_BYTES: usize = 2 << 20;

pub struct Session {
    number: u32,
    device: Rc<dyn ExecChannel>,
    request: Lock<Vec<u8>>,
    process: Lock<Option<Rc<Process>>>,
    /// Set by the new process: our ends of its streams, or why it can't run.
    outcome: Lock<Option<Result<Streams, Refusal>>>,
    input: Lock<VecDeque<Vec<u8>>>,
    /// Packets of output that the client hasn't acknowledged.
    unacknowledged: Cell<usize>,
    size: Cell<Option<(u16, u16)>>,
    has_hung_up: Cell<bool>,
    /// The set of those of descriptors 1 and 2 that the client can't pass on any more.
    unread: Cell<u8>,
    /// Woken when any of those changes.
    changed: WaitQueue,
}

/// Each is dropped at its end. A terminal's master is both `input` and the first of `outputs`.
struct Streams {
    input: Option<Rc<OpenFile>>,
    outputs: [Option<Rc<OpenFile>>; 2],
    /// Closing it would hang up on the process.
    terminal: Option<Rc<OpenFile>>,
}

/// Why a process can't run, as a line for the user.
enum Refusal {
    /// Its program or its working folder is missing.
    NotFound(String),
    Other(String),
}

impl Refusal {
    fn of(error: Errno, line: String) -> Self {
        if error == Errno::ENOENT { Self::NotFound(line) } else { Self::Other(line) }
    }
}

impl<T: Into<String>> From<T> for Refusal {
    fn from(line: T) -> Self {
        Self::Other(line.into())
    }
}

impl Session {
    pub fn new(number: u32, device: Rc<dyn ExecChannel>) -> Self {
        let (request, process, outcome, input, unacknowledged, size, has_hung_up, unread, changed) = Default::default();
        Self { number, device, request, process, outcome, input, unacknowledged, size, has_hung_up, unread, changed }
    }

    pub fn take(self: &Rc<Self>, packet: ToGuest, root: &Rc<Dentry>, cx: &Context) {
        match packet {
            ToGuest::Request(piece) if self.request.read(cx).len() < LARGEST_REQUEST => {
                self.request.write(cx).extend(piece);
            }
            ToGuest::Input(bytes) if self.input.read(cx).len() <= WINDOW => {
                self.input.write(cx).push_back(bytes.into())
            }
            ToGuest::Request(_) | ToGuest::Input(_) => {}
            ToGuest::Start => self.start_program(cx).unwrap_or_else(|why| self.refuse(why)),
            ToGuest::ReadAccounts => self.send_accounts(cx).unwrap_or_else(|why| self.refuse(why)),
            ToGuest::ListProcesses => self.start(cx, |_, cx| list_processes(cx)).unwrap_or_else(|why| self.refuse(why)),
            ToGuest::Transfer => self.transfer(root.clone(), cx),
            ToGuest::OutputTaken => self.unacknowledged.set(self.unacknowledged.get().saturating_sub(1)),
            ToGuest::Signal(number) => self.signal(number.into(), cx),
            ToGuest::Resize { rows, columns } => self.size.set(Some((rows, columns))),
            ToGuest::ReaderGone(stream) => self.unread.update(|set| set | 1 << (stream & 3)),
            ToGuest::HangUp => {
                self.has_hung_up.set(true);
                self.signal(SIGKILL, cx);
            }
        }
        self.changed.wake(0, cx);
    }

    fn send(&self, packet: FromGuest) {
        _ = self.device.send(&packet.encode(self.number));
    }

    fn signal(&self, number: u32, cx: &Context) {
        if let Some(process) = self.process.get().filter(|_| (1..=signal::LAST).contains(&number)) {
            _ = signal::send_to_process(&process, Info::new(number, SI_USER.cast_signed(), [0, 0], 0), cx);
        }
    }

    fn refuse(&self, refusal: Refusal) {
        match refusal {
            Refusal::NotFound(line) => self.send(FromGuest::NotFound(line.as_bytes())),
            Refusal::Other(line) => self.send(FromGuest::Refused(line.as_bytes())),
        }
    }

    fn start_program(self: &Rc<Self>, cx: &Context) -> Result<(), Refusal> {
        let request = Request::decode(&self.request.take()).map_err(|error| format!("{error}"))?;
        if request.arguments.is_empty() {
            return Err("the request names no program to execute".into());
        }
        self.start(cx, move |session, cx| session.become_program(&request, cx))
    }

    /// The process that opens the files ends without a program, and they are relayed as its output.
    fn send_accounts(self: &Rc<Self>, cx: &Context) -> Result<(), Refusal> {
        self.start(cx, |_, cx| Ok(open_accounts(cx)))
    }

    /// `prepare` runs on a new process's thread, and returns our ends of its streams.
    fn start(
        self: &Rc<Self>,
        cx: &Context,
        prepare: impl FnOnce(&Self, &mut Context) -> Result<Streams, Refusal> + 'static,
    ) -> Result<(), Refusal> {
        let no_process = |error| match error {
            Errno::ENOSYS => "the guest may not fork, so it can't have a second process".into(),
            _ => Refusal::Other(format!("the guest has no room for another process ({error:?}); raise its limit")),
        };
        // Whoever asks may have just copied a file in.
        hostfs::catch_up(cx);
        let (inside, outside) = (self.clone(), self.clone());
        let process = task::spawn(cx, move |cx| {
            let cx = Context::of_mut(cx);
            let outcome = prepare(&inside, cx);
            let result = if outcome.is_ok() { Ok(()) } else { Err(Errno::ENOEXEC) };
            inside.outcome.replace(Some(outcome));
            inside.changed.wake(0, cx);
            result
        });
        let process = process.map_err(no_process)?;
        self.process.replace(Some(process.clone()));
        sched::spawn(cx, move |cx| outside.relay(&process, cx))
            .inspect_err(|_| self.signal(SIGKILL, cx))
            .map_err(no_process)
    }

    /// On the new process's thread.
    fn become_program(&self, request: &Request, cx: &mut Context) -> Result<Streams, Refusal> {
        command::become_user(request.user, request.group, &request.groups, &request.privileges, cx)
            .map_err(|error| format!("can't apply the seccomp profile ({error:?})"))?;
        command::impose(request.umask, &request.limits, cx);
        let streams = if request.terminal { self.open_terminal(cx) } else { open_pipes(cx) };
        let streams = streams.map_err(|error| format!("can't open the standard streams ({error:?})"))?;
        let folder = &request.working_folder;
        Path::new(folder, cx)
            .and_then(|path| {
                cx.directories().change_directory(Caller::current(cx).resolve(&path, Links::Follow, cx)?, cx)
            })
            .map_err(|error| {
                Refusal::of(error, format!("can't work in '{}': {}", folder.escape_ascii(), cause(error)))
            })?;
        let name = &request.arguments[0];
        command::execute(&request.arguments, &request.environment, cx).map_err(|error| {
            let is_searched = error == Errno::ENOENT && !name.contains(&b'/');
            let why = if is_searched { "executable file not found in $PATH".into() } else { cause(error) };
            Refusal::of(error, format!("can't execute '{}' in the guest: {why}", name.escape_ascii()))
        })?;
        Ok(streams)
    }

    fn open_terminal(&self, cx: &mut Context) -> Result<Streams> {
        let (master, slave) = tty::open_pair(cx)?;
        self.resize(&master, cx);
        tty::control(&slave, cx)?;
        (0..3).try_for_each(|number| cx.descriptors().put(number, slave.clone(), false, cx))?;
        Ok(Streams { input: Some(master.clone()), outputs: [Some(master.clone()), None], terminal: Some(master) })
    }

    fn resize(&self, master: &OpenFile, cx: &Context) {
        self.size.take().inspect(|&(rows, columns)| tty::resize(master, rows, columns, cx));
    }

    /// On a thread of its own, until the process has ended and nobody is left to write to its streams.
    fn relay(&self, process: &Process, cx: &mut Context) {
        self.changed.add(current_watcher(cx), cx);
        process.family.changed.add(current_watcher(cx), cx);
        while self.outcome.read(cx).is_none() && process.ending().is_none() {
            sched::sleep_uninterruptibly(None, cx);
        }
        let mut streams = match self.outcome.take().unwrap_or(Err("the process was killed as it started".into())) {
            Ok(streams) => streams,
            Err(why) => return self.refuse(why),
        };
        self.send(FromGuest::Started);
        for end in streams.outputs.iter().chain([&streams.input]).flatten() {
            end.flags.set(end.flags.get() | O_NONBLOCK);
            end.file.wait_queue().inspect(|queue| queue.add(current_watcher(cx), cx));
        }

        let (mut buffer, mut since_end, mut has_told) = (alloc::vec![0; PIECE], 0, false);
        while !self.has_hung_up.get() {
            streams.terminal.as_ref().inspect(|master| self.resize(master, cx));
            self.close_unread(&mut streams, cx);
            let ending = process.ending();
            let has_fed = self.feed(&mut streams.input, cx);
            let has_room = self.unacknowledged.get() < WINDOW;
            let sent = if has_room { self.drain(&mut streams.outputs, &mut buffer, ending.is_some(), cx) } else { 0 };
            since_end += ending.map_or(0, |_| sent);
            match ending {
                Some(ending) if streams.outputs.iter().all(Option::is_none) => {
                    return self.send(FromGuest::Ended(ending.shell_status()));
                }
                Some(ending) if !has_told && (has_room && sent == 0 || since_end > LAST_BYTES) => {
                    has_told = true;
                    self.send(FromGuest::Exited(ending.shell_status()));
                }
                _ if sent == 0 && !has_fed => sched::sleep_uninterruptibly(None, cx),
                _ => {}
            }
        }
    }

    /// Their writers get `SIGPIPE`.
    fn close_unread(&self, streams: &mut Streams, cx: &Context) {
        let unread = self.unread.take();
        for (number, end) in (1..).zip(&mut streams.outputs) {
            end.take_if(|_| unread >> number & 1 != 0).inspect(|end| tty::note_unread(end, cx));
        }
    }

    /// Returns whether anything happened.
    fn feed(&self, end: &mut Option<Rc<OpenFile>>, cx: &mut Context) -> bool {
        let Some(mut bytes) = self.input.write(cx).pop_front() else { return false };
        // Writing to a pipe that has no reader would send the guest's first process SIGPIPE.
        end.take_if(|end| bytes.is_empty() || end.file.readiness(cx) & POLLERR != 0);
        let written = match end.as_ref().map(|end| end.file.write(end, &mut Source::slice(&bytes), cx)) {
            Some(Ok(count)) => count,
            Some(Err(Errno::EAGAIN)) => 0,
            _ => bytes.len(),
        };
        if written == bytes.len() {
            self.send(FromGuest::InputTaken);
            return true;
        }
        bytes.drain(..written);
        self.input.write(cx).push_front(bytes);
        written > 0
    }

    /// Returns how many bytes it sent: up to a packet of each stream.
    fn drain(
        &self,
        ends: &mut [Option<Rc<OpenFile>>; 2],
        buffer: &mut [u8],
        has_ended: bool,
        cx: &mut Context,
    ) -> usize {
        let mut sent = 0;
        for (index, end) in ends.iter_mut().enumerate() {
            match end.as_ref().map(|end| end.file.read(end, &mut Sink::slice(buffer), cx)) {
                Some(Ok(count @ 1..)) => {
                    let bytes = &buffer[..count];
                    self.send(if index == 0 { FromGuest::Output(bytes) } else { FromGuest::Errors(bytes) });
                    self.unacknowledged.set(self.unacknowledged.get() + 1);
                    sent += count;
                }
                Some(Ok(0)) => *end = None,
                // Nobody has the terminal open, but a process that runs may open it again.
                Some(Err(Errno::EIO)) if has_ended => *end = None,
                _ => {}
            }
        }
        sent
    }
}

/// One that is missing, or is no regular file, is empty.
fn open_accounts(cx: &mut Context) -> Streams {
    let mut open = |path: &[u8]| {
        let (caller, path) = (Caller::system(cx), Path::new(path, cx).ok()?);
        caller.resolve(&path, Links::Follow, cx).ok().filter(|entry| entry.inode.kind == Kind::Regular)?;
        caller.open(&path, O_RDONLY | O_NONBLOCK, 0, cx).ok()
    };
    Streams { input: None, outputs: [open(b"/etc/passwd"), open(b"/etc/group")], terminal: None }
}

fn list_processes(cx: &mut Context) -> Result<Streams, Refusal> {
    let mut write = || {
        let (list, open) = (processes::list_others(cx)?.encode(), open_memory_file(b"top", 0o600, false, cx)?);
        open.file.write_at(&open, &mut Source::slice(&list), 0, cx).map(|_| open)
    };
    let list = write().map_err(|error| format!("the guest can't read its /proc ({error:?})"))?;
    Ok(Streams { input: None, outputs: [Some(list), None], terminal: None })
}

fn open_pipes(cx: &mut Context) -> Result<Streams> {
    let ([stdin, input], [output, stdout], [errors, stderr]) =
        (pipe::pair(0, cx)?, pipe::pair(0, cx)?, pipe::pair(0, cx)?);
    (0..).zip([stdin, stdout, stderr]).try_for_each(|(number, end)| cx.descriptors().put(number, end, false, cx))?;
    Ok(Streams { input: Some(input), outputs: [Some(output), Some(errors)], terminal: None })
}

/// podman goes by these words to exit with 127 or 126.
fn cause(error: Errno) -> String {
    match error {
        Errno::ENOENT => "no such file or directory".into(),
        Errno::EACCES => "permission denied".into(),
        Errno::EPERM => "operation not permitted".into(),
        Errno::ENOEXEC => "it is no x86-64 Linux program or #! script".into(),
        _ => format!("{error:?}"),
    }
}
