//! The host's side of a guest's terminal. A guest has no `ioctl`, so its settings and its size are dealt with here.

mod master;
mod watcher;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;

pub use master::relay_master;
use nabla_host::descriptors;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, OptionalActions, Termios, Winsize};
use rustix::{process, stdio};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Size {
    pub rows: u16,
    pub columns: u16,
}

impl Size {
    /// None for what isn't a terminal.
    pub fn of(terminal: impl AsFd) -> Option<Self> {
        termios::tcgetwinsize(terminal).ok().map(|size| Self { rows: size.ws_row, columns: size.ws_col })
    }

    /// That of this process's own output or input.
    pub fn of_own_terminal() -> Option<Self> {
        Self::of(stdio::stdout()).or_else(|| Self::of(stdio::stdin()))
    }

    pub fn apply(self, terminal: impl AsFd) -> io::Result<()> {
        let size = Winsize { ws_row: self.rows, ws_col: self.columns, ws_xpixel: 0, ws_ypixel: 0 };
        Ok(termios::tcsetwinsize(terminal, size)?)
    }
}

pub struct Pty {
    pub master: OwnedFd,
    pub slave: OwnedFd,
}

impl Pty {
    pub fn open(size: Size) -> io::Result<Self> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = pty::openpt(flags)?;
        pty::unlockpt(&master)?;
        size.apply(&master)?;
        Ok(Self { slave: pty::ioctl_tiocgptpeer(&master, flags)?, master })
    }
}

/// Keeps a terminal from editing, echoing or acting on what passes through it, until it is dropped.
pub struct RawMode<T: AsFd> {
    terminal: T,
    before: Termios,
}

impl<T: AsFd> RawMode<T> {
    pub fn enter(terminal: T) -> io::Result<Self> {
        make_raw(&terminal).map(|before| Self { terminal, before })
    }
}

impl<T: AsFd> Drop for RawMode<T> {
    fn drop(&mut self) {
        // It fails only for a terminal that has hung up.
        _ = termios::tcsetattr(&self.terminal, OptionalActions::Now, &self.before);
    }
}

/// Returns the settings that it had.
pub fn make_raw(terminal: impl AsFd) -> io::Result<Termios> {
    let before = termios::tcgetattr(&terminal)?;
    let mut raw = before.clone();
    raw.make_raw();
    termios::tcsetattr(terminal, OptionalActions::Now, &raw)?;
    Ok(before)
}

/// Hands the master to the caller of an OCI runtime, who listens on `--console-socket`.
pub fn send_master(socket: &Path, master: impl AsFd) -> io::Result<()> {
    descriptors::send(UnixStream::connect(socket)?, b"/dev/ptmx", &[master.as_fd()])
}

/// Tells the guest of that pidfd that nobody reads what its terminal shows any more. A Linux guest's writers then get
/// `SIGPIPE`, and a unikernel ends by it, as with a pipe.
pub fn report_reader_gone(guest: &OwnedFd) -> io::Result<()> {
    watcher::queue_signal(guest, libc::SIGPIPE, solo5_abi::linux::READER_GONE_CODE, 0)
}

/// Who edits lines, echoes, and turns Ctrl-C into a signal.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Discipline {
    /// The host's kernel, for a unikernel.
    Host,
    /// The library OS, whose launch message must say so.
    Guest,
}

/// Makes `slave` the standard streams of this process, which has one thread and is about to become the guest.
pub fn adopt(slave: OwnedFd, discipline: Discipline) -> io::Result<()> {
    // It fails for a process that leads a session already.
    _ = process::setsid();
    match discipline {
        Discipline::Host => process::ioctl_tiocsctty(&slave)?,
        Discipline::Guest => make_raw(&slave).and_then(|_| watcher::start(&slave))?,
    }
    stdio::dup2_stdin(&slave)?;
    stdio::dup2_stdout(&slave)?;
    Ok(stdio::dup2_stderr(&slave)?)
}
