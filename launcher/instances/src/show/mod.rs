//! The commands that only look.

pub mod filter;
pub mod format;
pub mod images;
pub mod inspect;
pub mod logs;
pub mod port;
pub mod ps;
pub mod stats;
mod template;
