//! Does for a sealed guest what it can't do itself: hands its rings to a storage server that was started anew.
//!
//! The reconnector holds the server's end of each wake socket, so the guest sees no end-of-file until the reconnector gives up.

use std::error::Error;
use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use blk_client::control::{self, Keep, Request};
use blk_client::handover;
use blk_client::ring::Ends;
use nabla_host::channel::Channel;
use nabla_host::helpers::RECONNECTOR;
use nabla_host::process;
use nabla_host::text::{self, Shown};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::net::{Shutdown, shutdown};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

const RETRY: Duration = Duration::from_millis(10);

fn main() -> ExitCode {
    serve().map_or_else(
        |error| {
            say(&format!("the guest's reconnector failed: {error}"));
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn serve() -> Result<(), Box<dyn Error>> {
    // SAFETY: nothing has been opened yet.
    let launcher = unsafe { process::inherit_channel() };
    let adopt = |(keep, server, ends)| Volume { keep, ends, server: Some(Channel::from(server)), lost: None };
    let mut volumes: Vec<_> = handover::take_over(&launcher)?.into_iter().map(adopt).collect();
    confine()?;
    while !volumes.is_empty() {
        wait(&volumes)?;
        volumes.retain_mut(|volume| {
            !volume.ends.guest_is_gone() && volume.tend().map_err(|why| volume.give_up(&why)).is_ok()
        });
    }
    Ok(())
}

/// The reconnector stays the user that started the guest, since that is whom the server admits. Root may have needed its
/// one remaining capability to reach the socket; the filter allows no other use of a path.
fn confine() -> Result<(), Box<dyn Error>> {
    let kept = thread::capabilities(None)?.effective & CapabilitySet::DAC_OVERRIDE;
    thread::set_capabilities(
        None,
        CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() },
    )?;
    Ok(RECONNECTOR.filter()?.install()?)
}

fn wait(volumes: &[Volume]) -> Result<(), Box<dyn Error>> {
    let servers = volumes.iter().filter_map(|volume| Some(PollFd::new(volume.server.as_ref()?, PollFlags::IN)));
    let mut watched: Vec<_> = volumes.iter().map(|volume| volume.ends.watch_guest()).chain(servers).collect();
    let retry = Timespec::try_from(RETRY)?;
    let timeout = volumes.iter().any(|volume| volume.lost.is_some()).then_some(&retry);
    retry_on_intr(|| poll(&mut watched, timeout))?;
    Ok(())
}

struct Volume {
    keep: Keep,
    ends: Ends,
    /// The server that has the ring or, while `lost`, one that has been asked to take it.
    server: Option<Channel>,
    lost: Option<Instant>,
}

/// Why the reconnector gives up on a volume.
#[derive(Debug, thiserror::Error)]
enum Loss {
    #[error("{reason}")]
    Refused { reason: String },
    #[error("its server has stopped, and it was in that server's memory")]
    WasInMemory,
    #[error("no server has offered it for {} s", .0.as_secs())]
    NoServer(Duration),
}

impl Volume {
    fn tend(&mut self) -> Result<(), Loss> {
        let has_news =
            |server: &Channel| poll(&mut [PollFd::new(server, PollFlags::IN)], Some(&Timespec::default())) == Ok(1);
        match &self.server {
            Some(server) if has_news(server) => match control::grant(server) {
                Ok(_) => self.lost = None,
                Err(blk_client::Error::Refused { reason, lasting: true }) => return Err(Loss::Refused { reason }),
                Err(_) if self.keep.request.resume.is_some_and(|grant| grant.ram) => {
                    return Err(Loss::WasInMemory);
                }
                Err(_) => (self.server, self.lost) = (None, self.lost.or_else(|| Some(Instant::now()))),
            },
            Some(_) => {}
            None => {
                let request = Request::Attach(self.keep.request.clone());
                self.server = control::ask(Path::new(&self.keep.socket), &request, &self.ends.as_fds()).ok();
            }
        }
        match self.lost {
            Some(since) if since.elapsed() >= self.keep.patience => Err(Loss::NoServer(self.keep.patience)),
            _ => Ok(()),
        }
    }

    fn give_up(&self, reason: &Loss) {
        say(&format!("volume '{}' is lost to this guest: {reason}", self.keep.request.volume));
        // Closing would not do: a server that is slow to answer may hold a copy.
        let _ = shutdown(&self.ends.wake, Shutdown::Both);
    }
}

fn say(message: &str) {
    text::say(Shown(message));
}
