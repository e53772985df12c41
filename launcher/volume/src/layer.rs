//! A guest's writable layer: a sparse file, which stays empty until the guest first writes, and formats it.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use blk_client::SparseFile;
use blk_client::lock::Range;

use crate::space::{Space, default_size};
use crate::{Error, files};

const LABEL: &str = "the writable layer";

pub struct Layer {
    pub disk: SparseFile,
    /// In bytes, on the host's disk.
    pub host_free: Option<u64>,
}

impl Layer {
    /// Makes the file if it is missing, and waits until the helpers of its last guest have finished with it. The caller
    /// sees to it that this guest has ended. `size` is for a layer that is blank.
    pub fn open(path: &Path, size: Option<u64>) -> Result<Self, Error> {
        let open = || {
            let file = File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)?;
            Range::disk(false).lock(&file)?;
            Self::on(file, size, false)
        };
        open().map_err(Error::Layer)
    }

    /// One that lasts only while it is open.
    pub fn temporary(size: Option<u64>) -> Result<Self, Error> {
        Self::on(files::unnamed()?, size, true).map_err(Error::Layer)
    }

    fn on(file: File, size: Option<u64>, is_temporary: bool) -> io::Result<Self> {
        let (length, space) = (file.metadata()?.len(), Space::around(&file)?);
        let is_blank = length == 0;
        let capacity = if is_blank { size.unwrap_or_else(|| default_size(space.as_ref())) } else { length };
        let disk = SparseFile { file, label: LABEL.into(), capacity, is_blank, is_temporary };
        Ok(Self { disk, host_free: space.map(|it| it.free) })
    }
}

/// For a guest that has ended: waits until the file holds all that it wrote.
pub fn await_helpers(path: &Path) -> io::Result<()> {
    let file = File::open(path)?;
    if file.metadata()?.len() == 0 { Ok(()) } else { Range::disk(true).lock(&file) }
}
