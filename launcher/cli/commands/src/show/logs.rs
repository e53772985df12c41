//! `logs`.

use std::io::{self, Write};
use std::thread;
use std::time::Duration;

use clap::Args;
use nabla_host::text::Shown;

use nabla_instances::attach;
use nabla_instances::log::{Entry, Gap, MAX_ENTRY, Reader, Stream};
use nabla_instances::store::Store;
use nabla_instances::time::Moment;

use crate::Error;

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

#[derive(Debug, thiserror::Error)]
#[error("expected a number, or all")]
struct BadTail;

fn tail(text: &str) -> Result<u64, BadTail> {
    let number: i64 = if text == "all" { -1 } else { text.parse().map_err(|_| BadTail)? };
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

    fn shown_of(&mut self, stream: Stream, time: Moment, bytes: &[u8]) -> Vec<u8> {
        let Logs { since, until, timestamps, .. } = self.options;
        let is_in_time = since.is_none_or(|since| time >= since) && until.is_none_or(|until| time < until);
        let (current, mut shown) = (&mut self.current[stream as usize - 1], Vec::new());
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

    fn take(&mut self, entry: Entry, printer: &mut Printer) -> io::Result<()> {
        match entry {
            Entry::Text { stream, time, bytes } => printer.add(stream, &self.shown_of(stream, time, &bytes)),
            Entry::Gap(gap) => self.take_gap(&gap, printer),
        }
    }

    fn take_gap(&mut self, Gap { since, cause }: &Gap, printer: &mut Printer) -> io::Result<()> {
        // What comes next is not the rest of those lines.
        for (stream, current) in [Stream::Output, Stream::Errors].into_iter().zip(std::mem::take(&mut self.current)) {
            printer.add(stream, if current == Some(true) { b"\n" } else { b"" })?;
        }
        if self.skipped < self.to_skip || self.options.until.is_some_and(|until| *since >= until) {
            return Ok(());
        }
        let when = if *since == Moment::default() { String::new() } else { format!(", from {since} on") };
        let warning = format!("solo5-nabla: the log has lost output here{when}: {}\n", Shown(cause));
        printer.add(Stream::Errors, warning.as_bytes())
    }
}

/// Joins the lines of one stream into few writes, and keeps the order between the two.
#[derive(Default)]
struct Printer {
    stream: Option<Stream>,
    bytes: Vec<u8>,
}

impl Printer {
    fn add(&mut self, stream: Stream, bytes: &[u8]) -> io::Result<()> {
        if !bytes.is_empty() && (self.stream != Some(stream) || self.bytes.len() >= MAX_ENTRY) {
            self.flush()?;
            self.stream = Some(stream);
        }
        self.bytes.extend(bytes);
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.stream.map_or(Ok(()), |stream| attach::write(stream, &std::mem::take(&mut self.bytes)))
    }
}

impl Logs {
    pub fn run(self, store: &Store) -> Result<u8, Error> {
        let instance = store.find(&self.instance)?;
        instance.spec()?;
        let failed = || instance.cannot("read the log of");
        // Asked before each reading, so that the last one has the guest's last words.
        let mut state = instance.state();
        let (mut log, mut printer) = (Reader::open(instance.path("")).map_err(failed())?, Printer::default());
        let mut all = Lines::new(&self, u64::MAX);
        if self.tail != u64::MAX {
            while let Some(entry) = log.read().map_err(failed())? {
                all.take(entry, &mut printer)?;
            }
            log.rewind();
        }
        let mut lines = Lines::new(&self, all.skipped.saturating_sub(self.tail));
        // A gap that the log has no room for is told of at once, and not again when it has.
        let mut foretold = None;
        loop {
            log.is_complete = !state.phase.is_active();
            let goes_on = self.follow && !log.is_complete && self.until.is_none_or(|until| Moment::now() < until);
            let mut unmarked = state.lost_output.filter(|gap| Some(gap) != foretold.as_ref());
            while let Some(entry) = log.read().map_err(failed())? {
                if let Entry::Gap(gap) = &entry {
                    unmarked.take_if(|it| it == gap);
                    if foretold.as_ref() == Some(gap) {
                        continue;
                    }
                }
                lines.take(entry, &mut printer)?;
            }
            if let Some(gap) = unmarked {
                lines.take_gap(foretold.insert(gap), &mut printer)?;
            }
            printer.flush()?;
            if !goes_on {
                return Ok(0);
            }
            if !log.catch_up().map_err(failed())? {
                thread::sleep(LOOK_EVERY);
            }
            state = instance.state();
            log.catch_up().map_err(failed())?;
        }
    }
}
