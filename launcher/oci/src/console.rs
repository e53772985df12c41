//! A container's terminal, whose master goes to the caller or stays with `run`.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use nabla_streams::terminal::{Pty, Size};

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
