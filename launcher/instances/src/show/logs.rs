//! `logs`.

use std::io::Write;
use std::thread;
use std::time::Duration;

use clap::Args;
use launcher::Error;

use crate::attach;
use crate::log::{Entry, Reader};
use crate::store::Store;
use crate::time::Moment;

const LOOK_EVERY: Duration = Duration::from_millis(50);

#[derive(Args)]
pub struct Logs {
    /// Go on printing until the instance stops
    #[arg(short, long)]
    follow: bool,
    /// Only so many lines from the end
    #[arg(short = 'n', long, value_name = "N", default_value = "all", value_parser = tail, allow_negative_numbers = true)]
    tail: u64,
    /// Start each line with its time
    #[arg(short, long)]
    timestamps: bool,
    /// Only lines from this time on: such as 2025-01-02T13:23:37Z, or 42m for so long ago
    #[arg(long, value_name = "TIME")]
    since: Option<Moment>,
    /// Only lines before this time
    #[arg(long, value_name = "TIME")]
    until: Option<Moment>,
    instance: String,
}

fn tail(text: &str) -> Result<u64, &'static str> {
    let number: i64 = if text == "all" { -1 } else { text.parse().map_err(|_| "expected a number, or all")? };
    Ok(number.try_into().unwrap_or(u64::MAX))
}

/// Follows the lines of both streams across entries, and chooses which to show.
struct Lines<'a> {
    options: &'a Logs,
    to_skip: u64,
    skipped: u64,
    /// For each stream that is inside a line, whether that line is shown.
    current: [Option<bool>; 2],
}

impl<'a> Lines<'a> {
    fn new(options: &'a Logs, to_skip: u64) -> Self {
        Self { options, to_skip, skipped: 0, current: [None; 2] }
    }

    fn shown_of(&mut self, Entry { stream, time, bytes }: &Entry) -> Vec<u8> {
        let Logs { since, until, timestamps, .. } = self.options;
        let is_in_time = since.is_none_or(|since| *time >= since) && until.is_none_or(|until| *time < until);
        let (current, mut shown) = (&mut self.current[*stream as usize - 1], Vec::new());
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            let is_shown = current.unwrap_or(is_in_time && self.skipped == self.to_skip);
            if current.is_none() && is_shown && *timestamps {
                _ = write!(shown, "{time} ");
            }
            self.skipped += u64::from(current.is_none() && is_in_time && !is_shown);
            shown.extend(if is_shown { piece } else { &[] });
            *current = (!piece.ends_with(b"\n")).then_some(is_shown);
        }
        shown
    }
}

impl Logs {
    pub fn run(self, store: &Store) -> Result<u8, Error> {
        let instance = store.find(&self.instance)?;
        instance.require_whole()?;
        // Asked before each reading, so that the last one has the guest's last words.
        let has_more = || instance.state().phase.is_active() && self.until.is_none_or(|until| Moment::now() < until);
        let mut goes_on = has_more() && self.follow;
        let mut log = Reader::open(instance.path(""));
        let mut all = Lines::new(&self, u64::MAX);
        if self.tail != u64::MAX {
            log.by_ref().for_each(|entry| _ = all.shown_of(&entry));
            log.rewind();
        }
        let mut lines = Lines::new(&self, all.skipped.saturating_sub(self.tail));
        loop {
            log.by_ref().try_for_each(|entry| attach::write(entry.stream, &lines.shown_of(&entry)))?;
            if !goes_on {
                return Ok(0);
            }
            if !log.catch_up() {
                thread::sleep(LOOK_EVERY);
            }
            goes_on = has_more();
            log.catch_up();
        }
    }
}
