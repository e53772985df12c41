//! Why a Dockerfile can't be built.

use std::path::PathBuf;

use nabla_host::text::Shown;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("'{}' is no folder; name the one with the Dockerfile, or put a command after --", Shown(.0))]
    Context(PathBuf),
    #[error("{} has no Dockerfile; name one with -f, or give the folder to --rootfs", Shown(.0))]
    NoFile(PathBuf),
    #[error("{} is larger than 1 MiB; is it a Dockerfile?", Shown(.0))]
    LargeFile(PathBuf),
    #[error("{}: {}", Shown(path), Shown(cause.to_string()))]
    Syntax { path: PathBuf, cause: super::bases::Error },
    #[error("a Dockerfile needs buildah; install the package buildah")]
    NoBuildah,
    #[error("can't build {}, for the reason that buildah gives above", Shown(.0))]
    Failed(PathBuf),
    #[error("`buildah {verb}` has failed: {}", Shown(said))]
    Buildah { verb: &'static str, said: String },
    #[error(transparent)]
    Home(#[from] nabla_home::Error),
    #[error(transparent)]
    Installation(#[from] tender_loader::Error),
}
