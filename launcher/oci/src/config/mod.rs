//! A bundle's `config.json`. Unknown fields are passed over, as the specification demands, and so are those that have
//! nothing to act on in a guest, which the manual lists.
//!
//! oci-spec's types aren't used. They refuse configurations that the specification allows, such as one with a capability
//! that they don't know or a process without `user`, and their regular expressions add page faults to every command.

mod error;
pub mod labels;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

pub use error::Error;
use nabla_home::cannot;
use nabla_spec::seccomp::Profile;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Deserializer, Serialize};

type Result<T, E = Error> = std::result::Result<T, E>;

const LARGEST: u64 = 16 << 20;

pub type Annotations = BTreeMap<String, String>;

/// Go writes an empty list as `null`.
fn or_empty<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(from: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(from)?.unwrap_or_default())
}

/// Defines a struct whose every field may be absent or `null`.
macro_rules! section {
    ($($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $field:ident: $type:ty,)* })*) => {$(
        $(#[$meta])*
        #[derive(Clone, Default, Deserialize)]
        #[serde(rename_all = "camelCase")]
        pub struct $name { $($(#[$doc])* #[serde(default, deserialize_with = "or_empty")] pub $field: $type,)* }
    )*};
}

section! {
    Config {
        oci_version: String,
        root: Root,
        process: Process,
        hostname: String,
        domainname: String,
        mounts: Vec<Mount>,
        hooks: Hooks,
        annotations: Annotations,
        linux: Linux,
        /// The folder that it was read from, whatever the file says.
        bundle: PathBuf,
    }
    Root {
        path: PathBuf,
        readonly: bool,
    }
    #[derive(Serialize)]
    Process {
        terminal: bool,
        console_size: Option<ConsoleSize>,
        user: User,
        args: Vec<String>,
        env: Vec<String>,
        cwd: String,
        rlimits: Vec<Rlimit>,
        oom_score_adj: Option<i32>,
        capabilities: Option<Capabilities>,
        no_new_privileges: bool,
        apparmor_profile: String,
        selinux_label: String,
        scheduler: Option<Scheduler>,
        io_priority: Option<IoPriority>,
        #[serde(rename = "execCPUAffinity")]
        exec_cpu_affinity: BTreeMap<String, String>,
    }
    #[derive(Serialize)]
    Capabilities {
        bounding: Vec<String>,
        effective: Vec<String>,
        permitted: Vec<String>,
        inheritable: Vec<String>,
        ambient: Vec<String>,
    }
    #[derive(PartialEq, Serialize)]
    Scheduler {
        policy: String,
        nice: i32,
    }
    #[derive(PartialEq, Serialize)]
    IoPriority {
        class: String,
        priority: u8,
    }
    #[derive(Copy, Serialize)]
    ConsoleSize {
        height: u16,
        width: u16,
    }
    #[derive(Serialize)]
    User {
        uid: u32,
        gid: u32,
        umask: Option<u32>,
        additional_gids: Vec<u32>,
    }
    #[derive(Serialize)]
    Rlimit {
        r#type: String,
        soft: u64,
        hard: u64,
    }
    Mount {
        destination: PathBuf,
        r#type: String,
        source: PathBuf,
        options: Vec<String>,
        uid_mappings: Vec<Mapping>,
        gid_mappings: Vec<Mapping>,
    }
    #[derive(Serialize)]
    Hooks {
        prestart: Vec<Hook>,
        create_runtime: Vec<Hook>,
        create_container: Vec<Hook>,
        start_container: Vec<Hook>,
        poststart: Vec<Hook>,
        poststop: Vec<Hook>,
    }
    #[derive(Serialize)]
    Hook {
        path: PathBuf,
        args: Vec<String>,
        env: Vec<String>,
        /// In seconds.
        timeout: Option<u32>,
    }
    Linux {
        namespaces: Vec<Namespace>,
        uid_mappings: Vec<Mapping>,
        gid_mappings: Vec<Mapping>,
        cgroups_path: String,
        resources: Resources,
        seccomp: Option<Profile>,
        masked_paths: Vec<String>,
        readonly_paths: Vec<String>,
        sysctl: BTreeMap<String, String>,
        devices: Vec<Device>,
        personality: Personality,
        net_devices: BTreeMap<String, IgnoredAny>,
        time_offsets: BTreeMap<String, IgnoredAny>,
        intel_rdt: Option<IgnoredAny>,
        memory_policy: Option<IgnoredAny>,
    }
    Device {
        path: String,
        r#type: String,
        major: u32,
        minor: u32,
        file_mode: Option<u32>,
        uid: u32,
        gid: u32,
    }
    Personality {
        domain: String,
    }
    Namespace {
        r#type: String,
        path: PathBuf,
    }
    Mapping {
        #[serde(rename = "containerID")]
        inside: u32,
        #[serde(rename = "hostID")]
        outside: u32,
        size: u32,
    }
    /// As for runc, 0 is the same as absent, and -1 is no limit.
    Resources {
        memory: Memory,
        cpu: Cpu,
        pids: Pids,
        #[serde(rename = "blockIO")]
        block_io: BlockIo,
        network: NetworkClass,
        unified: BTreeMap<String, String>,
    }
    BlockIo {
        weight: u16,
        leaf_weight: u16,
        weight_device: Vec<Disk>,
        throttle_read_bps_device: Vec<Disk>,
        throttle_write_bps_device: Vec<Disk>,
        #[serde(rename = "throttleReadIOPSDevice")]
        throttle_read_iops_device: Vec<Disk>,
        #[serde(rename = "throttleWriteIOPSDevice")]
        throttle_write_iops_device: Vec<Disk>,
    }
    /// With either a weight or a rate.
    Disk {
        major: u32,
        minor: u32,
        weight: u16,
        leaf_weight: u16,
        rate: u64,
    }
    NetworkClass {
        #[serde(rename = "classID")]
        class_id: u32,
        priorities: Vec<IgnoredAny>,
    }
    Memory {
        limit: i64,
        reservation: i64,
        /// With the memory.
        swap: i64,
        swappiness: Option<u64>,
        #[serde(rename = "disableOOMKiller")]
        disable_oom_killer: bool,
    }
    Cpu {
        shares: u64,
        quota: i64,
        period: u64,
        burst: Option<u64>,
        idle: Option<i64>,
        cpus: String,
        mems: String,
    }
    Pids {
        limit: i64,
    }
}

impl Cpu {
    /// In microseconds.
    pub fn period_or_default(&self) -> u64 {
        if self.period == 0 { 100_000 } else { self.period }
    }

    /// How many it takes to use up the quota. None if there is none.
    pub fn whole_cpus(&self) -> Option<u32> {
        nabla_host::cpus::to_use_up(self.quota, self.period_or_default())
    }
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let path = if path == Path::new("-") { Path::new("/dev/stdin") } else { path };
    parse_json(File::open(path).map_err(cannot("open", path))?, path)
}

/// `name` is for messages.
pub fn parse_json<T: DeserializeOwned>(file: File, name: &Path) -> Result<T> {
    let mut bytes = Vec::with_capacity(32 << 10);
    if file.take(LARGEST + 1).read_to_end(&mut bytes).map_err(cannot("read", name))? as u64 > LARGEST {
        return Err(Error::TooLarge(name.into()));
    }
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    serde_json::from_slice(text).map_err(|cause| Error::Malformed { path: name.into(), cause })
}

/// Each is a field that a guest can't honour, with whether it is given.
fn refuse_any(fields: &[(&'static str, bool)]) -> Result<()> {
    let given = fields.iter().find(|(_, is_given)| *is_given);
    given.map_or(Ok(()), |(field, _)| Err(Error::Unsupported(field)))
}

impl Resources {
    pub fn check(&self) -> Result<()> {
        let Self { memory, block_io, network, .. } = self;
        refuse_any(&[
            ("disableOOMKiller", memory.disable_oom_killer),
            ("a leafWeight", block_io.leaf_weight != 0 || block_io.weight_device.iter().any(|it| it.leaf_weight != 0)),
            ("resources.network", network.class_id != 0 || !network.priorities.is_empty()),
        ])
    }
}

impl Config {
    /// The host's paths come back absolute.
    pub fn read(bundle: &Path) -> Result<Self> {
        let path = bundle.join("config.json");
        let mut config: Self = read_json(&path)?;
        if let Some(name) = config.linux.sysctl.remove("kernel.domainname") {
            config.domainname = name;
        }
        config.check().map_err(|cause| Error::InFile { path, cause: cause.into() })?;
        config.bundle = bundle.into();
        config.root.path = bundle.join(&config.root.path);
        for mount in &mut config.mounts {
            mount.source = bundle.join(&mount.source);
            mount.destination = Path::new("/").join(&mount.destination);
        }
        Ok(config)
    }

    fn check(&self) -> Result<()> {
        if !self.oci_version.starts_with("1.") {
            return Err(Error::Version(self.oci_version.clone()));
        }
        if self.root.path.as_os_str().is_empty() {
            return Err(Error::NoRoot);
        }
        for (field, name) in [("hostname", &self.hostname), ("domainname", &self.domainname)] {
            if name.len() > 64 {
                return Err(Error::LongName(field));
            }
        }
        self.check_fields()?;
        self.linux.resources.check()?;
        if !self.hooks.start_container.is_empty() {
            return Err(Error::StartHook);
        }
        self.process.check()
    }

    fn check_fields(&self) -> Result<()> {
        let Linux { personality, net_devices, time_offsets, intel_rdt, memory_policy, .. } = &self.linux;
        let maps_ids =
            |it: &Mount| it.has("idmap") || it.has("ridmap") || it.uid_mappings.len() + it.gid_mappings.len() > 0;
        refuse_any(&[
            ("a personality other than LINUX", !["", "LINUX"].contains(&personality.domain.as_str())),
            ("linux.netDevices", !net_devices.is_empty()),
            ("linux.timeOffsets", !time_offsets.is_empty()),
            ("linux.intelRdt", intel_rdt.is_some()),
            ("linux.memoryPolicy", memory_policy.is_some()),
            ("a mount's idmap", self.mounts.iter().any(maps_ids)),
        ])
    }

    /// The container that only holds a pod's namespaces. containerd and CRI-O mark it; podman's has a known command.
    pub fn is_sandbox(&self) -> bool {
        let keys = ["io.kubernetes.cri.container-type", "io.kubernetes.cri-o.ContainerType"];
        keys.iter().any(|key| self.annotations.get(*key).is_some_and(|kind| kind == "sandbox"))
            || self.process.args == ["/catatonit", "-P"]
            || self.process.args == ["/pause"]
    }

    pub fn is_in_pod(&self) -> bool {
        ["io.kubernetes.cri.sandbox-id", "io.kubernetes.cri-o.SandboxID"]
            .iter()
            .any(|key| self.annotations.contains_key(*key))
    }

    pub fn is_podmans(&self) -> bool {
        self.annotations.get("io.container.manager").is_some_and(|name| name == "libpod")
    }

    /// A Dockerfile's `RUN`, under buildah or podman.
    pub fn is_build_step(&self) -> bool {
        self.bundle.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"buildah"))
    }
}

impl Process {
    pub fn check(&self) -> Result<()> {
        if !self.cwd.is_empty() && !self.cwd.starts_with('/') {
            return Err(Error::RelativeFolder(self.cwd.clone()));
        }
        if let Some(text) = self.args.iter().chain(&self.env).find(|text| text.contains('\0')) {
            return Err(Error::Nul(text.clone()));
        }
        labels::check(self)?;
        match self.env.iter().find(|variable| variable.find('=').is_none_or(|at| at == 0)) {
            Some(variable) => Err(Error::Variable(variable.clone())),
            None => Ok(()),
        }
    }

    /// The last one counts.
    pub fn variable(&self, name: &str) -> Option<&str> {
        self.env.iter().rev().find_map(|variable| variable.strip_prefix(name)?.strip_prefix('='))
    }

    pub fn working_folder(&self) -> &str {
        if self.cwd.is_empty() { "/" } else { &self.cwd }
    }
}

impl Mount {
    pub fn has(&self, option: &str) -> bool {
        self.options.iter().any(|it| it == option)
    }

    pub fn is_bind(&self) -> bool {
        self.r#type == "bind" || self.has("bind") || self.has("rbind")
    }

    /// What an overlay has for `lowerdir` or `upperdir`; of several folders, the top one.
    pub fn layer(&self, option: &str) -> Option<&Path> {
        let list = self.options.iter().find_map(|it| it.strip_prefix(option)?.strip_prefix('='))?;
        let top = if option == "lowerdir" { list.split(':').next()? } else { list };
        (self.r#type == "overlay" && !self.is_bind()).then_some(top.as_ref())
    }

    pub fn is_read_only(&self) -> bool {
        let last = self.options.iter().rfind(|it| matches!(it.as_str(), "ro" | "rro" | "rw" | "rrw"));
        last.is_some_and(|option| option.ends_with("ro"))
    }
}
