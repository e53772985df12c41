//! The columns of `ps`, from a guest's `/proc`. The guest may have written anything there.

use std::collections::HashMap;
use std::ffi::CStr;

use nabla_host::process::Stat;
use nabla_streams::exec::{ProcessFiles, Processes};

/// Of the clock in `/proc/PID/stat`.
const TICKS_A_SECOND: u64 = 100;
const DAY: u64 = 24 * 3600;

/// In characters. Every row is padded to a column's longest cell, so only the command, which comes last, may be long.
const LONGEST_CELL: usize = 64;
const LONGEST_COMMAND: usize = 4096;

type Value = fn(&Process) -> String;

/// Each has its names, its heading and its value. The numbers are those of proc(5).
const COLUMNS: [(&[&str], &str, Value); 22] = [
    (&["user", "euser"], "USER", |it| it.user()),
    (&["uid", "euid"], "UID", |it| it.status("Uid", 1).into()),
    (&["pid"], "PID", |it| it.id.clone()),
    (&["ppid"], "PPID", |it| it.stat.text(Stat::PARENT).into()),
    (&["pgid"], "PGID", |it| it.stat.text(5).into()),
    (&["sid"], "SID", |it| it.stat.text(6).into()),
    (&["c"], "C", |it| format!("{:.0}", it.processor_share().min(99.0).floor())),
    (&["%cpu", "pcpu"], "%CPU", |it| format!("{:.1}", it.processor_share())),
    (&["%mem", "pmem"], "%MEM", |it| format!("{:.1}", percent(it.size("VmRSS"), it.machine.memory >> 10))),
    (&["vsz"], "VSZ", |it| it.size("VmSize").to_string()),
    (&["rss"], "RSS", |it| it.size("VmRSS").to_string()),
    (&["tty", "tname"], "TTY", |it| it.terminal()),
    (&["stat"], "STAT", |it| it.state()),
    (&["s", "state"], "S", |it| it.stat.text(3).into()),
    (&["ni", "nice"], "NI", |it| it.stat.text(19).into()),
    (&["stime", "start_time"], "STIME", |it| it.start()),
    (&["time", "cputime"], "TIME", |it| duration(it.ticks() / TICKS_A_SECOND)),
    (&["bsdtime"], "TIME", |it| minutes(it.ticks() / TICKS_A_SECOND)),
    (&["etime"], "ELAPSED", |it| elapsed(it.age() / TICKS_A_SECOND)),
    (&["comm"], "COMMAND", |it| it.name.clone()),
    (&["args", "command"], "COMMAND", |it| it.command()),
    (&["cmd"], "CMD", |it| it.command()),
];

pub struct Column {
    pub heading: String,
    pub value: Value,
    /// In characters.
    pub longest: usize,
}

impl Column {
    /// Reads `NAME[=HEADING]`.
    pub fn named(text: &str) -> Option<Self> {
        let (name, chosen) = text.split_once('=').map_or((text, None), |(name, heading)| (name, Some(heading)));
        let &(names, heading, value) = COLUMNS.iter().find(|(names, ..)| names.contains(&name))?;
        let longest = if matches!(names[0], "args" | "cmd") { LONGEST_COMMAND } else { LONGEST_CELL };
        Some(Self { heading: chosen.unwrap_or(heading).into(), value, longest })
    }
}

pub fn shortened(text: &str, characters: usize) -> &str {
    text.char_indices().nth(characters).map_or(text, |(end, _)| &text[..end])
}

pub fn names() -> String {
    COLUMNS.map(|(names, ..)| names[0]).join(", ")
}

pub struct Machine<'a> {
    /// In ticks.
    uptime: u64,
    memory: u64,
    /// Their names, by their numbers.
    users: HashMap<&'a str, &'a str>,
}

impl<'a> Machine<'a> {
    pub fn new(list: &Processes, passwd: &'a str) -> Self {
        // It has two decimals.
        let uptime = String::from_utf8_lossy(&list.uptime).replace('.', "");
        let uptime = uptime.split(' ').next().and_then(|it| it.parse().ok()).unwrap_or(0);
        let account = |line: &'a str| line.split(':').nth(2).zip(line.split(':').next());
        let users = [("0", "root")].into_iter().chain(passwd.lines().rev().filter_map(account)).collect();
        Self { uptime, memory: list.memory_limit, users }
    }
}

