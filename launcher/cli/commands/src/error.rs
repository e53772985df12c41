//! Why a command failed. Each message is one line.

use std::ffi::OsString;
use std::io;

use nabla_host::text::Shown;
use nabla_spec::{VolumeName, VolumeNameError};

use crate::show::{template, top};
use crate::volume::VolumeUser;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("name a command; `solo5-nabla --help` lists them")]
    NoCommand,
    #[error("there is no command '{}'; `solo5-nabla --help` lists them", Shown(.0))]
    UnknownCommand(OsString),
    #[error(transparent)]
    Usage(#[from] nabla_image_cli::UsageError),
    #[error("only one instance can be attached; name one")]
    SeveralAttached,
    #[error("--format '{}': {}", Shown(format), Shown(cause.to_string()))]
    Format { format: String, cause: template::Error },
    #[error("{instance} has not published {}", Shown(port))]
    NotPublished { instance: String, port: String },

    #[error("-e: expected NAME=VALUE, or NAME")]
    Variable,
    #[error("-w: expected an absolute path")]
    RelativeFolder,
    #[error("{0} is a unikernel, which has no processes; exec is for Linux images")]
    NoProcesses(String),
    #[error("can't exec in {instance}: {cause}")]
    Exec { instance: String, cause: nabla_streams::exec::Error },
    #[error("can't list the processes of {instance}: {cause}")]
    Top { instance: String, cause: nabla_streams::exec::Error },
    #[error("'{}' is no option of ps that top knows; use -ef, aux or -o COLUMN,...", Shown(.0))]
    TopOption(String),
    #[error("-o {}: expected some of {}", Shown(.0), top::column_names())]
    TopColumn(String),

    #[error("SOLO5_BLKSERVER is set, so volumes are that server's; use `solo5-blkserver volume`, or unset it")]
    VolumesOnServer,
    #[error("--opt {}: expected size=SIZE from 16M to 8T, uid=N or gid=N", Shown(.0))]
    VolumeOption(String),
    #[error("--filter {}: expected name=PART, label=KEY or dangling=true", Shown(.0))]
    VolumeFilter(String),
    #[error("'{}': {cause}", Shown(name))]
    VolumeName { name: String, cause: VolumeNameError },
    #[error("no such volume: {0}; `solo5-nabla volume ls` lists them")]
    NoSuchVolume(VolumeName),
    #[error("the volume {name} is in use by {user}")]
    VolumeInUse { name: VolumeName, user: VolumeUser },

    #[error("--filter {}: expected name=PART, id=START, label=KEY[=VALUE] or driver=bridge", Shown(.0))]
    NetworkFilter(String),
    #[error(transparent)]
    Network(#[from] nabla_network::store::Error),

    #[error("can't write the output: {0}")]
    Output(#[from] io::Error),
    #[error(transparent)]
    Explain(#[from] crate::explain::Error),
    #[error(transparent)]
    Flags(#[from] nabla_flags::Error),
    #[error(transparent)]
    User(#[from] nabla_spec::UserError),
    #[error(transparent)]
    Instance(#[from] nabla_instances::Error),
    #[error(transparent)]
    Runtime(#[from] nabla_runtime::Error),
    #[error(transparent)]
    Image(#[from] nabla_image::Error),
    #[error(transparent)]
    Volume(#[from] nabla_volume::Error),
    #[error(transparent)]
    File(#[from] nabla_home::FileError),
}
