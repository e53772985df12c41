//! Reads the files that flags name. The spec holds what they said, since they may change or go.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use nabla_home::cannot;
use nabla_spec::environment::{self, Changes, Lookup};
use nabla_spec::seccomp::Profile;

use crate::Error;
use crate::options::SeccompSource;

const MAX_PROFILE: u64 = 1 << 20;

/// One byte more than `limit`, if the file has it.
fn read_beyond(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(limit + 1).read_to_end(&mut bytes).map(|_| bytes)
}

pub fn read_env_file(path: &Path, lookup: Lookup) -> Result<Changes, Error> {
    let bytes = read_beyond(path, environment::MAX_FILE).map_err(cannot("read", path))?;
    environment::parse_file(&bytes, lookup).map_err(|cause| Error::EnvFile { path: path.into(), cause })
}

pub fn read_profile(source: SeccompSource) -> Result<Profile, Error> {
    let bytes = match source {
        SeccompSource::Text(text) => text.into(),
        SeccompSource::File(path) => read_beyond(path.shortest(), MAX_PROFILE)
            .map_err(|cause| Error::ReadProfile { path: path.shortest().into(), cause })?,
    };
    if bytes.len() as u64 > MAX_PROFILE {
        return Err(Error::LargeProfile);
    }
    serde_json::from_slice(&bytes).map_err(Error::MalformedProfile)
}
