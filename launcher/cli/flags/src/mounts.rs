//! Reads `-v`, `--mount` and `--tmpfs`, and puts a command line's mounts in order.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use nabla_spec::{Mount, MountFlags, MountSource, Tmpfs, size};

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

/// `INSTANCE[:ro|:rw]`.
pub fn volumes_from(text: &str) -> Option<(String, bool)> {
    let (name, mode) = text.split_once(':').unwrap_or((text, "rw"));
    (!name.is_empty() && matches!(mode, "ro" | "rw")).then(|| (name.into(), mode == "ro"))
}

/// Docker's `--mount`. Its fields are a line of CSV, so one with a comma stands in double quotes.
pub fn add_mount(options: &mut Options, given: &Given) -> Result<(), Problem> {
    let mut is_quoted = false;
    let fields = given.read("UTF-8", Some)?.split(|it| {
        is_quoted ^= it == '"';
        it == ',' && !is_quoted
    });
    let unquoted = |field: &str| match field.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        Some(inside) => inside.replace("\"\"", "\""),
        None => field.into(),
    };
    let fields: Vec<String> = fields.map(unquoted).collect();
    let (mut kind, mut source, mut path, mut others) = ("volume", "", "", Vec::new());
    for field in &fields {
        let (key, value) = field.split_once('=').map_or((field.as_str(), None), |(key, value)| (key, Some(value)));
        match (key.to_ascii_lowercase().as_str(), value) {
            ("type", Some(value)) => kind = value,
            ("source" | "src", Some(value)) => source = value,
            ("target" | "destination" | "dst", Some(value)) => path = value,
            (key, value) => others.push((field, key.to_owned(), value.unwrap_or("true"))),
        }
    }
    let path = target(Some(path).filter(|it| !it.is_empty()).ok_or(Problem::Expected("target=/PATH"))?.as_bytes())?;
    let mut mount = match (kind, source) {
        ("volume", "") => anonymous(&path),
        ("volume", name) => Mount::new(named(name.as_bytes())?, &path),
        ("bind", "") => return Err(Problem::Expected("source=PATH for type=bind")),
        ("bind", source) => Mount::new(bind(source.as_bytes(), options, given)?, &path),
        ("tmpfs", "") => in_memory(&path, Tmpfs::default()),
        _ => return Err(Problem::Expected("type=volume or type=bind, or type=tmpfs without a source")),
    };
    for (field, key, value) in others {
        set_mount_option(&mut mount, &key, value).ok_or_else(|| Problem::MountOption(field.clone()))?;
    }
    options.required_sources.extend(mount.host_path().cloned());
    options.mounts.push(mount);
    Ok(())
}

fn set_mount_option(mount: &mut Mount, key: &str, value: &str) -> Option<()> {
    let boolean = || match value {
        "1" | "true" => Some(true),
        "0" | "false" => Some(false),
        _ => None,
    };
    match (key, &mut mount.source) {
        ("readonly" | "ro", _) => mount.read_only = boolean()?,
        ("consistency", _) | ("bind-propagation", MountSource::Bind(_)) if WITHOUT_EFFECT.contains(&value) => {}
        ("volume-nocopy", MountSource::Volume { .. } | MountSource::Anonymous { .. }) => {
            mount.copies_image = !boolean()?
        }
        ("volume-driver", MountSource::Volume { .. } | MountSource::Anonymous { .. }) if value == "local" => {}
        ("volume-opt", MountSource::Volume { size, .. } | MountSource::Anonymous { size, .. }) => {
            *size = Some(size::of_volume(value.strip_prefix("size=")?)?);
        }
        ("tmpfs-size", MountSource::Tmpfs(tmpfs)) => tmpfs.size = Some(size::bytes(value)?).filter(|it| *it != 0),
        ("tmpfs-mode", MountSource::Tmpfs(tmpfs)) => {
            tmpfs.permissions = Some(u32::from_str_radix(value, 8).ok().filter(|mode| *mode <= 0o7777)?);
        }
        _ => return None,
    }
    Some(())
}

