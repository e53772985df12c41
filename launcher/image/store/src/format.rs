//! An image's file: the root as EROFS, the [`Config`] as JSON, spaces, and a footer that ends a page.
//!
//! Being one file, an image is replaced by a rename, and a guest that has it open keeps the old one.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::layers::Layered;
use crate::{HealthCheck, Sandbox, Unikernel};

/// Only an image with layers needs it, and only one with a sandbox, an entry point or a unikernel needs version 2: a
/// program that knows only an earlier one would pass over those, and run something else.
const VERSION: u32 = 3;
const MAGIC: &[u8; 8] = b"NABLAIMG";
/// The length of the JSON with its spaces, [`VERSION`] and [`MAGIC`].
const FOOTER: usize = 16;
const PAGE: usize = 4096;
const MAX_CONFIG: u32 = 64 << 20;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Config {
    /// In seconds since 1970.
    pub created: u64,
    pub command: Vec<String>,
    pub environment: Vec<String>,
    pub working_folder: Option<String>,
    pub user: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sandbox: Option<Sandbox>,
    /// The root's `/etc/passwd` and `/etc/group`, so that starting a guest needn't read the root.
    pub passwd: String,
    pub group: String,
    /// 64 hexadecimal digits: Docker's ID for an image that was loaded.
    pub id: String,
    /// Of the manifests and indexes that are known to lead to it, as `id` is written.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub digests: Vec<String>,
    /// Goes before `command`, or before the words that replace that.
    pub entrypoint: Vec<String>,
    pub labels: BTreeMap<String, String>,
    /// A name or a number.
    pub stop_signal: Option<String>,
    /// Such as `80/tcp`.
    pub exposed_ports: Vec<String>,
    /// The folders in which it keeps data that should last.
    pub volumes: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub health_check: Option<HealthCheck>,
    pub unikernel: Option<Unikernel>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub layered: Option<Layered>,
}

#[derive(Debug, thiserror::Error)]
pub enum Unreadable {
    #[error("is damaged; build it again")]
    Damaged,
    #[error("has format version {0}, and this solo5-nabla reads up to version {VERSION}; build it again")]
    Version(u32),
    #[error("can't be read: {0}")]
    Host(#[from] io::Error),
}

#[derive(Debug, thiserror::Error)]
#[error("its settings and users take more than 64 MiB")]
struct ConfigTooLarge;

impl Config {
    pub fn variable(&self, name: &str) -> Option<&str> {
        self.environment.iter().find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
    }

    /// The `config` of the image specification, which `image inspect` shows too.
    pub fn for_docker(&self) -> Value {
        let keys = |keys: &[String]| keys.iter().map(|key| (key.clone(), json!({}))).collect::<Value>();
        let mut labels = self.labels.clone();
        labels.extend(self.sandbox.iter().map(|sandbox| (Sandbox::LABEL.into(), json!(sandbox).to_string())));
        let mut config = json!({
            "Cmd": self.command,
            "Entrypoint": self.entrypoint,
            "Env": self.environment,
            "ExposedPorts": keys(&self.exposed_ports),
            "Labels": labels,
            "StopSignal": self.stop_signal.as_deref().unwrap_or_default(),
            "User": self.user.as_deref().unwrap_or_default(),
            "Volumes": keys(&self.volumes),
            "WorkingDir": self.working_folder.as_deref().unwrap_or_default(),
        });
        if let Some(check) = &self.health_check {
            config["Healthcheck"] = json!(check);
        }
        config
    }

    pub fn append_to(&self, root: &File) -> io::Result<()> {
        let mut bytes = serde_json::to_vec(self)?;
        bytes.resize((bytes.len() + FOOTER).next_multiple_of(PAGE) - FOOTER, b' ');
        let length = u32::try_from(bytes.len()).ok().filter(|length| *length <= MAX_CONFIG);
        let length = length.ok_or_else(|| io::Error::other(ConfigTooLarge))?;
        let is_plain = self.sandbox.is_none() && self.entrypoint.is_empty() && self.unikernel.is_none();
        let version = if self.layered.is_some() { VERSION } else { 1 + u32::from(!is_plain) };
        bytes.extend([&length.to_le_bytes()[..], &version.to_le_bytes(), MAGIC].concat());
        root.write_all_at(&bytes, root.metadata()?.len().next_multiple_of(PAGE as u64))
    }

    pub fn read(image: &File) -> Result<Self, Unreadable> {
        let end = image.metadata()?.len().checked_sub(FOOTER as u64).ok_or(Unreadable::Damaged)?;
        let mut footer = [0; FOOTER];
        image.read_exact_at(&mut footer, end)?;
        let [l0, l1, l2, l3, v0, v1, v2, v3, magic @ ..] = footer;
        let length = match u32::from_le_bytes([v0, v1, v2, v3]) {
            _ if magic != *MAGIC => return Err(Unreadable::Damaged),
            1..=VERSION => u32::from_le_bytes([l0, l1, l2, l3]),
            other => return Err(Unreadable::Version(other)),
        };
        let start = end.checked_sub(length.into()).filter(|_| length <= MAX_CONFIG).ok_or(Unreadable::Damaged)?;
        let mut json = vec![0; length as usize];
        image.read_exact_at(&mut json, start)?;
        let mut config: Self = serde_json::from_slice(&json).map_err(|_| Unreadable::Damaged)?;
        if config.id.is_empty() {
            config.id = derived_id(end, json.trim_ascii_end());
        }
        Ok(config)
    }
}

/// For a file of version 1: FNV-1a of its settings, from four starts.
fn derived_id(length: u64, json: &[u8]) -> String {
    let hash =
        |start: u64| json.iter().fold(start, |hash, byte| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3));
    (0..4).map(|part| format!("{:016x}", hash(4 * length + part))).collect()
}
