//! A process that tells the library OS of each new size. It takes no input from the guest, and ends with it.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use nabla_host::helpers::TERMINAL_WATCHER;
use nabla_host::process::own_pidfd;
use nabla_host::signals::{Set, SignalFd};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::process::ioctl_tiocsctty;
use solo5_abi::linux::{RESIZE_CODE, RESIZE_SIGNAL};

use super::Size;

const _: () = assert!(RESIZE_SIGNAL == 64, "terminal-watcher.toml allows only this signal");

pub fn start(terminal: &OwnedFd) -> io::Result<()> {
    let guest = own_pidfd()?;
    Set::of(&[RESIZE_SIGNAL]).block();
    // The program may ask before the watcher has run.
    let size = tell(&guest, terminal, None)?;
    let kept = [guest.as_raw_fd(), terminal.as_raw_fd()];
    TERMINAL_WATCHER.fork(&kept, || watch(&guest, terminal, size).is_err().into()).map(drop)
}

fn watch(guest: &OwnedFd, terminal: &OwnedFd, mut size: Size) -> io::Result<()> {
    let resizes = SignalFd::new(Set::of(&[libc::SIGWINCH]))?;
    // Only the processes whose controlling terminal it is hear of a new size.
    ioctl_tiocsctty(terminal)?;
    // Root stays root, as the guest becomes a user of its own, whom no other may signal.
    TERMINAL_WATCHER.filter().and_then(|filter| filter.install()).map_err(io::Error::other)?;
    loop {
        size = tell(guest, terminal, Some(size))?;
        let mut watched = [PollFd::new(guest, PollFlags::IN), PollFd::new(&resizes, PollFlags::IN)];
        retry_on_intr(|| poll(&mut watched, None))?;
        if !watched[0].revents().is_empty() {
            return Ok(());
        }
        resizes.next()?;
    }
}

/// Sends the size unless it is the one `known`, and returns it.
fn tell(guest: &OwnedFd, terminal: &OwnedFd, known: Option<Size>) -> io::Result<Size> {
    let size = Size::of(terminal).ok_or(io::ErrorKind::BrokenPipe)?;
    if known != Some(size) {
        queue_signal(guest, RESIZE_SIGNAL, RESIZE_CODE, i32::from(size.rows) << 16 | i32::from(size.columns))?;
    }
    Ok(size)
}

pub fn queue_signal(guest: &OwnedFd, signal: i32, code: i32, value: i32) -> io::Result<()> {
    // A `siginfo_t` in words: the signal, its code, and where `sigqueue` puts its value.
    let mut info = [0; 32];
    (info[0], info[2], info[6]) = (signal, code, value);
    // SAFETY: the kernel reads those 128 bytes.
    match unsafe { libc::syscall(libc::SYS_pidfd_send_signal, guest.as_raw_fd(), i64::from(signal), &info, 0) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
