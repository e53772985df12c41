//! An instance's place on a network: `--network container:`, and the name by which the others find it.

use std::path::PathBuf;

use nabla_flags::Options;
use nabla_network::store as networks;
use nabla_spec::{Bridge, Network};
use net_job::door::{self, Reply, Request};

use crate::Error;
use crate::instance::Instance;
use crate::store::Store;

/// The instance whose network a sidecar shares, and the folder with the door of its server.
pub struct Owner {
    pub instance: Instance,
    network: Option<networks::Network>,
}

impl Owner {
    fn of(instance: Instance) -> Result<Self, Error> {
        if !instance.state().phase.is_active() {
            return Err(instance.not_running());
        }
        Ok(Self { network: network_name(&instance).map(networks::find).transpose()?, instance })
    }

    pub fn door(&self) -> PathBuf {
        self.network.as_ref().map_or_else(|| self.instance.path(""), networks::Network::path)
    }
}

/// Puts the id of the pod's owner in place of the name that was typed. As in Docker, the two then have one host name.
pub fn choose(options: &mut Options) -> Result<(), Error> {
    let Some(word) = options.shared_network() else { return Ok(()) };
    let other = Store::new()?.find(word)?;
    let spec = other.spec()?;
    *word = match (&spec.network, spec.linux()) {
        (Network::Container(id), _) => id.clone(),
        (Network::Bridge(_) | Network::Tap(_), Some(_)) => other.record.id.clone(),
        _ => return Err(Error::NothingToShare(other.name.clone())),
    };
    options.host_name = options.host_name.take().or_else(|| Some(spec.linux()?.host_name.clone()));
    Ok(())
}

pub fn network_name(instance: &Instance) -> Option<&str> {
    match &instance.record.guest.as_ref()?.network {
        Network::Bridge(Bridge { membership: Some(membership), .. }) => Some(&membership.network),
        _ => None,
    }
}

/// None unless it is a sidecar.
pub fn owner(sidecar: &Instance) -> Result<Option<Owner>, Error> {
    let Network::Container(id) = &sidecar.spec()?.network else { return Ok(None) };
    Owner::of(Store::new()?.find(id)?).map(Some)
}

/// Has it drive its tap itself, or leave that to its server. Returns whether it now drives it.
pub fn change_mode(instance: Instance, is_direct: Option<bool>) -> Result<bool, Error> {
    let owner = owner(&instance)?.map_or_else(|| Owner::of(instance), Ok)?;
    let (Owner { instance, .. }, folder) = (&owner, owner.door());
    let reply = door::ask(&mut Request::Mode(instance.record.id.clone(), is_direct), || door::knock(&folder));
    match reply.map_err(instance.cannot("ask the network server of"))? {
        Some(Reply::Mode(is_direct)) => Ok(is_direct),
        Some(Reply::Refused(refusal)) => Err(Error::Mode(instance.name.clone(), refusal)),
        _ => Err(Error::NoMode(instance.name.clone())),
    }
}

/// Has its network answer to its new name.
pub fn rename(instance: &Instance, name: &str) -> Result<(), Error> {
    let request = Request::Rename { id: instance.record.id.clone(), name: name.into() };
    match network_name(instance).map(networks::find) {
        Some(Ok(network)) => Ok(network.ask(request).map(drop)?),
        _ => Ok(()),
    }
}
