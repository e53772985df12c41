//! Why a command fails. Each message is one line.

use std::io;
use std::path::PathBuf;

use nabla_home::FileError;
use nabla_host::text::{Shown, Size};

use crate::container::Status;
use crate::lifecycle::KILL_TIMEOUT;
use crate::{bundle, cgroup, command_line, config, hooks};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Usage(#[from] command_line::Error),
    #[error(transparent)]
    Config(#[from] config::Error),
    #[error(transparent)]
    Bundle(#[from] bundle::Error),
    #[error(transparent)]
    Cgroup(#[from] cgroup::Error),
    #[error(transparent)]
    Hook(#[from] hooks::Error),
    #[error(transparent)]
    Network(#[from] nabla_network::Error),
    #[error(transparent)]
    Exec(#[from] nabla_streams::exec::Error),
    #[error(transparent)]
    Relay(#[from] nabla_streams::relay::Error),
    #[error("{}", for_an_engine(.0))]
    Guest(#[from] nabla_runtime::Error),
    #[error(transparent)]
    File(#[from] FileError),
    #[error("can't {action}: {cause}")]
    System { action: &'static str, cause: io::Error },

    // containerd and podman look for "does not exist" and "container not running".
    #[error("container {0} does not exist")]
    NoContainer(String),
    #[error("container not running: can't {action} {id}, which is stopped")]
    NotRunning { action: &'static str, id: String },
    #[error("wrong state: can't {action} {id}, which is {}", status.name())]
    WrongStatus { action: &'static str, id: String, status: Status },
    #[error("container {0} already exists; delete it, or choose another ID")]
    Exists(String),
    #[error("container {id} is {}; kill it first, or add --force", status.name())]
    NotStopped { id: String, status: Status },
    #[error("{} is of another release; use the runtime that made it", Shown(.0))]
    StateVersion(PathBuf),
    #[error("process {0} is still there {KILL_TIMEOUT} s after SIGKILL; try again")]
    Unkillable(i32),
    #[error("can't signal process {pid}: {cause}")]
    Signal { pid: i32, cause: io::Error },

    /// The container's process has only its channel to the command, so its own `Error` arrives as text.
    #[error("{0}")]
    FromInit(String),
    #[error("the container's process ended before it was ready; is its memory limit too low?")]
    InitEnded,

    #[error("a guest can't have a namespace of type '{}'; leave it out", Shown(.0))]
    UnknownNamespace(String),
    #[error("the {0} namespace is given twice; leave one out")]
    NamespaceTwice(&'static str),
    #[error("can't join the {name} namespace: {cause}")]
    JoinNamespace { name: &'static str, cause: io::Error },
    #[error("a guest can't run under '{}'; use SCHED_OTHER, SCHED_BATCH or SCHED_IDLE", Shown(.0))]
    Scheduler(String),
    #[error("ioPriority needs a priority from 0 to 7, and the class IOPRIO_CLASS_RT, _BE or _IDLE")]
    IoPriority,
    #[error("a guest has no sysctl '{}'; leave it out", Shown(.0))]
    UnknownSysctl(String),
    #[error("{name} is '{}'; give {} up to {most}", Shown(value), if *count == 1 { "a number" } else { "two numbers" })]
    SysctlValue { name: &'static str, value: String, count: usize, most: u32 },

    #[error("--console-socket is given, and process.terminal is false; change either")]
    NoTerminal,
    #[error("process.terminal is true; give --console-socket")]
    NoConsoleSocket,
    #[error("there is no command; give one")]
    NoCommand,
    #[error("a guest's processes share one scheduler, ioPriority and CPU affinity; leave them out")]
    ExecScheduling,
    #[error("a guest's limit on {what} can't be raised above the {first} that it started with; create it anew")]
    RaisedLimit { what: &'static str, first: i64 },
    #[error("container {id} has no cgroup for {}", Shown(controllers.join(" or ")))]
    NoCgroup { id: String, controllers: Vec<String> },

    #[error("there is no folder for packed roots; give --cache, or set HOME")]
    NoCache,
    #[error("SOLO5_NABLA_CACHE_SIZE is '{}'; give a size such as 20G", Shown(.0))]
    CacheSize(PathBuf),
    #[error("the root {} is larger than the cache's {}; raise --cache-size", Shown(root), Size(*limit))]
    LargeRoot { root: PathBuf, limit: u64 },
    #[error(transparent)]
    Pack(#[from] nabla_pack::CopyError),
}

/// For `map_err`: "can't ACTION: cause".
pub fn failed_to<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Error {
    move |cause| Error::System { action, cause: cause.into() }
}

/// The loader's advice names options of `solo5-nabla run`. Here is what the user of an engine can do instead.
fn for_an_engine(error: &nabla_runtime::Error) -> String {
    use tender_loader::Error::{Block, HvtMemory, KeyInstruction, NoKeys, TooLittleMemory};
    let nabla_runtime::Error::Loader(loader) = error else { return error.to_string() };
    loader.with_names(match &*loader.cause {
        Block(blk_client::Error::InUseByGuest { path, holder, .. }) => {
            format!("{} is in use by {holder}; stop that, or mount it read-only in both", Shown(path))
        }
        TooLittleMemory { path, needed } => {
            format!("{} needs more memory; give the container {needed} MiB or more", Shown(path))
        }
        HvtMemory(path) => format!("{} is an hvt image; give the container 4 GiB of memory or less", Shown(path)),
        cause @ (NoKeys | KeyInstruction { .. }) => {
            cause.to_string().replace("--mpk=", "the annotation solo5-nabla.mpk=")
        }
        cause => cause.to_string(),
    })
}
