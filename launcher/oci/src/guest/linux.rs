//! Turns a configuration into the library OS's message.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use launcher::images::{self, Image, Name};
use launcher::linux::User;
use launcher::{Guest, Settings};
use libos_launch::Limit;
use nabla_network::{DEVICE, Link};
use tender_loader::Shown;

use super::mounts::{self, Mounts};
use super::view::View;
use crate::Result;
use crate::config::{Config, Process, Rlimit, Root};

/// From 0 up.
const RESOURCES: &str =
    "CPU FSIZE DATA STACK CORE RSS NPROC NOFILE MEMLOCK AS LOCKS SIGPENDING MSGQUEUE NICE RTPRIO RTTIME";

/// So that `create` fails, and not `start`.
pub fn check(config: &Config) -> Result<()> {
    config.process.rlimits.iter().try_for_each(|it| limit(it).map(drop))?;
    Mounts::read(config).map(drop)
}

fn limit(Rlimit { r#type, soft, hard }: &Rlimit) -> Result<Limit> {
    let found = RESOURCES.split(' ').zip(0..).find(|(name, _)| r#type.strip_prefix("RLIMIT_") == Some(name));
    match found {
        Some((_, resource)) if soft <= hard => Ok(Limit { resource, current: *soft, maximum: *hard }),
        Some(_) => Err(format!("the soft limit of {} is above its hard limit; lower it", Shown(r#type)).into()),
        None => Err(format!("there is no limit named '{}'; leave it out", Shown(r#type)).into()),
    }
}

/// As given, with a `HOME` from the container's `/etc/passwd` if there is none.
fn environment(config: &Config) -> Vec<Vec<u8>> {
    let (process, mut environment) = (&config.process, Vec::new());
    launcher::linux::environment::apply(&mut environment, process.env.iter().cloned().map(String::into_bytes));
    if process.variable("HOME").is_none() {
        let mut passwd = Vec::new();
        _ = View::new(config).open("/etc/passwd").and_then(|file| file.take(16 << 20).read_to_end(&mut passwd));
        let user = User::find(&process.user.uid.to_string(), &String::from_utf8_lossy(&passwd), "");
        environment.push(format!("HOME={}", user.map_or("/".into(), |user| user.home)).into());
    }
    environment
}

/// For a container whose configuration is no longer at hand.
pub fn environment_in(root: &Path, process: &Process) -> Vec<Vec<u8>> {
    environment(&Config {
        root: Root { path: root.into(), readonly: true },
        process: process.clone(),
        ..Config::default()
    })
}

pub fn assemble(config: &Config, root: File, mut settings: Settings, link: Option<&Link>) -> Result<Guest> {
    let (process, Mounts { shared, mut in_memory }) = (&config.process, Mounts::read(config)?);
    if settings.linux.network.is_on_by_default {
        // The host's may name a server on its loopback. The launcher writes one that leads there.
        in_memory.retain(|mount| mount.path != b"/etc/resolv.conf");
    }
    settings.options.arguments = process.args.iter().map(Into::into).collect();
    settings.linux.host_name = Some(match config.hostname.as_str() {
        // In a pod, it comes with the sandbox's namespace.
        "" => rustix::system::uname().nodename().to_string_lossy().into(),
        given => given.into(),
    });
    settings.linux.process.working_folder = Some(process.working_folder().into());
    settings.linux.process.user = Some(format!("{}:{}", process.user.uid, process.user.gid));
    settings.linux.mounts = shared;
    let name = Name::require("container".as_ref())?;
    let mut guest = Guest::of_image(Image { name, file: root, config: images::Config::default() }, settings)?;
    guest.options.nets.extend(link.map(|link| link.device(DEVICE)));
    if let Some(linux) = &mut guest.linux {
        let launch = &mut linux.launch;
        // `/etc/hosts` is the engine's to give.
        launch.files.clear();
        launch.environment = environment(config);
        launch.groups.clone_from(&process.user.additional_gids);
        launch.umask = process.user.umask;
        launch.limits = process.rlimits.iter().map(limit).collect::<Result<_>>()?;
        launch.terminal = process.terminal;
        launch.network = link.map(|link| link.settings.clone());
        launch.read_only_root = config.root.readonly;
        launch.mounts.extend(in_memory);
        mounts::sort(&mut launch.mounts);
    }
    Ok(guest)
}
