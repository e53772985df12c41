//! What the OCI runtime uses until it starts its guests through `nabla-runtime`.

#![allow(dead_code)]

mod connection;
pub mod flag;
mod guest;
pub mod home {
    pub use nabla_home::*;
    pub use nabla_host::descriptors::path as lasting_path;
}
pub use nabla_image as images;
pub mod linux;
pub mod tool;
pub mod volumes;
mod wording;

use std::fmt::Display;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

pub use guest::{Guest, LinuxGuest, Settings, unlimited_memory};
use nabla_host::text::Shown;
pub use wording::Wording;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Usage(String),
    #[error(transparent)]
    Loader(#[from] tender_loader::Error),
    #[error(transparent)]
    Image(#[from] nabla_image::Error),
    #[error(transparent)]
    Name(#[from] nabla_image::BadName),
    #[error(transparent)]
    Home(#[from] nabla_home::Error),
    #[error(transparent)]
    HomeFile(#[from] nabla_home::FileError),
    #[error(transparent)]
    Storage(#[from] blk_client::Error),
    #[error("can't {action} {}: {cause}", Shown(path))]
    File { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("can't write the output: {0}")]
    Output(#[from] io::Error),
}

/// For `map_err`: "can't ACTION PATH: cause".
pub fn cannot<E: Into<io::Error>>(action: &'static str, path: impl AsRef<Path>) -> impl FnOnce(E) -> Error {
    move |cause| Error::File { action, path: path.as_ref().into(), cause: cause.into() }
}

impl From<String> for Error {
    fn from(message: String) -> Self {
        Self::Usage(message)
    }
}

pub fn say(message: impl Display) {
    _ = io::stderr().write_all(format!("solo5-nabla: {message}\n").as_bytes());
}

/// Otherwise a disk could be opened as descriptor 1, and get the console's output.
pub fn open_missing_streams() {
    for descriptor in 0..3 {
        // SAFETY: neither call touches our memory, and `open` takes the lowest free number.
        unsafe {
            if libc::fcntl(descriptor, libc::F_GETFD) < 0 && libc::open(c"/dev/null".as_ptr(), libc::O_RDWR) < 0 {
                libc::_exit(1);
            }
        }
    }
}
