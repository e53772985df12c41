//! Turns a spec's network into a device, and tells the library OS about it.

use std::ffi::OsString;
use std::fs::File;
use std::net::{IpAddr, Ipv4Addr};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use libos_launch::Launch;
use nabla_network::bridge::{self, Caller, Connection};
use nabla_network::container::Attachment;
use nabla_network::{DEVICE, Link, own_tap};
use nabla_spec::instance::SHORT_ID;
use nabla_spec::{Addressing, Bridge, Network, Tap, TapSource};
use solo5_image::{DeviceKind, Notes};
use tender_loader::{NetOptions, NetSource, Options};

use crate::linux::{add_file, set_own_address};
use crate::{Connected, Error, Start};

const RESOLV_CONF: &str = "/etc/resolv.conf";

/// A device that exists only once the guest starts.
pub struct Connector {
    device: String,
    way: Way,
}

enum Way {
    Bridge(Box<Bridge>),
    Sidecar,
    Namespace { passes_address: bool },
}

impl Connector {
    /// Stands for the device in the rules.
    pub fn future_device(&self) -> NetOptions {
        tap(&self.device, &TapSource::Named(String::new()), None)
    }
}

pub fn tap(name: &str, source: &TapSource, mac: Option<[u8; 6]>) -> NetOptions {
    let source = match source {
        TapSource::Named(name) => NetSource::Tap(name.clone()),
        TapSource::Inherited(descriptor) => NetSource::Inherited(*descriptor),
    };
    NetOptions { name: name.into(), source, mac }
}

/// Does what takes nothing of the host, and returns the rest. `launch` is None for a unikernel.
pub fn describe(
    network: &Network,
    options: &mut Options,
    mut launch: Option<&mut Launch>,
) -> Result<Option<Connector>, Error> {
    if let Network::None { name_servers } = network {
        name_the_servers(name_servers, launch);
        return Ok(None);
    }
    let device = match launch {
        Some(_) => DEVICE.into(),
        None if matches!(network, Network::Container(_)) => return Err(Error::UnikernelSidecar),
        None => {
            // The loader has the better words for a bad file.
            let Some(notes) = read_notes(&options.image) else { return Ok(None) };
            let declared = notes.devices.into_iter().filter(|it| it.kind == DeviceKind::Net);
            match declared.map(|it| it.name).find(|name| options.nets.iter().all(|net| net.name != *name)) {
                None if matches!(network, Network::Bridge(Bridge { is_optional: true, .. })) => return Ok(None),
                free => free.ok_or(Error::NoNetDevice)?,
            }
        }
    };
    Ok(match network {
        Network::None { .. } => None,
        Network::Bridge(bridge) => {
            bridge::check(bridge)?;
            Some(Connector { device, way: Way::Bridge(bridge.clone().into()) })
        }
        Network::Container(_) => Some(Connector { device, way: Way::Sidecar }),
        &Network::Namespace { passes_address } => Some(Connector { device, way: Way::Namespace { passes_address } }),
        &Network::Tap(Tap { ref source, ipv4, ipv6, ref name_servers }) => {
            options.nets.push(tap(&device, source, None));
            if let Some(launch) = &mut launch {
                launch.network = Some(libos_launch::Network { device, ipv4, ipv6, ..Default::default() });
            }
            name_the_servers(name_servers, launch);
            None
        }
    })
}

fn name_the_servers(servers: &[IpAddr], launch: Option<&mut Launch>) {
    if let Some(launch) = launch.filter(|_| !servers.is_empty()) {
        add_file(launch, RESOLV_CONF, servers.iter().map(|server| format!("nameserver {server}\n")).collect());
    }
}

/// One argument may hold a whole command line.
fn pass_address(ipv4: Addressing<Ipv4Addr>, arguments: &mut Vec<OsString>) {
    let line = arguments.iter().map(|it| it.to_string_lossy()).collect::<Vec<_>>().join(" ");
    let is_missing = |option| line.split_whitespace().all(|word| word.split('=').next() != Some(option));
    let address = ("--ipv4", format!("{}/{}", ipv4.address, ipv4.prefix));
    let options = [address].into_iter().chain(ipv4.gateway.map(|gateway| ("--ipv4-gateway", gateway.to_string())));
    let missing = options.filter(|(option, _)| is_missing(*option));
    arguments.splice(..0, missing.map(|(option, value)| format!("{option}={value}").into()));
}

