//! What `/proc` says of the host's processes.

use std::collections::HashMap;
use std::fs;

/// `/proc/PID/stat`, from its third field on.
pub struct Stat(String);

impl Stat {
    pub const PARENT: usize = 4;
    /// Its own time as user and as system.
    pub const TIMES: [usize; 2] = [14, 15];
    pub const START: usize = 22;
    pub const RESIDENT_PAGES: usize = 24;
    pub const EXIT_STATUS: usize = 52;

    pub fn read(pid: i32) -> Option<Self> {
        Self::parse(&fs::read(format!("/proc/{pid}/stat")).ok()?)
    }

    pub fn parse(line: &[u8]) -> Option<Self> {
        Some(Self(String::from_utf8_lossy(line).rsplit_once(") ")?.1.into()))
    }

    /// Numbered as in proc(5), from 3.
    pub fn text(&self, number: usize) -> &str {
        self.0.split_whitespace().nth(number - 3).unwrap_or_default()
    }

    pub fn field(&self, number: usize) -> u64 {
        self.text(number).parse().unwrap_or(0)
    }

    pub fn has_ended(&self) -> bool {
        self.0.starts_with(['Z', 'X'])
    }

    pub fn is_stopped(&self) -> bool {
        self.0.starts_with('T')
    }
}

/// Every process of the host, at one time.
pub struct Table {
    processes: HashMap<i32, Stat>,
    children: HashMap<u64, Vec<i32>>,
}

impl Table {
    pub fn read() -> Self {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let mut children = HashMap::<_, Vec<_>>::new();
        let processes: HashMap<_, _> = pids.filter_map(|pid| Some((pid, Stat::read(pid)?))).collect();
        processes.iter().for_each(|(pid, stat)| children.entry(stat.field(Stat::PARENT)).or_default().push(*pid));
        Self { processes, children }
    }

    /// The process and its descendants.
    pub fn family(&self, head: Option<i32>) -> Vec<(i32, &Stat)> {
        let mut family: Vec<_> = head.and_then(|pid| Some((pid, self.processes.get(&pid)?))).into_iter().collect();
        for index in 0..self.processes.len() {
            let Some(&(parent, _)) = family.get(index) else { break };
            let children = self.children.get(&parent.unsigned_abs().into()).into_iter().flatten();
            family.extend(children.map(|pid| (*pid, &self.processes[pid])));
        }
        family
    }

    /// The same without the helpers, which have names of their own.
    pub fn forks(&self, head: Option<i32>) -> Vec<(i32, &Stat)> {
        let name = |pid: i32| fs::read(format!("/proc/{pid}/comm")).ok();
        let (mut family, guests) = (self.family(head), head.and_then(name));
        family.retain(|(member, _)| name(*member) == guests);
        family
    }
}
