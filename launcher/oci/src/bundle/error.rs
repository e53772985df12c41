//! Why a bundle describes no guest.

use std::path::PathBuf;

use nabla_home::FileError;
use nabla_host::text::{Shown, Size};
use nabla_spec::TmpfsError;

use super::urunc::PREFIX;
use crate::config;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the annotation {key} is '{}'; expected {}", Shown(value), expected.join(" or "))]
    Annotation { key: &'static str, value: String, expected: Vec<&'static str> },
    #[error("a memory limit of {} leaves no room for a guest; raise it", Size(*.0))]
    TooLittleMemory(u64),

    #[error("the container has no command; give one")]
    NoCommand,
    #[error("can't execute '{}' in the container: {cause}", Shown(name))]
    Execute { name: String, cause: NotExecutable },
    #[error("the device {} is of type '{}'; expected c, b, u or p", Shown(path), Shown(kind))]
    DeviceKind { path: String, kind: String },
    #[error("the soft limit of {} is above its hard limit; lower it", Shown(.0))]
    SoftLimit(String),
    #[error("there is no limit named '{}'; leave it out", Shown(.0))]
    UnknownLimit(String),

    #[error("can't mount on {}: a guest has no '{}'; use a bind mount or a tmpfs", Shown(target), Shown(kind))]
    FileSystem { target: PathBuf, kind: String },
    #[error("can't mount on {}: {cause}", Shown(target))]
    Tmpfs { target: PathBuf, cause: TmpfsError },
    #[error("can't mount on {}: a mount's path is below /, without '..'", Shown(.0))]
    MountTarget(PathBuf),

    #[error(
        "{} is a rumprun unikernel, which solo5-nabla doesn't run; its library OS takes rumprun's place, \
         so run an image of the plain Linux program",
        Shown(.0)
    )]
    Rumprun(String),
    #[error("{} has several network devices, and a container has one; use `solo5-nabla run`", Shown(.0))]
    SeveralNetworks(String),
    #[error(
        "{} needs a disk named '{device}', and the container has no file {}; mount one there, or name one with the \
         annotation solo5-nabla.block.{device}",
        Shown(name),
        Shown(path)
    )]
    NoDisk { name: String, device: String, path: String },
    #[error("{} {cause}", Shown(name))]
    NotUnikernel { name: String, cause: solo5_image::Error },
    #[error("{PREFIX}{0} is not in base64, as {PREFIX}hypervisor is")]
    NotBase64(&'static str),
    #[error("the image is made for the hypervisor '{}'; build it for spt or hvt", Shown(.0))]
    Hypervisor(String),
    #[error("the image names no unikernel; set {PREFIX}binary")]
    NoBinary,

    #[error(transparent)]
    Json(#[from] config::Error),
    #[error(transparent)]
    File(#[from] FileError),
}

/// podman goes by these words, which are Go's, to exit with 126 or 127.
#[derive(Debug, thiserror::Error)]
pub enum NotExecutable {
    #[error("no such file or directory")]
    Missing,
    #[error("executable file not found in $PATH")]
    NotInPath,
    #[error("permission denied")]
    Denied,
}
