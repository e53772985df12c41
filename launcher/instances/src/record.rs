//! What an instance is, which never changes: its `record.json`.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use serde::{Deserialize, Serialize};

use crate::log::Bounds;
use crate::restart::Policy;
use crate::time::Moment;

/// Fields that a later version adds have defaults.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    pub id: String,
    pub created: Moment,
    /// The command line of `run`, which each start reads again, in `folder`.
    pub words: Vec<Word>,
    pub folder: Word,
    /// What `-e` and `--env-file` came to. They are not among `words`, since their sources may change.
    pub environment: Vec<Word>,
    /// `$SOLO5_BLKSERVER`, as it was.
    pub storage_server: Option<Word>,
    /// The image's whole name. None for a unikernel's file.
    pub image_name: Option<String>,
    /// Its volumes were made with it. Otherwise its first start makes them.
    pub has_volumes: bool,
    pub terminal: bool,
    pub interactive: bool,
    /// The end of an attached command's input is the end of the guest's.
    pub input_once: bool,
    pub auto_remove: bool,
    pub restart: Policy,
    pub labels: BTreeMap<String, String>,
    pub log: Bounds,
    pub stop_signal: i32,
    /// In seconds; negative for no limit.
    pub stop_timeout: i64,
    pub summary: Summary,
}

/// What the command line came to, for listings.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Summary {
    /// The image or file, as it was typed.
    pub image: String,
    pub command: Vec<String>,
    pub environment: Vec<String>,
    pub working_folder: String,
    pub user: String,
    pub host_name: String,
    pub memory: u64,
    pub mounts: Vec<Mount>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mount {
    /// A volume's name, or a path on the host, which starts with `/`.
    pub source: String,
    pub path: String,
    pub read_only: bool,
}

impl Record {
    /// The names of those of its volumes that are files in the home.
    pub fn volume_files(&self) -> impl Iterator<Item = &str> {
        let sources = self.summary.mounts.iter().map(|mount| mount.source.as_str());
        sources.filter(|source| self.storage_server.is_none() && !source.starts_with('/'))
    }
}

/// Any bytes, readable in JSON where they are text.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Word {
    Text(String),
    Bytes(Vec<u8>),
}

impl Default for Word {
    fn default() -> Self {
        Self::Text(String::new())
    }
}

impl Word {
    pub fn new(text: impl Into<OsString>) -> Self {
        text.into().into_string().map_or_else(|other| Self::Bytes(other.into_vec()), Self::Text)
    }

    pub fn to_os_string(&self) -> OsString {
        match self {
            Self::Text(text) => text.into(),
            Self::Bytes(bytes) => OsString::from_vec(bytes.clone()),
        }
    }
}
