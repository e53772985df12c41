//! Why a command fails.

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;

use nabla_home::FileError;
use nabla_host::text::Shown;
use nabla_image::{BadName, Name};
use nabla_image_cli::UsageError;

use crate::{archive, build, dockerfile, import};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Usage(#[from] UsageError),
    #[error(transparent)]
    BadName(#[from] BadName),
    #[error(transparent)]
    Store(#[from] nabla_image::Error),
    #[error(transparent)]
    File(#[from] FileError),
    #[error("can't write the output: {0}")]
    Output(io::Error),
    #[error(transparent)]
    Build(#[from] build::Error),
    #[error(transparent)]
    Dockerfile(#[from] dockerfile::Error),

    #[error("name an archive, or pipe one in")]
    NoArchive,
    #[error("can't load {}: {cause}", Shown(name))]
    Archive { name: PathBuf, cause: archive::Error },
    #[error("the archive holds {0} images, and -t names one; load it, and use tag")]
    SeveralImages(usize),

    #[error("can't import {}: {cause}", Shown(name))]
    Import { name: PathBuf, cause: archive::Error },
    #[error("--change '{}': {cause}", Shown(line))]
    Change { line: String, cause: import::BadChange },
    #[error("an archive is not for a terminal; give -o FILE, or redirect the output")]
    ArchiveToTerminal,
    #[error("can't read the image {name}: {cause}")]
    Root { name: Name, cause: archive::Error },

    #[error("can't push {0}, for the reason that skopeo gives above; check the name, or use `skopeo login`")]
    Push(Name),
    #[error("reaching a registry needs skopeo; install the package skopeo")]
    NoSkopeo,
    #[error("can't pull {0}, for the reason that skopeo gives above; check the name, or use `skopeo login`")]
    Pull(String),

    #[error(transparent)]
    Instance(#[from] nabla_instances::Error),
    #[error("can't {action} {name}: {cause}")]
    Files { action: &'static str, name: String, cause: io::Error },
    #[error("one of the two must be INSTANCE:PATH, and the other a path of the host or -")]
    NoInstance,
    #[error("both name an instance; use `cp A:PATH - | solo5-nabla cp - B:FOLDER`, or start a host's path with ./")]
    BetweenInstances,
    #[error("an archive is not for a terminal; redirect the output")]
    CopyToTerminal,

    #[error("{0} would be taken for an ID; choose another name")]
    NameIsId(Name),
    #[error("the image {} has {count} names; remove each, or add -f", Shown(image))]
    SeveralNames { image: OsString, count: usize },
}
