//! An instance's output, in the files `log.1.v2`, `log.2.v2` and so on, of which only the last few are kept.
//!
//! A file is a row of [`entry`]s, and is only ever added to. Version 1's files are `log.N`, and are still read.

mod entry;
mod reader;
mod segment;
#[cfg(test)]
mod tests;
mod writer;

use std::fs;
use std::path::{Path, PathBuf};

use nabla_spec::instance::log::{Bounds, MIN_SIZE};
pub use nabla_streams::relay::Stream;
pub use reader::Reader;
use serde::{Deserialize, Serialize};
pub use writer::{Current, Folder, Rotate, Writer};

use crate::time::Moment;

/// The most of a stream that is handled at once.
pub const MAX_ENTRY: usize = 64 << 10;

#[derive(Debug, PartialEq, Eq)]
pub enum Entry {
    Text { stream: Stream, time: Moment, bytes: Vec<u8> },
    Gap(Gap),
}

/// A place where output is missing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gap {
    /// Never, if that isn't known.
    pub since: Moment,
    pub cause: String,
}

impl Gap {
    pub fn now(cause: impl ToString) -> Self {
        Self { since: Moment::now(), cause: cause.to_string() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Version {
    One,
    Two,
}

/// Files with one number count as one towards the [`Bounds`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct FileName {
    number: u64,
    version: Version,
}

impl FileName {
    /// The oldest first.
    fn all_in(folder: &Path) -> Vec<Self> {
        let read = |entry: fs::DirEntry| {
            let name = entry.file_name();
            let rest = name.to_str()?.strip_prefix("log.")?;
            let (number, version) = rest.strip_suffix(".v2").map_or((rest, Version::One), |it| (it, Version::Two));
            Some(Self { number: number.parse().ok()?, version })
        };
        let mut names: Vec<_> = fs::read_dir(folder).into_iter().flatten().flatten().filter_map(read).collect();
        names.sort_unstable();
        names
    }

    fn within(self, folder: &Path) -> PathBuf {
        folder.join(format!("log.{}{}", self.number, if self.version == Version::Two { ".v2" } else { "" }))
    }
}
