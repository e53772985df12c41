//! The container's process, from `create` until `start` makes it the guest.

use std::convert::Infallible;
use std::ffi::OsString;
use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::net::UnixListener;

use nabla_host::cgroups::Cgroups;
use nabla_host::{cpus, signals};
use nabla_network::container::{self, Attachment};
use nabla_runtime::{Guest, Start};
use nabla_spec::{GuestSpec, Network, Program};
use nabla_streams::terminal::{self, Discipline};
use rustix::io::fcntl_dupfd_cloexec;
use tender_loader::{ContainerRoot, MountNamespace};

use crate::channel::Channel;
use crate::config::{Config, labels};
use crate::container::{Container, Status};
use crate::namespaces::Namespaces;
use crate::processes::Identity;
use crate::{Result, cannot, failed_to, hooks, mount_namespace, scheduling, sysctl};

/// Above all that the loader hands to a guest.
const SPARE_DESCRIPTOR: i32 = 200;
/// The host's `ps` shows this many of the command's words, and none that is longer than this.
const MOST_SHOWN: usize = 32;
const LONGEST_SHOWN: usize = 256;

pub struct Init<'a> {
    pub container: &'a mut Container,
    pub config: &'a Config,
    pub namespaces: Namespaces,
    pub spec: GuestSpec,
    /// None if the guest has only the root's image.
    pub root: Option<ContainerRoot>,
    pub terminal: Option<OwnedFd>,
}

impl Init<'_> {
    /// Returns an exit status, unless this process has become the guest.
    pub fn run(&mut self, creator: Channel, listener: UnixListener, is_in_unified: bool) -> u8 {
        match self.prepare(&creator, is_in_unified).and_then(|ready| Ok((ready, wait_for_start(listener)?))) {
            Err(error) => creator.fail(error),
            Ok(((guest, link), starter)) => {
                drop(creator);
                let Err(error) = self.start(guest, link);
                starter.fail(error);
            }
        }
        1
    }

    fn prepare(&mut self, creator: &Channel, is_in_unified: bool) -> Result<(Guest, Option<Attachment>)> {
        self.container.record.cgroup.join(is_in_unified)?;
        creator.wait()?;
        scheduling::apply(&self.config.process)?;
        // A cgroup namespace would hide the cgroup's path.
        self.spec.cpus.granted = self.granted_cpus();
        self.namespaces.enter(self.config)?;
        self.complete_spec()?;
        let guest = Guest::prepare(&self.spec, None)?;
        rustix::process::setsid().map_err(failed_to("start a session"))?;
        // What the caller ignores or blocks is not the container's business.
        signals::reset_all();
        creator.proceed();

        creator.wait()?;
        if !self.config.hooks.create_container.is_empty() {
            // `getpid` would give our number in the container.
            let own = fs::read_link("/proc/self").ok().and_then(|pid| pid.to_str()?.parse().ok());
            self.container.record.guest = own.and_then(Identity::of);
            hooks::run("createContainer", &self.config.hooks.create_container, self.container, Status::Creating)?;
        }
        let link = self.attach_network(false)?;
        if let Some(slave) = self.terminal.take() {
            let discipline = if self.spec.linux().is_some() { Discipline::Guest } else { Discipline::Host };
            terminal::adopt(slave, discipline).map_err(failed_to("take the terminal"))?;
        }
        creator.proceed();
        creator.wait().map(|()| (guest, link))
    }

    /// A pod's cgroup, above the container's, may have the lesser quota.
    fn granted_cpus(&self) -> Option<u32> {
        let own = self.config.linux.resources.cpu.whole_cpus();
        own.into_iter().chain(cpus::quota(&Cgroups::own())).min()
    }

    /// Fills in what can only be learned inside the namespaces, which in a pod are the sandbox's.
    fn complete_spec(&mut self) -> Result<()> {
        let mut linux = if let Program::Linux(linux) = &mut self.spec.program { Some(linux) } else { None };
        if let Some(linux) = linux.as_mut().filter(|it| it.host_name.is_empty()) {
            linux.host_name = rustix::system::uname().nodename().to_string_lossy().into();
        }
        sysctl::apply(self.config, self.namespaces.has_network(), linux.map(|it| &mut it.restrictions))
    }

    /// None if the guest wants none, or the namespace has none yet.
    fn attach_network(&self, is_last_chance: bool) -> Result<Option<Attachment>> {
        if !matches!(self.spec.network, Network::Namespace { .. }) || !self.namespaces.has_network() {
            return Ok(None);
        }
        let mode = crate::bundle::network_mode(self.config)?;
        Ok(container::attach(self.spec.linux().is_some(), mode, is_last_chance)?)
    }

    fn start(&self, guest: Guest, link: Option<Attachment>) -> Result<Infallible> {
        // Rootless podman and Docker plug the network in between `create` and `start`.
        let link = if link.is_some() { link } else { self.attach_network(true)? };
        let folder = guest.may_fork().then(|| self.container.folder());
        let (root, linux, has_mounts) = (&self.config.root.path, self.spec.linux(), self.namespaces.has_mounts());
        // The container's root user may not be allowed through the folders above.
        linux.map(|_| std::env::set_current_dir(root)).transpose().map_err(cannot("enter", root))?;
        self.namespaces.become_root()?;
        linux.map(|_| mount_namespace::mount_overlays(&self.config.mounts)).transpose()?;
        let (mounts, process_folder) = match linux.filter(|_| has_mounts && self.config.is_podmans()) {
            Some(linux) => {
                let folder =
                    mount_namespace::mount_process_folder().map_err(failed_to("mount the container's /proc"))?;
                (mount_namespace::describe(linux, folder.is_some()), folder)
            }
            None => (MountNamespace::Empty, None),
        };
        // Docker's `top` shows this.
        let command = self.spec.arguments().iter().map(|word| OsString::from_vec(word.0.clone()));
        let mut title = Vec::from(["solo5-nabla-oci", "guest", &self.container.id].map(OsString::from));
        title.extend(command.filter(|word| word.len() <= LONGEST_SHOWN).take(MOST_SHOWN));
        Ok(guest.start(Start {
            title: &title,
            attachment: link.as_ref(),
            exec_folder: folder.as_deref(),
            mount_namespace: has_mounts.then_some(mounts),
            container_root: self.root,
            process_folder,
            apparmor_profile: labels::profile_to_apply(&self.config.process),
            ..Start::default()
        })?)
    }
}

/// The channel closes when the guest starts.
fn wait_for_start(listener: UnixListener) -> Result<Channel> {
    let (starter, _) = listener.accept().map_err(failed_to("wait for `start`"))?;
    Ok(Channel(fcntl_dupfd_cloexec(starter, SPARE_DESCRIPTOR).map_err(failed_to("wait for `start`"))?.into()))
}
