//! One process that the host has asked for, and the thread that carries its streams.

use alloc::collections::VecDeque;
use alloc::format;
use alloc::rc::Rc;
use alloc::string::String;
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};

use libos_launch::exec::{FromGuest, LARGEST_REQUEST, PIECE, Request, ToGuest, WINDOW};
use linux_raw_sys::general::{O_NONBLOCK, O_RDONLY, POLLERR, SI_USER, SIGKILL};

use super::command;
use crate::file::OpenFile;
use crate::fs::attributes::Kind;
use crate::fs::walk::{Caller, Links, Path};
use crate::fs::{pipe, terminal};
use crate::platform::NetDevice;
use crate::signal::{self, Info};
use crate::task::{self, Process};
use crate::user::{Sink, Source};
use crate::wait::{WaitQueue, current_watcher};
use crate::{Errno, Result, descriptors, sched};

/// More than its pipes can have held when the process ended. A child of its may go on writing for ever.
const LAST_BYTES: usize = 2 << 20;

pub struct Session {
    number: u32,
    device: Rc<dyn NetDevice>,
    request: RefCell<Vec<u8>>,
    process: RefCell<Option<Rc<Process>>>,
    /// Set by the new process: our ends of its streams, or why it can't run.
    outcome: RefCell<Option<Result<Streams, String>>>,
    input: RefCell<VecDeque<Vec<u8>>>,
    /// Packets of output that the client hasn't acknowledged.
    on_their_way: Cell<usize>,
    size: Cell<Option<(u16, u16)>>,
    has_hung_up: Cell<bool>,
    /// The set of those of descriptors 1 and 2 that the client can't pass on any more.
    unread: Cell<u8>,
    /// Woken when any of those changes.
    news: WaitQueue,
}

/// Each is dropped at its end. A terminal's master is both `input` and the first of `outputs`.
struct Streams {
    input: Option<Rc<OpenFile>>,
    outputs: [Option<Rc<OpenFile>>; 2],
    /// Closing it would hang up on the process.
    terminal: Option<Rc<OpenFile>>,
}

impl Session {
    pub fn new(number: u32, device: Rc<dyn NetDevice>) -> Self {
        let (request, process, outcome, input, on_their_way, size, has_hung_up, unread, news) = Default::default();
        Self { number, device, request, process, outcome, input, on_their_way, size, has_hung_up, unread, news }
    }

    /// It doesn't block.
    pub fn take(self: &Rc<Self>, packet: ToGuest) {
        match packet {
            ToGuest::Request(piece) if self.request.borrow().len() < LARGEST_REQUEST => {
                self.request.borrow_mut().extend(piece);
            }
            ToGuest::Input(bytes) if self.input.borrow().len() <= WINDOW => {
                self.input.borrow_mut().push_back(bytes.into())
            }
            ToGuest::Request(_) | ToGuest::Input(_) => {}
            ToGuest::Start => self.start().unwrap_or_else(|why| self.send(FromGuest::Refused(why.as_bytes()))),
            ToGuest::OutputTaken => self.on_their_way.set(self.on_their_way.get().saturating_sub(1)),
            ToGuest::Signal(number) => self.signal(number.into()),
            ToGuest::Resize { rows, columns } => self.size.set(Some((rows, columns))),
            ToGuest::ReaderGone(stream) => self.unread.update(|set| set | 1 << (stream & 3)),
            ToGuest::HangUp => {
                self.has_hung_up.set(true);
                self.signal(SIGKILL);
            }
        }
        self.news.wake(0);
    }

    fn send(&self, packet: FromGuest) {
        _ = self.device.send(&packet.encode(self.number));
    }

    fn signal(&self, number: u32) {
        if let Some(process) = self.process.borrow().clone().filter(|_| (1..=signal::LAST).contains(&number)) {
            _ = signal::send_to_process(&process, Info::new(number, SI_USER as i32, [0, 0], 0));
        }
    }

    fn start(self: &Rc<Self>) -> Result<(), String> {
        let request = Request::decode(&self.request.take()).map_err(|error| format!("{error}"))?;
        let no_process = |error| match error {
            Errno::ENOSYS => "the guest may not fork, so it can't have a second process".into(),
            _ => format!("the guest has no room for another process ({error:?}); raise its limit"),
        };
        let (inside, outside) = (self.clone(), self.clone());
        let process = task::spawn(move || {
            let has_program = !request.arguments.is_empty();
            let outcome = if has_program { inside.become_program(&request) } else { Ok(open_accounts()) };
            let result = if has_program && outcome.is_ok() { Ok(()) } else { Err(Errno::ENOEXEC) };
            inside.outcome.replace(Some(outcome));
            inside.news.wake(0);
            result
        });
        let process = process.map_err(no_process)?;
        self.process.replace(Some(process.clone()));
        sched::spawn(move || outside.attend(&process)).inspect_err(|_| self.signal(SIGKILL)).map_err(no_process)
    }

    /// On the new process's thread.
    fn become_program(&self, request: &Request) -> Result<Streams, String> {
        command::become_user(request.user, request.group, &request.groups, &request.privileges)
            .map_err(|error| format!("can't apply the seccomp profile ({error:?})"))?;
        command::impose(request.umask, &request.limits);
        let streams = if request.terminal { self.open_terminal() } else { open_pipes() };
        let streams = streams.map_err(|error| format!("can't open the standard streams ({error:?})"))?;
        let folder = &request.working_folder;
        Path::new(folder)
            .and_then(|path| task::process().fs.change_directory(Caller::current().resolve(&path, Links::Follow)?))
            .map_err(|error| format!("can't work in '{}': {}", folder.escape_ascii(), cause(error)))?;
        let name = &request.arguments[0];
        command::execute(&request.arguments, &request.environment).map_err(|error| {
            let is_searched = error == Errno::ENOENT && !name.contains(&b'/');
            let why = if is_searched { "executable file not found in $PATH".into() } else { cause(error) };
            format!("can't execute '{}' in the guest: {why}", name.escape_ascii())
        })?;
        Ok(streams)
    }

