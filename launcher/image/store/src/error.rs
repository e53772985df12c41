//! Why the store can't give or take an image.

use nabla_home::FileError;
use nabla_host::text::Shown;

use crate::format::Unreadable;
use crate::name::BadName;
use crate::{LISTING_HINT, Name, Pinned};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    BadName(#[from] BadName),
    #[error("there is no image {0}; {LISTING_HINT}")]
    NoSuchName(Name),
    #[error("there is no image {0}; `solo5-nabla pull` fetches it")]
    NoSuchDigest(Pinned),
    #[error("several images have an ID that starts with {0}; give more of it")]
    AmbiguousId(String),
    #[error("the image {name} {cause}")]
    Unreadable { name: Name, cause: Unreadable },
    #[error("the image has just been removed or replaced; try again")]
    Replaced,
    #[error("a layer of the image {name} can't be opened: {cause}; load or pull it again")]
    Layer { name: Name, cause: std::io::Error },
    #[error("an image lists the layer '{}', which is no digest; load it again", Shown(.0))]
    LayerName(String),
    #[error("in the image's sandbox, {}", libos_launch::UnknownCall(.0))]
    UnknownCall(String),
    #[error(transparent)]
    Home(#[from] nabla_home::Error),
    #[error(transparent)]
    File(#[from] FileError),
}
