//! Turns a process into an instance's guest, and tells the monitor how that went.

use std::convert::Infallible;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};

use launcher::{Error, Guest};
use rustix::io::fcntl_dupfd_cloexec;
use serde::{Deserialize, Serialize};

use super::streams::{GuestEnds, Streams};
use crate::instance::Instance;
use crate::process::Process;
use crate::state::{Network, Port};

/// The loader gives the numbers below this to the guest's devices.
const OUT_OF_THE_WAY: i32 = 400;

/// The monitor's hold on one run of the guest.
pub struct Run {
    pub process: Process,
    pub handle: OwnedFd,
    pub streams: Streams,
    reports: io::PipeReader,
}

#[derive(Serialize, Deserialize)]
enum Report {
    Connected(Network),
    Failed(String),
}

/// What the guest's process has of a [`Run`].
pub struct Seed {
    streams: GuestEnds,
    /// The exec of the core closes it.
    reports: File,
}

pub fn out_of_the_way(descriptor: impl AsFd) -> io::Result<File> {
    Ok(fcntl_dupfd_cloexec(descriptor, OUT_OF_THE_WAY)?.into())
}

impl Run {
    /// `sow` takes the seed to a process, and returns its pid.
    pub fn new((streams, ends): (Streams, GuestEnds), sow: impl FnOnce(Seed) -> io::Result<i32>) -> io::Result<Self> {
        let (reports, writer) = io::pipe()?;
        let seed = Seed { streams: ends, reports: out_of_the_way(OwnedFd::from(writer))? };
        let process = Process::find(sow(seed)?)?;
        Ok(Self { handle: process.open()?, process, streams, reports })
    }

    /// Waits until the process is the guest, or has failed to become it.
    pub fn outcome(&mut self) -> Result<Network, String> {
        let (mut bytes, mut network) = (Vec::new(), Network::default());
        self.reports.read_to_end(&mut bytes).map_err(|cause| cause.to_string())?;
        for report in serde_json::Deserializer::from_slice(&bytes).into_iter().map_while(Result::ok) {
            match report {
                Report::Connected(connected) => network = connected,
                Report::Failed(why) => return Err(why),
            }
        }
        Ok(network)
    }
}

impl Seed {
    /// Returns only if it fails, which the monitor has then been told.
    pub fn grow(self, instance: &Instance, is_first: bool) -> Error {
        let Self { streams, reports } = self;
        let report = |report| _ = (&reports).write_all(&serde_json::to_vec(&report).unwrap_or_default());
        let attempt = || -> Result<Infallible, Error> {
            let mut guest = instance.guest(instance.settings()?, None)?;
            if instance.record.has_volumes || !is_first {
                guest.volumes.require_existing()?;
            }
            streams.install(&mut guest).map_err(instance.cannot("start"))?;
            report(Report::Connected(connect(&mut guest)?));
            if let Some(linux) = guest.linux.as_mut().filter(|linux| linux.processes > 1) {
                linux.exec = Some(nabla_streams::exec::offer(&instance.path("")).map_err(instance.cannot("start"))?);
            }
            guest.start(&[vec!["solo5-nabla".into(), "run".into()], instance.words()].concat())
        };
        let Err(error) = attempt();
        report(Report::Failed(error.to_string()));
        error
    }
}

fn connect(guest: &mut Guest) -> Result<Network, Error> {
    let ports = guest.connect()?.into_iter();
    let ports = ports.map(|port| Port { guest: format!("{}/{}", port.guest, port.protocol), host: port.on_host() });
    Ok(Network { ports: ports.collect(), address: guest.address().map(|address| address.to_string()) })
}