/// With Docker's flags.
fn in_memory(target: &Path, settings: Tmpfs) -> Mount {
    let flags = MountFlags { noexec: true, nosuid: true, nodev: true, ..MountFlags::default() };
    Mount { flags, ..Mount::new(MountSource::Tmpfs(settings), target) }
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

/// Gives each of an image's `VOLUME`s an anonymous volume, unless something is mounted on that very folder, or the
/// volume could hide the user's data.
pub fn add_image_volumes(mounts: &mut Vec<Mount>, folders: &[String]) -> Result<(), Error> {
    let mut taken: BTreeSet<PathBuf> = mounts.iter().map(|mount| mount.target.as_path().into()).collect();
    for folder in folders {
        let path = target(format!("/{folder}").as_bytes()).map_err(|_| Error::ImageVolume(folder.clone()))?;
        if !holds_data(mounts, &path) && taken.insert(path.clone()) {
            mounts.push(anonymous(&path));
        }
    }
    Ok(())
}

/// Whether the folder lies in a named volume, or in a host folder that has files there.
fn holds_data(mounts: &[Mount], folder: &Path) -> bool {
    let above = mounts.iter().filter_map(|mount| Some((mount, folder.strip_prefix(mount.target.as_path()).ok()?)));
    above.min_by_key(|(_, rest)| rest.components().count()).is_some_and(|(mount, rest)| match &mount.source {
        MountSource::Volume { .. } => true,
        MountSource::Bind(source) => source.absolute().join(rest).read_dir().is_ok_and(|mut it| it.next().is_some()),
        _ => false,
    })
}

/// `/PATH[:OPTION,...]`, with Docker's defaults.
pub fn tmpfs(given: &Given) -> Result<Mount, Problem> {
    let mut parts = given.value()?.as_bytes().splitn(2, |byte| *byte == b':');
    let target = target(parts.next().unwrap_or_default())?;
    let options = String::from_utf8_lossy(parts.next().unwrap_or_default());
    let options = ["noexec", "nosuid", "nodev"].into_iter().chain(options.split_terminator(','));
    Ok(Mount::tmpfs(&target, options, nabla_host::memory::total())?)
}

fn target(path: &[u8]) -> Result<PathBuf, Problem> {
    let path: PathBuf = Path::new(OsStr::from_bytes(path)).components().collect();
    let is_plain =
        path.is_absolute() && path.parent().is_some() && path.components().all(|it| it != Component::ParentDir);
    if is_plain { Ok(path) } else { Err(Problem::Expected("an absolute path below /, without ..")) }
}

/// As in Docker, those nearest the root come first, so a folder precedes those inside it. Equals keep their order,
/// since a link such as `/var/run` may put one inside the other. `/dev/shm` gets Docker's flags and the size
/// `shared_memory`, unless it is the user's.
pub fn arrange(mut mounts: Vec<Mount>, shared_memory: Option<u64>) -> Result<Vec<Mount>, Error> {
    mounts.sort_by_key(|mount| mount.target.as_path().components().count());
    let mut seen = BTreeSet::new();
    if let Some(twice) = mounts.iter().find(|mount| !seen.insert(&mount.target)) {
        return Err(Error::MountedTwice(twice.target.as_path().into()));
    }
    if !mounts.iter().any(|mount| Path::new(SHARED_MEMORY).starts_with(mount.target.as_path())) {
        let settings = Tmpfs { size: shared_memory, permissions: Some(0o1777), ..Tmpfs::default() };
        let mount = in_memory(SHARED_MEMORY.as_ref(), settings);
        if shared_memory.is_some() {
            // It would cover the mounts inside it.
            mounts.insert(0, mount);
        } else {
            mounts.push(Mount { source: MountSource::BuiltIn, ..mount });
        }
    }
    Ok(mounts)
}
