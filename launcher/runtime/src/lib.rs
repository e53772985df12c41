//! Turns a [`GuestSpec`] into a running guest, for `run`, instances, Solo5's tenders and the OCI runtime alike.
//!
//! [`Guest::prepare`] checks the spec and opens its files, and changes nothing. [`Guest::start`] connects the network,
//! makes the volumes, and has the loader turn this process into the guest.

mod cpus;
mod error;
mod layer;
mod linux;
mod mounts;
mod network;
mod placement;
mod root;
pub mod seccomp;
mod source;
mod unikernel;

use std::convert::Infallible;
use std::ffi::OsString;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

pub use error::{Error, LoaderError};
use nabla_host::cgroups::Cgroups;
use nabla_host::memory;
use nabla_image::Image;
pub use nabla_network::bridge::Instance;
use nabla_network::container::Attachment;
use nabla_spec::{GuestSpec, Keys, MAX_SIZE, MIB, Port, Program};
use nabla_streams::exec;
use seccomp_policies::Rules;
use tender_loader::{ContainerRoot, MountNamespace, Options};

use crate::cpus::Allotment;
use crate::layer::WantedLayer;
use crate::linux::LibraryOs;
use crate::mounts::Mounts;
use crate::network::Connector;
use crate::source::Files;

const MAX_HVT_MEMORY: u64 = 4 << 30;

/// A guest that is ready to start.
pub struct Guest {
    options: Options,
    has_memory_limit: bool,
    allotment: Allotment,
    /// None for a unikernel.
    library_os: Option<LibraryOs>,
    mounts: Mounts,
    layer: Option<WantedLayer>,
    /// None unless the start has a network to connect.
    connector: Option<Connector>,
    files: Files,
}

/// What one start has that no spec can hold.
#[derive(Default)]
pub struct Start<'a> {
    /// What the host's `ps` goes on showing.
    pub title: &'a [OsString],
    /// For [`nabla_spec::Network::Namespace`]. Without it, such a guest has only loopback.
    pub attachment: Option<&'a Attachment>,
    /// The one whose guest it is, and for a sidecar the one whose network it shares.
    pub instance: Option<Instance<'a>>,
    pub pod_owner: Option<Instance<'a>>,
    /// Where a Linux guest listens for `exec` and `cp`.
    pub exec_folder: Option<&'a Path>,
    /// Hears whether such a guest has started its first process.
    pub boot_watcher: Option<OwnedFd>,
    /// Where the writable layer is kept. Without it, the layer ends with the guest.
    pub layer_file: Option<&'a Path>,
    /// An eventfd that doesn't block, to which a Linux guest adds each of [`solo5_abi::linux::report`].
    pub reports: Option<BorrowedFd<'a>>,
    /// For the guest's process on the host. It takes root.
    pub mount_namespace: Option<MountNamespace>,
    /// Makes the working folder a Linux guest's root.
    pub container_root: Option<ContainerRoot>,
    /// Where a Linux guest keeps a copy of what its `/proc` says of its processes.
    pub process_folder: Option<&'a Path>,
    /// One that the host has loaded, for the guest's own processes.
    pub apparmor_profile: Option<&'a str>,
    /// Is called once the network is set up, even if there is none.
    pub on_connected: Option<&'a dyn Fn(&Connected)>,
}

/// Where a guest can be reached.
#[derive(Default)]
pub struct Connected {
    pub address: Option<Ipv4Addr>,
    /// As they were bound.
    pub ports: Vec<Port>,
}

/// The guest's memory in bytes. The cgroups are those of the process that is or becomes the guest.
pub fn memory_of(spec: &GuestSpec, cgroups: &Cgroups) -> u64 {
    let of_host =
        || if spec.has_default_memory { memory::available_to(cgroups) / 2 } else { memory::total_with_swap() };
    spec.memory.unwrap_or_else(|| of_host().next_multiple_of(MIB).min(MAX_SIZE))
}

