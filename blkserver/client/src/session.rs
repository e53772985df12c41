//! A ring's client for an ordinary program.

use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use blk_ring::{Client, Doorbell, RING_SIZE};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use solo5_abi::nabla::{BlockCompletion, BlockRequest, status};

use crate::Attachment;
use crate::ring::Mapping;

pub struct Session {
    client: Box<Client>,
    bell: Bell,
    _ring: Mapping,
}

// SAFETY: the client's pointer leads into the mapping, which moves with it.
unsafe impl Send for Session {}

struct Bell {
    kick: OwnedFd,
    wake: OwnedFd,
    /// A server that is silent for this long counts as gone.
    patience: Option<Timespec>,
}

impl Bell {
    fn rings_within(&self, timeout: Option<&Timespec>) -> bool {
        poll(&mut [PollFd::new(&self.wake, PollFlags::IN)], timeout) == Ok(1)
    }
}

impl Doorbell for Bell {
    fn kick(&self) {
        // A counter too full to add to has already woken the server.
        let _ = rustix::io::write(&self.kick, &1_u64.to_ne_bytes());
    }

    fn wait(&self) -> bool {
        self.patience.is_none_or(|patience| self.rings_within(Some(&patience)))
            && matches!(rustix::io::read(&self.wake, &mut [0; 64]), Ok(1..) | Err(Errno::INTR))
    }

    fn is_ringing(&self) -> bool {
        self.rings_within(Some(&Timespec::default()))
    }
}

impl Session {
    pub fn new(Attachment { ring, kick, wake, capacity, .. }: Attachment) -> io::Result<Self> {
        let ring = Mapping::new(ring, RING_SIZE)?;
        let mut client = Box::new(Client::DETACHED);
        // SAFETY: the mapping is new, and lives as long as the client.
        if !unsafe { client.attach(ring.start(), capacity) } {
            return Err(io::Error::other("the ring is of another version"));
        }
        Ok(Self { client, bell: Bell { kick, wake, patience: None }, _ring: ring })
    }

    /// Takes the place of a guest that has died, once its requests have been answered. The guest may have left the ring
    /// in any state, so a server that is silent for as long as `patience` counts as gone.
    pub fn take_over(
        Attachment { ring, kick, wake, capacity, .. }: Attachment,
        patience: Duration,
    ) -> io::Result<Self> {
        const GLANCE: Timespec = Timespec { tv_sec: 0, tv_nsec: 1_000_000 };
        let bell = Bell { kick, wake, patience: patience.try_into().ok() };
        let (ring, started) = (Mapping::new(ring, RING_SIZE)?, Instant::now());
        let mut client = Box::new(Client::DETACHED);
        // The guest may have died between a request and its kick.
        bell.kick();
        // SAFETY: the mapping lives as long as the client.
        while !unsafe { client.take_over(ring.start(), capacity) } {
            if started.elapsed() > patience || bell.rings_within(Some(&GLANCE)) && !bell.wait() {
                return Err(Errno::IO.into());
            }
        }
        Ok(Self { client, bell, _ring: ring })
    }

    pub fn read(&mut self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        // SAFETY: the slice is borrowed until the call has ended.
        outcome(unsafe { self.client.read(&self.bell, offset, buffer.as_mut_ptr(), buffer.len() as u64) })
    }

    pub fn write(&mut self, offset: u64, buffer: &[u8]) -> io::Result<()> {
        // SAFETY: as above.
        outcome(unsafe { self.client.write(&self.bell, offset, buffer.as_ptr(), buffer.len() as u64) })
    }

    pub fn flush(&mut self) -> io::Result<()> {
        outcome(self.client.flush(&self.bell))
    }

    /// Sets room aside in a sparse file.
    pub fn allocate(&mut self, offset: u64, length: u64) -> io::Result<()> {
        outcome(self.client.allocate(&self.bell, offset, length))
    }

    /// Queues requests until one is refused, and returns how many were taken.
    ///
    /// # Safety
    /// As for [`Client::submit`].
    pub unsafe fn submit(&mut self, requests: &[BlockRequest]) -> usize {
        // SAFETY: the caller's promise.
        let taken = requests.iter().take_while(|request| unsafe { self.client.submit(request) } == status::OK).count();
        self.client.notify(&self.bell);
        taken
    }

    /// Adds what has completed to `completions`. If `wait`, that is at least one, unless nothing is queued.
    pub fn collect(&mut self, completions: &mut Vec<BlockCompletion>, wait: bool) {
        while wait && self.client.is_pending() && !self.client.is_ready() && !self.client.spin(u64::MAX) {
            let sleeps = self.client.arm();
            if sleeps {
                self.bell.rings_within(self.bell.patience.as_ref());
            }
            // After a time-out too, since that is how the client learns that the server is gone.
            self.client.disarm(&self.bell, sleeps);
        }
        self.client.collect(&self.bell, usize::MAX, |_, completion| completions.push(completion));
    }
}

fn outcome(status: u64) -> io::Result<()> {
    match status {
        status::OK => Ok(()),
        status::AGAIN => Err(Errno::NOSPC.into()),
        status::INVALID => Err(Errno::INVAL.into()),
        _ => Err(Errno::IO.into()),
    }
}
