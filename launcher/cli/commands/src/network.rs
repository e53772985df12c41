//! `network`, for the networks on which guests find each other.

use std::net::Ipv4Addr;

use clap::{Args, Subcommand};
use ipnet::Ipv4Net;
use nabla_home::cannot;
use nabla_instances::instance::SHORT_ID;
use nabla_instances::store::Store;
use nabla_instances::time::Moment;
use nabla_instances::{names, pod};
use nabla_network::store::{self, Network, NewNetwork};
use net_job::door::{Attached, Request};
use net_job::{IPV6_PREFIX, in_prefix};
use serde_json::{Value, json};

use crate::Error;
use crate::output::{for_each, is_confirmed, print, print_line};
use crate::show::filter::name_matches;
use crate::show::format::{Format, Headings};
use crate::show::inspect::Inspect;

const DRIVER: &str = "bridge";
const MODES: [&str; 2] = ["server", "direct"];
const TABLE: &str = "table {{.ID}}\t{{.Name}}\t{{.Driver}}\t{{.Scope}}";
const HEADINGS: &Headings = &[
    ("ID", "NETWORK ID"),
    ("Name", "NAME"),
    ("Driver", "DRIVER"),
    ("Scope", "SCOPE"),
    ("IPv6", "IPV6"),
    ("Internal", "INTERNAL"),
    ("Labels", "LABELS"),
    ("CreatedAt", "CREATED AT"),
];

#[derive(Subcommand)]
pub enum Command {
    /// Make a network, on which guests reach each other by name
    Create(Create),
    /// List the networks
    #[command(alias = "list")]
    Ls(List),
    /// Print all about networks and their guests, as JSON
    Inspect(Inspect),
    /// Remove networks on which no guest runs
    #[command(alias = "remove")]
    Rm {
        /// Pass over those that don't exist
        #[arg(short, long)]
        force: bool,
        #[arg(value_name = "NETWORK", required = true)]
        names: Vec<String>,
    },
    /// Move a running guest between its tap and the network server, or print where it is
    Mode {
        instance: String,
        #[arg(value_parser = MODES)]
        mode: Option<String>,
    },
    /// Remove all networks on which no guest runs
    Prune {
        /// Don't ask first
        #[arg(short, long)]
        force: bool,
    },
}

#[derive(Args)]
pub struct Create {
    /// Let nothing leave it or enter it
    #[arg(long)]
    internal: bool,
    /// Give its guests addresses on IPv6 too, and have their names lead there
    #[arg(long)]
    ipv6: bool,
    /// Its addresses [default: a private /22 that the host doesn't use]
    #[arg(long, value_name = "ADDRESS/PREFIX")]
    subnet: Option<Ipv4Net>,
    /// [default: the subnet's first address]
    #[arg(long, value_name = "ADDRESS", requires = "subnet")]
    gateway: Option<Ipv4Addr>,
    /// Add a label
    #[arg(long, value_name = "KEY[=VALUE]")]
    label: Vec<String>,
    /// There is only one
    #[arg(short, long, value_parser = [DRIVER])]
    driver: Option<String>,
    name: String,
}

#[derive(Args)]
pub struct List {
    /// Only their ids
    #[arg(short, long)]
    quiet: bool,
    /// Whole ids
    #[arg(long)]
    no_trunc: bool,
    /// Only those that match: name=PART, id=START, label=KEY[=VALUE] or driver=bridge
    #[arg(short, long, value_name = "KEY=VALUE")]
    filter: Vec<String>,
    #[command(flatten)]
    format: Format,
}

impl Command {
    pub fn run(self) -> Result<u8, Error> {
        let remove = |network: Network| {
            let name = network.name.clone();
            network.remove().map_err(Error::from).and_then(|()| print_line(name))
        };
        match self {
            Self::Create(it) => it.run(),
            Self::Ls(it) => it.run(),
            Self::Mode { instance, mode } => {
                let is_direct = pod::change_mode(Store::new()?.find(&instance)?, mode.map(|it| it == MODES[1]))?;
                print_line(MODES[usize::from(is_direct)]).map(|()| 0)
            }
            Self::Inspect(it) => it.print(|word| describe(&store::find(word)?)),
            Self::Rm { force, names } => Ok(for_each(&names, |word| match store::find(word) {
                Err(store::Error::Missing(_)) if force => Ok(()),
                network => remove(network?),
            })),
            Self::Prune { force }
                if !force && !is_confirmed("This will remove all networks on which no guest runs.")? =>
            {
                Ok(0)
            }
            Self::Prune { .. } => Ok(for_each(store::all()?, |network| match remove(network) {
                Err(Error::Network(store::Error::InUse { .. })) => Ok(()),
                outcome => outcome,
            })),
        }
    }
}

