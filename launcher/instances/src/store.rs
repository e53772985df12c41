//! The folder of instances. Each appears and disappears by one rename, so a killed command leaves none half made.

use std::cell::OnceCell;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::PathBuf;

use nabla_home::{self as home, cannot};
use nabla_image::layers;
use nabla_spec::Mount;
use nabla_spec::instance::is_name;
use nabla_volume::files::{self, Use};
use rustix::fs::{FlockOperation, flock};

use crate::instance::{Instance, LOCK};
use crate::record::Record;
use crate::state::{Phase, State};
use crate::{Error, events, image_link, names};

/// Where an instance is put together or taken apart, by whoever has the store's lock.
const WORK: &str = ".work";

pub struct Store {
    path: PathBuf,
    /// Each id with its name, in order. It is read once, however many ids a command names.
    ids: OnceCell<Vec<(String, String)>>,
}

impl Store {
    pub fn new() -> Result<Self, Error> {
        Ok(Self { path: home::folder("instances")?, ids: OnceCell::new() })
    }

    /// Clears away what an earlier holder left.
    fn lock(&self) -> io::Result<File> {
        let lock = File::open(&self.path)?;
        flock(&lock, FlockOperation::LockExclusive)?;
        match self.clear_work() {
            Err(cause) if cause.kind() != ErrorKind::NotFound => Err(cause),
            _ => Ok(lock),
        }
    }

    fn clear_work(&self) -> io::Result<()> {
        image_link::release(&self.path.join(WORK));
        fs::remove_dir_all(self.path.join(WORK))
    }

    fn open(&self, name: &str) -> Option<Instance> {
        is_name(name).then(|| Instance::open(&self.path.join(name), name).ok())?
    }

    /// Whether it has not been removed.
    pub fn has(&self, instance: &Instance) -> bool {
        let identity = |file: io::Result<fs::Metadata>| file.ok().map(|file| (file.dev(), file.ino()));
        identity(fs::metadata(self.path.join(instance.current_name()))) == identity(instance.folder.metadata())
    }

    /// None if it has gone meanwhile. That is also where `--rm` is made good for a monitor that was killed.
    fn look_at(&self, instance: Instance) -> Option<(Instance, State)> {
        let state = instance.state();
        if state.phase == Phase::Exited && instance.is_disposable() {
            _ = instance.try_lock().map(|lock| lock.map(|_held| self.remove(&instance, true)));
        }
        self.has(&instance).then_some((instance, state))
    }

    /// Each is opened only when its turn comes, since there may be more than a process can have open.
    pub fn all(&self) -> Result<impl Iterator<Item = (Instance, State)>, Error> {
        Ok(self.names()?.into_iter().filter_map(|name| self.look_at(self.open(&name)?)))
    }

    fn names(&self) -> Result<Vec<String>, Error> {
        Ok(nabla_home::names_in(&self.path)?)
    }

    fn ids(&self) -> Result<&[(String, String)], Error> {
        if let Some(ids) = self.ids.get() {
            return Ok(ids);
        }
        let all = self.names()?.into_iter().filter_map(|name| self.open(&name));
        let mut ids: Vec<_> = all.map(|instance| (instance.record.id, instance.name)).collect();
        ids.sort();
        Ok(self.ids.get_or_init(|| ids))
    }

    /// By name, or by the start of an id.
    fn try_find(&self, word: &str) -> Result<Option<Instance>, Error> {
        if let Some(instance) = self.open(word.strip_prefix('/').unwrap_or(word)) {
            return Ok(Some(instance));
        }
        let (ids, fits) = (self.ids()?, |id: &str| !word.is_empty() && id.starts_with(word));
        let listed = ids[ids.partition_point(|(id, _)| id.as_str() < word)..].iter().take_while(|(id, _)| fits(id));
        // Since then, it may have gone, and left its name to another.
        let mut matches = listed.filter_map(|(_, name)| self.open(name)).filter(|it| fits(&it.record.id));
        match (matches.next(), matches.next()) {
            (found, None) => Ok(found),
            _ => Err(Error::AmbiguousId { word: word.into() }),
        }
    }

    pub fn find(&self, word: &str) -> Result<Instance, Error> {
        self.try_find(word)?.ok_or_else(|| Error::NoSuchInstance { word: word.into() })
    }

