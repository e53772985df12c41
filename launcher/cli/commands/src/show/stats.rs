//! `stats`, from what the host's `/proc` says of each guest's processes.

use std::collections::HashMap;
use std::fs;
use std::io::{self, IsTerminal};
use std::thread;
use std::time::{Duration, Instant};

use clap::Args;
use rustix::param::{clock_ticks_per_second, page_size};
use serde_json::{Value, json};

use super::format::{Format, Headings};
use nabla_host::cgroups::Cgroups;
use nabla_host::process::{Stat, Table};
use nabla_instances::instance::Instance;
use nabla_instances::state::State;
use nabla_instances::store::Store;

use crate::Error;
use crate::output::print;

const TABLE: &str =
    "table {{.ID}}\t{{.Name}}\t{{.CPUPerc}}\t{{.MemUsage}}\t{{.MemPerc}}\t{{.NetIO}}\t{{.BlockIO}}\t{{.PIDs}}";
const HEADINGS: &Headings = &[
    ("ID", "CONTAINER ID"),
    ("Container", "CONTAINER"),
    ("Name", "NAME"),
    ("CPUPerc", "CPU %"),
    ("MemUsage", "MEM USAGE / LIMIT"),
    ("MemPerc", "MEM %"),
    ("NetIO", "NET I/O"),
    ("BlockIO", "BLOCK I/O"),
    ("PIDs", "PIDS"),
];
const INTERVAL: Duration = Duration::from_millis(500);
const CLEAR_SCREEN: &str = "\x1b[2J\x1b[H";
const NOT_KNOWN: &str = "-- / --";

#[derive(Args)]
pub struct Stats {
    /// Also those that are not running
    #[arg(short, long)]
    all: bool,
    /// Print once, as is always done when the output is not a terminal
    #[arg(long)]
    no_stream: bool,
    /// Whole ids
    #[arg(long)]
    no_trunc: bool,
    #[command(flatten)]
    format: Format,
    #[arg(value_name = "INSTANCE")]
    instances: Vec<String>,
}

struct Sample {
    time: Instant,
    table: Table,
}

impl Sample {
    fn take() -> Self {
        Self { time: Instant::now(), table: Table::read() }
    }

    /// Each process is compared with itself, since one that ends takes all of its time out of a sum.
    fn ticks_since(&self, before: &Self, head: Option<i32>) -> u64 {
        let ticks = |sample: &Self| -> HashMap<_, u64> {
            let used = |stat: &Stat| Stat::TIMES.iter().map(|field| stat.field(*field)).sum();
            sample.table.family(head).into_iter().map(|(pid, it)| ((pid, it.field(Stat::START)), used(it))).collect()
        };
        let earlier = ticks(before);
        ticks(self).iter().map(|(process, used)| used.saturating_sub(*earlier.get(process).unwrap_or(&0))).sum()
    }
}

impl Stats {
    pub fn run(self, store: &Store) -> Result<u8, Error> {
        nabla_host::descriptors::raise_limit();
        let named = self.instances.iter().map(|word| store.find(word)).collect::<Result<Vec<_>, _>>()?;
        let streams = !self.no_stream && io::stdout().is_terminal();
        let mut before = Sample::take();
        loop {
            thread::sleep(INTERVAL);
            let now = Sample::take();
            let row = |instance: &Instance, state: &State| self.row(instance, state, &before, &now);
            let mut rows: Vec<_> = named.iter().map(|instance| row(instance, &instance.state())).collect();
            if named.is_empty() {
                let listed = store.all()?.filter(|(_, state)| self.all || state.phase.is_active());
                rows.extend(listed.map(|(instance, state)| row(&instance, &state)));
                rows.sort_by_cached_key(|row| row["Name"].to_string());
            }
            let clear = if streams && self.format.is_table() { CLEAR_SCREEN } else { "" };
            print(&(clear.to_owned() + &self.format.render(&rows, TABLE, HEADINGS)?))?;
            if !streams {
                return Ok(0);
            }
            before = now;
        }
    }

