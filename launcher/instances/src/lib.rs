//! Instances: guests that have a name and a log, and that can be stopped and started again.
//!
//! There is no daemon. An instance is a folder in the [`store`], and while it runs, a guest and its `monitor`.

pub mod attach;
pub mod detached;
mod error;
pub mod events;
pub mod exec;
pub mod files;
pub mod health;
mod image_link;
pub mod instance;
pub mod lifecycle;
pub mod log;
mod logger;
mod message;
mod migrate;
mod monitor;
pub mod names;
pub mod pause;
pub mod pod;
pub mod process;
pub mod record;
mod restart;
pub mod run;
pub mod state;
mod state_file;
pub mod store;
pub mod time;
pub mod volumes_from;

pub use error::{Damage, Error};
