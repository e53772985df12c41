//! `top`. Docker runs the host's `ps`, but only a guest knows its processes, so the usual options are read here.

mod columns;

use std::fs;

use clap::Args;
use nabla_host::text::Shown;
use nabla_instances::instance::Instance;
use nabla_instances::store::Store;
use nabla_streams::exec::{self, ProcessFiles, Processes, Session};
use tender_loader::MOST_PROCESSES;

pub use self::columns::names as column_names;
use self::columns::{Column, Machine, Process, shortened};
use super::format::align;
use crate::Error;
use crate::output::print;

const FULL: &str = "user=UID,pid,ppid,c,stime,tty,time,cmd";
const FOR_USERS: &str = "user,pid,%cpu,%mem,vsz,rss,tty,stat,stime=START,bsdtime,args";
const BSD: &str = "pid,tty,stat,bsdtime,args";
const SHORT: &str = "pid,tty,time,comm=CMD";

#[derive(Args)]
pub struct Top {
    instance: String,
    /// Those of ps: -ef (the default), aux, or -o COLUMN,...
    #[arg(value_name = "PS_OPTIONS", trailing_var_arg = true, allow_hyphen_values = true)]
    options: Vec<String>,
}

impl Top {
    pub fn run(self, store: &Store) -> Result<u8, Error> {
        let (columns, instance) = (choose(&self.options)?, store.find(&self.instance)?);
        let guest = instance.state().guest.ok_or_else(|| instance.not_running())?;
        let folder = instance.path("");
        let (list, passwd) = match instance.spec()?.linux().is_some_and(|linux| linux.pids_limit != Some(1)) {
            false => (only_process(&instance, guest.pid)?, String::new()),
            true if guest.is_stopped() => return Err(nabla_instances::Error::Paused(instance.name).into()),
            true => {
                let ask = || Ok::<_, exec::Error>((Session::processes(&folder)?, Session::accounts(&folder)?));
                let (list, [passwd, _]) = ask().map_err(|cause| Error::Top { instance: instance.name, cause })?;
                (list, passwd)
            }
        };
        print(&table(&columns, &list, &passwd))
    }
}

fn table(columns: &[Column], list: &Processes, passwd: &str) -> String {
    let machine = Machine::new(list, passwd);
    let line = |cells: Vec<String>| {
        let shown = cells.iter().zip(columns).map(|(cell, column)| Shown(shortened(cell, column.longest)).to_string());
        shown.collect::<Vec<_>>().join("\t") + "\n"
    };
    let processes = list.all.iter().take(MOST_PROCESSES as usize).filter_map(|files| Process::new(files, &machine));
    let rows = processes.map(|process| columns.iter().map(|column| (column.value)(&process)).collect());
    let headings = columns.iter().map(|column| column.heading.clone()).collect();
    align(&[headings].into_iter().chain(rows).map(line).collect::<String>())
}

/// Every process is listed, whichever of the options that select them are given.
fn choose(options: &[String]) -> Result<Vec<Column>, Error> {
    let mut words = options.iter().flat_map(|it| it.split_whitespace());
    let (mut own, mut usual) = (Vec::new(), if options.is_empty() { FULL } else { SHORT });
    while let Some(word) = words.next() {
        let (letters, list) = word.split_once('o').map_or((word, None), |(letters, list)| (letters, Some(list)));
        for letter in letters.strip_prefix('-').unwrap_or(letters).chars() {
            match letter {
                'f' if word.starts_with('-') => usual = FULL,
                'u' => usual = FOR_USERS,
                'a' | 'x' if usual == SHORT && !word.starts_with('-') => usual = BSD,
                'A' | 'a' | 'e' | 'w' | 'x' => {}
                _ => return Err(Error::TopOption(word.into())),
            }
        }
        own.extend(list.map(|list| if list.is_empty() { words.next().unwrap_or_default() } else { list }));
    }
    let lists = if own.is_empty() { vec![usual] } else { own };
    let column = |text: &str| Column::named(text).ok_or_else(|| Error::TopColumn(text.into()));
    lists.iter().flat_map(|list| list.split(',')).map(column).collect()
}

/// A unikernel, or a guest that may not fork, is the one process that the host has for it.
fn only_process(instance: &Instance, pid: i32) -> Result<Processes, Error> {
    let read = |name: &str| fs::read(format!("/proc/{name}")).map_err(|_| instance.not_running());
    let spec = instance.spec()?;
    let (stat, status) = (read(&format!("{pid}/stat"))?, read(&format!("{pid}/status"))?);
    let files = match spec.linux() {
        Some(linux) => {
            let words = spec.arguments().iter().flat_map(|word| word.0.iter().copied().chain([0]));
            let status = [format!("Uid:\t{0}\t{0}\n", linux.process.user.id).into(), status].concat();
            ProcessFiles { stat, status, command_line: words.collect() }
        }
        None => ProcessFiles { stat, status, command_line: read(&format!("{pid}/cmdline"))? },
    };
    Ok(Processes {
        all: vec![files],
        uptime: read("uptime")?,
        memory_limit: nabla_runtime::memory_of(spec, &nabla_host::cgroups::Cgroups::of(pid)),
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn shown(options: &str, stat: &str, command_line: &[u8]) -> Vec<String> {
        let status = b"Name:\tsh\nUid:\t0\t7\t7\t7\nVmRSS:\t    2048 kB\nVmSize:\t    9000 kB\n".to_vec();
        let all = vec![ProcessFiles { stat: stat.into(), status, command_line: command_line.into() }];
        let list = Processes { all, uptime: "90100.00 0.00\n".into(), memory_limit: 8 << 20 };
        let text = table(&choose(&[options.into()]).unwrap(), &list, "ann:x:7:7::/:/bin/sh\n");
        text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
    }

    #[test]
    fn columns_are_those_of_ps() {
        let stat = "5 (a) b) S 1 5 5 34817 5 0 0 0 0 0 4000000 500000 0 0 20 0 2 0 10000";
        assert_eq!(
            shown("-eo user,pid,ppid,c,%mem,tty,stat -otime,etime,bsdtime,comm,args=X", stat, b"sh\0\x1b\t\0"),
            [
                "USER PID PPID C %MEM TTY STAT TIME ELAPSED TIME COMMAND X",
                r"ann 5 1 50 25.0 pts/1 Ssl+ 12:30:00 1-01:00:00 750:00 a) b sh \u{1b}\t"
            ]
        );
        assert_eq!(shown("ax", "9 (gone) Z 1", b""), ["PID TTY STAT TIME COMMAND", "9 ? Z 0:00 [gone] <defunct>"]);
    }

    #[test]
    fn only_the_command_may_be_long() {
        let long = "1".repeat(5000);
        let row = &shown("-o pid,ppid,comm,args", &format!("{long} ({long}) S {long}"), long.as_bytes())[1];
        assert_eq!(row.split(' ').map(str::len).collect::<Vec<_>>(), [64, 64, 64, 4096]);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 64,
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]
        #[test]
        fn a_guests_process_is_one_line_whatever_it_says(
            numbers in prop::collection::vec(prop_oneof![Just(u64::MAX), Just(0), any::<u64>()], 0..30),
            name: String,
            command_line: Vec<u8>,
        ) {
            let numbers: Vec<_> = numbers.iter().map(u64::to_string).collect();
            let (stat, options) = (format!("1 ({name}) S {}", numbers.join(" ")), column_names().replace(", ", ","));
            prop_assert_eq!(shown(&format!("-o{options}"), &stat, &command_line).len(), 2);
        }
    }
}
