//! A worker's process: its start, and the three stages of its end.
//!
//! A worker that has used libaio takes tens of milliseconds to exit. Its *pulse* stops at the start of that, and from
//! then on it copies nothing, which is all that a RAM volume needs. It has *drained* when the kernel has finished its
//! I/O; only then may another worker touch a file. A count of its results mostly shows that at once. Its *fence*, which
//! falls at the end of its exit, always does.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use blk_client::lock::Range;
use nabla_host::channel::Channel;
use rustix::event::{EventfdFlags, eventfd};
use rustix::thread::futex;

use super::Supervisor;
use super::disk::reopen;
use crate::ledger::Ledger;
use crate::orders::{Order, Report};

/// The running executable, even after an upgrade has replaced its file.
pub const OWN_PROGRAM: &str = "/proc/self/exe";

pub struct Worker {
    pub channel: Channel,
    pub started: Instant,
    pub ready: bool,
    /// The channel has reached its end.
    pub silent: bool,
    /// Once it has stopped: how many more results `results` may count. 0 when it has drained.
    pub owed: u64,
    results: OwnedFd,
    child: Child,
    fence: Range,
}

impl Worker {
    /// The worker is killed when the calling thread ends.
    pub fn start(ledger: &OwnedFd, generation: u64) -> io::Result<Self> {
        // The worker maps this open file, and the kernel finishes a process's libaio requests before it undoes its
        // mappings. `wait` alone can return sooner, if somebody is reading the worker's files in /proc.
        let own_ledger = reopen(ledger)?;
        let fence = Range { start: generation.cast_signed(), length: 1, shared: false };
        fence.try_lock(&own_ledger)?;
        let (channel, theirs) = Channel::pair()?;
        let results = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        channel.send(&Order::Start, &[own_ledger.as_fd(), results.as_fd()])?;
        rustix::io::ioctl_fionbio(&channel, true)?;
        let mut command = Command::new(OWN_PROGRAM);
        command.arg0("solo5-blkserver").arg("worker").env_clear().current_dir("/");
        let child = command.stdin(theirs).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        Ok(Self { channel, started: Instant::now(), ready: false, silent: false, owed: 0, results, child, fence })
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// The next report, if one has come. A worker that talks nonsense is killed.
    pub fn report(&mut self) -> Option<Report> {
        match self.channel.receive() {
            Ok(Some((report, _))) => return Some(report),
            Ok(None) => self.silent = true,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(_) => self.kill(),
        }
        None
    }

    pub fn kill(&mut self) {
        // It fails only for a process that has ended.
        let _ = self.child.kill();
    }

    /// True if the last of the results that it owed has just come.
    pub fn count_results(&mut self) -> bool {
        let mut count = [0; 8];
        let has_news = self.owed != 0 && rustix::io::read(&self.results, &mut count).is_ok();
        self.owed = self.owed.wrapping_sub(u64::from_ne_bytes(count));
        has_news && self.owed == 0
    }

    /// How it ended, once its fence has fallen.
    pub fn fenced(&mut self, ledger: &OwnedFd) -> io::Result<Option<ExitStatus>> {
        if !self.silent {
            return Ok(None);
        }
        let status = self.child.try_wait()?;
        Ok(if self.fence.holder(ledger)?.is_none() { status } else { None })
    }
}

impl Supervisor {
    /// For a fork of this supervisor that was killed: waits until the fences of all its workers have fallen, and clears
    /// what they left in the ledger.
    pub fn await_orphaned_workers(&self) -> io::Result<()> {
        let every_fence = Range { start: 0, length: 0, shared: false };
        while every_fence.holder(&self.ledger_memory)?.is_some() {
            thread::sleep(Duration::from_millis(1));
        }
        self.ledger.liveness.store(0, Relaxed);
        self.ledger.promised.take();
        self.ledger.current_request.take();
        Ok(())
    }
}

pub fn has_exited(ledger: &Ledger) -> bool {
    ledger.liveness.load(Relaxed) & futex::OWNER_DIED != 0
}

/// Calls `tell`, on a thread of its own, each time a pulse stops.
pub fn watch_liveness(ledger: &'static Ledger, tell: impl Fn() + Send + 'static) -> io::Result<()> {
    let watch = move || {
        loop {
            let seen = ledger.liveness.load(Relaxed);
            if seen & futex::OWNER_DIED != 0 {
                tell();
            }
            // Whatever ends the wait, the word is read again.
            let _ = futex::wait(&ledger.liveness, futex::Flags::empty(), seen, None);
        }
    };
    thread::Builder::new().name("pulse".to_owned()).spawn(watch).map(drop)
}
