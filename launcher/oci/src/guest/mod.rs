//! What a container runs: a Linux program on the library OS, or a Solo5 unikernel.

mod host;
mod linux;
mod mounts;
mod program;
mod unikernel;
mod urunc;
mod view;

use std::fs::File;

pub use host::schedule;
use launcher::flag::{MAX_SIZE, MIB};
use launcher::{Guest, Settings};
use libos_launch::Restrictions;
pub use linux::{environment_in, limits, privileges};
use nabla_host::text::{Shown, Size};
use nabla_network::Link;
use program::Program;
use tender_loader::{Keys, MOST_PROCESSES};
use unikernel::Unikernel;
use view::View;

use crate::command_line::Globals;
use crate::config::Config;
use crate::host_mounts::HostMounts;
use crate::namespaces::Namespaces;
use crate::{Result, root};

const KEYS: &str = "solo5-nabla.mpk";
const EXECUTABLE_HEAP: &str = "solo5-nabla.exec-heap";
pub const WEAKENING_ANNOTATIONS: [&str; 2] = [KEYS, EXECUTABLE_HEAP];

enum Kind {
    /// With its packed root.
    Linux(File, Restrictions),
    Unikernel(Unikernel),
}

/// A guest, as far as it can be checked and made ready before the container starts.
pub struct Plan<'a> {
    config: &'a Config,
    kind: Kind,
    settings: Settings,
    has_own_network: bool,
    link: Option<Link>,
}

impl<'a> Plan<'a> {
    pub fn make(config: &'a Config, namespaces: &Namespaces, host: &HostMounts, globals: &Globals) -> Result<Self> {
        let root = &config.root.path;
        root.read_dir().map_err(crate::cannot("read the root", root))?;
        let mut settings = settings(config)?;
        settings.options.empty_root = namespaces.has_mounts();
        let view = View::new(config);
        let kind = match Program::find(config, &view)? {
            // A unikernel makes no Linux calls, and has no users or paths, so the restrictions have nothing to act on.
            Program::Unikernel(found) => Kind::Unikernel(Unikernel::new(found, config, &view)?),
            Program::Linux => {
                settings.linux.network.is_on_by_default = !namespaces.has_network() && !config.is_sandbox();
                // Whoever asks for the host's network means its addresses too.
                settings.linux.network.allows_host = true;
                let restrictions = linux::check(config)?;
                Kind::Linux(root::packed(config, host, globals)?, restrictions)
            }
        };
        Ok(Self { config, kind, settings, has_own_network: namespaces.has_network(), link: None })
    }

    pub fn is_linux(&self) -> bool {
        matches!(self.kind, Kind::Linux(..))
    }

    /// For the container's process, once it is in its namespaces.
    pub fn apply_sysctls(&mut self) -> Result<()> {
        let [port, backlog] = host::network_sysctls(self.config, self.has_own_network)?;
        if let Kind::Linux(_, restrictions) = &mut self.kind {
            (restrictions.first_unprivileged_port, restrictions.longest_backlog) = (port, Some(backlog));
        }
        Ok(())
    }

    /// For the container's process. A pod's sandbox leaves the interface to the container that follows it.
    pub fn take_network(&mut self) -> Result<()> {
        let (is_wanted, offloads) = match &self.kind {
            Kind::Linux(..) => (!self.config.is_sandbox(), true),
            Kind::Unikernel(unikernel) => (unikernel.has_network(), false),
        };
        if is_wanted && self.has_own_network && self.link.is_none() {
            self.link = nabla_network::container::attach(offloads).map_err(|error| error.to_string())?;
        }
        Ok(())
    }

    /// The descriptors that the guest's options name stay open from here on.
    pub fn assemble(self) -> Result<Guest> {
        let link = self.link.map(|link| &*Box::leak(Box::new(link)));
        if self.settings.linux.network.is_on_by_default {
            launcher::say(
                "a guest can't share the host's network: it can connect out, but none of its ports is reachable; \
                 give it a network of its own",
            );
        }
        match self.kind {
            Kind::Linux(root, restrictions) => linux::assemble(self.config, root, restrictions, self.settings, link),
            Kind::Unikernel(unikernel) => unikernel.assemble(self.settings, link),
        }
    }
}

fn choice<T: Copy>(config: &Config, key: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
    let Some(value) = config.annotations.get(key) else { return Ok(None) };
    let expected = || choices.iter().map(|(word, _)| *word).collect::<Vec<_>>().join(" or ");
    match choices.iter().find(|(word, _)| word == value) {
        Some((_, meaning)) => Ok(Some(*meaning)),
        None => Err(format!("the annotation {key} is '{}'; expected {}", Shown(value), expected()).into()),
    }
}

fn switch(config: &Config, key: &str) -> Result<Option<bool>> {
    choice(config, key, &[("true", true), ("false", false)])
}

fn settings(config: &Config) -> Result<Settings> {
    let mut settings = Settings::default();
    settings.options.memory = match u64::try_from(config.linux.resources.memory.limit) {
        Ok(0) | Err(_) => launcher::unlimited_memory(),
        Ok(limit @ ..MIB) => {
            return Err(format!("a memory limit of {} leaves no room for a guest; raise it", Size(limit)).into());
        }
        Ok(limit) => (limit / MIB * MIB).min(MAX_SIZE),
    };
    let keys = choice(config, KEYS, &[("auto", Keys::Auto), ("require", Keys::Require), ("off", Keys::Off)])?;
    // An image can bring annotations of its own.
    if keys == Some(Keys::Off) && tender_loader::has_keys() {
        launcher::say(format!("running without protection keys, as the annotation {KEYS} asks"));
    }
    settings.options.keys = keys.unwrap_or_default();
    settings.options.executable_heap = switch(config, EXECUTABLE_HEAP)?.unwrap_or(false);
    settings.linux.trace = switch(config, "solo5-nabla.trace")?.unwrap_or(false);
    settings.linux.no_fork = switch(config, "solo5-nabla.fork")? == Some(false) || config.is_sandbox();
    let processes = u32::try_from(config.linux.resources.pids.limit).unwrap_or(0);
    settings.linux.pids_limit = Some(processes.min(MOST_PROCESSES));
    Ok(settings)
}
