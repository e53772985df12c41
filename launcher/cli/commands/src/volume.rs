//! `volume`, for the volumes that are files in the home.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;

use clap::{Args, Subcommand};
use nabla_flags::Shell;
use nabla_home::cannot;
use nabla_instances::instance::Instance;
use nabla_instances::names;
use nabla_instances::store::Store;
use nabla_instances::time::Moment;
use nabla_spec::{VolumeName, size};
use nabla_volume::files::{self, Use};
use nabla_volume::{NewVolume, Owner};
use serde_json::{Value, json};

use crate::Error;
use crate::output::{for_each, is_confirmed, print, print_line};
use crate::show::filter::name_matches;
use crate::show::format::{Format, Headings};
use crate::show::inspect::Inspect;

/// Docker's label for a volume that nobody named. Volumes have no other.
const ANONYMOUS: &str = "com.docker.volume.anonymous";
const HEADINGS: &Headings = &[("Driver", "DRIVER"), ("Name", "VOLUME NAME"), ("Mountpoint", "MOUNTPOINT")];

#[derive(Subcommand)]
pub enum Volume {
    /// Make a volume, unless it exists
    Create(Create),
    /// List the volumes
    #[command(alias = "list")]
    Ls(List),
    /// Print all about volumes, as JSON
    Inspect(Inspect),
    /// Remove volumes that no instance has
    #[command(alias = "remove")]
    Rm {
        /// Pass over those that don't exist
        #[arg(short, long)]
        force: bool,
        #[arg(value_name = "VOLUME", required = true)]
        names: Vec<String>,
    },
    /// Remove the anonymous volumes that no instance has
    Prune {
        /// Also those that you named
        #[arg(short, long)]
        all: bool,
        /// Don't ask first
        #[arg(short, long)]
        force: bool,
    },
}

#[derive(Args)]
pub struct Create {
    /// size=SIZE, and uid=N and gid=N for the owner of its top folder [default: as the disk, and root]
    #[arg(short, long = "opt", value_name = "KEY=VALUE", value_delimiter = ',')]
    options: Vec<String>,
    /// [default: a random one]
    name: Option<String>,
}

#[derive(Args)]
pub struct List {
    /// Only their names
    #[arg(short, long)]
    quiet: bool,
    /// Only those that match: name=PART, label=KEY, or dangling=true for those that no instance has
    #[arg(short, long, value_name = "KEY=VALUE")]
    filter: Vec<String>,
    #[command(flatten)]
    format: Format,
}

/// What keeps a volume from being removed.
#[derive(Debug, thiserror::Error)]
pub enum VolumeUser {
    #[error("the instance {0}; remove that first")]
    Instance(String),
    /// A guest that is no instance.
    #[error("{holder}; stop that first")]
    Guest { holder: String },
    #[error("a storage server that is slow to end; try again")]
    SlowServer,
}

impl Volume {
    pub fn run(self, store: &Store) -> Result<u8, Error> {
        if Shell::current().storage_server.is_some() {
            return Err(Error::VolumesOnServer);
        }
        let users = Users { store, instances: OnceCell::new() };
        match self {
            Self::Create(it) => it.run(),
            Self::Ls(it) => it.run(&users),
            Self::Inspect(it) => it.print(|word| describe(&volume_name(word)?)),
            Self::Rm { force, names } => {
                Ok(for_each(&names, |word| match volume_name(word).and_then(|name| describe(&name).map(|_| name)) {
                    Err(_) if force => Ok(()),
                    name => remove(&users, name?),
                }))
            }
            Self::Prune { all, force } => {
                let which = if all { "all volumes" } else { "the anonymous volumes" };
                if !force && !is_confirmed(&format!("This will remove {which} that no instance has."))? {
                    return Ok(0);
                }
                let unused = |name: &VolumeName| (all || name.is_anonymous()) && matches!(users.of(name), Ok(None));
                Ok(for_each(files::names()?.into_iter().filter(unused), |name| remove(&users, name)))
            }
        }
    }
}

