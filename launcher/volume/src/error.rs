//! Why a volume can't be found or made.

use std::io;
use std::path::PathBuf;

use nabla_host::text::Shown;
use nabla_spec::VolumeName;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{} is not an ext4 volume; move it away, or name another volume", Shown(.0))]
    NotExt4(PathBuf),
    #[error(
        "the volume '{name}' has gone from {}; put it back, or make an empty one with `{command} volume create`",
        Shown(place)
    )]
    Gone { name: VolumeName, place: PathBuf, command: &'static str },
    #[error("the volume '{0}' is too small for ext4; resize it to 16M or more")]
    TooSmall(String),
    #[error("the volume '{0}' holds data that is not ext4; name another, or remove it")]
    OtherData(String),
    #[error("can't make the volume '{name}': {cause}")]
    Make { name: String, cause: io::Error },
    #[error("can't prepare the volume '{name}': {cause}")]
    Prepare { name: String, cause: io::Error },
    /// `why` is the helper's answer.
    #[error("can't copy the image's files to the volume '{name}': {}", Shown(why))]
    Fill { name: String, why: String },
    #[error("can't open the writable layer: {0}")]
    Layer(io::Error),
    #[error(
        "can't make a file in the home or in {}: {cause}; set TMPDIR to a folder that you can write",
        Shown(folder)
    )]
    NoUnnamedFile { folder: PathBuf, cause: io::Error },
    #[error(transparent)]
    Server(#[from] blk_client::Error),
    #[error(transparent)]
    Home(#[from] nabla_home::Error),
    #[error(transparent)]
    File(#[from] nabla_home::FileError),
}
