//! Passes packets between a guest and its clients. Of what the guest sends, it reads only the session's number.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::path::Path;
use std::{fs, io};

use libos_launch::exec::{BOOT_SESSION, LARGEST_PACKET, SESSION_SIZE, ToGuest};
use nabla_host::channel::Channel;
use nabla_host::helpers::EXEC_SERVER;
use nabla_host::signals::Set;
use nabla_host::{descriptors, privileges, process};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, fcntl_dupfd_cloexec, read, retry_on_intr, write};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use rustix::stdio;

use super::SOCKET;

pub const MOST_CLIENTS: usize = 256;

/// Call it in the process that is about to become the guest, which has one thread, and give the guest the socket.
///
/// Whoever can reach `folder` can run anything in the guest. The server is the caller's child, and ends with the guest.
/// `watcher` is the other end of a [`BootWatch`](super::BootWatch).
pub fn offer(folder: &Path, watcher: Option<OwnedFd>) -> io::Result<RawFd> {
    _ = fs::remove_file(folder.join(SOCKET));
    let listener = OwnedFd::from(Channel::unconnected()?);
    descriptors::in_folder(folder, SOCKET, |address| net::bind(&listener, address))?;
    net::listen(&listener, 128)?;
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let (guests, ours) = net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
    let kept: Vec<_> = [&ours, &listener].into_iter().chain(&watcher).map(AsRawFd::as_raw_fd).collect();
    EXEC_SERVER.fork(&kept, || serve(&ours, &listener, watcher.as_ref()).is_err().into())?;
    Ok(guests.into_raw_fd())
}

fn serve(guest: &OwnedFd, listener: &OwnedFd, watcher: Option<&OwnedFd>) -> io::Result<()> {
    Set::ALL.block();
    // The policy names the listener by this number, which another may have now.
    let guest = fcntl_dupfd_cloexec(guest, 3)?;
    let watcher = watcher.map(|it| fcntl_dupfd_cloexec(it, 3)).transpose()?;
    stdio::dup2_stdout(listener)?;
    let kept: Vec<_> = watcher.iter().chain([&guest]).map(AsRawFd::as_raw_fd).chain([stdio::raw_stdout()]).collect();
    // SAFETY: those that were lent to us aren't used again, and their owners are never dropped in this process.
    unsafe { descriptors::close_all_but(&kept) };
    let (mut clients, hang_up) = (Vec::with_capacity(MOST_CLIENTS), ToGuest::HangUp.encode());
    clients.extend(watcher.map(|socket| (BOOT_SESSION, socket)));
    let mut server =
        Server { guest, listener: stdio::stdout(), clients, last_session: BOOT_SESSION, waiting: 0, hang_up };
    let [mut inbound, mut outbound] = [vec![0; LARGEST_PACKET], vec![0; LARGEST_PACKET]];
    // Most guests never get a client, and nothing is read before then. So their starts don't compile the filter.
    privileges::give_up().map_err(io::Error::other)?;
    if server.clients.is_empty() {
        let mut first = [PollFd::new(&server.guest, PollFlags::empty()), PollFd::new(&server.listener, PollFlags::IN)];
        retry_on_intr(|| poll(&mut first, None))?;
        if !first[0].revents().is_empty() {
            return Ok(());
        }
    }
    EXEC_SERVER.confine().map_err(io::Error::other)?;
    while retry_on_intr(|| server.step(&mut inbound, &mut outbound)).is_ok() {}
    // Giving the buffers back could take a call that the filter refuses.
    process::exit(0)
}

struct Server {
    guest: OwnedFd,
    listener: BorrowedFd<'static>,
    /// Each with its session. One that has been heard goes to the back.
    clients: Vec<(u32, OwnedFd)>,
    last_session: u32,
    /// The length of a packet that the guest has no room for yet. Meanwhile no client is heard.
    waiting: usize,
    hang_up: Vec<u8>,
}

impl Server {
    /// It fails when the guest has ended. It allocates nothing, which the filter wouldn't allow.
    fn step(&mut self, inbound: &mut [u8], outbound: &mut [u8]) -> Result<(), Errno> {
        let mut watched: [_; 2 + MOST_CLIENTS] = std::array::from_fn(|index| match index {
            0 if self.waiting == 0 => PollFd::new(&self.guest, PollFlags::IN),
            0 => PollFd::new(&self.guest, PollFlags::IN | PollFlags::OUT),
            1 => PollFd::new(&self.listener, PollFlags::IN),
            _ => PollFd::from_borrowed_fd(
                self.clients.get(index - 2).map_or(self.listener, |(_, it)| it.as_fd()),
                PollFlags::IN,
            ),
        });
        let watched = &mut watched[..if self.waiting == 0 { 2 + self.clients.len() } else { 1 }];
        poll(watched, None)?;
        let is_ready = |watch: &PollFd| !watch.revents().is_empty();
        let (has_caller, speaker) = (watched.get(1).is_some_and(is_ready), watched.iter().skip(2).position(is_ready));

        if let Some(index) = speaker {
            self.hear(index, inbound);
        }
        if self.waiting != 0 && write(&self.guest, &inbound[..self.waiting]) != Err(Errno::AGAIN) {
            self.waiting = 0;
        }
        if has_caller
            && let Ok(socket) = net::accept_with(self.listener, SocketFlags::NONBLOCK)
            && self.clients.len() < MOST_CLIENTS
        {
            self.last_session = self.last_session.wrapping_add(1);
            self.clients.push((self.last_session, socket));
        }
        match read(&self.guest, &mut *outbound) {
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
