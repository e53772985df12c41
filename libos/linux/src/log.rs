//! The library OS's own messages, on the host's stderr.

use alloc::format;
use core::fmt;

use crate::kernel;

/// Prints one line, after `solo5-nabla: `.
#[macro_export]
macro_rules! log {
    ($($text:tt)*) => { $crate::log::line(format_args!("solo5-nabla: {}", format_args!($($text)*))) };
}

pub fn line(text: fmt::Arguments) {
    kernel().fs.outputs.errors.insist(format!("{text}\n").as_bytes());
}
