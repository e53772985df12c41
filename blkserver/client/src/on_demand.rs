//! Starts a private server only at the guest's first request. Most guests never write to their layer, and so pay for
//! one sleeping process in place of five.

use std::convert::Infallible;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::path::PathBuf;
use std::sync::Arc;

use nabla_host::descriptors::open_missing_streams;
use nabla_host::helpers::STORAGE_RESTARTER;
use nabla_host::process;
use nabla_host::text::say;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;

use crate::backing::SMALLEST_SECTOR;
use crate::ring::Ends;
use crate::{Attachment, Error, Options, PRIVATE, SparseFile, send_disk};

pub struct OnDemand {
    program: PathBuf,
    disk: Arc<SparseFile>,
    ends: Ends,
}

impl OnDemand {
    /// The attachment has no server until [`OnDemand::start`].
    pub fn attach(disk: Arc<SparseFile>, options: &Options) -> Result<(Attachment, Self), Error> {
        let (ends, wake) = Ends::create().map_err(Error::Ring)?;
        ends.ask_for_kick().map_err(Error::Ring)?;
        let attachment = Attachment::new(&ends, wake, disk.capacity, SMALLEST_SECTOR)?;
        Ok((attachment, Self { program: options.server(), disk, ends }))
    }

    /// Forks a child that sleeps until the first request or this process's end. After a request it calls `prepare`,
    /// which may use the descriptors in `kept`, and becomes the server.
    pub fn start(self, kept: &[RawFd], prepare: impl FnOnce() -> Result<(), Error>) -> Result<(), Error> {
        let failed = |cause| Error::Start { program: self.program.clone(), cause };
        let guest = process::own_pidfd().map_err(failed)?;
        let mut kept = [kept, &[libc::STDERR_FILENO, guest.as_raw_fd(), self.disk.file.as_raw_fd()]].concat();
        kept.extend(self.ends.as_fds().map(|it| it.as_raw_fd()));
        let work = || {
            if !self.await_request(&guest) {
                // SAFETY: nothing is printed any more. The caller may be waiting for the end of this pipe.
                unsafe { libc::close(libc::STDERR_FILENO) };
                return 0;
            }
            open_missing_streams();
            let Err(error) = prepare().and_then(|()| self.become_server());
            say(error);
            1
        };
        STORAGE_RESTARTER.fork(&kept, work).map(drop).map_err(failed)
    }

    /// False if the guest has ended without one.
    fn await_request(&self, guest: &OwnedFd) -> bool {
        let mut watched = [&self.ends.kick, guest].map(|it| PollFd::new(it, PollFlags::IN));
        retry_on_intr(|| poll(&mut watched, None)).is_err() || !watched[0].revents().is_empty()
    }

    fn become_server(&self) -> Result<Infallible, Error> {
        let (message, file) = self.disk.for_server(false)?;
        process::exec(&self.program, PRIVATE, |channel| send_disk(channel, &message, &file, &self.ends))
            .map_err(|cause| Error::Start { program: self.program.clone(), cause })
    }
}
