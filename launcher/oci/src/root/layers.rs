//! Sees through an overlay mount, so that a root is known by its image's layers without a look at their files.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use rustix::fs::{AtFlags, CWD, Statx, StatxAttributes, StatxFlags, lgetxattr, statx};

use crate::host_mounts::{HostMount, HostMounts, unescape};

#[derive(Debug, PartialEq)]
pub enum Layer {
    /// A layer of an image in an engine's store, which never changes.
    Sealed(PathBuf),
    /// The container's own, where the engine has put the same few files as in any other's.
    Own(PathBuf),
    /// Any other folder.
    Plain(PathBuf),
}

impl Layer {
    pub fn path(&self) -> &Path {
        let (Self::Sealed(path) | Self::Own(path) | Self::Plain(path)) = self;
        path
    }

    /// Since 1970. No file in it last changed before this. None on a file system that doesn't say.
    pub fn created(&self) -> Option<Duration> {
        fs::metadata(self.path()).and_then(|it| it.created()).ok()?.duration_since(UNIX_EPOCH).ok()
    }

    /// Whether a folder of the layers below has been renamed here, as an overlay with `redirect_dir` allows.
    pub fn has_moved_folders(&self) -> bool {
        let mut waiting = vec![self.path().to_owned()];
        while let Some(folder) = waiting.pop() {
            if lgetxattr(&folder, "trusted.overlay.redirect", &mut [0_u8; 0]).is_ok() {
                return true;
            }
            let entries = fs::read_dir(folder).into_iter().flatten().flatten();
            waiting.extend(entries.filter(|it| it.file_type().is_ok_and(|kind| kind.is_dir())).map(|it| it.path()));
        }
        false
    }
}

/// From the top down. None unless `root` is the whole of an overlay whose layers we can see.
pub fn of(root: &Path, mounts: &HostMounts) -> Option<Vec<Layer>> {
    let (status, mount) = (statx(CWD, root, AtFlags::empty(), StatxFlags::CTIME).ok()?, mounts.of(root)?);
    match mount.kind {
        _ if mount.root != "/" || !status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT) => None,
        "overlay" => in_options(&mount, &status).or_else(|| in_podmans_list(&mount)),
        "fuse.fuse-overlayfs" => in_podmans_list(&mount),
        _ => None,
    }
}

/// The options don't name the layers under fuse-overlayfs, or where podman has mapped their owners.
fn in_podmans_list(mount: &HostMount) -> Option<Vec<Layer>> {
    let merged = unescape(mount.point);
    let container = merged.parent().filter(|_| merged.ends_with("merged"))?;
    let lower = |text| fs::canonicalize(container.parent()?.join(text)).ok().map(classify);
    let list = fs::read_to_string(container.join("lower")).ok()?;
    [Some(Layer::Own(container.join("diff")))].into_iter().chain(list.split(':').map(lower)).collect()
}

fn in_options(mount: &HostMount, status: &Statx) -> Option<Vec<Layer>> {
    let values = |name| mount.options.split(',').filter_map(move |option| option.strip_prefix(name));
    let upper = fs::canonicalize(unescape(values("upperdir=").next()?)).ok()?;
    // The paths are as the mounter saw them. An overlay's top has the times of its upper folder.
    let top = fs::metadata(&upper).ok()?;
    if (top.ctime(), top.ctime_nsec()) != (status.stx_ctime.tv_sec, status.stx_ctime.tv_nsec.into()) {
        return None;
    }
    let lower = |text| {
        // With many layers, an engine names them from its store, two levels above the upper folder.
        fs::canonicalize(upper.parent()?.parent()?.join(unescape(text))).ok().map(classify)
    };
    let lowers = values("lowerdir=").flat_map(|list| list.split(':')).chain(values("lowerdir+="));
    let lowers: Vec<_> = lowers.filter(|text| !text.is_empty()).map(lower).collect::<Option<_>>()?;
    Some([Layer::Own(upper)].into_iter().chain(lowers).collect())
}

/// The folder that an engine removes along with the image of `layers`, or with the container if the first is its own.
/// None for a root that lies in no engine's store.
pub fn owner(root: &Path, bundle: &Path, layers: &[Layer]) -> Option<PathBuf> {
    let is_stored = layers.iter().any(|layer| matches!(layer, Layer::Sealed(_)));
    let first = layers.iter().find(|layer| is_stored && !matches!(layer, Layer::Plain(_)));
    // With the driver vfs, each container has a copy of its image, and a folder that goes with that.
    let copied = || {
        let store = root.parent().filter(|it| it.ends_with("vfs/dir"))?.parent()?.parent()?;
        bundle.starts_with(store.join("vfs-containers")).then(|| bundle.into())
    };
    first.and_then(|layer| layer.path().parent().map(Into::into)).or_else(copied)
}

/// Anyone may overlay a folder that goes on changing, as `podman run --rootfs DIR:O` does.
fn classify(path: PathBuf) -> Layer {
    let names: Vec<_> = path.iter().rev().take(3).map(|name| name.to_str().unwrap_or_default()).collect();
    match names[..] {
        ["diff", id, "overlay2"] if id.ends_with("-init") => Layer::Own(path),
        ["diff", id, "overlay" | "overlay2"] if id.len() == 64 => Layer::Sealed(path),
        ["fs", number, "snapshots"] if number.parse::<u64>().is_ok() => Layer::Sealed(path),
        _ => Layer::Plain(path),
    }
}
