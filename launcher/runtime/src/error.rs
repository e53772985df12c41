//! Why a guest wasn't started. Each message is one line.

use std::cmp::Reverse;
use std::path::PathBuf;
use std::{fmt, io};

use nabla_host::text::Shown;
use nabla_image::Name;
use nabla_spec::VolumeName;

use crate::mounts::{MAX_FOLDERS, MAX_VOLUMES};
use crate::seccomp;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("can't read the image {name}: {cause}")]
    ReadImage { name: Name, cause: io::Error },
    #[error("can't read the image: {0}")]
    ReadRoot(io::Error),
    #[error("the image {0} no longer holds a unikernel; run it anew")]
    NoUnikernel(Name),
    #[error("can't use the seccomp profile: {0}")]
    Seccomp(#[from] seccomp::Error),

    #[error("the range of --cpus is from 0.01 to {0}.00, as there are only {0} CPUs available")]
    TooManyCpus(usize),
    #[error("the CPUs {} are not all available; choose --cpuset-cpus from {available}", Shown(wanted))]
    CpusUnavailable { wanted: String, available: String },
    #[error("a unikernel can't be held to a part of a CPU; give --cpus a whole number, or run it in a cgroup")]
    FractionForUnikernel,
    #[error("can't keep the guest to its CPUs: {0}")]
    SetCpus(io::Error),

    #[error("a guest has at most {MAX_VOLUMES} volumes; leave some out")]
    TooManyVolumes,
    #[error("a guest shares at most {MAX_FOLDERS} folders and files; leave some out")]
    TooManyFolders,
    #[error("the volume '{volume}' is in use by {holder}, which can't share it; stop that first")]
    VolumeInUse { volume: VolumeName, holder: String },
    #[error("{} is a socket, pipe or device, which no guest can reach; leave it out", Shown(.0))]
    SpecialFile(PathBuf),

    #[error("the unikernel has no free network device for -p or --network; leave them out")]
    NoNetDevice,
    #[error("the unikernel needs a network, and the container has none of its own; give it one")]
    NoInterface,
    #[error("a unikernel can't share another's loopback; put both on a network instead")]
    UnikernelSidecar,
    #[error("can't prepare for `exec`: {0}")]
    OfferExec(io::Error),

    #[error(transparent)]
    Loader(#[from] LoaderError),
    #[error(transparent)]
    Image(#[from] nabla_image::Error),
    #[error(transparent)]
    Network(#[from] nabla_network::Error),
    #[error(transparent)]
    Volume(#[from] nabla_volume::Error),
    #[error(transparent)]
    File(#[from] nabla_home::FileError),
}

/// The loader names files by their paths, some of which the user has never seen.
#[derive(Debug)]
pub struct LoaderError {
    pub cause: Box<tender_loader::Error>,
    /// Each such path, with what to call it.
    pub(crate) names: Vec<(PathBuf, String)>,
}

impl LoaderError {
    /// Replaces those paths in a message about [`LoaderError::cause`].
    pub fn with_names(&self, message: String) -> String {
        let mut names: Vec<_> = self.names.iter().map(|(path, name)| (Shown(path).to_string(), name)).collect();
        // One may be the start of another, as descriptor 5's is of 51's.
        names.sort_by_key(|(path, _)| Reverse(path.len()));
        names.iter().fold(message, |message, (path, name)| message.replace(path, name))
    }
}

impl fmt::Display for LoaderError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.with_names(self.cause.to_string()))
    }
}

impl std::error::Error for LoaderError {}

impl From<tender_loader::Error> for Error {
    fn from(cause: tender_loader::Error) -> Self {
        LoaderError { cause: cause.into(), names: Vec::new() }.into()
    }
}
