//! passt, which turns the guest's TCP into the host's sockets, and also serves ping and DHCP. It ends when its socket
//! closes. On that stream each frame follows its length, in 4 big-endian bytes.

use std::collections::VecDeque;
use std::env;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, Write};
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};

use nabla_network::job::Segment;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::net::sockopt::set_socket_send_buffer_size;
use rustix::net::{RecvFlags, recv};
use tender_loader::Shown;

use crate::Outcome;
use crate::frames::{self, GATEWAY_MAC};

/// Linux passes a write up to this long whole. Debian 12's passt loses its place in the stream if it reads part of a
/// frame.
const LONGEST_WRITE: usize = 32 << 10;
/// What passt tells the guest's TCP to keep to.
const MTU: u16 = 32000;
/// With this many writes waiting, the guest has to wait too.
const MOST_WRITES: usize = 32;

pub struct Passt {
    process: Child,
    stream: UnixStream,
    writes: VecDeque<Vec<u8>>,
    /// What was read, from the start of a frame's length.
    read: Vec<u8>,
}

impl AsFd for Passt {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

impl Passt {
    /// `ports` are on the host, each with the guest's. They are open when it returns.
    pub fn start(segment: &Segment, ports: &[(SocketAddr, u16)]) -> Outcome<Self> {
        let (stream, theirs) = UnixStream::pair()?;
        fcntl_setfd(&theirs, FdFlags::empty())?;
        // It drops what doesn't fit.
        set_socket_send_buffer_size(&theirs, 16 << 20)?;
        let mut log = File::from(memfd_create("passt", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
        // A guest can make it complain without end.
        log.set_len(64 << 10)?;
        fcntl_add_seals(&log, SealFlags::GROW)?;
        let mut command = Command::new("passt");
        // Given the loopback and every address, it starts on a host that has no route yet.
        command.args(["--foreground", "--quiet", "--stderr", "-4", "--no-udp", "--no-map-gw", "--interface=lo"]);
        command.arg(format!("--fd={}", theirs.as_raw_fd())).arg(format!("--mtu={}", segment.mtu.min(MTU)));
        command.arg(format!("--address={}", segment.guest)).arg(format!("--netmask={}", segment.prefix));
        command.arg(format!("--gateway={}", segment.gateway)).arg(format!("--dns={}", segment.gateway));
        command.arg(format!("--mac-addr={}", GATEWAY_MAC.map(|byte| format!("{byte:02x}")).join(":")));
        command.args(ports.iter().map(|(host, guest)| format!("--tcp-ports={}/{}:{guest}", host.ip(), host.port())));
        let process = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log.try_clone()?).spawn();
        let process = process.map_err(|cause| {
            // A folder of PATH that is closed to us makes a missing program's error "permission denied".
            let is_there = env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|it| it.join("passt").exists());
            let cause = if cause.kind() == ErrorKind::PermissionDenied && !is_there { io::Error::from_raw_os_error(libc::ENOENT) } else { cause };
            format!("can't run passt, which the guest's TCP needs: {cause}; install the package passt, or use --network=none")
        })?;
        drop(theirs);

        let mut passt = Self { process, stream, writes: VecDeque::new(), read: Vec::new() };
        passt.send(&frames::ask_for_gateway(segment));
        // Nothing is taken from the stream: a client's first frame may be there already, and passt won't repeat it.
        if passt.flush().is_err() || recv(&passt.stream, &mut [0], RecvFlags::PEEK).map(|(length, _)| length) != Ok(1) {
            let (status, mut text) = (passt.process.wait()?, String::new());
            log.rewind().and_then(|()| log.read_to_string(&mut text))?;
            let last =
                text.trim_end_matches('\0').lines().rfind(|line| !line.is_empty() && !line.ends_with("to syslog"));
            return Err(format!("passt failed ({status}): {}", Shown(last.unwrap_or_default())).into());
        }
        passt.stream.set_nonblocking(true)?;
        Ok(passt)
    }

    pub fn send(&mut self, frame: &[u8]) {
        let size = 4 + frame.len();
        let Some(length) = u32::try_from(frame.len()).ok().filter(|_| size <= LONGEST_WRITE) else { return };
        match self.writes.back_mut().filter(|last| last.len() + size <= LONGEST_WRITE) {
            Some(last) => [&length.to_be_bytes(), frame].into_iter().for_each(|part| last.extend_from_slice(part)),
            None => self.writes.push_back([&length.to_be_bytes(), frame].concat()),
        }
    }

    pub fn has_writes(&self) -> bool {
        !self.writes.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.writes.len() >= MOST_WRITES
    }

    pub fn flush(&mut self) -> io::Result<()> {
        while let Some(first) = self.writes.front_mut() {
            match self.stream.write(first) {
                Ok(written) if written == first.len() => _ = self.writes.pop_front(),
                Ok(written) => _ = first.drain(..written),
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => break,
                Err(cause) => return Err(cause),
            }
        }
        Ok(())
    }

    /// Reads once. An error means that passt has ended.
    pub fn receive(&mut self, mut take: impl FnMut(Vec<u8>)) -> io::Result<()> {
        self.read.reserve(256 << 10);
        match rustix::io::read(&self.stream, rustix::buffer::spare_capacity(&mut self.read)) {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Ok(_) | Err(rustix::io::Errno::AGAIN) => {}
            Err(errno) => return Err(errno.into()),
        }
        let mut rest = &self.read[..];
        while let Some((length, after)) = rest.split_first_chunk() {
            let length = u32::from_be_bytes(*length) as usize;
            if length > 1 << 17 {
                return Err(ErrorKind::InvalidData.into());
            }
            let Some((frame, after)) = after.split_at_checked(length) else { break };
            take(frame.into());
            rest = after;
        }
        self.read.drain(..self.read.len() - rest.len());
        Ok(())
    }

    /// Returns once its ports are free.
    pub fn finish(mut self) {
        _ = self.stream.set_nonblocking(false).and_then(|()| self.flush());
        drop(self.stream);
        _ = self.process.wait();
    }
}
