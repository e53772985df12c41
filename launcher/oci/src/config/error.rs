//! Why a configuration is refused.

use std::path::PathBuf;

use nabla_home::FileError;
use nabla_host::text::Shown;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    File(#[from] FileError),
    #[error("{} is larger than the limit of 16 MiB", Shown(.0))]
    TooLarge(PathBuf),
    #[error("{} is malformed: {}", Shown(path), Shown(cause.to_string()))]
    Malformed { path: PathBuf, cause: serde_json::Error },
    #[error("{}: {cause}", Shown(path))]
    InFile { path: PathBuf, cause: Box<Error> },

    #[error("ociVersion is '{}', and only version 1 is known", Shown(.0))]
    Version(String),
    #[error("root.path is missing")]
    NoRoot,
    #[error("{0} is longer than the 64 bytes that Linux allows")]
    LongName(&'static str),
    #[error("a guest has nothing like {0}; leave it out")]
    Unsupported(&'static str),
    #[error(
        "a startContainer hook would have to run in a guest that hasn't started; use a createContainer hook, or the \
         entry point"
    )]
    StartHook,
    #[error("the working folder '{}' is not an absolute path", Shown(.0))]
    RelativeFolder(String),
    #[error("'{}' holds a zero byte, which no argument or variable can", Shown(.0))]
    Nul(String),
    #[error("the variable '{}' is not NAME=VALUE", Shown(.0))]
    Variable(String),
    #[error("a guest has no AppArmor to enforce the profile '{}'; leave it out", Shown(.0))]
    AppArmor(String),
    #[error("a guest has no SELinux to enforce the label '{}'; leave it out", Shown(.0))]
    SeLinux(String),
}