fn read_notes(unikernel: &Path) -> Option<Notes> {
    Notes::read(&File::options().read(true).custom_flags(libc::O_NONBLOCK).open(unikernel).ok()?).ok()
}

/// For a guest whose devices the loader can open by itself. An instance's named tap is opened here, to be shared.
fn beside_own_tap(
    caller: &Caller,
    options: &mut Options,
    launch: Option<&mut Launch>,
) -> Result<(Connected, Option<Link>), Error> {
    let Some(Launch { network: Some(settings), files, .. }) = launch else { return Ok(Default::default()) };
    let connected = Connected { address: settings.ipv4.map(|it| it.address), ports: Vec::new() };
    let ([NetOptions { source: NetSource::Tap(name), .. }], Some(_)) = (&options.nets[..], caller.instance) else {
        return Ok((connected, None));
    };
    let resolv_conf =
        files.iter().find(|it| it.path == RESOLV_CONF.as_bytes()).map(|it| String::from_utf8_lossy(&it.bytes).into());
    let link = own_tap::connect(name, settings.clone(), resolv_conf, caller)?;
    if let Some(link) = &link {
        (options.nets, *settings) = (link.devices(DEVICE), link.settings.clone());
    }
    Ok((connected, link))
}

/// What it sets up ends with this process. The link that it returns must stay open until the loader runs.
pub fn connect(
    connector: Option<&Connector>,
    (start, cpus): (&Start, &[usize]),
    options: &mut Options,
    mut launch: Option<&mut Launch>,
) -> Result<(Connected, Option<Link>), Error> {
    let host_name = launch.as_ref().map(|it| String::from_utf8_lossy(&it.host_name).into());
    let aliases: Vec<_> =
        start.instance.and_then(|it| it.id.get(..SHORT_ID)).map(Into::into).into_iter().chain(host_name).collect();
    let caller = Caller { is_unikernel: launch.is_none(), instance: start.instance, aliases: &aliases, cpus };
    let plain = |link| Connection { link, ports: Vec::new(), resolv_conf: None };
    let (connection, is_known_by_name) = match (connector.map(|it| &it.way), start.attachment) {
        (Some(Way::Bridge(bridge)), _) => (Some(bridge::connect(bridge, &caller)?), bridge.membership.is_some()),
        (Some(Way::Sidecar), _) => (Some(bridge::share(start.pod_owner.ok_or(Error::NoInterface)?, &caller)?), true),
        (Some(Way::Namespace { .. }), Some(Attachment::Server(namespace))) => {
            (Some(plain(namespace.connect(&caller)?)), false)
        }
        (Some(Way::Namespace { .. }), _) => (None, false),
        (None, _) => return beside_own_tap(&caller, options, launch),
    };
    let direct = if let Some(Attachment::Direct(link)) = start.attachment { Some(&**link) } else { None };
    let link = connection.as_ref().map(|it| &it.link).or(direct);
    if connector.is_some() && link.is_none() && launch.is_none() {
        return Err(Error::NoInterface);
    }
    if let Some((connector, link)) = connector.zip(link) {
        options.nets.extend(link.devices(&connector.device));
        if let Some(launch) = &mut launch {
            launch.network = Some(link.settings.clone());
            if let Some(text) = connection.as_ref().and_then(|it| it.resolv_conf.clone()) {
                add_file(launch, RESOLV_CONF, text);
            }
            link.settings.ipv4.filter(|_| is_known_by_name).inspect(|ipv4| set_own_address(launch, ipv4.address));
        } else if let (Some(ipv4), Way::Namespace { passes_address: true }) = (link.settings.ipv4, &connector.way) {
            pass_address(ipv4, &mut options.arguments);
        }
    }
    let address = link.and_then(|link| link.settings.ipv4).map(|it| it.address);
    let (ports, link) = connection.map(|it| (it.ports, it.link)).unzip();
    Ok((Connected { address, ports: ports.unwrap_or_default() }, link))
}