    fn open_terminal(&self) -> Result<Streams> {
        let (master, slave) = terminal::open_pair()?;
        self.resize(&master);
        terminal::control(&slave)?;
        (0..3).try_for_each(|number| descriptors::put(number, slave.clone(), false))?;
        Ok(Streams { input: Some(master.clone()), outputs: [Some(master.clone()), None], terminal: Some(master) })
    }

    fn resize(&self, master: &OpenFile) {
        self.size.take().inspect(|&(rows, columns)| terminal::resize(master, rows, columns));
    }

    /// On a thread of its own, until the process has ended and nobody is left to write to its streams.
    fn attend(&self, process: &Process) {
        self.news.add(current_watcher());
        process.family.changed.add(current_watcher());
        while self.outcome.borrow().is_none() && process.ending().is_none() {
            sched::sleep_uninterruptibly(None);
        }
        let mut streams = match self.outcome.take().unwrap_or(Err("the process was killed as it started".into())) {
            Ok(streams) => streams,
            Err(why) => return self.send(FromGuest::Refused(why.as_bytes())),
        };
        self.send(FromGuest::Started);
        for end in streams.outputs.iter().chain([&streams.input]).flatten() {
            end.flags.set(end.flags.get() | O_NONBLOCK);
            end.file.wait_queue().inspect(|queue| queue.add(current_watcher()));
        }

        let (mut buffer, mut since_end, mut has_told) = (alloc::vec![0; PIECE], 0, false);
        while !self.has_hung_up.get() {
            streams.terminal.as_ref().inspect(|master| self.resize(master));
            self.close_unread(&mut streams);
            let ending = process.ending();
            let has_fed = self.feed(&mut streams.input);
            let has_room = self.on_their_way.get() < WINDOW;
            let sent = if has_room { self.drain(&mut streams.outputs, &mut buffer, ending.is_some()) } else { 0 };
            since_end += ending.map_or(0, |_| sent);
            match ending {
                Some(ending) if streams.outputs.iter().all(Option::is_none) => {
                    return self.send(FromGuest::Ended(ending.shell_status()));
                }
                Some(ending) if !has_told && (has_room && sent == 0 || since_end > LAST_BYTES) => {
                    has_told = true;
                    self.send(FromGuest::Exited(ending.shell_status()));
                }
                _ if sent == 0 && !has_fed => sched::sleep_uninterruptibly(None),
                _ => {}
            }
        }
    }

    /// Their writers get `SIGPIPE`.
    fn close_unread(&self, streams: &mut Streams) {
        let unread = self.unread.take();
        for (number, end) in (1..).zip(&mut streams.outputs) {
            end.take_if(|_| unread >> number & 1 != 0).inspect(|end| terminal::note_unread(end));
        }
    }

    /// Returns whether anything happened.
    fn feed(&self, end: &mut Option<Rc<OpenFile>>) -> bool {
        let Some(mut bytes) = self.input.borrow_mut().pop_front() else { return false };
        // Writing to a pipe that has no reader would send the guest's first process SIGPIPE.
        end.take_if(|end| bytes.is_empty() || end.file.readiness() & POLLERR != 0);
        let written = match end.as_ref().map(|end| end.file.write(end, &mut Source::slice(&bytes))) {
            Some(Ok(count)) => count,
            Some(Err(Errno::EAGAIN)) => 0,
            _ => bytes.len(),
        };
        if written == bytes.len() {
            self.send(FromGuest::InputTaken);
            return true;
        }
        bytes.drain(..written);
        self.input.borrow_mut().push_front(bytes);
        written > 0
    }

    /// Returns how many bytes it sent: up to a packet of each stream.
    fn drain(&self, ends: &mut [Option<Rc<OpenFile>>; 2], buffer: &mut [u8], has_ended: bool) -> usize {
        let mut sent = 0;
        for (index, end) in ends.iter_mut().enumerate() {
            match end.as_ref().map(|end| end.file.read(end, &mut Sink::slice(buffer))) {
                Some(Ok(count @ 1..)) => {
                    let bytes = &buffer[..count];
                    self.send(if index == 0 { FromGuest::Output(bytes) } else { FromGuest::Errors(bytes) });
                    self.on_their_way.set(self.on_their_way.get() + 1);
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
fn open_accounts() -> Streams {
    let open = |path: &[u8]| {
        let (caller, path) = (Caller::system(), Path::new(path).ok()?);
        caller.resolve(&path, Links::Follow).ok().filter(|entry| entry.inode.kind == Kind::Regular)?;
        caller.open(&path, O_RDONLY | O_NONBLOCK, 0).ok()
    };
    Streams { input: None, outputs: [open(b"/etc/passwd"), open(b"/etc/group")], terminal: None }
}

fn open_pipes() -> Result<Streams> {
    let ([stdin, input], [output, stdout], [errors, stderr]) = (pipe::pair(0)?, pipe::pair(0)?, pipe::pair(0)?);
    (0..).zip([stdin, stdout, stderr]).try_for_each(|(number, end)| descriptors::put(number, end, false))?;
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