    fn row(&self, instance: &Instance, state: &State, before: &Sample, now: &Sample) -> Value {
        let pid = state.guest.as_ref().map(|guest| guest.pid);
        let mut family = now.table.forks(pid);
        nabla_host::process::keep_one_for_each_memory(&mut family, |(pid, _)| *pid);
        let seconds = now.ticks_since(before, pid) as f64 / clock_ticks_per_second() as f64;
        let memory: u64 = family.iter().map(|(pid, stat)| memory(*pid, stat)).sum();
        let limit = instance
            .record
            .guest
            .as_ref()
            .zip(pid)
            .map_or(0, |(spec, pid)| nabla_runtime::memory_of(spec, &Cgroups::of(pid)));
        let percent = |part: f64, whole: f64| format!("{:.2}%", if whole > 0.0 { 100.0 * part / whole } else { 0.0 });
        let both_ways = |(read, written)| format!("{} / {}", decimal(read), decimal(written));
        json!({
            "ID": instance.shown_id(self.no_trunc),
            "Container": instance.shown_id(self.no_trunc),
            "Name": instance.name,
            "CPUPerc": percent(seconds, (now.time - before.time).as_secs_f64()),
            "MemUsage": format!("{} / {}", binary(memory), binary(limit)),
            "MemPerc": percent(memory as f64, limit as f64),
            "NetIO": pid.and_then(tap_traffic).map_or(NOT_KNOWN.into(), both_ways),
            "BlockIO": NOT_KNOWN,
            "PIDs": family.len().to_string(),
        })
    }
}

fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.trim_start().strip_prefix(name)?.strip_prefix(':')).map(str::trim)
}

/// A page that several processes share counts for each in part, where the host lets us see that.
fn memory(pid: i32, stat: &Stat) -> u64 {
    let rollup = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap_or_default();
    let proportional = field(&rollup, "Pss").and_then(|it| it.strip_suffix(" kB")?.parse::<u64>().ok());
    proportional.map_or(stat.field(Stat::RESIDENT_PAGES) * page_size() as u64, |kibibytes| kibibytes << 10)
}

/// The bytes that the guest has received and sent, if it has a tap.
fn tap_traffic(pid: i32) -> Option<(u64, u64)> {
    let counters = fs::read_to_string(format!("/proc/{pid}/net/dev")).ok()?;
    let of_descriptor = |entry: fs::DirEntry| {
        let line = field(&counters, field(&fs::read_to_string(entry.path()).ok()?, "iff")?)?;
        let number = |index| line.split_whitespace().nth(index)?.parse::<u64>().ok();
        // The host sends what the guest receives.
        number(8).zip(number(0))
    };
    let taps = fs::read_dir(format!("/proc/{pid}/fdinfo")).ok()?.flatten().filter_map(of_descriptor);
    taps.reduce(|one, other| (one.0 + other.0, one.1 + other.1))
}

fn binary(bytes: u64) -> String {
    scaled(bytes, 1024, 4, ["B", "KiB", "MiB", "GiB", "TiB"])
}

pub fn decimal(bytes: u64) -> String {
    scaled(bytes, 1000, 3, ["B", "kB", "MB", "GB", "TB"])
}

fn scaled(bytes: u64, base: u64, digits: usize, units: [&str; 5]) -> String {
    let power = bytes.max(1).ilog(base).min(4);
    let whole_digits = (bytes / base.pow(power)).max(1).ilog10() as usize + 1;
    let number = format!("{:.*}", digits.saturating_sub(whole_digits), bytes as f64 / base.pow(power) as f64);
    let number = if number.contains('.') { number.trim_end_matches('0').trim_end_matches('.') } else { &number };
    format!("{number}{}", units[power as usize])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_written_as_docker_writes_them() {
        assert_eq!([0, 1000, 1536, 3_500_000, 512 << 20].map(binary), ["0B", "1000B", "1.5KiB", "3.338MiB", "512MiB"]);
        assert_eq!([900, 1234, 100_000, 45_670_000].map(decimal), ["900B", "1.23kB", "100kB", "45.7MB"]);
    }
}
