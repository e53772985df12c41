//! A guest's standard streams: pipes, or a terminal.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::OwnedFd;

use nabla_streams::terminal::{Discipline, Pty, Size};
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};

use crate::attach::DEFAULT_SIZE;
use crate::log::Stream;
use crate::record::Record;

/// The monitor's ends, which never block.
#[derive(Default)]
pub struct Streams {
    /// These are for the logger to read.
    pub outputs: Vec<(Stream, File)>,
    pub input: Option<File>,
    /// Input that the guest has yet to take.
    pub pending: Vec<u8>,
    /// The input is to be closed once it has.
    pub is_ending: bool,
    terminal: Option<File>,
}

/// The guest's ends. Where there is none, it keeps the stream that it has.
#[derive(Default)]
pub struct GuestEnds {
    pipes: [Option<OwnedFd>; 3],
    terminal: Option<OwnedFd>,
}

fn without_blocking(end: impl Into<OwnedFd>) -> io::Result<File> {
    let end = end.into();
    fcntl_setfl(&end, OFlags::NONBLOCK)?;
    Ok(end.into())
}

impl Streams {
    pub fn new(record: &Record, size: Option<Size>, input: Option<OwnedFd>) -> io::Result<(Self, GuestEnds)> {
        if record.terminal {
            return Self::terminal(size);
        }
        let (mut ours, mut theirs) = Self::pipes([Stream::Output, Stream::Errors])?;
        if input.is_some() {
            theirs.pipes[0] = input;
        } else if record.interactive {
            let (reader, writer) = io::pipe()?;
            (ours.input, theirs.pipes[0]) = (Some(without_blocking(writer)?), Some(reader.into()));
        }
        Ok((ours, theirs))
    }

    pub fn pipes(streams: impl IntoIterator<Item = Stream>) -> io::Result<(Self, GuestEnds)> {
        let (mut ours, mut theirs) = (Self::default(), GuestEnds::default());
        for stream in streams {
            let (reader, writer) = io::pipe()?;
            ours.outputs.push((stream, without_blocking(reader)?));
            theirs.pipes[stream as usize] = Some(writer.into());
        }
        Ok((ours, theirs))
    }

    fn terminal(size: Option<Size>) -> io::Result<(Self, GuestEnds)> {
        let Pty { master, slave } = Pty::open(size.unwrap_or(DEFAULT_SIZE))?;
        let master = without_blocking(master)?;
        let (outputs, input) = (vec![(Stream::Output, master.try_clone()?)], Some(master.try_clone()?));
        let theirs = GuestEnds { terminal: Some(slave), ..GuestEnds::default() };
        Ok((Self { outputs, input, terminal: Some(master), ..Self::default() }, theirs))
    }

    pub fn resize(&self, size: Size) {
        _ = self.terminal.as_ref().map(|master| size.apply(master));
    }

    pub fn write(&mut self) {
        match self.input.as_mut().filter(|_| !self.pending.is_empty()).map(|input| input.write(&self.pending)) {
            Some(Ok(count)) => drop(self.pending.drain(..count)),
            Some(Err(cause)) if cause.kind() == ErrorKind::WouldBlock => {}
            _ => self.pending.clear(),
        }
        if self.is_ending && self.pending.is_empty() {
            self.input = None;
        }
    }
}

impl GuestEnds {
    pub fn install(self, is_linux: bool) -> io::Result<()> {
        if let Some(terminal) = self.terminal {
            let discipline = if is_linux { Discipline::Guest } else { Discipline::Host };
            return nabla_streams::terminal::adopt(terminal, discipline);
        }
        let [input, output, errors] = self.pipes;
        input.map(dup2_stdin).transpose()?;
        output.map(dup2_stdout).transpose()?;
        errors.map(dup2_stderr).transpose()?;
        Ok(())
    }
}
