//! How the container's process and a command take turns. A turn ends with a line: empty, or what went wrong.

use std::fmt::Display;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::net::UnixStream;

use rustix::net::{SendFlags, send};

use crate::{Error, Result};

pub struct Channel(pub UnixStream);

impl Channel {
    /// If the other side is gone, the next [`Channel::wait`] says so.
    pub fn proceed(&self) {
        self.fail("");
    }

    pub fn fail(&self, why: impl Display) {
        _ = send(&self.0, format!("{}\n", why.to_string().replace('\n', " ")).as_bytes(), SendFlags::NOSIGNAL);
    }

    pub fn wait(&self) -> Result<()> {
        self.wait_or_end()?.then_some(()).ok_or(Error::InitEnded)
    }

    /// False if the other side has closed its end.
    pub fn wait_or_end(&self) -> Result<bool> {
        let mut line = String::new();
        _ = BufReader::new((&self.0).take(1 << 20)).read_line(&mut line);
        if line.trim().is_empty() { Ok(!line.is_empty()) } else { Err(Error::FromInit(line.trim().into())) }
    }
}
