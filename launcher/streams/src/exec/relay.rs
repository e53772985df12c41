//! Passes packets between a guest and its clients. Of what the guest sends, it reads only the session's number.

use std::os::fd::{BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::path::Path;
use std::{fs, io};

use libos_launch::exec::{LARGEST_PACKET, SESSION_SIZE, ToGuest};
use nabla_host::helpers::EXEC_RELAY;
use nabla_host::privileges;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, fcntl_dupfd_cloexec, read, retry_on_intr, write};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use rustix::stdio;

use super::{SOCKET, socket_in};

pub const MOST_CLIENTS: usize = 256;

/// Call it in the process that is about to become the guest, which has one thread, and give the guest the socket.
///
/// Whoever can reach `folder` can run anything in the guest. The relay is the caller's child, and ends with the guest.
pub fn offer(folder: &Path) -> io::Result<RawFd> {
    _ = fs::remove_file(folder.join(SOCKET));
    let listener =
        socket_in(folder, |socket, address| net::bind(socket, address).and_then(|()| net::listen(socket, 128)))?;
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let (guests, ours) = net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
    // SAFETY: the process has one thread, and the child never returns.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()),
        0 => {
            let status = live(&ours, &listener).is_err();
            // SAFETY: always sound.
            unsafe { libc::_exit(status.into()) }
        }
        _ => Ok(guests.into_raw_fd()),
    }
}

fn live(guest: &OwnedFd, listener: &OwnedFd) -> io::Result<()> {
    // Either may be a standard stream's number already.
    let (guest, listener) =
        (fcntl_dupfd_cloexec(guest, 3)?.into_raw_fd(), fcntl_dupfd_cloexec(listener, 3)?.into_raw_fd());
    // SAFETY: nothing here uses another descriptor again, or a signal.
    let listener = unsafe {
        libc::dup2(guest, 0);
        libc::dup2(listener, 1);
        libc::syscall(libc::SYS_close_range, 2, u32::MAX, 0);
        libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_SETMASK, &u64::MAX, 0, 8);
        libc::prctl(libc::PR_SET_NAME, c"solo5-exec".as_ptr());
        OwnedFd::from_raw_fd(1)
    };
    let (clients, hang_up) = (Vec::with_capacity(MOST_CLIENTS), ToGuest::HangUp.encode());
    let mut relay = Relay { guest: stdio::stdin(), listener, clients, last_session: 0, waiting: 0, hang_up };
    let mut buffers = [vec![0; LARGEST_PACKET], vec![0; LARGEST_PACKET]];
    // Most guests never get a client, and nothing is read before then. So no start pays for compiling the filter.
    privileges::give_up().map_err(io::Error::other)?;
    let mut first =
        [PollFd::from_borrowed_fd(relay.guest, PollFlags::empty()), PollFd::new(&relay.listener, PollFlags::IN)];
    retry_on_intr(|| poll(&mut first, None))?;
    if !first[0].revents().is_empty() {
        return Ok(());
    }
    let filter = EXEC_RELAY.filter().map_err(io::Error::other)?;
    filter.install().map_err(io::Error::other)?;
    loop {
        let [inbound, outbound] = &mut buffers;
        retry_on_intr(|| relay.step(inbound, outbound))?;
    }
}

struct Relay {
    guest: BorrowedFd<'static>,
    listener: OwnedFd,
    /// Each with its session. One that has been heard goes to the back.
    clients: Vec<(u32, OwnedFd)>,
    last_session: u32,
    /// The length of a packet that the guest has no room for yet. Meanwhile no client is heard.
    waiting: usize,
    hang_up: Vec<u8>,
}

impl Relay {
    /// It fails when the guest has ended. It allocates nothing, which the filter wouldn't allow.
    fn step(&mut self, inbound: &mut [u8], outbound: &mut [u8]) -> Result<(), Errno> {
        let mut watched: [_; 2 + MOST_CLIENTS] = std::array::from_fn(|index| match index {
            0 if self.waiting == 0 => PollFd::from_borrowed_fd(self.guest, PollFlags::IN),
            0 => PollFd::from_borrowed_fd(self.guest, PollFlags::IN | PollFlags::OUT),
            1 => PollFd::new(&self.listener, PollFlags::IN),
            _ => PollFd::new(self.clients.get(index - 2).map_or(&self.listener, |(_, socket)| socket), PollFlags::IN),
        });
        let watched = &mut watched[..if self.waiting == 0 { 2 + self.clients.len() } else { 1 }];
        poll(watched, None)?;
        let is_ready = |watch: &PollFd| !watch.revents().is_empty();
        let (has_caller, speaker) = (watched.get(1).is_some_and(is_ready), watched.iter().skip(2).position(is_ready));

        if let Some(index) = speaker {
            self.hear(index, inbound);
        }
        if self.waiting != 0 && write(self.guest, &inbound[..self.waiting]) != Err(Errno::AGAIN) {
            self.waiting = 0;
        }
        if has_caller
            && let Ok(socket) = net::accept_with(&self.listener, SocketFlags::NONBLOCK)
            && self.clients.len() < MOST_CLIENTS
        {
            self.last_session = self.last_session.wrapping_add(1);
            self.clients.push((self.last_session, socket));
        }
        match read(self.guest, &mut *outbound) {
            Ok(0) => return Err(Errno::PIPE),
            Ok(length) => self.deliver(&outbound[..length]),
            Err(Errno::AGAIN | Errno::CONNRESET) => {}
            Err(errno) => return Err(errno),
        }
        Ok(())
    }

    fn hear(&mut self, index: usize, inbound: &mut [u8]) {
        let (session, socket) = self.clients.remove(index);
        let (number, packet) = inbound.split_at_mut(SESSION_SIZE);
        number.copy_from_slice(&session.to_le_bytes());
        let length = match read(&socket, &mut *packet) {
            Ok(length @ 1..) => {
                self.clients.push((session, socket));
                length
            }
            _ => {
                packet[..self.hang_up.len()].copy_from_slice(&self.hang_up);
                self.hang_up.len()
            }
        };
        self.waiting = SESSION_SIZE + length;
    }

    /// A guest that keeps to the window never fills a client's socket. If it does, that session ends.
    fn deliver(&self, packet: &[u8]) {
        if let Some((number, rest)) = packet.split_first_chunk()
            && let Some((_, socket)) = self.clients.iter().find(|(session, _)| *session == u32::from_le_bytes(*number))
            && write(socket, rest).is_err()
        {
            _ = net::shutdown(socket, net::Shutdown::Both);
        }
    }
}
