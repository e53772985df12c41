//! The library OS's own messages, on the host's stderr.

use alloc::format;
use core::fmt;

use super::Context;

/// Prints one line, after `solo5-nabla: `. The context comes first.
macro_rules! log {
    ($cx:expr, $($text:tt)*) => {
        $crate::fs::log::line(format_args!("solo5-nabla: {}", format_args!($($text)*)), $cx)
    };
}
pub(crate) use log;

pub fn line(text: fmt::Arguments, cx: &Context) {
    cx.fs().outputs.errors.write_or_keep(format!("{text}\n").as_bytes(), cx);
}
