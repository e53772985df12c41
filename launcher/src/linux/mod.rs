//! Turns `run IMAGE` into the library OS, its devices and its message.

pub mod capabilities;
pub mod environment;
mod network;
mod process;
pub mod restrictions;
pub mod seccomp;
mod user;

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use libos_launch::Launch;
pub use network::NetworkOptions;
pub use process::ProcessOptions;
use restrictions::RestrictionOptions;
use tender_loader::{Installation, MOST_PROCESSES};
pub use user::User;

use crate::flag::Flag;
use crate::images::{Image, Sandbox};
use crate::volumes::{self, Mount};
use crate::{Error, Guest, LinuxGuest, Settings, Wording, connection, home};

/// That of a guest without a name.
pub const HOST_NAME: &str = "nabla";
const DEFAULT_PROCESSES: u32 = 512;
pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// With a published port, they say which address a unikernel has chosen.
const ADDRESS_OPTIONS: [&str; 2] = ["--ip", "--gateway"];

/// The options of `run` that only an image takes.
#[derive(Default)]
pub struct Options {
    pub process: ProcessOptions,
    pub network: NetworkOptions,
    pub restrictions: RestrictionOptions,
    /// In the order to mount them.
    pub mounts: Vec<Mount>,
    pub trace: bool,
    pub no_fork: bool,
    /// 0 for as many processes as a guest can have.
    pub pids_limit: Option<u32>,
    /// Replaces the image's, and its command too. Empty for none.
    pub entrypoint: Option<OsString>,
    pub host_name: Option<String>,
    /// For a message.
    first_given: Option<String>,
}

impl Options {
    pub const WITH_VALUES: &[&str] = &[
        "-e",
        "--env",
        "--env-file",
        "-w",
        "--workdir",
        "-u",
        "--user",
        "-v",
        "--volume",
        "--tap",
        "--ip",
        "--gateway",
        "-p",
        "--publish",
        "--network",
        "--dns",
        "--add-host",
        "--entrypoint",
        "--pids-limit",
        "-h",
        "--hostname",
        "--tmpfs",
        "--cap-add",
        "--cap-drop",
        "--security-opt",
        "--ulimit",
    ];

    /// False if the option is not one of these.
    pub fn add(&mut self, flag: &Flag) -> Result<bool, String> {
        match flag.option {
            "--trace" => self.trace = flag.switch()?,
            "--no-fork" => self.no_fork = flag.switch()?,
            "--pids-limit" => {
                let expected = format!("a number of processes up to {MOST_PROCESSES}");
                self.pids_limit = Some(flag.read(&expected, pids_limit)?);
            }
            "--entrypoint" => self.entrypoint = Some(flag.value_or_empty()?.into()),
            "-h" | "--hostname" => self.host_name = Some(flag.read("up to 64 letters, digits and . _ -", host_name)?),
            "-v" | "--volume" => self.mounts.push(Mount::parse(flag.value()?).map_err(|problem| flag.bad(problem))?),
            "--tmpfs" => self.mounts.push(Mount::parse_tmpfs(flag.value()?).map_err(|it| flag.bad(&it.to_string()))?),
            _ if self.network.add_for_any_guest(flag)? => return Ok(true),
            _ if self.process.add(flag)? || self.network.add(flag)? || self.restrictions.add(flag)? => {}
            _ => return Ok(false),
        }
        if !ADDRESS_OPTIONS.contains(&flag.option) {
            self.first_given.get_or_insert_with(|| flag.option.into());
        }
        Ok(true)
    }

    pub fn refuse_for_file(&self) -> Result<(), String> {
        let refuse =
            |option| Err(format!("{option} is for an image of Linux programs, not a unikernel's file; leave it out"));
        self.first_given.as_deref().or(self.network.unused_address()).map_or(Ok(()), refuse)
    }
}

/// As for Docker, 0 and -1 set no limit of their own.
fn pids_limit(text: &str) -> Option<u32> {
    if text == "-1" { Some(0) } else { text.parse().ok().filter(|limit| *limit <= MOST_PROCESSES) }
}

fn host_name(text: &str) -> Option<String> {
    let is_valid = text.len() <= 64 && text.chars().all(|it| it.is_ascii_alphanumeric() || "._-".contains(it));
    is_valid.then(|| text.into())
}

