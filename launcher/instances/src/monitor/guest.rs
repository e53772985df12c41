//! Turns a process into an instance's guest, and tells the monitor how that went.

use std::convert::Infallible;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};

use nabla_runtime::{Connected, Guest, Start};
use nabla_spec::GuestSpec;
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::fcntl_dupfd_cloexec;
use serde::{Deserialize, Serialize};
use solo5_abi::linux::report;

use super::streams::{GuestEnds, Streams};
use crate::Error;
use crate::instance::Instance;
use crate::pod::{self, Owner};
use crate::process::Process;
use crate::state::{Network, Port};

/// The loader gives the numbers below this to the guest's devices.
const FIRST_ABOVE_DEVICES: i32 = 400;

/// The monitor's hold on one run of the guest.
pub struct Run {
    pub process: Process,
    pub handle: OwnedFd,
    pub streams: Streams,
    reports: io::PipeReader,
    /// The eventfd to which the guest adds each of [`solo5_abi::linux::report`], for as long as there is more to hear.
    pub events: Option<OwnedFd>,
}

#[derive(Serialize, Deserialize)]
enum Report {
    Connected(Network),
    Failed(String),
}

/// What the guest's process has of a [`Run`].
pub struct GuestSide {
    streams: GuestEnds,
    /// The exec of the core closes it.
    reports: File,
    events: File,
}

pub fn duplicate_above_devices(descriptor: impl AsFd) -> io::Result<File> {
    Ok(fcntl_dupfd_cloexec(descriptor, FIRST_ABOVE_DEVICES)?.into())
}

impl Run {
    /// `spawn` gives the guest's side to a process, and returns its pid.
    pub fn new(
        (streams, ends): (Streams, GuestEnds),
        spawn: impl FnOnce(GuestSide) -> io::Result<i32>,
    ) -> io::Result<Self> {
        let (reports, writer) = io::pipe()?;
        let events = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let guest_side = GuestSide {
            streams: ends,
            reports: duplicate_above_devices(OwnedFd::from(writer))?,
            events: duplicate_above_devices(&events)?,
        };
        let process = Process::find(spawn(guest_side)?)?;
        Ok(Self { handle: process.open()?, process, streams, reports, events: Some(events) })
    }

    /// Whether the guest has reported a kill for memory. It says so once, so that a guest can't keep the monitor busy.
    pub fn take_oom_kill(&mut self) -> bool {
        let has_kill = |events: &mut OwnedFd| {
            let mut sum = [0; 8];
            rustix::io::read(events, &mut sum).is_ok() && u64::from_ne_bytes(sum) >= report::OOM_KILL
        };
        self.events.take_if(has_kill).is_some()
    }

    /// Waits until the process is the guest, or has failed to become it.
    pub fn outcome(&mut self, instance: &Instance) -> Result<Network, Error> {
        let (mut bytes, mut network) = (Vec::new(), Network::default());
        self.reports.read_to_end(&mut bytes).map_err(instance.cannot("start"))?;
        for report in serde_json::Deserializer::from_slice(&bytes).into_iter().map_while(Result::ok) {
            match report {
                Report::Connected(connected) => network = connected,
                Report::Failed(message) => return Err(Error::Remote { message }),
            }
        }
        Ok(network)
    }
}

impl GuestSide {
    /// Returns only if it fails, which the monitor has then been told.
    pub fn become_guest(self, instance: &Instance, is_first: bool, boot_watcher: Option<OwnedFd>) -> Error {
        let Self { streams, reports, events } = self;
        let report = |report| _ = (&reports).write_all(&serde_json::to_vec(&report).unwrap_or_default());
        let attempt = || -> Result<Infallible, Error> {
            let (spec, folder) = (instance.spec()?, instance.path(""));
            let guest = prepare(instance, spec, is_first)?;
            streams.install(spec.linux().is_some()).map_err(instance.cannot("start"))?;
            let on_connected = |connected: &Connected| report(Report::Connected(network(connected)));
            let (title, name, owner) = (&title(instance, spec), instance.current_name(), pod::owner(instance)?);
            let door = owner.as_ref().map(Owner::door);
            let pod_owner = owner.as_ref().zip(door.as_deref()).map(|(Owner { instance, .. }, folder)| {
                nabla_runtime::Instance { id: &instance.record.id, name: &instance.name, folder }
            });
            Ok(guest.start(Start {
                title,
                instance: Some(nabla_runtime::Instance { id: &instance.record.id, name: &name, folder: &folder }),
                pod_owner,
                exec_folder: Some(&folder),
                boot_watcher,
                layer_file: Some(&instance.layer_file()),
                reports: Some(events.as_fd()),
                on_connected: Some(&on_connected),
                ..Start::default()
            })?)
        };
        let Err(error) = attempt();
        report(Report::Failed(error.to_string()));
        error
    }
}

/// `spec` is the instance's, or its idle guest's. No empty folder or volume is to stand in for one that has gone.
pub fn prepare(instance: &Instance, spec: &GuestSpec, is_first: bool) -> Result<Guest, Error> {
    let record = &instance.record;
    let bind_folder = record.bind_folder.as_ref().filter(|_| !spec.mounts().is_empty());
    if let Some(folder) = bind_folder.filter(|folder| !folder.absolute().is_dir()) {
        return Err(Error::FolderGone(folder.absolute().into()));
    }
    let mut guest = Guest::prepare(spec, instance.image()?)?;
    if record.has_volumes || !is_first {
        guest.require_volumes()?;
    }
    Ok(guest)
}

/// For the host's `ps`.
fn title(instance: &Instance, spec: &GuestSpec) -> Vec<OsString> {
    let start = ["solo5-nabla", "run", "--name", &instance.name, &instance.record.image].map(OsString::from);
    start.into_iter().chain(spec.arguments().iter().map(|word| word.as_os_str().into())).collect()
}

fn network(Connected { address, ports }: &Connected) -> Network {
    let ports = ports.iter().map(|it| Port { guest: it.in_guest(), host: it.on_host() });
    Network { ports: ports.collect(), address: address.map(|address| address.to_string()) }
}
