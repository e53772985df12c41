//! What has happened to instances, for `events`: a line of JSON each, which any command or monitor appends.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nabla_home::cannot;
use rustix::fs::{FlockOperation, flock};
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::instance::Instance;
use crate::time::Moment;

/// The names end with the format's version.
const CURRENT: &str = "events.v1";
const EARLIER: &str = "events.old.v1";
/// Above this, the current file replaces the earlier one.
const MAX_SIZE: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
pub struct Event {
    pub time: Moment,
    pub action: String,
    pub id: String,
    /// The instance's labels, its `name` and `image`, and what the action adds.
    pub attributes: BTreeMap<String, String>,
}

/// It is lost if there is no room, since that mustn't keep an instance from stopping.
pub fn note(instance: &Instance, action: &str, details: &[(&str, &str)]) {
    let (record, name) = (&instance.record, instance.current_name());
    let mut attributes = record.labels.clone();
    let own = [("name", name.as_str()), ("image", &record.image)];
    attributes.extend(own.iter().chain(details).map(|&(key, value)| (key.into(), value.into())));
    let event = Event { time: Moment::now(), action: action.into(), id: record.id.clone(), attributes };
    _ = nabla_home::folder(CURRENT).map(|path| append(&path, &event));
}

fn append(path: &Path, event: &Event) -> io::Result<()> {
    let mut file = File::options().append(true).create(true).mode(0o600).open(path)?;
    // The first line feed ends a line that a full disk cut short.
    file.write_all(format!("\n{}\n", serde_json::to_string(event)?).as_bytes())?;
    if file.metadata()?.len() > MAX_SIZE {
        flock(&file, FlockOperation::NonBlockingLockExclusive)?;
        if is_at(&file, path) {
            fs::rename(path, path.with_file_name(EARLIER))?;
        }
    }
    Ok(())
}

fn is_at(file: &File, path: &Path) -> bool {
    file.metadata().ok().zip(path.metadata().ok()).is_some_and(|(open, named)| open.ino() == named.ino())
}

/// Reads all that are kept, and then the new ones.
pub struct Reader {
    path: PathBuf,
    file: Option<BufReader<File>>,
    line: Vec<u8>,
}

fn open(path: &Path) -> Result<Option<BufReader<File>>, Error> {
    match File::open(path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
        file => Ok(Some(BufReader::new(file.map_err(cannot("open", path))?))),
    }
}

impl Reader {
    pub fn open() -> Result<Self, Error> {
        let path = nabla_home::folder(CURRENT)?;
        Ok(Self { file: open(&path.with_file_name(EARLIER))?, path, line: Vec::new() })
    }

    /// Those that have come since the last call. A damaged line is passed over.
    pub fn take(&mut self) -> Result<Vec<Event>, Error> {
        let mut events = Vec::new();
        let is_current = self.file.as_ref().is_some_and(|file| is_at(file.get_ref(), &self.path));
        self.read_to_end(&mut events)?;
        if !is_current {
            self.file = open(&self.path)?;
            self.read_to_end(&mut events)?;
        }
        Ok(events)
    }

    fn read_to_end(&mut self, events: &mut Vec<Event>) -> Result<(), Error> {
        let Some(file) = &mut self.file else { return Ok(()) };
        while file.read_until(b'\n', &mut self.line).map_err(cannot("read", &self.path))? > 0 {
            if self.line.ends_with(b"\n") {
                events.extend(serde_json::from_slice(&self.line).ok());
                self.line.clear();
            }
        }
        Ok(())
    }
}
