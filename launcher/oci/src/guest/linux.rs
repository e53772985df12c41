//! Turns a configuration into the library OS's message.

use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use launcher::images::{self, Image, Name};
use launcher::linux::{User, capabilities, restrictions};
use launcher::{Guest, Settings};
use libos_launch::{DeviceNode, Limit, Privileges, Restrictions};
use nabla_host::text::Shown;
use nabla_network::{DEVICE, Link};

use super::mounts;
use super::view::View;
use crate::Result;
use crate::config::{Config, Device, Process, Rlimit, Root};

/// So that `create` fails, and not `start`.
pub fn check(config: &Config) -> Result<Restrictions> {
    let Config { process, linux, .. } = config;
    limits(process)?;
    mounts::read(config)?;
    linux.devices.iter().try_for_each(|it| device(it).map(drop))?;
    let seccomp = linux.seccomp.as_ref().map(|profile| profile.compile(privileges(process).bounding)).transpose();
    let paths = |all: &[String]| all.iter().map(|path| Path::new("/").join(path).into_os_string().into_vec()).collect();
    Ok(Restrictions {
        seccomp: seccomp.map_err(|problem| format!("can't use the seccomp profile: {problem}"))?,
        read_only_paths: paths(&linux.readonly_paths),
        masked_paths: paths(&linux.masked_paths),
        ..Restrictions::default()
    })
}

/// As for runc, a process has no capability that isn't listed. The specification has an unknown one passed over.
pub fn privileges(process: &Process) -> Privileges {
    let sets = process.capabilities.clone().unwrap_or_default();
    let set = |names: &[String]| {
        let unknown = |name| launcher::say(format_args!("a guest has no capability '{}' to give", Shown(name)));
        names.iter().fold(0, |set, name| {
            set | capabilities::bit(name).unwrap_or_else(|| {
                unknown(name.clone());
                0
            })
        })
    };
    Privileges {
        bounding: set(&sets.bounding),
        effective: set(&sets.effective),
        permitted: set(&sets.permitted),
        inheritable: set(&sets.inheritable),
        ambient: set(&sets.ambient),
        no_new_privileges: process.no_new_privileges,
    }
}

fn device(Device { path, r#type, major, minor, file_mode, uid, gid }: &Device) -> Result<DeviceNode> {
    let kind = match r#type.as_str() {
        "c" | "u" => libc::S_IFCHR,
        "b" => libc::S_IFBLK,
        "p" => libc::S_IFIFO,
        _ => {
            return Err(
                format!("the device {} is of type '{}'; expected c, b, u or p", Shown(path), Shown(r#type)).into()
            );
        }
    };
    let (mode, number) = (kind | file_mode.unwrap_or(0o666) & 0o7777, rustix::fs::makedev(*major, *minor));
    Ok(DeviceNode { path: path.as_str().into(), mode, number, user: *uid, group: *gid })
}

pub fn limits(process: &Process) -> Result<Vec<Limit>> {
    process.rlimits.iter().map(limit).collect()
}

fn limit(Rlimit { r#type, soft, hard }: &Rlimit) -> Result<Limit> {
    match r#type.strip_prefix("RLIMIT_").and_then(restrictions::resource) {
        Some(resource) if soft <= hard => Ok(Limit { resource, current: *soft, maximum: *hard }),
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

pub fn assemble(
    config: &Config,
    root: File,
    restrictions: Restrictions,
    mut settings: Settings,
    link: Option<&Link>,
) -> Result<Guest> {
    let (process, mut mounts) = (&config.process, mounts::read(config)?);
    if settings.linux.network.is_on_by_default {
        // The host's may name a server on its loopback. The launcher writes one that leads there.
        mounts.retain(|mount| mount.in_guest.is_none() || mount.path != Path::new("/etc/resolv.conf"));
    }
    settings.options.arguments = process.args.iter().map(Into::into).collect();
    settings.linux.host_name = Some(match config.hostname.as_str() {
        // In a pod, it comes with the sandbox's namespace.
        "" => rustix::system::uname().nodename().to_string_lossy().into(),
        given => given.into(),
    });
    settings.linux.process.working_folder = Some(process.working_folder().into());
    settings.linux.process.user = Some(format!("{}:{}", process.user.uid, process.user.gid));
    settings.linux.mounts = mounts;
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
        launch.limits = limits(process)?;
        launch.privileges = privileges(process);
        launch.restrictions = restrictions;
        launch.terminal = process.terminal;
        launch.network = link.map(|link| link.settings.clone());
        launch.read_only_root = config.root.readonly;
        launch.domain_name = Some(config.domainname.clone().into_bytes()).filter(|name| !name.is_empty());
        launch.devices = config.linux.devices.iter().map(device).collect::<Result<_>>()?;
    }
    Ok(guest)
}
