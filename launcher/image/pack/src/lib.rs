//! Writes a guest's root as EROFS, with each file's data in whole pages so that the guest can map it.
//!
//! Files' data goes straight into the image, and the rest is kept in a [`Tree`] until the end. So nothing is unpacked
//! on the host, and owners, devices and attributes need no privileges. [`Copier`] fills both from a folder of the host.

#![forbid(unsafe_code)]

mod error;
mod folder;
mod metadata;
mod tree;
mod writer;

pub use error::CopyError;
pub use folder::{Copier, Rules, Treatment};
pub use tree::{Attributes, Content, Extent, Id, LONGEST_NAME, Node, Tree};
pub use writer::{Device, Writer};

pub const BLOCK: usize = 4096;
