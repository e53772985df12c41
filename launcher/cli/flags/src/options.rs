//! What the flags of `run` say, before the image's defaults are applied.

use std::collections::BTreeMap;
use std::ffi::OsString;

use nabla_image::HealthCheck;
use nabla_spec::instance::{log, restart};
use nabla_spec::{
    BlockDevice, BlockSource, Cpus, HostPath, Keys, Limit, Mount, NetDevice, Port, TapSource, capabilities, environment,
};

use crate::Pull;
use crate::network::{Mode, NetworkOptions};
use crate::scan::Given;

const DEFAULT_PIDS_LIMIT: u32 = 512;

#[derive(Default)]
pub struct Options {
    /// The word after the flags, which names a file or an image.
    pub guest: OsString,
    /// None pulls a missing image too, unless the word may be a mistyped path.
    pub pull: Option<Pull>,
    pub(crate) arguments: Vec<OsString>,
    /// None unless a flag has set it, to a limit or to none.
    pub(crate) memory: Option<Option<u64>>,
    pub(crate) cpus: Cpus,
    pub(crate) keys: Keys,
    pub(crate) executable_heap: bool,
    pub(crate) dump_folder: Option<HostPath>,
    pub(crate) storage_server: Option<HostPath>,
    pub(crate) network: NetworkOptions,

    pub(crate) stack: Option<u64>,
    pub(crate) nets: BTreeMap<String, NetDevice>,
    pub(crate) blocks: BTreeMap<String, BlockDevice>,

    /// The first flag that only an image of Linux programs takes, as it was spelled.
    pub(crate) linux_flag: Option<String>,
    pub variables: environment::Changes,
    pub(crate) env_files: Vec<HostPath>,
    pub(crate) working_folder: Option<OsString>,
    pub user: Option<String>,
    pub(crate) added_groups: Vec<String>,
    pub host_name: Option<String>,
    /// Replaces the image's, and its command too. Empty for none.
    pub(crate) entrypoint: Option<OsString>,
    pub(crate) mounts: Vec<Mount>,
    /// Instances, and whether their mounts become read-only. The caller [inherits](Options::inherit) those.
    pub volumes_from: Vec<(String, bool)>,
    /// The sources of `--mount`, which unlike those of `-v` are not made.
    pub(crate) required_sources: Vec<HostPath>,
    pub(crate) shared_memory: Option<u64>,
    /// The working folder, if a relative `-v` starts there.
    pub bind_folder: Option<HostPath>,
    pub(crate) read_only_root: bool,
    pub(crate) layer_size: Option<u64>,
    pub(crate) capabilities: capabilities::Choice,
    pub(crate) no_new_privileges: bool,
    pub(crate) seccomp: Option<SeccompSource>,
    pub(crate) limits: Vec<Limit>,
    pub(crate) hosts: Vec<(String, std::net::IpAddr)>,
    pub(crate) pids_limit: Option<u32>,
    pub(crate) no_fork: bool,
    pub(crate) trace: bool,

    pub instance: InstanceOptions,
}

pub enum SeccompSource {
    File(HostPath),
    /// As for Docker's daemon, the profile itself may stand in place of a file's name.
    Text(String),
}

/// Those that concern the instance, and not its guest.
#[derive(Clone, Default)]
pub struct InstanceOptions {
    pub detach: bool,
    pub terminal: bool,
    pub interactive: bool,
    pub auto_remove: bool,
    pub name: Option<String>,
    pub restart: Option<restart::Policy>,
    pub labels: Vec<(String, String)>,
    pub log: Option<log::Bounds>,
    pub stop_signal: Option<i32>,
    pub stop_timeout: Option<i64>,
    pub id_file: Option<HostPath>,
    pub health_check: Option<HealthCheck>,
    pub no_health_check: bool,
}

impl Options {
    pub(crate) fn new() -> Self {
        Self { pids_limit: Some(DEFAULT_PIDS_LIMIT), ..Self::default() }
    }

    pub fn publishes_ports(&self) -> bool {
        self.network.publishes_ports()
    }

    /// The instance that `--network container:` names. The caller puts an id there.
    pub fn shared_network(&mut self) -> Option<&mut String> {
        if let Some(Mode::Container(instance)) = &mut self.network.mode { Some(instance) } else { None }
    }

    pub fn entrypoint(&self) -> Option<String> {
        self.entrypoint.as_ref().map(|program| program.to_string_lossy().into())
    }

    /// Those of `--expose`, as an image lists them.
    pub fn exposed_ports(&self) -> Vec<String> {
        self.network.exposed.iter().map(Port::in_guest).collect()
    }

    /// `-i` and `--rm` don't: a guest that is no instance has the caller's input, and leaves nothing behind.
    pub fn asks_for_instance(&self) -> bool {
        let InstanceOptions {
            detach,
            terminal,
            interactive: _,
            auto_remove: _,
            name,
            restart,
            labels,
            log,
            stop_signal,
            stop_timeout,
            id_file,
            health_check,
            no_health_check: _,
        } = &self.instance;
        let is_named = name.is_some() || !labels.is_empty() || id_file.is_some();
        let is_managed = restart.is_some() || log.is_some() || stop_signal.is_some() || stop_timeout.is_some();
        *detach
            || *terminal
            || is_named
            || is_managed
            || health_check.is_some()
            || self.publishes_ports()
            || self.network.joins()
            || !self.volumes_from.is_empty()
    }

    /// Adds another instance's mount, unless something is mounted there already.
    pub fn inherit(&mut self, mount: Mount) {
        if self.mounts.iter().all(|it| it.target != mount.target) {
            self.mounts.push(mount);
        }
    }

    pub(crate) fn health_check(&mut self) -> &mut HealthCheck {
        self.instance.health_check.get_or_insert_default()
    }

    /// The device that the flag names. Its source is set by `--net`, which `parse` requires.
    pub(crate) fn net(&mut self, given: &Given) -> &mut NetDevice {
        let new = |name: &String| NetDevice { name: name.clone(), source: TapSource::Named(String::new()), mac: None };
        self.nets.entry(given.device.into()).or_insert_with_key(new)
    }

    /// The same for `--block`.
    pub(crate) fn block(&mut self, given: &Given) -> &mut BlockDevice {
        let new = |name: &String| BlockDevice::new(name.clone(), BlockSource::Volume(String::new()));
        self.blocks.entry(given.device.into()).or_insert_with_key(new)
    }
}
