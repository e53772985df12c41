//! Turns the command line of `run` into a [`nabla_spec::GuestSpec`].
//!
//! [`parse`] reads the words into [`Options`], as the table [`FLAGS`] says, and reads no file. [`Options::resolve`]
//! then adds the files that they name and the image's defaults.
//!
//! It takes no argument parser, since none has a form for `--net:NAME=VALUE`, and building one would add to every
//! guest's start-up time.

mod error;
mod files;
pub mod help;
mod mounts;
mod network;
mod options;
mod pull;
mod resolve;
mod scan;
mod shell;
mod status;
mod table;
#[cfg(test)]
mod tests;
mod values;

pub use error::{Error, Problem};
pub use files::read_env_file;
pub use options::{InstanceOptions, Options};
pub use pull::Pull;
pub use scan::{Dialect, Request, parse};
pub use shell::Shell;
pub use status::{failure_status, set_up_status};
pub use table::{FLAGS, Flag, Form, Scope};
