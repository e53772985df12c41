//! Follows symbolic links as if a folder were the root.

use std::ffi::OsString;
use std::fs;
use std::path::{Component, Path, PathBuf};

use crate::{Error, cannot};

/// As in Linux.
const MAX_LINKS: usize = 40;

/// The path below `root` that `path` leads to, whether or not it exists. No link and no `..` leads out of `root`.
/// `on_link` gets each link on the way, with its target.
pub fn resolve(
    root: &Path,
    path: &Path,
    mut on_link: impl FnMut(&Path, &Path) -> Result<(), Error>,
) -> Result<PathBuf, Error> {
    let steps = |path: &Path| -> Vec<OsString> {
        let steps = path.components().filter(|it| matches!(it, Component::Normal(_) | Component::ParentDir));
        steps.rev().map(|it| it.as_os_str().into()).collect()
    };
    let (mut reached, mut ahead, mut links) = (PathBuf::new(), steps(path), 0);
    while let Some(step) = ahead.pop() {
        if step == ".." {
            reached.pop();
            continue;
        }
        reached.push(step);
        let Ok(target) = fs::read_link(root.join(&reached)) else { continue };
        links += 1;
        if links > MAX_LINKS {
            return Err(cannot("follow", path)(rustix::io::Errno::LOOP));
        }
        on_link(&Path::new("/").join(&reached), &target)?;
        reached.pop();
        if target.is_absolute() {
            reached.clear();
        }
        ahead.extend(steps(&target));
    }
    Ok(root.join(reached))
}
