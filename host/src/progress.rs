//! Shows how far a long step has come: in place on a terminal, else a line now and then.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use crate::text::{Shown, Size};

pub struct Meter {
    verb: &'static str,
    last_shown: Instant,
    on_terminal: bool,
    drawn: bool,
}

impl Meter {
    pub fn new(verb: &'static str) -> Self {
        Self { verb, last_shown: Instant::now(), on_terminal: io::stderr().is_terminal(), drawn: false }
    }

    pub fn show(&mut self, done: u64, total: u64) {
        self.show_part(done, Some(total));
    }

    /// The whole may be unknown.
    pub fn show_part(&mut self, done: u64, total: Option<u64>) {
        if self.last_shown.elapsed() < Duration::from_millis(if self.on_terminal { 100 } else { 1000 }) {
            return;
        }
        let share =
            |total: u64| format!(" of {} ({}%)", Size(total), u128::from(done) * 100 / u128::from(total.max(1)));
        let line = format!("{} {}{}", self.verb, Size(done), total.map(share).unwrap_or_default());
        if self.on_terminal {
            let _ = write!(io::stderr(), "\r{line}\x1b[K");
        } else {
            let program = PathBuf::from(std::env::args_os().next().unwrap_or_default());
            let _ = io::stderr()
                .write_all(format!("{}: {line}\n", Shown(program.file_name().unwrap_or_default())).as_bytes());
        }
        (self.last_shown, self.drawn) = (Instant::now(), self.on_terminal);
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        if self.drawn {
            let _ = write!(io::stderr(), "\r\x1b[K");
        }
    }
}
