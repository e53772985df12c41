//! A container's terminal, whose master goes to the caller or stays with `run`.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::thread::{self, JoinHandle};

use nabla_streams::terminal::{Pty, RawMode, Size};

use crate::config::Process;
use crate::{Error, Result, cannot, failed_to};

#[derive(Default)]
pub struct Console {
    pub slave: Option<OwnedFd>,
    /// Only if no socket has taken it.
    pub master: Option<OwnedFd>,
}

impl Console {
    /// `is_attended` says that this command stays for as long as the process, and `is_raw` that the guest edits lines.
    pub fn open(process: &Process, socket: Option<&Path>, is_attended: bool, is_raw: bool) -> Result<Self> {
        match (process.terminal, socket) {
            (false, None) => return Ok(Self::default()),
            (false, Some(_)) => return Err(Error::NoTerminal),
            (true, None) if !is_attended => return Err(Error::NoConsoleSocket),
            (true, _) => {}
        }
        let given = process.console_size.map(|size| Size { rows: size.height, columns: size.width });
        let size = given.or_else(|| Size::of(io::stdin()).filter(|_| socket.is_none())).unwrap_or_default();
        let Pty { master, slave } = Pty::open(size).map_err(failed_to("open a terminal"))?;
        // The caller may type at once.
        is_raw.then(|| nabla_streams::terminal::make_raw(&slave)).transpose().map_err(failed_to("open a terminal"))?;
        socket
            .map(|path| {
                nabla_streams::terminal::send_master(path, &master).map_err(cannot("send the terminal to", path))
            })
            .transpose()?;
        Ok(Self { slave: Some(slave), master: socket.is_none().then_some(master) })
    }
}

/// Joins a master to our own standard streams.
pub struct Relay {
    master: File,
    output: JoinHandle<()>,
    _raw: Option<RawMode<io::Stdin>>,
}

impl Relay {
    pub fn start(master: OwnedFd) -> io::Result<Self> {
        let master = File::from(master);
        let (to_guest, from_guest) = (master.try_clone()?, master.try_clone()?);
        let _raw = RawMode::enter(io::stdin()).ok();
        thread::spawn(|| pass(io::stdin(), to_guest));
        Ok(Self { master, output: thread::spawn(|| pass(from_guest, io::stdout())), _raw })
    }

    pub fn resize(&self) {
        Size::of(io::stdin()).map(|size| size.apply(&self.master));
    }

    /// Waits until every slave is closed, and what they wrote is shown.
    pub fn finish(self) {
        _ = self.output.join();
    }
}

fn pass(mut from: impl Read, mut to: impl Write) {
    let mut buffer = [0; 4096];
    while let Ok(count @ 1..) = from.read(&mut buffer)
        && to.write_all(&buffer[..count]).and_then(|()| to.flush()).is_ok()
    {}
}
