//! Reads `-v` and `--tmpfs`, and puts a command line's mounts in order.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use nabla_spec::{Mount, MountFlags, MountSource, size};

use crate::scan::Given;
use crate::{Error, Options, Problem};

/// Docker takes these for a host's folder. They say what holds anyway, or set labels that no guest is checked against.
const WITHOUT_EFFECT: [&str; 7] = ["z", "Z", "cached", "delegated", "consistent", "private", "rprivate"];
const SHARED_MEMORY: &str = "/dev/shm";
const VOLUME_SIZE: Problem = Problem::Expected("a size from 16M to 8T");

/// `/PATH`, `VOL:/PATH[:OPTION,...]` or `/HOST:/PATH[:OPTION,...]`.
pub fn add_volume(options: &mut Options, given: &Given) -> Result<(), Problem> {
    let mut parts = given.value()?.as_bytes().splitn(3, |byte| *byte == b':');
    let mut mount = match (parts.next().unwrap_or_default(), parts.next()) {
        (path @ [b'/', ..], None) => anonymous(&target(path)?),
        (_, None) => return Err(Problem::Expected("/PATH, VOL:/PATH or /HOST:/PATH")),
        (source @ [b'/' | b'.', ..], Some(path)) => Mount::new(bind(source, options, given)?, &target(path)?),
        (name, Some(path)) => Mount::new(named(name)?, &target(path)?),
    };
    for option in parts.next().map(String::from_utf8_lossy).iter().flat_map(|options| options.split(',')) {
        match (&mut mount.source, option.strip_prefix("size=")) {
            _ if option == "ro" || option == "rw" => mount.read_only = option == "ro",
            _ if mount.flags.apply(option) => {}
            (MountSource::Volume { size, .. }, Some(text)) => *size = Some(size::of_volume(text).ok_or(VOLUME_SIZE)?),
            (MountSource::Volume { .. }, None) if option == "nocopy" => mount.copies_image = false,
            (MountSource::Volume { .. }, None) => return Err(Problem::VolumeOption),
            _ if WITHOUT_EFFECT.contains(&option) => {}
            _ => return Err(Problem::BindOption),
        }
    }
    options.mounts.push(mount);
    Ok(())
}

fn anonymous(target: &Path) -> Mount {
    Mount::new(MountSource::Anonymous { name: None, size: None }, target)
}

fn named(name: &[u8]) -> Result<MountSource, Problem> {
    Ok(MountSource::Volume { name: String::from_utf8_lossy(name).into_owned().try_into()?, size: None })
}

fn bind(path: &[u8], options: &mut Options, given: &Given) -> Result<MountSource, Problem> {
    if !path.starts_with(b"/") {
        options.bind_folder = Some(given.shell.path(".".as_ref())?);
    }
    Ok(MountSource::Bind(given.shell.path(OsStr::from_bytes(path).as_ref())?))
}

/// Gives each of an image's `VOLUME`s an anonymous volume, unless something is mounted on that very folder.
pub fn add_image_volumes(mounts: &mut Vec<Mount>, folders: &[String]) -> Result<(), Error> {
    let mut taken: BTreeSet<PathBuf> = mounts.iter().map(|mount| mount.target.as_path().into()).collect();
    for folder in folders {
        let path = target(format!("/{folder}").as_bytes()).map_err(|_| Error::ImageVolume(folder.clone()))?;
        mounts.extend(taken.insert(path.clone()).then(|| anonymous(&path)));
    }
    Ok(())
}

/// `/PATH[:OPTION,...]`, with Docker's defaults.
pub fn tmpfs(given: &Given) -> Result<Mount, Problem> {
    let mut parts = given.value()?.as_bytes().splitn(2, |byte| *byte == b':');
    let target = target(parts.next().unwrap_or_default())?;
    let options = String::from_utf8_lossy(parts.next().unwrap_or_default());
    let options = ["noexec", "nosuid", "nodev"].into_iter().chain(options.split_terminator(','));
    let host = rustix::system::sysinfo();
    Ok(Mount::tmpfs(&target, options, host.totalram * u64::from(host.mem_unit))?)
}

fn target(path: &[u8]) -> Result<PathBuf, Problem> {
    let path: PathBuf = Path::new(OsStr::from_bytes(path)).components().collect();
    let is_plain =
        path.is_absolute() && path.parent().is_some() && path.components().all(|it| it != Component::ParentDir);
    if is_plain { Ok(path) } else { Err(Problem::Expected("an absolute path below /, without ..")) }
}

/// As in Docker, those nearest the root come first, so a folder precedes those inside it. Equals keep their order,
/// since a link such as `/var/run` may put one inside the other. `/dev/shm` gets Docker's flags, unless it is the
/// user's.
pub fn arrange(mut mounts: Vec<Mount>) -> Result<Vec<Mount>, Error> {
    mounts.sort_by_key(|mount| mount.target.as_path().components().count());
    let mut seen = BTreeSet::new();
    if let Some(twice) = mounts.iter().find(|mount| !seen.insert(&mount.target)) {
        return Err(Error::MountedTwice(twice.target.as_path().into()));
    }
    if !mounts.iter().any(|mount| Path::new(SHARED_MEMORY).starts_with(mount.target.as_path())) {
        let flags = MountFlags { noexec: true, nosuid: true, nodev: true, ..MountFlags::default() };
        mounts.push(Mount { flags, ..Mount::new(MountSource::BuiltIn, SHARED_MEMORY.as_ref()) });
    }
    Ok(mounts)
}
