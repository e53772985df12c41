//! Why a root can't be packed.

use std::io;
use std::path::PathBuf;

use nabla_host::text::Shown;

#[derive(Debug, thiserror::Error)]
#[error("can't copy {} to the image's {}: {cause}", Shown(from), Shown(to))]
pub struct CopyError {
    pub from: PathBuf,
    pub to: PathBuf,
    pub cause: io::Error,
}

/// What goes wrong in the midst of reading or writing, and so travels in an [`io::Error`].
#[derive(Debug, thiserror::Error)]
pub(crate) enum Problem {
    #[error("{0} is too large for an image")]
    TooLarge(&'static str),
    #[error("a file is shorter than it was said to be")]
    ShortFile,
    #[error("it was moved while it was being read")]
    Moved,
}

pub(crate) fn fit<T: TryFrom<U>, U>(value: U, what: &'static str) -> io::Result<T> {
    T::try_from(value).map_err(|_| io::Error::other(Problem::TooLarge(what)))
}
