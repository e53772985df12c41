//! The commands that only look.

pub mod events;
pub mod filter;
pub mod format;
pub mod image_filter;
pub mod images;
pub mod inspect;
pub mod logs;
mod mounts;
pub mod port;
pub mod ps;
pub mod stats;
pub mod template;
pub mod top;
