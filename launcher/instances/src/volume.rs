//! `volume`, for the volumes that are files in the home.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use blk_client::lock::Range;
use clap::{Args, Subcommand};
use launcher::{Error, cannot, flag, home, volumes};
use nabla_host::text::Shown;
use serde_json::{Value, json};

use crate::instance::{GLANCE, Instance};
use crate::record::Record;
use crate::show::filter::name_matches;
use crate::show::format::{Format, Headings};
use crate::show::inspect::Inspect;
use crate::store::Store;
use crate::time::Moment;
use crate::{control, for_each, names, options, print_line};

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
    /// Remove the volumes that no instance has, and that `volume create` named at random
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
    /// size=SIZE, and uid=N and gid=N for the owner of its top folder [default: 16G, and root]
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
    /// Only those that match: name=PART, or dangling=true for those that no instance has
    #[arg(short, long, value_name = "KEY=VALUE")]
    filter: Vec<String>,
    #[command(flatten)]
    format: Format,
}

/// How long a volume's helpers get to finish with it after their guest has ended.
const LETTING_GO: Duration = Duration::from_secs(30);
/// A random name has this many hexadecimal digits.
const RANDOM_NAME: usize = 48;

impl Volume {
    pub fn run(self, store: &Store) -> Result<u8, Error> {
        if options::storage_server().is_some() {
            let advice =
                "SOLO5_BLKSERVER is set, so volumes are that server's; use `solo5-blkserver volume`, or unset it";
            return Err(advice.to_owned().into());
        }
        let users = Users { store, instances: OnceCell::new() };
        match self {
            Self::Create(it) => it.run(),
            Self::Ls(it) => it.run(&users),
            Self::Inspect(it) => it.print(describe),
            Self::Rm { force, names } => Ok(for_each(&names, |name| match describe(name) {
                Err(_) if force => Ok(()),
                found => found.and_then(|_| remove(&users, name)),
            })),
            Self::Prune { all, force } => {
                let which = if all { "all volumes" } else { "the volumes with random names" };
                if !force && !control::is_confirmed(&format!("This will remove {which} that no instance has."))? {
                    return Ok(0);
                }
                let is_random = |name: &str| name.len() == RANDOM_NAME && name.bytes().all(|it| it.is_ascii_hexdigit());
                let unused = |name: &String| (all || is_random(name)) && matches!(users.of(name), Ok(None));
                Ok(for_each(existing()?.into_iter().filter(unused), |name| remove(&users, &name)))
            }
        }
    }
}

impl Create {
    fn run(self) -> Result<u8, Error> {
        let (mut size, mut owner) = (None, (0, 0));
        for option in &self.options {
            let read = match option.split_once('=') {
                Some(("size", it)) => flag::size(it).filter(|it| *it >= volumes::MIN_SIZE).map(|it| size = Some(it)),
                Some(("uid", it)) => it.parse().ok().map(|it| owner.0 = it),
                Some(("gid", it)) => it.parse().ok().map(|it| owner.1 = it),
                _ => None,
            };
            read.ok_or_else(|| format!("--opt {}: expected size=SIZE from 16M to 8T, uid=N or gid=N", Shown(option)))?;
        }
        let random = || names::new_id().map(|id| id[..RANDOM_NAME].into()).map_err(cannot("make", "a name"));
        let name = self.name.map_or_else(random, Ok)?;
        volumes::make_file(&path(&name)?, size, owner)?;
        print_line(name).map(|()| 0)
    }
}

impl List {
    fn run(self, users: &Users) -> Result<u8, Error> {
        let mut names = existing()?;
        for filter in &self.filter {
            match filter.split_once('=') {
                Some(("name", pattern)) => names.retain(|name| name_matches(pattern, name)),
                Some(("dangling", it @ ("true" | "1" | "false" | "0"))) => {
                    names.retain(|name| matches!(users.of(name), Ok(None)) == matches!(it, "true" | "1"));
                }
                _ => return Err(format!("--filter {}: expected name=PART or dangling=true", Shown(filter)).into()),
            }
        }
        let rows: Vec<_> = names.iter().filter_map(|name| describe(name).ok()).collect();
        let default = if self.quiet { "{{.Name}}" } else { "table {{.Driver}}\t{{.Name}}" };
        launcher::print(&self.format.render(&rows, default, HEADINGS)?)
    }
}

pub fn path(name: &str) -> Result<PathBuf, Error> {
    volumes::check_name(name.as_bytes()).map_err(|problem| format!("'{}': {problem}", Shown(name)))?;
    volumes::file_of(name)
}

fn existing() -> Result<Vec<String>, Error> {
    let folder = home::folder("volumes")?;
    let name = |entry: fs::DirEntry| Some(entry.file_name().to_str()?.strip_suffix(".ext4")?.to_owned());
    let mut names: Vec<_> = match fs::read_dir(&folder) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Vec::new(),
        entries => entries.map_err(cannot("read", &folder))?.flatten().filter_map(name).collect(),
    };
    names.sort();
    Ok(names)
}

fn describe(name: &str) -> Result<Value, Error> {
    let path = path(name)?;
    let file = path.metadata().map_err(|_| format!("no such volume: {name}; `solo5-nabla volume ls` lists them"))?;
    let created = file.created().or_else(|_| file.modified()).map(Moment::from).unwrap_or_default();
    Ok(json!({
        "Name": name, "Driver": "local", "Scope": "local", "Mountpoint": path.to_string_lossy(),
        "CreatedAt": created.to_string(), "Capacity": file.len(), "Size": file.blocks() * 512,
    }))
}

struct Users<'a> {
    store: &'a Store,
    /// By volume, an instance that has it. They are read once, however many volumes a command names.
    instances: OnceCell<HashMap<String, String>>,
}

impl Users<'_> {
    /// An instance that has the volume, running or not, or else a guest that is no instance.
    fn of(&self, name: &str) -> Result<Option<String>, Error> {
        if self.instances.get().is_none() {
            let pairs = |(it, _): (Instance, _)| -> Vec<_> {
                it.record.volume_files().map(|volume| (volume.to_owned(), it.name.clone())).collect()
            };
            _ = self.instances.set(self.store.all()?.flat_map(pairs).collect());
        }
        match self.instances.get().and_then(|instances| instances.get(name)) {
            Some(instance) => Ok(Some(format!("the instance {instance}; remove that first"))),
            None => holder(name),
        }
    }
}

/// Returns once the files hold all that a guest which has ended wrote to them.
pub fn await_release(record: &Record) {
    record.volume_files().for_each(|name| _ = holder(name));
}

fn holder(name: &str) -> Result<Option<String>, Error> {
    let path = path(name)?;
    let file = File::open(&path).map_err(cannot("open", &path))?;
    let began = Instant::now();
    while began.elapsed() < LETTING_GO {
        match Range::disk(false).holder(&file).map_err(cannot("lock", &path))? {
            // Its storage server is about to let go.
            Some(holder) if holder.has_ended() => thread::sleep(GLANCE),
            holder => return Ok(holder.map(|holder| format!("{holder}; stop that first"))),
        }
    }
    Ok(Some("a storage server that is slow to end; try again".into()))
}

fn remove(users: &Users, name: &str) -> Result<(), Error> {
    if let Some(user) = users.of(name)? {
        return Err(format!("the volume {name} is in use by {user}").into());
    }
    let path = path(name)?;
    fs::remove_file(&path).map_err(cannot("remove", &path))?;
    print_line(name)
}