    pub fn create(&self, name: Option<&str>, record: &Record, image: Option<&File>) -> Result<Instance, Error> {
        home::make_folder(&self.path)?;
        if let Some((other, _)) = name.and_then(|name| self.look_at(self.open(name)?)) {
            return Err(Error::NameTaken(other.name));
        }
        let _turn = self.lock().map_err(cannot("lock", &self.path))?;
        let is_free = |name: &str| self.path.join(name).symlink_metadata().is_err();
        let name = match name {
            Some(name) if !is_free(name) => return Err(Error::NameTaken(name.into())),
            Some(name) => name.to_owned(),
            None => names::invent(&record.id, is_free),
        };
        let (work, path) = (self.path.join(WORK), self.path.join(&name));
        home::make_folder(&work)?;
        let finish = || {
            image.map(|image| image_link::keep(image, &work, &record.id)).transpose()?;
            // So that `rm` needs no room for it.
            File::options().write(true).create_new(true).mode(0o600).open(work.join(LOCK))?;
            record.write(&work)?;
            fs::rename(&work, &path)?;
            Instance::open(&path, &name)
        };
        let instance = finish().inspect_err(|_| _ = self.clear_work()).map_err(cannot("make", &path))?;
        events::note(&instance, "create", &[]);
        Ok(instance)
    }

    /// It may be running, since its monitor holds the folder and not its path.
    pub fn rename(&self, instance: &Instance, name: &str) -> Result<(), Error> {
        let name = Some(name.strip_prefix('/').unwrap_or(name))
            .filter(|it| is_name(it))
            .ok_or_else(|| Error::BadName(name.into()))?;
        let _turn = self.lock().map_err(cannot("lock", &self.path))?;
        let (old, path) = (instance.current_name(), self.path.join(name));
        if !self.has(instance) {
            return Err(Error::NoSuchInstance { word: old });
        }
        if path.symlink_metadata().is_ok() {
            return Err(Error::NameTaken(name.into()));
        }
        fs::rename(self.path.join(&old), path).map_err(instance.cannot("rename"))?;
        events::note(instance, "rename", &[("oldName", &format!("/{old}"))]);
        crate::pod::rename(instance, name)
    }

    /// As in Docker, one that another instance or guest has by its name stays.
    pub(crate) fn remove_anonymous_volumes(&self, record: &Record) -> Result<(), Error> {
        let mut volumes: Vec<_> = record.mounts().iter().filter_map(Mount::anonymous_volume).collect();
        if volumes.is_empty() {
            return Ok(());
        }
        for other in self.names()?.iter().filter_map(|name| self.open(name)).filter(|it| it.record.id != record.id) {
            volumes.retain(|name| other.record.volume_files().all(|it| it != *name));
        }
        volumes.retain(|name| matches!(files::current_use(name), Ok(Use::Free | Use::SlowServer)));
        Ok(volumes.into_iter().try_for_each(files::remove).map_err(nabla_runtime::Error::from)?)
    }

    /// The caller holds the instance's lock. With `--rm`, its anonymous volumes always go too.
    pub fn remove(&self, instance: &Instance, with_volumes: bool) -> io::Result<()> {
        // They go first, so that whoever finishes for a killed command still finds them.
        if (with_volumes || instance.record.auto_remove) && self.has(instance) {
            self.remove_anonymous_volumes(&instance.record).map_err(|error| io::Error::other(error.to_string()))?;
        }
        let (turn, image) = (self.lock()?, File::open(image_link::path(&instance.path(""))));
        if self.has(instance) {
            let name = instance.current_name();
            fs::rename(self.path.join(&name), self.path.join(WORK))?;
            events::note(instance, "destroy", &[("name", &name)]);
            // Another command may be making a file in it. Failing these tries, the next holder of the lock has more.
            _ = (0..8).any(|_| self.clear_work().is_ok());
        }
        drop(turn);
        // An image without layers may have its last name among them.
        let is_nameless = |file: fs::Metadata| file.nlink() == u64::from(layers::name_of(&file).is_some());
        if image.and_then(|file| file.metadata()).is_ok_and(is_nameless) {
            self.remove_unused_layers();
        }
        Ok(())
    }

    /// Removes the layers that no image has, whether by its name or for an instance. Returns the bytes that it freed.
    pub fn remove_unused_layers(&self) -> u64 {
        let images = || {
            // No instance may appear or change its name meanwhile.
            let turn = match self.lock() {
                Err(cause) if cause.kind() == ErrorKind::NotFound => None,
                turn => Some(turn.ok()?),
            };
            Some(self.names().ok()?.into_iter().map(move |name| {
                let _held = &turn;
                image_link::path(&self.path.join(name))
            }))
        };
        layers::remove_unused(images).unwrap_or(0)
    }
}
