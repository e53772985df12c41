//! Starts a unikernel or a Linux program in this process.

use std::convert::Infallible;
use std::ffi::OsString;
use std::fs::File;
use std::io::ErrorKind;
use std::path::Path;

use libos_launch::Launch;
use nabla_host::text::Shown;
use seccomp_policies::Rules;
use tender_loader::{Linux, Options};

use crate::flag::{MAX_SIZE, MIB};
use crate::images::{Image, LISTING_HINT, Name, Pinned};
use crate::volumes::Mounts;
use crate::{Error, Wording, connection, home, linux};

const DEFAULT_MEMORY: u64 = 512 * MIB;
const MAX_HVT_MEMORY: u64 = 4 << 30;

/// What the options of `run` say.
pub struct Settings {
    /// Its `image` and `arguments` are the words after the options.
    pub options: Options,
    pub linux: linux::Options,
}

impl Default for Settings {
    fn default() -> Self {
        Self { options: Options { memory: DEFAULT_MEMORY, ..Options::default() }, linux: linux::Options::default() }
    }
}

/// What a limit of 0 means: all of the host's memory and swap.
pub fn unlimited_memory() -> u64 {
    let host = rustix::system::sysinfo();
    ((host.totalram + host.totalswap) * u64::from(host.mem_unit)).next_multiple_of(MIB).min(MAX_SIZE)
}

/// A guest that is ready to start. Until then, a caller may change any of it.
pub struct Guest {
    pub options: Options,
    /// None for a unikernel's file.
    pub linux: Option<LinuxGuest>,
    pub volumes: Mounts,
    pub wording: Wording,
    pub(crate) network: connection::State,
}

pub struct LinuxGuest {
    pub launch: Launch,
    /// It starts with an EROFS file system.
    pub root: File,
    /// The most that it may have at once; more than [`tender_loader::MOST_PROCESSES`] counts as that. 1 forbids fork.
    pub processes: u32,
    /// See [`Linux::exec`].
    pub exec: Option<std::os::fd::RawFd>,
}

impl Guest {
    /// An image wins over a file of the same name, since a program and its image often share one. It changes nothing.
    pub fn find(settings: Settings) -> Result<Self, Error> {
        match settings.image()? {
            Some(image) => {
                settings.warn_of_unkept_data(&image);
                Self::of_image(image, settings)
            }
            None => Self::of_file(settings),
        }
    }

    pub fn of_file(mut settings: Settings) -> Result<Self, Error> {
        settings.linux.network.is_on_by_default = false;
        Self::of_unikernel(settings, &[])
    }

    pub(crate) fn of_unikernel(Settings { options, linux }: Settings, exposed: &[String]) -> Result<Self, Error> {
        linux.refuse_for_file()?;
        let network = connection::State::for_unikernel(&linux.network, exposed, &options)?;
        Ok(Self { options, linux: None, volumes: Mounts::default(), wording: Wording::default(), network })
    }

    /// Makes the volumes that are new, and becomes the guest. `title` is what the host's `ps` goes on showing.
    ///
    /// The process must have one thread. Its standard streams become the guest's.
    pub fn start(mut self, title: &[OsString]) -> Result<Infallible, Error> {
        self.connect()?;
        self.volumes.make_new()?;
        let mut options = self.for_loader();
        let Err(mut error) = tender_loader::run(&options, title);
        if matches!(error, tender_loader::Error::HvtMemory(_)) && options.memory == unlimited_memory() {
            options.memory = MAX_HVT_MEMORY;
            Err(error) = tender_loader::run(&options, title);
        }
        Err(self.wording.apply(error, self.linux.as_ref().map_or(&[], |linux| &linux.launch.mounts)))
    }

    /// The rules that [`Guest::start`] would install.
    pub fn rules(&self) -> Result<Rules, Error> {
        let mut options = self.for_loader();
        options.nets.extend(self.network.future_device());
        tender_loader::rules(&options).map_err(|error| self.wording.apply(error, &[]))
    }

    fn for_loader(&self) -> Options {
        let linux = |it: &LinuxGuest| Linux {
            root: home::lasting_path(&it.root),
            launch: it.launch.encode(),
            processes: it.processes,
            exec: it.exec,
            folders: self.volumes.folders(),
        };
        Options { linux: self.linux.as_ref().map(linux), ..self.options.clone() }
    }
}

impl Settings {
    /// Docker would make a volume for each of these.
    pub fn warn_of_unkept_data(&self, image: &Image) {
        let is_kept = |folder: &&String| self.linux.mounts.iter().any(|it| Path::new(folder).starts_with(&it.path));
        for folder in image.config.volumes.iter().filter(|it| !is_kept(it)).map(|it| Shown(it.as_str())) {
            crate::say(format_args!(
                "the image keeps data in {folder}, which ends with the guest; add -v NAME:{folder}"
            ));
        }
    }

    /// None if the word after the options names a file.
    pub fn image(&self) -> Result<Option<Image>, Error> {
        let word = &self.options.image;
        if let Some(pinned) = Pinned::parse(word.as_os_str()) {
            return Ok(Some(Image::open_pinned(&pinned)?));
        }
        let Some(name) = Name::parse(word.as_os_str()) else { return Ok(None) };
        if let Some(image) = Image::open(name)? {
            return Ok(Some(image));
        }
        match word.metadata() {
            Err(cause) if cause.kind() == ErrorKind::NotFound => {
                Err(format!("can't open {}: {cause}, and no image has that name; {LISTING_HINT}", Shown(word)).into())
            }
            _ => Ok(None),
        }
    }
}