impl Guest {
    /// `image` is the one that the spec names, if the caller has it open. Otherwise it is found in the store.
    pub fn prepare(spec: &GuestSpec, image: Option<Image>) -> Result<Self, Error> {
        let (mut files, allotment, cgroups) = (Files::default(), Allotment::of(spec)?, Cgroups::own());
        let mut options = Options {
            memory: memory_of(spec, &cgroups),
            executable_heap: spec.executable_heap,
            keys: match spec.keys {
                Keys::Auto => tender_loader::Keys::Auto,
                Keys::Require => tender_loader::Keys::Require,
                Keys::Off => tender_loader::Keys::Off,
            },
            socket: spec.storage_server.as_ref().map(|path| path.absolute().into()),
            dump_folder: spec.dump_folder.as_ref().map(|path| path.shortest().into()),
            ..Options::default()
        };
        let (mut library_os, mounts) = match &spec.program {
            Program::Unikernel(unikernel) => {
                unikernel::describe(unikernel, image, &mut options, &mut files)?;
                (None, Mounts::default())
            }
            Program::Linux(linux) => {
                let mounts = Mounts::locate(linux, options.socket.as_deref())?;
                (Some(LibraryOs::describe(linux, image, &mounts, &mut options, &mut files)?), mounts)
            }
        };
        if let Some(LibraryOs { launch, .. }) = &mut library_os {
            launch.has_default_memory = spec.has_default_memory;
            (launch.cores, launch.cpu_quota) = (allotment.cores(spec, &cgroups), cpus::quota(spec));
        }
        let connector = network::describe(&spec.network, &mut options, library_os.as_mut().map(|it| &mut it.launch))?;
        let layer = spec.linux().and_then(WantedLayer::of);
        let has_memory_limit = spec.memory.is_some();
        Ok(Self { options, has_memory_limit, allotment, library_os, mounts, layer, connector, files })
    }

    /// Whether it can have several processes, and so `exec`.
    pub fn may_fork(&self) -> bool {
        self.library_os.as_ref().is_some_and(|it| it.processes > 1)
    }

    /// Makes the volumes and the host's folders that don't exist yet. [`Guest::start`] does so too.
    pub fn make_mounts(&mut self) -> Result<(), Error> {
        self.library_os.as_ref().map_or(Ok(()), |it| self.mounts.make_new(&it.root))
    }

    /// For a guest that has had its volumes before, and must not get an empty one in place of its data.
    pub fn require_volumes(&mut self) -> Result<(), Error> {
        self.mounts.require_volumes()
    }

    /// Becomes the guest. The process must have one thread, and its standard streams become the guest's.
    pub fn start(mut self, start: Start) -> Result<Infallible, Error> {
        self.allotment.enforce()?;
        let launch = self.library_os.as_mut().map(|it| &mut it.launch);
        // It holds the guest's end of the network open.
        let cpus = &self.allotment.allowed[..];
        let (connected, _link) = network::connect(self.connector.as_ref(), (&start, cpus), &mut self.options, launch)?;
        start.on_connected.inspect(|tell| tell(&connected));
        let exec_folder = start.exec_folder.filter(|_| self.library_os.is_some());
        let exec = exec_folder.zip(Some(start.boot_watcher)).map(|(folder, watcher)| exec::offer(folder, watcher));
        let exec = exec.transpose().map_err(Error::OfferExec)?;
        self.make_mounts()?;
        self.options.blocks.extend(self.mounts.blocks());
        if let Some(LibraryOs { launch, image_id, .. }) = &mut self.library_os {
            self.mounts.read_copies(&mut launch.mounts)?;
            self.mounts.note_free_space(&mut launch.mounts);
            self.mounts.add_engines(start.container_root, start.process_folder, launch)?;
            let layer = self.layer.filter(|_| start.container_root.is_none());
            let (block, settings) = layer.map(|it| it.open(start.layer_file, image_id)).transpose()?.unzip();
            self.options.blocks.extend(block);
            launch.layer = settings;
        }

        self.options.mount_namespace = start.mount_namespace;
        self.options.apparmor_profile = start.apparmor_profile.map(Into::into);
        let reports = start.reports.map(|eventfd| eventfd.as_raw_fd());
        self.options.linux = self.library_os.as_ref().map(|it| it.for_loader(&self.mounts, exec, reports));
        let Err(mut error) = tender_loader::run(&self.options, start.title);
        if matches!(error, tender_loader::Error::HvtMemory(_)) && !self.has_memory_limit {
            self.options.memory = MAX_HVT_MEMORY;
            Err(error) = tender_loader::run(&self.options, start.title);
        }
        Err(self.mounts.busy_volume(&error).unwrap_or_else(|| self.files.explain(error)))
    }

    /// The rules that [`Guest::start`] would install.
    pub fn rules(mut self) -> Result<Rules, Error> {
        self.options.nets.extend(self.connector.as_ref().map(Connector::future_device));
        self.options.blocks.extend(self.mounts.blocks());
        self.options.blocks.extend(self.layer.map(WantedLayer::future_device));
        self.options.linux = self.library_os.as_ref().map(|it| it.for_loader(&self.mounts, None, None));
        tender_loader::rules(&self.options).map_err(|error| self.files.explain(error))
    }
}