pub struct Process<'a> {
    machine: &'a Machine<'a>,
    id: String,
    name: String,
    stat: Stat,
    status: String,
    command_line: &'a [u8],
}

impl<'a> Process<'a> {
    pub fn new(ProcessFiles { stat, status, command_line }: &'a ProcessFiles, machine: &'a Machine) -> Option<Self> {
        let line = String::from_utf8_lossy(stat);
        let (id, name) = line.rsplit_once(") ")?.0.split_once(" (")?;
        let (stat, status) = (Stat::parse(stat)?, String::from_utf8_lossy(status).into());
        Some(Self { machine, id: id.into(), name: name.into(), stat, status, command_line })
    }

    fn status(&self, name: &str, word: usize) -> &str {
        let line = self.status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        line.and_then(|line| line.split_whitespace().nth(word)).unwrap_or("0")
    }

    /// In kibibytes.
    fn size(&self, name: &str) -> u64 {
        self.status(name, 0).parse().unwrap_or(0)
    }

    fn user(&self) -> String {
        let id = self.status("Uid", 1);
        shortened(self.machine.users.get(id).copied().unwrap_or(id), LONGEST_CELL).into()
    }

    fn ticks(&self) -> u64 {
        self.stat.field(14).saturating_add(self.stat.field(15))
    }

    /// In ticks.
    fn age(&self) -> u64 {
        self.machine.uptime.saturating_sub(self.stat.field(Stat::START))
    }

    fn processor_share(&self) -> f64 {
        percent(self.ticks(), self.age())
    }

    fn terminal(&self) -> String {
        match self.stat.field(7) {
            device if libc::major(device) == 136 => format!("pts/{}", libc::minor(device)),
            _ => "?".into(),
        }
    }

    fn state(&self) -> String {
        let (nice, group) = (self.stat.text(19).parse().unwrap_or(0), self.stat.field(5));
        let marks = [
            ('<', nice < 0),
            ('N', nice > 0),
            ('s', self.stat.text(6) == self.id),
            ('l', self.stat.field(20) > 1),
            ('+', group != 0 && self.stat.field(8) == group),
        ];
        self.stat.text(3).chars().chain(marks.into_iter().filter_map(|(mark, holds)| holds.then_some(mark))).collect()
    }

    fn start(&self) -> String {
        let age = self.age() / TICKS_A_SECOND;
        local_time(nabla_image::now().saturating_sub(age), if age < DAY { c"%H:%M" } else { c"%b%d" })
    }

    fn command(&self) -> String {
        match String::from_utf8_lossy(self.command_line).trim_end_matches('\0') {
            _ if self.stat.text(3) == "Z" => format!("[{}] <defunct>", self.name),
            "" => format!("[{}]", self.name),
            words => words.replace('\0', " "),
        }
    }
}

fn percent(part: u64, whole: u64) -> f64 {
    if whole == 0 { 0.0 } else { 100.0 * part as f64 / whole as f64 }
}

fn minutes(seconds: u64) -> String {
    format!("{}:{:02}", seconds / 60, seconds % 60)
}

fn duration(seconds: u64) -> String {
    let days = if seconds < DAY { String::new() } else { format!("{}-", seconds / DAY) };
    format!("{days}{:02}:{:02}:{:02}", seconds % DAY / 3600, seconds / 60 % 60, seconds % 60)
}

fn elapsed(seconds: u64) -> String {
    if seconds < 3600 { format!("{:0>5}", minutes(seconds)) } else { duration(seconds) }
}

/// `seconds` are since 1970.
fn local_time(seconds: u64, format: &CStr) -> String {
    let mut text = [0_u8; 32];
    // SAFETY: zeroes are a valid `tm`, and `strftime` is told the size of `text`.
    let length = unsafe {
        let mut time = std::mem::zeroed();
        libc::localtime_r(&seconds.cast_signed(), &mut time);
        libc::strftime(text.as_mut_ptr().cast(), text.len(), format.as_ptr(), &time)
    };
    String::from_utf8_lossy(&text[..length]).into()
}
