//! What an instance is, which never changes: its `record.json`.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nabla_image::HealthCheck;
use nabla_spec::instance::log::Bounds;
use nabla_spec::instance::restart::Policy;
use nabla_spec::{GuestSpec, HostPath, Mount, Source, VolumeName};
use serde::{Deserialize, Serialize};

use crate::time::Moment;
use crate::{Damage, migrate};

/// Version 1 kept the command line, and `migrate` reads it.
pub const VERSION: u32 = 2;
const FILE: &str = "record.json";

/// Fields that a later version adds have defaults.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    pub id: String,
    pub created: Moment,
    /// None only if the record is damaged.
    pub guest: Option<GuestSpec>,
    /// The image or file, and the user, as they were typed. They are for listings.
    pub image: String,
    pub user: String,
    /// What `--entrypoint` and `--expose` said, for `commit`.
    pub entrypoint: Option<String>,
    pub exposed_ports: Vec<String>,
    /// The folder in which a relative `-v` was given. Once that is gone, no empty folder is made in place of the
    /// user's.
    pub bind_folder: Option<HostPath>,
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
    pub health_check: Option<HealthCheck>,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    contents: T,
}

impl Record {
    /// `folder` is the instance's.
    pub(crate) fn read(folder: &Path) -> Result<Self, Damage> {
        let bytes = fs::read(folder.join(FILE))?;
        let record: Self = match serde_json::from_slice::<Versioned<()>>(&bytes)?.version {
            1 => migrate::from_version_1(&bytes, folder)?,
            VERSION => serde_json::from_slice(&bytes)?,
            other => return Err(Damage::Version(other)),
        };
        if record.guest.is_some() { Ok(record) } else { Err(Damage::NoGuest) }
    }

    pub(crate) fn write(&self, folder: &Path) -> io::Result<()> {
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(folder.join(FILE))?;
        file.write_all(&serde_json::to_vec_pretty(&Versioned { version: VERSION, contents: self })?)?;
        file.sync_all()
    }

    /// The image's whole name. None for a unikernel's file.
    pub fn image_name(&self) -> Option<&str> {
        if let Source::Image(name) = self.guest.as_ref()?.source() { Some(name) } else { None }
    }

    /// A Linux guest's whole command, or a unikernel's arguments, for listings.
    pub fn command(&self) -> Vec<String> {
        self.guest.iter().flat_map(GuestSpec::arguments).map(|word| word.to_string_lossy().into()).collect()
    }

    pub fn mounts(&self) -> &[Mount] {
        self.guest.as_ref().map_or(&[], GuestSpec::mounts)
    }

    /// Those of its volumes that are files in the home.
    pub fn volume_files(&self) -> impl Iterator<Item = &VolumeName> {
        let has_server = self.guest.as_ref().is_some_and(|guest| guest.storage_server.is_some());
        self.mounts().iter().filter_map(if has_server { Mount::anonymous_volume } else { Mount::volume })
    }
}
