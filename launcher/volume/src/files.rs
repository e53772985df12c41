//! The volumes that are files in the home: `volumes/NAME.ext4`.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, thread};

use blk_client::lock::{Holder, Range};
use nabla_home::{Scratch, cannot};
use nabla_spec::VolumeName;

use crate::fill::fill_if_empty;
use crate::{Error, ImageFolder, NewVolume, ext4};

const FOLDER: &str = "volumes";
const SUFFIX: &str = ".ext4";
/// The file is sparse, so it takes only what is written.
const DEFAULT_SIZE: u64 = 16 << 30;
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
    let folder = nabla_home::folder(FOLDER)?;
    let name = |entry: fs::DirEntry| entry.file_name().to_str()?.strip_suffix(SUFFIX)?.to_owned().try_into().ok();
    let mut names: Vec<_> = match fs::read_dir(&folder) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Vec::new(),
        entries => entries.map_err(cannot("read", &folder))?.flatten().filter_map(name).collect(),
    };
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
pub fn make_temporary(new: &NewVolume, purpose: &str) -> Result<File, Error> {
    let scratch = Scratch::new(FOLDER)?;
    let (path, file) = ext4::new_file(&scratch)?;
    fs::remove_file(&path).map_err(cannot("remove", &path))?;
    ext4::make(&file, new.size.unwrap_or(DEFAULT_SIZE), new, purpose, &scratch)?;
    Ok(file)
}

/// One that a guest has, or that we may not write, is left as it is.
fn fill_existing(name: &VolumeName, path: &Path, folder: ImageFolder) -> Result<(), Error> {
    let (Use::Free, Ok(file)) = (current_use(name)?, File::options().read(true).write(true).open(path)) else {
        return Ok(());
    };
    let is_ours = Range::disk(false).try_lock(&file).map_err(cannot("lock", path))?;
    if is_ours { fill_if_empty(&file, folder, name.as_str()) } else { Ok(()) }
}

pub(crate) fn make_if_new(name: &VolumeName, path: &Path, new: &NewVolume) -> Result<(), Error> {
    let mut start = [0; ext4::BLOCK];
    match File::open(path).and_then(|file| file.read_exact_at(&mut start, 0)) {
        Ok(()) if ext4::starts(&start) => {
            let contents = new.contents.filter(|_| ext4::may_be_empty(&start));
            return contents.map_or(Ok(()), |folder| fill_existing(name, path, folder));
        }
        Err(cause) if cause.kind() == ErrorKind::NotFound => {}
        Err(cause) if cause.kind() != ErrorKind::UnexpectedEof => return Err(cannot("read", path)(cause).into()),
        _ => return Err(Error::NotExt4(path.into())),
    }
    let scratch = Scratch::new(FOLDER)?;
    let (made, file) = ext4::new_file(&scratch)?;
    ext4::make(&file, new.size.unwrap_or(DEFAULT_SIZE), new, name.as_str(), &scratch)?;
    // Unlike a rename, a link can't replace the volume that another guest has made meanwhile.
    match fs::hard_link(made, path).and_then(|()| nabla_home::sync_folder_of(path)) {
        Err(cause) if cause.kind() != ErrorKind::AlreadyExists => Err(cannot("make", path)(cause).into()),
        _ => Ok(()),
    }
}
