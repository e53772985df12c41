//! The status of a `run` that fails before its guest starts.

use std::ffi::{OsStr, OsString};
use std::path::Path;

use nabla_image::{Name, Pinned, stored_name};

use crate::{Options, Shell, scan};

const DOCKERS: u8 = 125;
const SOLO5S: u8 = 1;

/// Docker's for an image, and Solo5's for a unikernel's file. `words` follow `run`, and may be bad.
pub fn failure_status(words: &[OsString]) -> u8 {
    set_up_status(scan::ignoring_errors(words, &Shell::current(), exists).names_image())
}

pub fn set_up_status(is_image: bool) -> u8 {
    if is_image { DOCKERS } else { SOLO5S }
}

fn exists(word: &OsStr) -> bool {
    Path::new(word).is_file() || Name::parse(word).is_some_and(|name| stored_name(&name).is_some())
}

impl Options {
    /// A word that names neither an image nor a file is taken for what it looks like.
    fn names_image(&self) -> bool {
        let is_file = |name| Path::new(&self.guest).is_file() || (self.pull.is_none() && self.resembles_file(name));
        let name = Name::parse(&self.guest);
        Pinned::parse(&self.guest).is_some()
            || name.as_ref().is_some_and(|it| stored_name(it).is_some() || !is_file(it))
    }
}
