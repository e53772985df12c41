//! Turns `run IMAGE` into the library OS, its devices and its message.

pub mod environment;
mod network;
mod process;
mod user;

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStringExt;

use libos_launch::Launch;
use network::NetworkOptions;
pub use process::ProcessOptions;
use tender_loader::{Installation, Linux, Shown};
pub use user::User;

use crate::flag::Flag;
use crate::images::{Image, LISTING_HINT, Name};
use crate::volumes::{self, Mount, Volume};
use crate::{Error, home};

/// What `build` puts in `/etc/hosts`.
pub const HOST_NAME: &str = "nabla";
pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The options of `run` that only an image takes.
#[derive(Default)]
pub struct Options {
    process: ProcessOptions,
    network: NetworkOptions,
    mounts: Vec<Mount>,
    trace: bool,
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
    ];

    /// False if the option is not one of these.
    pub fn add(&mut self, flag: &Flag) -> Result<bool, String> {
        match flag.option {
            "--trace" => self.trace = flag.switch()?,
            "-v" | "--volume" => self.mounts.push(Mount::parse(flag.value()?).map_err(|problem| flag.bad(problem))?),
            _ if self.process.add(flag)? || self.network.add(flag)? => {}
            _ => return Ok(false),
        }
        self.first_given.get_or_insert_with(|| flag.option.into());
        Ok(true)
    }

    pub fn refuse_for_file(&self) -> Result<(), String> {
        let refuse =
            |option| Err(format!("{option} is for an image of Linux programs, not a unikernel's file; leave it out"));
        self.first_given.as_ref().map_or(Ok(()), refuse)
    }
}

/// What a command line runs.
pub struct Guest {
    pub options: tender_loader::Options,
    volumes: Vec<Volume>,
    /// The options name it by its descriptor.
    _root: Option<File>,
}

impl Guest {
    /// An image wins over a file of the same name, since a program and its image often share one. It changes nothing.
    pub fn find(options: tender_loader::Options, linux: Options) -> Result<Self, Error> {
        if let Some(name) = Name::parse(options.image.as_os_str()) {
            if let Some(image) = Image::open(name)? {
                return Self::of_image(image, options, linux);
            }
            if let Some(cause) = options.image.metadata().err().filter(|cause| cause.kind() == ErrorKind::NotFound) {
                let word = Shown(&options.image);
                return Err(format!("can't open {word}: {cause}, and no image has that name; {LISTING_HINT}").into());
            }
        }
        linux.refuse_for_file()?;
        Ok(Self { options, volumes: Vec::new(), _root: None })
    }

    fn of_image(
        Image { name, file, config }: Image,
        mut options: tender_loader::Options,
        linux: Options,
    ) -> Result<Self, Error> {
        if !options.nets.is_empty() || !options.blocks.is_empty() || options.stack.is_some() {
            return Err(
                format!("{name} is an image, which takes no --net, --block or --stack; use --tap and -v").into()
            );
        }
        let mut arguments: Vec<_> = options.arguments.drain(..).map(OsStringExt::into_vec).collect();
        if arguments.is_empty() {
            arguments.extend(config.command.into_iter().map(String::into_bytes));
        }
        if arguments.is_empty() {
            return Err(format!("the image {name} has no command; give one after its name").into());
        }
        let wanted_user = linux.process.user.as_ref().or(config.user.as_ref()).map_or("0", String::as_str);
        let user = User::find(wanted_user, &config.passwd, &config.group)?;
        let defaults = [format!("PATH={DEFAULT_PATH}"), format!("HOSTNAME={HOST_NAME}"), format!("HOME={}", user.home)];
        let mut environment = Vec::new();
        environment::apply(&mut environment, defaults.into_iter().chain(config.environment).map(String::into_bytes));
        linux.process.change_environment(&mut environment);
        let working_folder = linux.process.working_folder.or(config.working_folder.map(Into::into));

        let (nets, network) = linux.network.assemble()?.unzip();
        let volumes = volumes::locate(linux.mounts, options.socket.as_deref(), &user)?;
        let launch = Launch {
            arguments,
            environment,
            working_folder: working_folder.map_or("/".into(), OsStringExt::into_vec),
            user: user.id,
            group: user.group,
            groups: user.groups,
            host_name: HOST_NAME.into(),
            memory_limit: options.memory,
            trace: linux.trace,
            network,
            mounts: volumes.iter().map(Volume::mount).collect(),
        };
        options.nets.extend(nets);
        options.blocks.extend(volumes.iter().map(Volume::block));
        options.image = Installation::find()?.part("libos.nabla");
        options.linux = Some(Linux { root: home::lasting_path(&file), launch: launch.encode() });
        Ok(Self { options, volumes, _root: Some(file) })
    }

    pub fn make_volumes(&self) -> Result<(), Error> {
        self.volumes.iter().try_for_each(Volume::make_if_new)
    }
}
