//! What every program on the host shares. To add a helper process, start at [`helpers`].

pub mod cgroups;
pub mod channel;
pub mod cpus;
pub mod descriptors;
pub mod helpers;
pub mod links;
pub mod memory;
pub mod mounts;
pub mod privileges;
pub mod process;
pub mod progress;
pub mod signals;
pub mod text;
