//! Why something can't be done with an instance. Each message is one line.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use nabla_host::text::Shown;

use crate::record::VERSION;

/// A bare `String` is the instance's name, unless its variant says otherwise.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("No such container: {}; `solo5-nabla ps -a` lists them", Shown(word))]
    NoSuchInstance { word: String },
    #[error("several instances have an id that starts with {word}; give more of it")]
    AmbiguousId { word: String },
    #[error("the name {0} is already in use; choose another, or free it with `solo5-nabla rm {0}`")]
    NameTaken(String),
    #[error("'{}' is no name; use up to 255 letters, digits and . _ -, the first a letter or digit", Shown(.0))]
    BadName(String),
    #[error("{0} is paused; `solo5-nabla unpause` lets it go on")]
    Paused(String),
    #[error("{0} is a unikernel, and has no files")]
    NoFiles(String),
    #[error("{0} is not paused")]
    NotPaused(String),
    #[error("a process of {0} doesn't stop, so it was left running; try again")]
    SlowToPause(String),
    #[error("--no-healthcheck and the --health options conflict; leave one out")]
    HealthAndNone,
    #[error("a health check is a process of the guest's, and this one can't fork; leave out the --health options")]
    HealthWithoutFork,
    #[error("the image has no health check for the --health options to change; add --health-cmd")]
    HealthWithoutCommand,
    #[error("the record of {0} can't be read: {1}; remove it with `solo5-nabla rm {0}`")]
    Damaged(String, Arc<Damage>),
    #[error("{0} is not running; `solo5-nabla start` starts it")]
    NotRunning(String),
    #[error("{0} is running; stop it first, or use `rm -f`")]
    Running(String),
    #[error("another command has started {0} meanwhile; use `solo5-nabla attach`")]
    StartedByAnother(String),
    #[error("the monitor of {0} was killed as it started; try `solo5-nabla start`")]
    MonitorKilled(String),
    #[error("the process that was stopping {0} was killed; try again")]
    TaskKilled(String),
    #[error("the working folder is gone, and a relative -v starts there; put {} back", Shown(.0))]
    FolderGone(PathBuf),
    #[error("the volumes of {0} are kept elsewhere; give the same --socket as it has, or none if it has none")]
    OtherServer(String),
    #[error("--rm and --restart conflict; leave one out")]
    RemoveAndRestart,
    #[error("{0} has no network to share; that takes a Linux guest with a network of its own")]
    NothingToShare(String),
    #[error("can't change the mode of {0}: {1}")]
    Mode(String, net_job::door::Refusal),
    #[error("{0} has no mode to change; that takes a Linux guest with a network")]
    NoMode(String),
    #[error(transparent)]
    Network(#[from] nabla_network::store::Error),
    #[error("the input device is not a TTY; leave out -t or -i")]
    InputIsNoTerminal,
    /// One of these errors, as the monitor or another process of ours has sent it over a socket.
    #[error("{message}")]
    Remote { message: String },
    #[error("can't write the output: {0}")]
    Output(io::Error),
    #[error(transparent)]
    Flags(#[from] nabla_flags::Error),
    /// As the guest has told it.
    #[error(transparent)]
    Boot(nabla_streams::exec::Error),
    #[error(transparent)]
    Runtime(#[from] nabla_runtime::Error),
    #[error(transparent)]
    Image(#[from] nabla_image::Error),
    #[error(transparent)]
    Home(#[from] nabla_home::Error),
    #[error(transparent)]
    File(#[from] nabla_home::FileError),
}

/// Why a record can't be read.
#[derive(Debug, thiserror::Error)]
pub enum Damage {
    #[error("it has format version {0}, and this solo5-nabla reads up to version {VERSION}")]
    Version(u32),
    #[error("it names no guest")]
    NoGuest,
    #[error(transparent)]
    Flags(#[from] nabla_flags::Error),
    #[error("{}", Shown(.0.to_string()))]
    Json(#[from] serde_json::Error),
    #[error(transparent)]
    Read(#[from] io::Error),
}
