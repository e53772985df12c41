//! The networks that `network create` has made. Each is a folder of the home, with its record and its server's door.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::{Path, PathBuf};

use ipnet::Ipv4Net;
use nabla_home::{cannot, make_folder, names_in, sync_folder_of};
use nabla_host::descriptors;
use nabla_host::text::Shown;
use nabla_spec::is_network_name;
use net_job::NETWORKS;
use net_job::door::{self, Request, Status};
use serde::{Deserialize, Serialize};

use crate::routing::Routing;

const VERSION: u32 = 1;
const RECORD: &str = "network.json";
/// Where a record is written before it counts, and put before it is deleted.
const UNFINISHED: &str = ".unfinished";
/// Subnets are chosen from these, in this order. Each has room for 1,021 guests.
const POOLS: [Ipv4Net; 4] = [net(172, 20, 14), net(172, 24, 13), net(10, 208, 12), net(192, 168, 16)];
const PREFIX: u8 = 22;

const fn net(first: u8, second: u8, prefix: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::new(first, second, 0, 0), prefix)
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no such network: {}; `solo5-nabla network create` makes one", Shown(.0))]
    Missing(String),
    #[error("'{}' can't be a network's name; use letters, digits, '.', '_' and '-', and not a mode of --network", Shown(.0))]
    BadName(String),
    #[error("the network {0} exists already")]
    Exists(String),
    #[error("the network {name} is in use by {}; stop that first", Shown(guest))]
    InUse { name: String, guest: String },
    #[error("the record of the network {name} is damaged: {cause}; remove the network, and create it again")]
    Damaged { name: String, cause: String },
    #[error("--subnet {0}: expected a prefix from 8 to 30, and addresses that hosts can have")]
    BadSubnet(Ipv4Net),
    #[error("--subnet {0} overlaps the network {1}")]
    Overlap(Ipv4Net, String),
    #[error("the host's routes and the other networks leave no private subnet; name one with --subnet")]
    NoSubnet,
    #[error("{0} is no address for a host of the subnet {1}")]
    Foreign(Ipv4Addr, Ipv4Net),
    #[error(transparent)]
    Home(#[from] nabla_home::Error),
    #[error(transparent)]
    File(#[from] nabla_home::FileError),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    version: u32,
    pub id: String,
    /// In RFC 3339's form.
    pub created: String,
    pub subnet: Ipv4Net,
    pub gateway: Ipv4Addr,
    pub ipv6_prefix: Ipv6Addr,
    pub has_ipv6: bool,
    pub is_internal: bool,
    pub labels: BTreeMap<String, String>,
}

/// What `network create` was told. The id is 64 hexadecimal digits.
pub struct NewNetwork {
    pub id: String,
    pub created: String,
    pub subnet: Option<Ipv4Net>,
    pub gateway: Option<Ipv4Addr>,
    pub has_ipv6: bool,
    pub is_internal: bool,
    pub labels: BTreeMap<String, String>,
}

/// Its folder is held open, so a later network of the same name is never taken for it.
pub struct Network {
    pub name: String,
    folder: File,
}

pub fn has_host(subnet: Ipv4Net, address: Ipv4Addr) -> bool {
    subnet.network() < address && address < subnet.broadcast()
}

fn overlap(one: Ipv4Net, other: Ipv4Net) -> bool {
    one.contains(&other) || other.contains(&one)
}

/// The lock lasts as long as the file.
fn lock(folder: &Path) -> Result<File, Error> {
    Ok(File::open(folder).and_then(|file| file.lock().map(|()| file)).map_err(cannot("lock", folder))?)
}

/// By name.
pub fn all() -> Result<Vec<Network>, Error> {
    Ok(names_in(&nabla_home::folder(NETWORKS)?)?.iter().filter_map(|name| open(name).ok()).collect())
}

pub fn open(name: &str) -> Result<Network, Error> {
    let path = nabla_home::folder(NETWORKS)?.join(name);
    match is_network_name(name).then(|| File::open(&path)) {
        Some(Ok(folder)) => Ok(Network { name: name.into(), folder }),
        Some(Err(cause)) if cause.kind() != ErrorKind::NotFound => Err(cannot("open", path)(cause).into()),
        _ => Err(Error::Missing(name.into())),
    }
}

/// By its name, or by the start of its id.
pub fn find(word: &str) -> Result<Network, Error> {
    open(word).or_else(|missing| {
        let mut found = all()?.into_iter().filter(|it| it.record().is_ok_and(|it| it.id.starts_with(word)));
        found.next().filter(|_| !word.is_empty() && found.next().is_none()).ok_or(missing)
    })
}

/// One that hides nothing that the host has a route of its own to.
fn free_subnet(taken: &[(Ipv4Net, String)]) -> Result<Ipv4Net, Error> {
    let routes = Routing::open().and_then(|it| it.routes()).map_err(cannot("read", "the host's routes"))?;
    let routed =
        routes.iter().filter(|(_, route)| route.to.prefix >= 8).filter_map(|(_, route)| match route.to.address {
            IpAddr::V4(address) => Ipv4Net::new(address, route.to.prefix).ok(),
            IpAddr::V6(_) => None,
        });
    let taken: Vec<_> = routed.chain(taken.iter().map(|(subnet, _)| *subnet)).collect();
    let mut subnets = POOLS.iter().flat_map(|pool| pool.subnets(PREFIX).into_iter().flatten());
    subnets.find(|subnet| !taken.iter().any(|other| overlap(*subnet, *other))).ok_or(Error::NoSubnet)
}

fn check_subnet(subnet: Ipv4Net, taken: &[(Ipv4Net, String)]) -> Result<Ipv4Net, Error> {
    let reserved = [net(0, 0, 8), net(127, 0, 8), net(169, 254, 16), net(224, 0, 3)];
    if !(8..=30).contains(&subnet.prefix_len()) || reserved.iter().any(|it| overlap(*it, subnet)) {
        return Err(Error::BadSubnet(subnet));
    }
    let other = taken.iter().find(|(other, _)| overlap(subnet, *other));
    other.map_or(Ok(subnet.trunc()), |(_, name)| Err(Error::Overlap(subnet, name.clone())))
}

pub fn create(name: &str, new: NewNetwork) -> Result<(), Error> {
    if !is_network_name(name) {
        return Err(Error::BadName(name.into()));
    }
    let folder = nabla_home::folder(NETWORKS)?;
    make_folder(&folder)?;
    let _turn = lock(&folder)?;
    if open(name).is_ok() {
        return Err(Error::Exists(name.into()));
    }
    let taken: Vec<_> = all()?.into_iter().filter_map(|it| Some((it.record().ok()?.subnet, it.name))).collect();
    let NewNetwork { id, created, subnet, gateway, has_ipv6, is_internal, labels } = new;
    let subnet = subnet.map_or_else(|| free_subnet(&taken), |subnet| check_subnet(subnet, &taken))?;
    let gateway = gateway.unwrap_or_else(|| (subnet.network().to_bits() + 1).into());
    if !has_host(subnet, gateway) {
        return Err(Error::Foreign(gateway, subnet));
    }
    // RFC 4193 wants 40 random bits.
    let random = id.get(..10).and_then(|digits| u128::from_str_radix(digits, 16).ok()).unwrap_or(0);
    let ipv6_prefix = Ipv6Addr::from_bits(0xfd << 120 | random << 80);
    let record = Record { version: VERSION, id, created, subnet, gateway, ipv6_prefix, has_ipv6, is_internal, labels };

    let (unfinished, path) = (folder.join(UNFINISHED), folder.join(name));
    _ = fs::remove_dir_all(&unfinished);
    make_folder(&unfinished)?;
    let write = || -> io::Result<()> {
        let mut file = File::create(unfinished.join(RECORD))?;
        file.write_all(&serde_json::to_vec_pretty(&record)?)?;
        file.sync_all().and_then(|()| sync_folder_of(&unfinished.join(RECORD)))?;
        fs::rename(&unfinished, &path).and_then(|()| sync_folder_of(&path))
    };
    Ok(write().map_err(cannot("make", &path))?)
}

impl Network {
    /// It is short enough for a socket, wherever the folder is.
    pub fn path(&self) -> PathBuf {
        descriptors::path(&self.folder)
    }

    pub fn record(&self) -> Result<Record, Error> {
        let damaged = |cause: &dyn ToString| Error::Damaged { name: self.name.clone(), cause: cause.to_string() };
        let bytes = match fs::read(self.path().join(RECORD)) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Err(Error::Missing(self.name.clone())),
            bytes => bytes.map_err(|cause| damaged(&cause))?,
        };
        match serde_json::from_slice::<Record>(&bytes).map_err(|cause| damaged(&cause))? {
            record if record.version != VERSION => Err(damaged(&format_args!("its version is {}", record.version))),
            record if !has_host(record.subnet, record.gateway) => Err(damaged(&"its gateway is outside its subnet")),
            record => Ok(record),
        }
    }

    /// Whoever holds it may start the server, join or remove the network.
    pub(crate) fn lock(&self) -> Result<File, Error> {
        lock(&self.path())
    }

    /// None while it has no server, and so no guest.
    pub fn ask(&self, request: Request) -> Result<Option<Status>, Error> {
        Ok(door::status_after(request, &self.path()).map_err(cannot("ask the server of the network", &self.name))?)
    }

    pub fn remove(self) -> Result<(), Error> {
        let folder = nabla_home::folder(NETWORKS)?;
        let (_turn, _own_turn) = (lock(&folder)?, self.lock()?);
        if let Some(guest) = self.ask(Request::Status)?.and_then(|status| status.guests.into_iter().next()) {
            let guest = Some(guest.name).filter(|it| !it.is_empty()).unwrap_or_else(|| guest.segment.guest.to_string());
            return Err(Error::InUse { name: self.name, guest });
        }
        let (unfinished, path) = (folder.join(UNFINISHED), folder.join(&self.name));
        if fs::read_link(self.path()).is_ok_and(|now| now.file_name() != path.file_name()) {
            return Err(Error::Missing(self.name));
        }
        _ = fs::remove_dir_all(&unfinished);
        let removed = fs::rename(&path, &unfinished).and_then(|()| fs::remove_dir_all(&unfinished));
        Ok(removed.and_then(|()| sync_folder_of(&path)).map_err(cannot("remove", &path))?)
    }
}
