//! What the server tells a guest's user, on that guest's stderr.

use std::collections::HashMap;
use std::fmt::Display;
use std::os::fd::{AsFd, OwnedFd};

use libos_net::{NEVER, Time};

use crate::timers::SECOND;

/// In each period, a line is written once, and no more than so many lines are.
const PERIOD: Time = 10 * SECOND;
const MOST_LINES: usize = 256;

#[derive(Default)]
pub struct Log {
    /// It doesn't block, unless the server is this guest's alone.
    file: Option<OwnedFd>,
    /// This period's lines, and whether each was written.
    lines: HashMap<String, bool>,
    period: Time,
    left_out: usize,
    counted: Time,
}

/// False if there was no room for it.
pub fn say(file: impl AsFd, line: impl Display) -> bool {
    rustix::io::write(file, format!("solo5-nabla: {line}\n").as_bytes()).is_ok()
}

impl Log {
    pub fn new(file: Option<OwnedFd>) -> Self {
        Self { file, lines: HashMap::new(), period: 0, left_out: 0, counted: 0 }
    }

    /// `what` holds no character that a terminal would obey.
    pub fn refusal(&mut self, what: impl Display, now: Time) {
        if std::mem::replace(&mut self.period, now / PERIOD) != now / PERIOD {
            self.lines.clear();
        }
        let (Some(file), line) = (&self.file, format!("--allow-out refused {what}")) else { return };
        if self.lines.get(&line) == Some(&true) {
            return;
        }
        let has_room = self.lines.len() < MOST_LINES;
        let is_written = has_room && say(file, &line);
        self.left_out += usize::from(!is_written);
        self.lines.extend(has_room.then_some((line, is_written)));
    }

    /// Says once a second how many lines were left out. Returns when that is next due.
    pub fn work(&mut self, now: Time) -> Time {
        if now >= self.counted + SECOND {
            self.count_left_out();
            self.counted = now;
        }
        if self.left_out == 0 { NEVER } else { self.counted + SECOND }
    }

    fn count_left_out(&mut self) {
        let line = format_args!("--allow-out refused {} more that there was no room to list", self.left_out);
        if self.left_out != 0 && self.file.as_ref().is_some_and(|file| say(file, line)) {
            self.left_out = 0;
        }
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        self.count_left_out();
    }
}
