//! Makes the guest the library OS, and writes its message.

use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::RawFd;

use libos_launch::{Launch, Restrictions, SmallFile};
use nabla_image::{Image, Sandbox};
use nabla_spec::{Bytes, Linux, Source};
use tender_loader::{Installation, MOST_PROCESSES, Options, RootFiles};

use crate::mounts::Mounts;
use crate::source::{self, Files};
use crate::{Error, seccomp};

const HOSTS: &str = "/etc/hosts";
/// Where a guest's own name leads, as on Debian, unless others know it by an address.
const OWN_ADDRESS: &str = "127.0.1.1";

pub struct LibraryOs {
    pub launch: Launch,
    /// The most that it may have at once.
    pub processes: u32,
    pub root: RootFiles,
    /// Empty for a root that is no image of the store.
    pub image_id: String,
}

impl LibraryOs {
    pub fn describe(
        spec: &Linux,
        image: Option<Image>,
        mounts: &Mounts,
        options: &mut Options,
        files: &mut Files,
    ) -> Result<Self, Error> {
        let (mut layers, mut image_id) = Default::default();
        let (image, sandbox) = match &spec.root {
            Source::File(path) => (path.shortest().into(), None),
            Source::Open(file) => (files.borrow(file), None),
            Source::Image(name) => {
                let image = source::image(name, image)?;
                layers = files.layers(&image)?;
                let Image { name, file, config } = image;
                image_id = config.id;
                (files.hold(file, &name), config.sandbox.as_ref().map(Sandbox::for_launch).transpose()?)
            }
        };
        let (root, process) = (RootFiles { image, layers }, &spec.process);
        let mut launch = Launch {
            arguments: bytes(&process.arguments),
            environment: process.whole_environment(),
            working_folder: process.working_folder.0.clone(),
            user: process.user.id,
            group: process.user.group,
            groups: process.user.groups.clone(),
            privileges: process.privileges,
            restrictions: restrictions(spec)?,
            umask: process.umask,
            limits: process.limits.clone(),
            read_only_root: spec.read_only_root,
            layer: None,
            root_share: None,
            process_share: None,
            host_name: spec.host_name.clone().into(),
            domain_name: spec.domain_name.clone().map(Into::into),
            memory_limit: options.memory,
            has_default_memory: false,
            cores: 1,
            cpu_quota: 0,
            trace: spec.trace,
            sandbox,
            terminal: process.terminal,
            network: None,
            mounts: mounts.in_order.clone(),
            files: Vec::new(),
            devices: spec.device_nodes.clone(),
        };
        if let Some(others) = &spec.hosts {
            // An image's own are those of the machine that built it.
            add_file(&mut launch, HOSTS, hosts(&spec.host_name, others));
            add_file(&mut launch, "/etc/hostname", format!("{}\n", spec.host_name));
        }
        options.image = files.call(Installation::find()?.part("libos.nabla"), "the guest".into());
        Ok(Self { launch, processes: spec.pids_limit.unwrap_or(MOST_PROCESSES), root, image_id })
    }

    /// `exec` is the guest's end of the socket for that, and `reports` its monitor's eventfd.
    pub fn for_loader(&self, mounts: &Mounts, exec: Option<RawFd>, reports: Option<RawFd>) -> tender_loader::Linux {
        let (root, launch, cores) = (self.root.clone(), self.launch.encode(), self.launch.cores);
        tender_loader::Linux {
            root,
            launch,
            processes: self.processes,
            cores,
            exec,
            reports,
            folders: mounts.folders(),
        }
    }
}

pub fn add_file(launch: &mut Launch, path: &str, text: String) {
    launch.files.push(SmallFile { path: path.into(), bytes: text.into() });
}

fn bytes(words: &[Bytes]) -> Vec<Vec<u8>> {
    words.iter().map(|word| word.0.clone()).collect()
}

fn restrictions(Linux { restrictions, process, .. }: &Linux) -> Result<Restrictions, Error> {
    let profile = restrictions.seccomp.as_ref();
    Ok(Restrictions {
        seccomp: profile.map(|profile| seccomp::compile(profile, process.privileges.bounding)).transpose()?,
        read_only_paths: bytes(&restrictions.read_only_paths),
        masked_paths: bytes(&restrictions.masked_paths),
        first_unprivileged_port: restrictions.first_unprivileged_port,
        longest_backlog: restrictions.longest_backlog,
        ping_groups: restrictions.ping_groups.map(|[first, last]| libos_launch::Groups { first, last }),
    })
}

/// The text of `/etc/hosts`.
fn hosts(host_name: &str, others: &[(String, IpAddr)]) -> String {
    let others: String = others.iter().map(|(name, address)| format!("{address}\t{name}\n")).collect();
    format!("127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost\n{others}{OWN_ADDRESS}\t{host_name}\n")
}

/// Programs tell their peers the address that their own name leads to.
pub fn set_own_address(launch: &mut Launch, address: Ipv4Addr) {
    let line_length = OWN_ADDRESS.len() + launch.host_name.len() + "\t\n".len();
    for SmallFile { bytes, .. } in launch.files.iter_mut().filter(|file| file.path == HOSTS.as_bytes()) {
        let start = bytes.len() - line_length;
        bytes.splice(start..start + OWN_ADDRESS.len(), address.to_string().into_bytes());
    }
}
