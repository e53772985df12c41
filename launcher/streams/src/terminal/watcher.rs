//! A process that tells the library OS of each new size. It takes no input from the guest, and ends with it.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr::null_mut;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::process::{self, PidfdFlags};
use solo5_abi::linux::{RESIZE_CODE, RESIZE_SIGNAL};

use super::Size;

pub fn start(terminal: &OwnedFd) -> io::Result<()> {
    let guest = process::pidfd_open(process::getpid(), PidfdFlags::empty())?;
    block(RESIZE_SIGNAL);
    // The program may ask before the watcher has run.
    let size = tell(&guest, terminal.as_fd(), None)?;
    // SAFETY: the process has one thread, and the child never returns.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()),
        0 => {
            let status = watch(&guest, terminal, size).is_err();
            // SAFETY: always sound.
            unsafe { libc::_exit(status.into()) }
        }
        _ => Ok(()),
    }
}

fn watch(guest: &OwnedFd, terminal: &OwnedFd, mut size: Size) -> io::Result<()> {
    close_all_but([guest.as_raw_fd(), terminal.as_raw_fd()].map(i32::cast_unsigned));
    // SAFETY: the set is valid, and the result is a new descriptor or -1.
    let resizes = match unsafe { libc::signalfd(-1, &block(libc::SIGWINCH), 0) } {
        -1 => return Err(io::Error::last_os_error()),
        // SAFETY: as above.
        descriptor => unsafe { OwnedFd::from_raw_fd(descriptor) },
    };
    // Only the processes whose controlling terminal it is hear of a new size.
    process::setsid()?;
    process::ioctl_tiocsctty(terminal)?;
    loop {
        size = tell(guest, terminal.as_fd(), Some(size))?;
        let mut watched = [PollFd::new(guest, PollFlags::IN), PollFd::new(&resizes, PollFlags::IN)];
        retry_on_intr(|| poll(&mut watched, None))?;
        if !watched[0].revents().is_empty() {
            return Ok(());
        }
        rustix::io::read(&resizes, &mut [0; size_of::<libc::signalfd_siginfo>()])?;
    }
}

/// Sends the size unless it is the one `known`, and returns it.
fn tell(guest: &OwnedFd, terminal: BorrowedFd, known: Option<Size>) -> io::Result<Size> {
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
    match unsafe { libc::syscall(libc::SYS_pidfd_send_signal, guest.as_raw_fd(), signal, &info, 0) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Returns the set of that one signal.
fn block(signal: i32) -> libc::sigset_t {
    let mut set = MaybeUninit::uninit();
    // SAFETY: the first call fills the set.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        libc::sigaddset(set.as_mut_ptr(), signal);
        libc::sigprocmask(libc::SIG_BLOCK, set.as_ptr(), null_mut());
        set.assume_init()
    }
}

/// A pipe or a lock that stayed open here would seem to be the guest's still.
fn close_all_but(mut kept: [u32; 2]) {
    kept.sort_unstable();
    for range in [0..kept[0], kept[0] + 1..kept[1], kept[1] + 1..u32::MAX].into_iter().filter(|it| !it.is_empty()) {
        // SAFETY: their owners are never dropped in this process.
        unsafe { libc::syscall(libc::SYS_close_range, range.start, range.end - 1, 0) };
    }
}
