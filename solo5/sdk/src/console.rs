//! The host's standard output.

use core::fmt::{self, Write};

use crate::sys;

pub fn write(bytes: &[u8]) {
    // SAFETY: the bytes are readable for their length.
    unsafe { sys::solo5_console_write(bytes.as_ptr(), bytes.len()) }
}

/// Gathers the pieces, so that a line costs one write. It doesn't allocate: a panic may be for lack of memory.
pub fn print(arguments: fmt::Arguments) {
    let mut line = Line { bytes: [0; _], length: 0 };
    // Only a `Display` that fails makes this fail, and what came before it is still worth printing.
    _ = line.write_fmt(arguments);
    line.flush();
}

struct Line {
    bytes: [u8; 512],
    length: usize,
}

impl Line {
    fn flush(&mut self) {
        if self.length > 0 {
            write(&self.bytes[..core::mem::take(&mut self.length)]);
        }
    }
}

impl Write for Line {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if let Some(room) = self.bytes.get_mut(self.length..self.length + text.len()) {
            room.copy_from_slice(text.as_bytes());
            self.length += text.len();
        } else {
            self.flush();
            write(text.as_bytes());
        }
        Ok(())
    }
}

#[macro_export]
macro_rules! print {
    ($($argument:tt)*) => { $crate::console::print(::core::format_args!($($argument)*)) };
}

#[macro_export]
macro_rules! println {
    () => { $crate::print!("\n") };
    ($($argument:tt)*) => { $crate::print!("{}\n", ::core::format_args!($($argument)*)) };
}
