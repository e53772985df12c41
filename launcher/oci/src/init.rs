//! The container's process, from `create` until `start` makes it the guest.

use std::convert::Infallible;
use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;

use nabla_streams::terminal::Discipline;
use rustix::io::fcntl_dupfd_cloexec;

use crate::channel::Channel;
use crate::config::Config;
use crate::container::{Container, Status};
use crate::guest::{self, Plan};
use crate::namespaces::Namespaces;
use crate::processes::Identity;
use crate::{Result, advice, failed_to, hooks};

/// Above all that the loader hands to a guest.
const SPARE_DESCRIPTOR: i32 = 200;

pub struct Init<'a> {
    pub container: &'a mut Container,
    pub config: &'a Config,
    pub namespaces: Namespaces,
    pub plan: Plan<'a>,
    pub terminal: Option<OwnedFd>,
}

impl Init<'_> {
    pub fn live(mut self, creator: Channel, listener: UnixListener, is_in_unified: bool) -> ! {
        match self.prepare(&creator, is_in_unified).and_then(|()| wait_for_start(listener)) {
            Err(error) => creator.fail(error),
            Ok(starter) => {
                drop(creator);
                let Err(error) = self.become_guest();
                starter.fail(error);
            }
        }
        // SAFETY: it only ends the process.
        unsafe { libc::_exit(1) }
    }

    fn prepare(&mut self, creator: &Channel, is_in_unified: bool) -> Result<()> {
        self.container.record.cgroup.join(is_in_unified)?;
        creator.wait()?;
        guest::schedule(&self.config.process)?;
        self.namespaces.enter(self.config)?;
        self.plan.apply_sysctls()?;
        rustix::process::setsid().map_err(failed_to("start a session"))?;
        reset_signals();
        creator.proceed();

        creator.wait()?;
        if !self.config.hooks.create_container.is_empty() {
            // `getpid` would give our number in the container.
            let own = fs::read_link("/proc/self").ok().and_then(|pid| pid.to_str()?.parse().ok());
            self.container.record.guest = own.and_then(Identity::of);
            hooks::run("createContainer", &self.config.hooks.create_container, self.container, Status::Creating)?;
        }
        self.plan.take_network()?;
        if let Some(terminal) = self.terminal.take() {
            let discipline = if self.plan.is_linux() { Discipline::Guest } else { Discipline::Host };
            nabla_streams::terminal::adopt(terminal, discipline).map_err(failed_to("take the terminal"))?;
        }
        creator.proceed();
        creator.wait()
    }

    fn become_guest(mut self) -> Result<Infallible> {
        // Rootless podman and Docker plug the network in between `create` and `start`.
        self.plan.take_network()?;
        let mut guest = self.plan.assemble()?;
        let folder = self.container.folder();
        self.namespaces.become_root()?;
        if let Some(linux) = guest.linux.as_mut().filter(|linux| linux.processes > 1) {
            linux.exec = Some(nabla_streams::exec::offer(&folder).map_err(failed_to("prepare for `exec`"))?);
        }
        guest.wording.reword = Some(advice::reword);
        guest.start(&["solo5-nabla-oci", "guest", &self.container.id].map(Into::into))
    }
}

/// The channel closes when the guest starts.
fn wait_for_start(listener: UnixListener) -> Result<Channel> {
    let (starter, _) = listener.accept().map_err(failed_to("wait for `start`"))?;
    Ok(Channel(fcntl_dupfd_cloexec(starter, SPARE_DESCRIPTOR).map_err(failed_to("wait for `start`"))?.into()))
}

/// What the caller ignores or blocks is not the container's business.
fn reset_signals() {
    // SAFETY: we have no handlers, and the kernel reads 8 bytes.
    unsafe {
        for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGPIPE, libc::SIGTERM, libc::SIGCHLD] {
            libc::signal(signal, libc::SIG_DFL);
        }
        libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_SETMASK, &0_u64, 0, 8);
    }
}
