//! File descriptors: naming them by path, passing them to another process, and closing those that were inherited.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::path::{Path, PathBuf};

use rustix::fs::{FileType, Mode, OFlags, fcntl_getfl, fstat, major};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{self, RecvFlags, ReturnFlags, SendFlags, SocketAddrUnix};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};

/// The folder in which a descriptor's number is a path to its file.
pub const FOLDER: &str = "/proc/self/fd";
/// Room for the most descriptors that one packet carries.
const SPACE: usize = rustix::cmsg_space!(ScmRights(4));

/// A path that names this file for as long as the descriptor is open, even if the file is replaced or removed.
pub fn path(file: &impl AsFd) -> PathBuf {
    format!("{FOLDER}/{}", file.as_fd().as_raw_fd()).into()
}

/// Binds or connects a socket that is in `folder`, however long that path is.
pub fn in_folder(
    folder: &Path,
    name: &str,
    act: impl FnOnce(&SocketAddrUnix) -> rustix::io::Result<()>,
) -> io::Result<()> {
    let folder = File::open(folder)?;
    Ok(act(&SocketAddrUnix::new(path(&folder).join(name))?)?)
}

/// Opens the same file anew. Unlike a duplicate, the result has flags, an offset and locks of its own.
pub fn reopen(file: impl AsFd, flags: OFlags) -> io::Result<OwnedFd> {
    Ok(rustix::fs::open(path(&file), flags | OFlags::CLOEXEC, Mode::empty())?)
}

/// Opens a pipe or a pseudo-terminal anew, for writes that don't wait. `None` for anything else, or for another user's.
///
/// `O_NONBLOCK` belongs to an open file, which the caller's shell and the rest of its pipeline share with us, and which
/// they expect to block.
pub fn reopen_without_blocking(output: BorrowedFd) -> Option<OwnedFd> {
    /// The major numbers of `/dev/pts`. To open another terminal's name, such as `/dev/ptmx`, may give another terminal.
    const PSEUDO_TERMINALS: std::ops::RangeInclusive<u32> = 136..=143;
    fstat(output).ok().filter(|status| match FileType::from_raw_mode(status.st_mode) {
        FileType::CharacterDevice => PSEUDO_TERMINALS.contains(&major(status.st_rdev)),
        kind => kind == FileType::Fifo,
    })?;
    fcntl_getfl(output).ok().filter(|flags| flags.intersects(OFlags::WRONLY | OFlags::RDWR))?;
    reopen(output, OFlags::WRONLY | OFlags::NONBLOCK | OFlags::NOCTTY).ok()
}

/// Closes every descriptor that isn't in `kept`, the standard streams included.
///
/// # Safety
/// No owner of another descriptor uses or drops it afterwards.
pub unsafe fn close_all_but(kept: &[RawFd]) {
    let mut kept: Vec<_> = kept.iter().map(|number| number.cast_unsigned()).collect();
    kept.sort_unstable();
    let mut first = 0;
    for number in kept.into_iter().chain([u32::MAX]) {
        if number > first {
            // SAFETY: the caller's promise.
            unsafe { libc::syscall(libc::SYS_close_range, first, number - 1, 0) };
        }
        first = number.saturating_add(1);
    }
}

/// Lets this process, and those that it starts, have as many as the hard limit allows.
pub fn raise_limit() {
    let most = getrlimit(Resource::Nofile).maximum;
    // It fails only if the hard limit is above `fs.nr_open`, and then the old limit serves.
    _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
}

/// Lets go of the caller's standard streams, whose end it may be waiting for, and of its working folder.
pub fn release_streams() -> io::Result<()> {
    std::env::set_current_dir("/")?;
    let nothing = File::options().read(true).write(true).open("/dev/null")?;
    Ok(dup2_stdin(&nothing).and(dup2_stdout(&nothing)).and(dup2_stderr(&nothing))?)
}

/// Opens `/dev/null` as each standard stream that is closed. Otherwise a disk could be opened as descriptor 1, and
/// get the console's output.
pub fn open_missing_streams() {
    for descriptor in 0..3 {
        // SAFETY: neither call touches our memory, and `open` takes the lowest free number.
        unsafe {
            if libc::fcntl(descriptor, libc::F_GETFD) < 0 && libc::open(c"/dev/null".as_ptr(), libc::O_RDWR) < 0 {
                libc::_exit(1);
            }
        }
    }
}

/// Closes what came through the last exec, but for the standard streams and those in `kept`.
///
/// # Safety
/// Every descriptor that this program owns is closed on exec.
pub unsafe fn close_inherited_but(kept: &[RawFd]) -> io::Result<()> {
    let open = std::fs::read_dir(FOLDER)?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    for number in open.filter(|number| *number > 2 && !kept.contains(number)).collect::<Vec<RawFd>>() {
        // SAFETY: by the caller's promise, nothing owns one that lacks the flag.
        unsafe {
            if libc::fcntl(number, libc::F_GETFD) == 0 {
                libc::close(number);
            }
        }
    }
    Ok(())
}

/// Sends one packet on a Unix socket, with up to four descriptors.
pub fn send(socket: impl AsFd, bytes: &[u8], descriptors: &[BorrowedFd]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); SPACE];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !descriptors.is_empty() && !control.push(SendAncillaryMessage::ScmRights(descriptors)) {
        return Err(Errno::MSGSIZE.into());
    }
    retry_on_intr(|| net::sendmsg(&socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL))?;
    Ok(())
}

/// Receives one packet, and returns its length and its descriptors. The length is 0 once the other end has closed.
pub fn receive(socket: impl AsFd, buffer: &mut [u8]) -> io::Result<(usize, Vec<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); SPACE];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let packet = loop {
        match net::recvmsg(&socket, &mut [IoSliceMut::new(buffer)], &mut control, RecvFlags::CMSG_CLOEXEC) {
            // A peer that closes with our packets unread causes one reset, ahead of its own last packets.
            Err(Errno::INTR | Errno::CONNRESET) => {}
            result => break result?,
        }
    };
    let rights = control.drain().filter_map(|message| match message {
        RecvAncillaryMessage::ScmRights(descriptors) => Some(descriptors),
        _ => None,
    });
    let descriptors = rights.flatten().collect();
    if packet.flags.intersects(ReturnFlags::TRUNC | ReturnFlags::CTRUNC) {
        return Err(Errno::MSGSIZE.into());
    }
    Ok((packet.bytes, descriptors))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::process::succeeds_in_child;

    #[test]
    fn only_the_kept_descriptors_stay_open() {
        assert!(succeeds_in_child(|| {
            // SAFETY: the child owns none of these numbers, and ends without dropping anything.
            let open: Vec<_> = unsafe {
                (3..40).for_each(|number| _ = libc::dup2(2, number));
                close_all_but(&[30, 7, 2, 8, 7]);
                (0..1024).filter(|number| libc::fcntl(*number, libc::F_GETFD) >= 0).collect()
            };
            open == [2, 7, 8, 30]
        }));
    }
}
