//! Follows symbolic links in the host's tree or an image's.

use std::ffi::OsString;
use std::path::{Component, Path, PathBuf};

use crate::{Error, cannot};

/// As in Linux.
const MAX_LINKS: usize = 40;

/// The absolute path that `path` leads to, whether or not it exists. `read_link` says what is a link.
/// `on_link` gets each link on the way, with its target.
pub fn resolve(
    path: &Path,
    read_link: impl Fn(&Path) -> Option<PathBuf>,
    mut on_link: impl FnMut(&Path, &Path) -> Result<(), Error>,
) -> Result<PathBuf, Error> {
    let steps = |path: &Path| -> Vec<OsString> {
        let steps = path.components().filter(|it| matches!(it, Component::Normal(_) | Component::ParentDir));
        steps.rev().map(|it| it.as_os_str().into()).collect()
    };
    let (mut reached, mut ahead, mut links) = (PathBuf::from("/"), steps(path), 0);
    while let Some(step) = ahead.pop() {
        if step == ".." {
            reached.pop();
            continue;
        }
        reached.push(step);
        let Some(target) = read_link(&reached) else { continue };
        links += 1;
        if links > MAX_LINKS {
            return Err(cannot("follow", path)(rustix::io::Errno::LOOP));
        }
        on_link(&reached, &target)?;
        reached.pop();
        if target.is_absolute() {
            reached = "/".into();
        }
        ahead.extend(steps(&target));
    }
    Ok(reached)
}
