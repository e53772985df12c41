//! What is remembered of a container between commands: a folder with its record and its sockets.

use std::fs::{self, DirBuilder, File};
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use nabla_host::descriptors;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::cgroup::Cgroup;
use crate::command_line::Globals;
use crate::config::{self, Annotations, Hooks, Process};
use crate::namespaces::JoinedNetwork;
use crate::processes::Identity;
use crate::{Error, Result, SPECIFICATION, cannot};

const VERSION: u32 = 1;
const RECORD: &str = "state.json";
/// The container's process waits on this socket, which is there until it is started.
pub const START_SOCKET: &str = "start";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Creating,
    Created,
    Running,
    Paused,
    Stopped,
}

impl Status {
    pub fn name(self) -> &'static str {
        ["creating", "created", "running", "paused", "stopped"][self as usize]
    }
}

#[derive(Default, Deserialize, Serialize)]
pub struct Record {
    pub version: u32,
    pub bundle: PathBuf,
    pub rootfs: PathBuf,
    pub created: String,
    pub annotations: Annotations,
    pub hooks: Hooks,
    /// What `exec` starts from.
    pub process: Process,
    pub cgroup: Cgroup,
    /// The limits on memory and on processes that the guest holds itself, and that `update` can't raise. 0 is none.
    #[serde(default)]
    pub own_limits: [i64; 2],
    /// The CPUs that its first quota gave the guest, if it had one. `update` can't raise them either.
    pub own_cpus: Option<u32>,
    /// The quota and its period as they were last set, since `update` may give only one. 0 is unset.
    #[serde(default)]
    pub cpu_time: (i64, u64),
    pub network: Option<JoinedNetwork>,
    /// The command `create`, until it has succeeded.
    pub creator: Option<Identity>,
    /// The process that is, or will become, the guest.
    pub guest: Option<Identity>,
    pub paused: bool,
}

pub struct Container {
    pub id: String,
    pub record: Record,
    path: PathBuf,
    folder: File,
}

impl Container {
    /// Claims the ID.
    pub fn make(globals: &Globals, id: &str, record: Record) -> Result<Self> {
        let root = globals.root();
        let path = root.join(id);
        nabla_home::make_folder(&root)?;
        DirBuilder::new().mode(0o700).create(&path).map_err(|cause| match cause.kind() {
            ErrorKind::AlreadyExists => Error::Exists(id.into()),
            _ => cannot("make", &path)(cause).into(),
        })?;
        let folder = File::open(&path).map_err(cannot("open", &path))?;
        Ok(Self { id: id.into(), record: Record { version: VERSION, ..record }, path, folder })
    }

    pub fn open(globals: &Globals, id: &str) -> Result<Self> {
        Self::find(globals, id)?.ok_or_else(|| Error::NoContainer(id.into()))
    }

    pub fn find(globals: &Globals, id: &str) -> Result<Option<Self>> {
        let path = globals.root().join(id);
        let folder = match File::open(&path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(None),
            folder => folder.map_err(cannot("open", &path))?,
        };
        let name = path.join(RECORD);
        let record = match File::open(&name) {
            // `create` was killed before it had made anything else.
            Err(cause) if cause.kind() == ErrorKind::NotFound => Record { version: VERSION, ..Record::default() },
            file => config::parse_json(file.map_err(cannot("open", &name))?, &name)?,
        };
        if record.version != VERSION {
            return Err(Error::StateVersion(name));
        }
        Ok(Some(Self { id: id.into(), record, path, folder }))
    }

    pub fn save(&self) -> Result<()> {
        let path = self.path.join(RECORD);
        replace_file(&path, &serde_json::to_vec(&self.record).map_err(cannot("write", &path))?)
    }

    pub fn remove(&self) -> Result<()> {
        match fs::remove_dir_all(&self.path) {
            Err(cause) if cause.kind() != ErrorKind::NotFound => Err(cannot("remove", &self.path)(cause).into()),
            _ => Ok(()),
        }
    }

    /// The folder, by a path that is short enough for a socket.
    pub fn folder(&self) -> PathBuf {
        descriptors::path(&self.folder)
    }

    pub fn status(&self) -> Status {
        let Record { creator, guest, paused, .. } = &self.record;
        match (creator, guest) {
            (Some(creator), _) if creator.is_alive() => Status::Creating,
            (None, Some(guest)) if guest.is_alive() => match self.path.join(START_SOCKET).exists() {
                true => Status::Created,
                false if *paused => Status::Paused,
                false => Status::Running,
            },
            _ => Status::Stopped,
        }
    }

    /// Fails unless the status is one of these.
    pub fn guest_if(&self, allowed: &[Status], action: &'static str) -> Result<Identity> {
        let status = self.status();
        self.record.guest.filter(|_| allowed.contains(&status)).ok_or_else(|| match (status, self.id.clone()) {
            (Status::Stopped, id) => Error::NotRunning { action, id },
            (_, id) => Error::WrongStatus { action, id, status },
        })
    }

    pub fn state(&self) -> Value {
        self.state_as(self.status())
    }

    /// The specification's state, with runc's `rootfs` and `created`.
    pub fn state_as(&self, status: Status) -> Value {
        let Record { bundle, rootfs, created, annotations, guest, .. } = &self.record;
        json!({
            "ociVersion": SPECIFICATION, "id": self.id, "status": status.name(),
            "pid": guest.filter(|_| status != Status::Stopped).map_or(0, |guest| guest.pid),
            "bundle": bundle.to_string_lossy(), "rootfs": rootfs.to_string_lossy(),
            "created": created, "annotations": annotations,
        })
    }
}

/// A reader sees all of the new contents or none.
pub fn replace_file(path: &Path, contents: &[u8]) -> Result<()> {
    let draft = path.with_added_extension("new");
    Ok(fs::write(&draft, contents).and_then(|()| fs::rename(&draft, path)).map_err(cannot("write", path))?)
}
