//! The volumes that are files in the home: `volumes/NAME.ext4`.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, thread};

use blk_client::lock::{Holder, Range};
use blk_client::{SparseFile, board};
use nabla_home::{Scratch, cannot};
use nabla_spec::VolumeName;
use nabla_spec::size::MIN_VOLUME;

use crate::fill::fill_if_empty;
use crate::space::{Space, default_size};
use crate::{Error, ImageFolder, NewVolume, ext4};

const FOLDER: &str = "volumes";
const SUFFIX: &str = ".ext4";
/// How long a volume's helpers get to finish with it after their guest has ended.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// Who has a volume's file attached.
pub enum Use {
    Free,
    Guest(Holder),
    /// The storage server of a guest that has ended.
    SlowServer,
}

pub fn path(name: &VolumeName) -> Result<PathBuf, Error> {
    Ok(nabla_home::folder(FOLDER)?.join(format!("{name}{SUFFIX}")))
}

/// In order.
pub fn names() -> Result<Vec<VolumeName>, Error> {
    let files = nabla_home::names_in(&nabla_home::folder(FOLDER)?)?;
    let mut names: Vec<_> =
        files.iter().filter_map(|file| file.strip_suffix(SUFFIX)?.to_owned().try_into().ok()).collect();
    names.sort();
    Ok(names)
}

/// If its guest has ended, this waits until the file holds all that the guest wrote.
pub fn current_use(name: &VolumeName) -> Result<Use, Error> {
    let path = path(name)?;
    let file = File::open(&path).map_err(cannot("open", &path))?;
    let began = Instant::now();
    while began.elapsed() < RELEASE_TIMEOUT {
        match Range::disk(false).holder(&file).map_err(cannot("lock", &path))? {
            Some(holder) if holder.has_ended() => thread::sleep(POLL_INTERVAL),
            holder => return Ok(holder.map_or(Use::Free, Use::Guest)),
        }
    }
    Ok(Use::SlowServer)
}

pub fn remove(name: &VolumeName) -> Result<(), Error> {
    let path = path(name)?;
    board::remove(&path);
    Ok(fs::remove_file(&path).map_err(cannot("remove", &path))?)
}

/// A file that lasts only while it is open. It lies beside the volumes or else in the home, unless neither can be
/// written. `/tmp` is no such place, as it is often in memory.
pub(crate) fn unnamed() -> Result<File, Error> {
    let in_home = [FOLDER, ""].into_iter().find_map(|name| tempfile::tempfile_in(nabla_home::folder(name).ok()?).ok());
    in_home.map_or_else(
        || {
            let folder: PathBuf = env::var_os("TMPDIR").filter(|it| !it.is_empty()).unwrap_or("/var/tmp".into()).into();
            tempfile::tempfile_in(&folder).map_err(|cause| Error::NoUnnamedFile { folder, cause })
        },
        Ok,
    )
}

/// A volume without a name, which lasts only while it is open. `purpose` is for messages.
pub fn make_temporary(new: &NewVolume, purpose: &str) -> Result<SparseFile, Error> {
    let (file, label) = (unnamed()?, format!("the volume '{purpose}'"));
    let capacity = size_for(&file, new);
    ext4::make(&file, capacity, new, purpose, false)?;
    Ok(SparseFile { file, label, capacity, is_blank: false, is_temporary: true })
}

fn size_for(file: &File, new: &NewVolume) -> u64 {
    new.size.unwrap_or_else(|| default_size(Space::around(file).ok().flatten().as_ref()))
}

pub(crate) fn make_if_new(name: &VolumeName, path: &Path, new: &NewVolume) -> Result<(), Error> {
    match File::open(path).and_then(|file| ext4::first_block(&file)) {
        Ok(start) if ext4::starts(&start) => {
            let contents = new.contents.filter(|_| !new.stays_empty && ext4::may_be_empty(&start));
            contents.map_or(Ok(()), |folder| fill_existing(name, path, folder))
        }
        Ok(start) if start == ext4::unfinished() => make_again(name, path, new),
        Err(cause) if cause.kind() == ErrorKind::NotFound => make(name, path, new),
        Err(cause) if cause.kind() != ErrorKind::UnexpectedEof => Err(cannot("read", path)(cause).into()),
        _ => Err(Error::NotExt4(path.into())),
    }
}

fn make(name: &VolumeName, path: &Path, new: &NewVolume) -> Result<(), Error> {
    let scratch = Scratch::new(FOLDER)?;
    let made = scratch.path.join("volume");
    let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(&made);
    let file = file.map_err(cannot("make", path))?;
    ext4::make(&file, size_for(&file, new), new, name.as_str(), false)?;
    // Unlike a rename, a link can't replace the volume that another guest has made meanwhile.
    match file.sync_all().and_then(|()| fs::hard_link(made, path)).and_then(|()| nabla_home::sync_folder_of(path)) {
        Err(cause) if cause.kind() != ErrorKind::AlreadyExists => Err(cannot("make", path)(cause).into()),
        _ => Ok(()),
    }
}

/// One that a guest has, or that we may not write, is left as it is.
fn fill_existing(name: &VolumeName, path: &Path, folder: ImageFolder) -> Result<(), Error> {
    let (Use::Free, Ok(file)) = (current_use(name)?, File::options().read(true).write(true).open(path)) else {
        return Ok(());
    };
    let is_ours = Range::disk(false).try_lock(&file).map_err(cannot("lock", path))?;
    if is_ours { fill_if_empty(&file, folder, name.as_str(), true) } else { Ok(()) }
}

/// Waits for whoever is filling the volume, and starts anew if that was cut short.
fn make_again(name: &VolumeName, path: &Path, new: &NewVolume) -> Result<(), Error> {
    let file = File::options().read(true).write(true).open(path).map_err(cannot("open", path))?;
    let clear = || -> io::Result<Option<u64>> {
        loop {
            let is_ours = Range::disk(false).try_lock(&file)?;
            if ext4::first_block(&file)? != ext4::unfinished() {
                return Ok(None);
            } else if is_ours {
                let size = Some(file.metadata()?.len()).filter(|size| *size >= MIN_VOLUME);
                // The old journal must go, or its transactions could pass for the new one's.
                file.set_len(ext4::BLOCK as u64)?;
                return Ok(Some(size.unwrap_or_else(|| size_for(&file, new))));
            }
            thread::sleep(POLL_INTERVAL);
        }
    };
    clear().map_err(cannot("clear", path))?.map_or(Ok(()), |size| ext4::make(&file, size, new, name.as_str(), true))
}
