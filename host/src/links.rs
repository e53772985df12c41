//! Follows symbolic links in the host's tree, an image's or a container's.

use std::ffi::OsString;
use std::path::{Component, Path, PathBuf};

use rustix::io::Errno;

/// As in Linux.
const MAX_LINKS: usize = 40;

/// The absolute path that `path` leads to, whether or not it exists. `read_link` is asked about each path on the way,
/// and gives its target if it is a link.
pub fn resolve_links(path: &Path, mut read_link: impl FnMut(&Path) -> Option<PathBuf>) -> Result<PathBuf, Errno> {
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
            return Err(Errno::LOOP);
        }

        reached.pop();
        if target.is_absolute() {
            reached = "/".into();
        }
        ahead.extend(steps(&target));
    }
    Ok(reached)
}