impl Create {
    fn run(self) -> Result<u8, Error> {
        let Self { internal: is_internal, ipv6: has_ipv6, subnet, gateway, label, name, driver: _ } = self;
        let labels =
            label.iter().map(|it| it.split_once('=').unwrap_or((it, ""))).map(|(key, it)| (key.into(), it.into()));
        let (id, created) = (names::new_id().map_err(cannot("make", "an id"))?, Moment::now().to_string());
        let new =
            NewNetwork { id: id.clone(), created, subnet, gateway, has_ipv6, is_internal, labels: labels.collect() };
        store::create(&name, new)?;
        print_line(id).map(|()| 0)
    }
}

impl List {
    fn run(self) -> Result<u8, Error> {
        let mut networks: Vec<_> = store::all()?.into_iter().map(|it| (it.record().ok(), it.name)).collect();
        let mut filters: Vec<_> = self.filter.iter().map(|it| it.split_once('=').unwrap_or(("", it))).collect();
        filters.sort_unstable();
        // As in Docker, one of a key's values must match, but every label.
        for group in filters.chunk_by(|one, other| one.0 == other.0 && one.0 != "label") {
            if !["name", "id", "label", "driver"].contains(&group[0].0) {
                return Err(Error::NetworkFilter([group[0].0, group[0].1].join("=").trim_start_matches('=').into()));
            }
            networks.retain(|(record, name)| {
                group.iter().any(|&(key, value)| match (key, record, value.split_once('=')) {
                    ("name", ..) => name_matches(value, name),
                    ("id", Some(record), _) => record.id.starts_with(value),
                    ("label", Some(record), Some((label, wanted))) => {
                        record.labels.get(label).is_some_and(|it| it == wanted)
                    }
                    ("label", Some(record), None) => record.labels.contains_key(value),
                    _ => key == "driver" && value == DRIVER,
                })
            });
        }
        let row = |(record, name): &(Option<store::Record>, String)| {
            let record = record.as_ref();
            // Without a record, the name stands in, so that `network rm $(network ls -q)` works.
            let id = record.map_or(&name[..], |it| it.id.get(..SHORT_ID).filter(|_| !self.no_trunc).unwrap_or(&it.id));
            let labels = record.iter().flat_map(|it| &it.labels).map(|(key, value)| format!("{key}={value}"));
            json!({
                "ID": id, "Name": name, "Driver": DRIVER, "Scope": "local", "Labels": labels.collect::<Vec<_>>().join(","),
                "IPv6": record.is_some_and(|it| it.has_ipv6).to_string(),
                "Internal": record.is_some_and(|it| it.is_internal).to_string(),
                "CreatedAt": record.map_or("", |it| &it.created),
            })
        };
        let rows: Vec<_> = networks.iter().map(row).collect();
        print(&self.format.render(&rows, if self.quiet { "{{.ID}}" } else { TABLE }, HEADINGS)?)
    }
}

fn describe(network: &Network) -> Result<Value, Error> {
    let (record, status) = (network.record()?, network.ask(Request::Status)?);
    let guest = |Attached { id, name, segment, .. }: Attached| {
        let ipv6 = segment.on_ipv6(segment.guest).map(|address| format!("{address}/{IPV6_PREFIX}"));
        let about = json!({
            "Name": name, "MacAddress": segment.mac.map(|byte| format!("{byte:02x}")).join(":"),
            "IPv4Address": format!("{}/{}", segment.guest, segment.prefix), "IPv6Address": ipv6.unwrap_or_default(),
        });
        (if id.is_empty() { segment.guest.to_string() } else { id }, about)
    };
    let ipv6 = record.has_ipv6.then(|| {
        json!({"Subnet": format!("{}/{IPV6_PREFIX}", record.ipv6_prefix), "Gateway": in_prefix(record.ipv6_prefix, record.gateway)})
    });
    let subnets: Value =
        [json!({"Subnet": record.subnet, "Gateway": record.gateway})].into_iter().chain(ipv6).collect();
    Ok(json!({
        "Name": network.name, "Id": record.id, "Created": record.created, "Scope": "local", "Driver": DRIVER,
        "EnableIPv6": record.has_ipv6, "Internal": record.is_internal, "Labels": record.labels, "Options": {},
        "IPAM": {"Driver": "default", "Config": subnets},
        "Containers": status.into_iter().flat_map(|it| it.guests).map(guest).collect::<Value>(),
    }))
}
