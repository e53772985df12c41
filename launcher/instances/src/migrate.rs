//! Reads a record of version 1, which kept the command line of `run` in place of a spec.
//!
//! The file is left as it is: the result depends only on it and on the instance's image, and a full disk or a monitor
//! of that version can then come to no harm.

use std::path::Path;

use nabla_flags::{Dialect, Request, Shell};
use nabla_image::{Config, Image, Name};
use nabla_spec::Bytes;
use serde::Deserialize;

use crate::record::Record;
use crate::{Damage, image_link};

/// The fields that version 2 lacks. It has the others under the same names.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Version1 {
    /// Without `-e` and `--env-file`.
    words: Vec<Bytes>,
    folder: Bytes,
    /// What those two came to. A name alone unsets the variable.
    environment: Vec<Bytes>,
    storage_server: Option<Bytes>,
    image_name: Option<String>,
    summary: Summary,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Summary {
    command: Vec<String>,
    environment: Vec<String>,
    working_folder: String,
    host_name: String,
}

/// `folder` is the instance's.
pub fn from_version_1(json: &[u8], folder: &Path) -> Result<Record, Damage> {
    let old: Version1 = serde_json::from_slice(json)?;
    let storage_server = old.storage_server.map(|socket| socket.as_path().into());
    let shell = Shell { folder: Some(old.folder.as_path().into()), variable: |_| None, storage_server };
    let words: Vec<_> = old.words.iter().map(|word| word.as_os_str().into()).collect();
    let Request::Guest(mut options) = nabla_flags::parse(&words, Dialect::Run, &shell)? else {
        return Err(Damage::NoGuest);
    };
    let Summary { command, environment, working_folder, host_name } = old.summary;
    options.variables = old.environment.into_iter().map(|change| change.0).collect();
    options.host_name = Some(host_name).filter(|name| !name.is_empty());
    let record = Record {
        image: options.guest.to_string_lossy().into(),
        user: options.user.clone().unwrap_or_default(),
        entrypoint: options.entrypoint(),
        bind_folder: options.bind_folder.clone(),
        ..serde_json::from_slice(json)?
    };
    let name = old.image_name.map(|name| Name::parse(name.as_ref()).ok_or(Damage::NoGuest)).transpose()?;
    let config = name.as_ref().map(|name| match image_link::open(folder, name) {
        Ok(Image { config, .. }) => config,
        // Without its image it can't be started, and the summary has enough to list it.
        Err(_) => {
            options.user = None;
            Config { command, environment, working_folder: Some(working_folder), ..Config::default() }
        }
    });
    Ok(Record { guest: Some(options.resolve(name.as_ref().zip(config.as_ref()), &shell)?), ..record })
}