impl Create {
    fn run(self) -> Result<u8, Error> {
        let (mut size, mut owner) = (None, Owner::default());
        for option in self.options {
            let read = match option.split_once('=') {
                Some(("size", it)) => size::of_volume(it).map(|it| size = Some(it)),
                Some(("uid", it)) => it.parse().ok().map(|it| owner.user = it),
                Some(("gid", it)) => it.parse().ok().map(|it| owner.group = it),
                _ => None,
            };
            read.ok_or(Error::VolumeOption(option))?;
        }
        let name = match self.name {
            Some(word) => volume_name(&word)?,
            None => names::new_volume_name().map_err(cannot("make", "a name"))?,
        };
        nabla_volume::Volume::locate(&name, None)?.make_if_new(&NewVolume { size, owner, ..NewVolume::default() })?;
        print_line(name).map(|()| 0)
    }
}

impl List {
    fn run(self, users: &Users) -> Result<u8, Error> {
        let mut names = files::names()?;
        for filter in &self.filter {
            match filter.split_once('=') {
                Some(("name", pattern)) => names.retain(|name| name_matches(pattern, name.as_str())),
                Some(("label", label)) => names.retain(|name| name.is_anonymous() && label == ANONYMOUS),
                Some(("dangling", it @ ("true" | "1" | "false" | "0"))) => {
                    names.retain(|name| matches!(users.of(name), Ok(None)) == matches!(it, "true" | "1"));
                }
                _ => return Err(Error::VolumeFilter(filter.clone())),
            }
        }
        let rows: Vec<_> = names.iter().filter_map(|name| describe(name).ok()).collect();
        let default = if self.quiet { "{{.Name}}" } else { "table {{.Driver}}\t{{.Name}}" };
        print(&self.format.render(&rows, default, HEADINGS)?)
    }
}

fn volume_name(word: &str) -> Result<VolumeName, Error> {
    word.to_owned().try_into().map_err(|cause| Error::VolumeName { name: word.into(), cause })
}

fn describe(name: &VolumeName) -> Result<Value, Error> {
    let path = files::path(name)?;
    let file = path.metadata().map_err(|_| Error::NoSuchVolume(name.clone()))?;
    let created = file.created().or_else(|_| file.modified()).map(Moment::from).unwrap_or_default();
    let labels = name.is_anonymous().then(|| json!({ANONYMOUS: ""}));
    Ok(json!({
        "Labels": labels,
        "Name": name, "Driver": "local", "Scope": "local", "Mountpoint": path.to_string_lossy(),
        "CreatedAt": created.to_string(), "Capacity": file.len(), "Size": file.blocks() * 512,
    }))
}

struct Users<'a> {
    store: &'a Store,
    /// By volume, an instance that has it. They are read once, however many volumes a command names.
    instances: OnceCell<HashMap<VolumeName, String>>,
}

impl Users<'_> {
    /// An instance that has the volume, running or not, or else a guest that is no instance.
    fn of(&self, name: &VolumeName) -> Result<Option<VolumeUser>, Error> {
        if self.instances.get().is_none() {
            let pairs = |(it, _): (Instance, _)| -> Vec<_> {
                it.record.volume_files().map(|volume| (volume.clone(), it.name.clone())).collect()
            };
            _ = self.instances.set(self.store.all()?.flat_map(pairs).collect());
        }
        if let Some(instance) = self.instances.get().and_then(|instances| instances.get(name)) {
            return Ok(Some(VolumeUser::Instance(instance.clone())));
        }
        Ok(match files::current_use(name)? {
            Use::Free => None,
            Use::Guest(holder) => Some(VolumeUser::Guest { holder: holder.to_string() }),
            Use::SlowServer => Some(VolumeUser::SlowServer),
        })
    }
}

fn remove(users: &Users, name: VolumeName) -> Result<(), Error> {
    if let Some(user) = users.of(&name)? {
        return Err(Error::VolumeInUse { name, user });
    }
    files::remove(&name)?;
    print_line(name)
}
