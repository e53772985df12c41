//! Connects a [`Guest`] to the host's network, and tells it about names.

use std::fs::File;
use std::net::{IpAddr, Ipv4Addr};
use std::os::unix::fs::OpenOptionsExt;

use libos_launch::{Launch, SmallFile};
use nabla_network::DEVICE;
use nabla_network::host::{self, Connection};
use nabla_spec::{Bridge as Wanted, Port};
use solo5_image::{DeviceKind, Notes};
use tender_loader::{NetOptions, NetSource, Options};

use crate::linux::NetworkOptions;
use crate::{Error, Guest};

#[derive(Default)]
pub(crate) enum State {
    #[default]
    Unwanted,
    /// With the device's name.
    Wanted(String, Wanted),
    Connected(Box<Connection>),
}

/// The text of `/etc/hosts`.
fn hosts(host_name: &str, others: &[(String, IpAddr)]) -> String {
    let others: String = others.iter().map(|(name, address)| format!("{address}\t{name}\n")).collect();
    format!("127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost\n{others}127.0.1.1\t{host_name}\n")
}

fn add_file(launch: &mut Launch, path: &str, text: String) {
    launch.files.push(SmallFile { path: path.into(), bytes: text.into() });
}

impl State {
    pub(crate) fn for_linux(network: &NetworkOptions, exposed: &[String], launch: &mut Launch) -> Result<Self, Error> {
        // An image's own are those of the machine that built it.
        let host_name = String::from_utf8_lossy(&launch.host_name).into_owned();
        add_file(launch, "/etc/hosts", hosts(&host_name, &network.hosts));
        add_file(launch, "/etc/hostname", host_name + "\n");
        let wanted = network.wanted(exposed, false)?;
        if wanted.is_none() && !network.name_servers.is_empty() {
            let lines = network.name_servers.iter().map(|server| format!("nameserver {server}\n"));
            add_file(launch, "/etc/resolv.conf", lines.collect());
        }
        Ok(wanted.map_or(Self::Unwanted, |wanted| Self::Wanted(DEVICE.into(), wanted)))
    }

    /// It gets the first device of its manifest that no `--net` attaches.
    pub(crate) fn for_unikernel(
        network: &NetworkOptions,
        exposed: &[String],
        options: &Options,
    ) -> Result<Self, Error> {
        let Some(wanted) = network.wanted(exposed, true)? else { return Ok(Self::Unwanted) };
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&options.image);
        // The loader has the better words for a bad file.
        let Some(notes) = file.ok().and_then(|file| Notes::read(&file).ok()) else { return Ok(Self::Unwanted) };
        let is_attached = |name: &str| options.nets.iter().any(|net| net.name == name);
        match notes.devices.into_iter().find(|it| it.kind == DeviceKind::Net && !is_attached(&it.name)) {
            Some(device) => Ok(Self::Wanted(device.name, wanted)),
            None if network.is_asked_for() => {
                Err("the unikernel has no free network device for -p or --network; leave them out".to_owned().into())
            }
            None => Ok(Self::Unwanted),
        }
    }

    /// Stands for the device in the rules, before it exists.
    pub(crate) fn future_device(&self) -> Option<NetOptions> {
        let Self::Wanted(name, _) = self else { return None };
        Some(NetOptions { name: name.clone(), source: NetSource::Tap(String::new()), mac: None })
    }
}

impl Guest {
    /// Returns the published ports. [`Guest::start`] calls it too. What it sets up ends with this process.
    pub fn connect(&mut self) -> Result<Vec<Port>, Error> {
        if let State::Wanted(device, wanted) = &self.network {
            let connection = host::connect(wanted, self.linux.is_none()).map_err(|error| error.to_string())?;
            self.options.nets.push(connection.link.device(device));
            if let Some(linux) = &mut self.linux {
                linux.launch.network = Some(connection.link.settings.clone());
                add_file(&mut linux.launch, "/etc/resolv.conf", connection.resolv_conf.clone());
            }
            self.network = State::Connected(Box::new(connection));
        }
        Ok(if let State::Connected(connection) = &self.network { connection.ports.clone() } else { Vec::new() })
    }

    /// Its IPv4 address, once it is connected or on a tap.
    pub fn address(&self) -> Option<Ipv4Addr> {
        let settings = match &self.network {
            State::Connected(connection) => &connection.link.settings,
            _ => self.linux.as_ref()?.launch.network.as_ref()?,
        };
        Some(settings.ipv4?.address)
    }
}