impl Guest {
    /// `settings.options.image` is not looked at. It changes nothing.
    pub fn of_image(Image { name, file, config }: Image, settings: Settings) -> Result<Self, Error> {
        let Settings { mut options, mut linux } = settings;
        let mut arguments: Vec<_> = options.arguments.drain(..).map(OsStringExt::into_vec).collect();
        match linux.entrypoint.take() {
            Some(program) if program.is_empty() => {}
            Some(program) => arguments.insert(0, program.into_vec()),
            None => {
                if arguments.is_empty() {
                    arguments.extend(config.command.into_iter().map(String::into_bytes));
                }
                arguments.splice(..0, config.entrypoint.into_iter().map(String::into_bytes));
            }
        }
        if let Some(unikernel) = config.unikernel.filter(|it| arguments.first() == Some(&it.program.clone().into())) {
            let copy = unikernel.copy_from(&file).map_err(|cause| format!("can't read the image {name}: {cause}"))?;
            // It stays open until the exec.
            options.image = home::lasting_path(Box::leak(Box::new(copy)));
            options.arguments = arguments.drain(1..).map(OsString::from_vec).collect();
            let guest = Self::of_unikernel(Settings { options, linux }, &config.exposed_ports);
            let mut guest = guest.map_err(|error| format!("the image {name} holds a unikernel: {error}"))?;
            guest.wording.names.push((guest.options.image.clone(), format!("the image {name}")));
            return Ok(guest);
        }
        if !options.nets.is_empty() || !options.blocks.is_empty() || options.stack.is_some() {
            return Err(
                format!("{name} is an image, which takes no --net, --block or --stack; use --tap and -v").into()
            );
        }
        if arguments.is_empty() {
            return Err(format!("the image {name} has no command; give one after its name").into());
        }
        let wanted_user = linux.process.user.as_ref().or(config.user.as_ref()).map_or("0", String::as_str);
        let user = User::find(wanted_user, &config.passwd, &config.group)?;
        let host_name = linux.host_name.unwrap_or_else(|| HOST_NAME.into());
        let defaults = [format!("PATH={DEFAULT_PATH}"), format!("HOSTNAME={host_name}"), format!("HOME={}", user.home)];
        let mut environment = Vec::new();
        environment::apply(&mut environment, defaults.into_iter().chain(config.environment).map(String::into_bytes));
        linux.process.change_environment(&mut environment);
        let working_folder = linux.process.working_folder.or(config.working_folder.map(Into::into));

        let (nets, network) = linux.network.assemble()?.unzip();
        let volumes = volumes::locate(linux.mounts, options.socket.as_deref(), &user)?;
        let mut launch = Launch {
            arguments,
            environment,
            working_folder: working_folder.map_or("/".into(), OsStringExt::into_vec),
            user: user.id,
            group: user.group,
            groups: user.groups,
            privileges: linux.restrictions.privileges(user.id),
            restrictions: linux.restrictions.restrictions()?,
            umask: None,
            limits: linux.restrictions.limits,
            read_only_root: linux.restrictions.read_only_root,
            domain_name: None,
            host_name: host_name.into(),
            memory_limit: options.memory,
            trace: linux.trace,
            sandbox: config.sandbox.as_ref().map(Sandbox::for_launch).transpose()?,
            terminal: false,
            network,
            mounts: volumes.launch(),
            files: Vec::new(),
            devices: Vec::new(),
        };
        let network = connection::State::for_linux(&linux.network, &config.exposed_ports, &mut launch)?;
        options.nets.extend(nets);
        options.blocks.extend(volumes.blocks());
        let processes = match linux.pids_limit {
            _ if linux.no_fork => 1,
            Some(0) => MOST_PROCESSES,
            limit => limit.unwrap_or(DEFAULT_PROCESSES),
        };
        options.image = Installation::find()?.part("libos.nabla");
        let names =
            [(options.image.clone(), "the guest".into()), (home::lasting_path(&file), format!("the image {name}"))];
        let wording = Wording { names: names.into(), reword: None };
        Ok(Self {
            options,
            linux: Some(LinuxGuest { launch, root: file, processes, exec: None }),
            volumes,
            wording,
            network,
        })
    }
}
