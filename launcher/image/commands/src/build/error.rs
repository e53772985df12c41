//! Why an image can't be built.

use std::ffi::OsString;
use std::path::PathBuf;

use nabla_home::FileError;
use nabla_host::text::Shown;
use nabla_pack::CopyError;
use nabla_spec::UserError;
use nabla_spec::environment::{self, DEFAULT_PATH};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("name the image with -t NAME")]
    NoName,
    #[error("the image would be empty; add --program, --rootfs or --copy, or a folder with a Dockerfile")]
    Empty,
    #[error("'{}' is no option; a Dockerfile's folder stands alone, so use --rootfs for another, and put a command after --", Shown(.0))]
    Stray(OsString),
    #[error("--rootfs needs a folder, and {} is a file; unpack it first", Shown(.0))]
    RootIsFile(PathBuf),

    #[error("-e {}: expected NAME=VALUE, or NAME", Shown(.0))]
    Variable(OsString),
    #[error("{}: {cause}", Shown(path))]
    EnvironmentFile { path: PathBuf, cause: environment::FileError },
    #[error("'{}' is not UTF-8, as an image's settings are; give it to run", Shown(.0))]
    NotUtf8(OsString),
    #[error(transparent)]
    User(#[from] UserError),

    #[error("--sandbox-deny: {}", libos_launch::UnknownCall(.0))]
    UnknownCall(String),
    #[error("--sandbox-withhold {}: expected shared, environment or a file's absolute path", Shown(.0))]
    Withheld(String),
    #[error("--sandbox-children-of names {0:?}, which the image lacks")]
    NoSandboxParent(String),

    #[error("{} is damaged, or not for x86-64; name a 64-bit Linux program", Shown(.0))]
    Foreign(PathBuf),
    #[error("{} is neither a program nor a script that starts with #!; use --copy", Shown(.0))]
    NotProgram(PathBuf),
    #[error(
        "{} needs {}, which this host lacks; install it, or name its folder with -e LD_LIBRARY_PATH=DIR",
        Shown(program),
        Shown(library)
    )]
    NoLibrary { program: PathBuf, library: OsString },
    #[error("{} has CRLF line endings, which Linux can't run; save it with LF", Shown(.0))]
    Crlf(PathBuf),
    #[error("{} names no interpreter after #!", Shown(.0))]
    EmptyShebang(PathBuf),
    #[error("{} needs {}, which is not in this host's {DEFAULT_PATH}; install it", Shown(script), Shown(name))]
    NoInterpreter { script: PathBuf, name: OsString },

    #[error("{} is neither a file nor a folder, so it can't go into an image", Shown(.0))]
    Special(PathBuf),
    #[error(transparent)]
    Copy(#[from] CopyError),
    #[error(transparent)]
    File(#[from] FileError),
}
