//! An instance's files, as its guest sends and takes them. The guest is hostile: see [`Members`].

mod members;
mod tar_stream;

use std::io;
use std::path::Path;

use libos_launch::files::Request;
pub use members::{Members, split, write_header};
use nabla_instances::files::{OnEnd, Scope, with_guest};
use nabla_instances::instance::Instance;
use nabla_streams::exec::Transfer;
pub use tar_stream::TarStream;

use crate::{Error, Result};

/// A failure shows as "can't ACTION NAME: cause".
pub fn reach<T>(
    instance: &Instance,
    scope: Scope,
    on_end: OnEnd,
    action: &'static str,
    work: impl FnMut(&Path) -> io::Result<T>,
) -> Result<T> {
    with_guest(instance, scope, on_end, work)?.map_err(|cause| Error::Files {
        action,
        name: instance.name.clone(),
        cause,
    })
}

pub fn read(guest: &Path, request: &Request) -> io::Result<Members<Transfer>> {
    Transfer::start(guest, request).map(Members::new)
}
