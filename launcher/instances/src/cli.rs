//! The command line.

use std::ffi::OsString;

use clap::{Parser, Subcommand};
use launcher::Error;
use nabla_host::text::Shown;

use crate::store::Store;
use crate::{attach, control, exec, manual, run, show, volume};

#[derive(Parser)]
#[command(name = "solo5-nabla", bin_name = "solo5-nabla", disable_help_subcommand = true)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// List instances
    Ps(show::ps::Ps),
    /// Print an instance's output
    Logs(show::logs::Logs),
    /// Stop instances: SIGTERM, and SIGKILL after a time-out
    Stop(control::Stop),
    /// Send a signal to instances
    Kill(control::Kill),
    /// Remove instances
    Rm(control::Remove),
    /// Start instances that are stopped
    Start(control::Start),
    /// Stop instances, and start them again
    Restart(control::Stop),
    /// Wait for instances to end, and print their statuses
    Wait(control::Wait),
    /// Connect this terminal to a running instance
    Attach(attach::Attach),
    /// Run a command inside a running instance
    Exec(exec::Exec),
    /// Print all about instances, as JSON
    Inspect(show::inspect::Inspect),
    /// List an instance's published ports
    Port(show::port::Port),
    /// Show what instances use of the processor and memory
    Stats(show::stats::Stats),
    /// Remove all stopped instances
    Prune(control::Prune),
    /// List images
    Images(show::images::Images),
    /// Make, list and remove volumes
    #[command(subcommand, arg_required_else_help = false)]
    Volume(volume::Volume),
    /// Print a shell's completions
    Completion(manual::Completion),
    /// Write the man pages and completions under a `share` folder
    #[command(hide = true)]
    Manual(manual::Manual),
}

pub fn serve(words: &[OsString]) -> Result<u8, Error> {
    let words = without_group(words);
    match words.get(1).and_then(|word| word.to_str()) {
        Some("run") => return run::run(&words[2..]),
        Some("create") => return run::create(&words[2..]),
        _ => {}
    }
    let command = match Cli::try_parse_from(&words) {
        Ok(Cli { command }) => command,
        Err(help) if !help.use_stderr() => return launcher::print(&help.to_string()),
        Err(error) => return Err(in_one_line(&error).into()),
    };
    match command {
        Command::Ps(it) => it.run(&Store::new()?),
        Command::Logs(it) => it.run(&Store::new()?),
        Command::Stop(it) => it.stop(&Store::new()?),
        Command::Kill(it) => it.run(&Store::new()?),
        Command::Rm(it) => it.run(&Store::new()?),
        Command::Start(it) => it.run(&Store::new()?),
        Command::Restart(it) => it.restart(&Store::new()?),
        Command::Wait(it) => it.run(&Store::new()?),
        Command::Attach(it) => it.run(&Store::new()?),
        Command::Exec(it) => it.run(&Store::new()?),
        Command::Inspect(it) => it.run(&Store::new()?),
        Command::Port(it) => it.run(&Store::new()?),
        Command::Stats(it) => it.run(&Store::new()?),
        Command::Prune(it) => it.run(&Store::new()?),
        Command::Volume(it) => it.run(&Store::new()?),
        Command::Images(it) => it.run(),
        Command::Completion(it) => it.run(),
        Command::Manual(it) => it.run(),
    }
}

/// Docker's `container ls` is `ps`, and `container stop` is `stop`.
fn without_group(words: &[OsString]) -> Vec<OsString> {
    match words {
        [program, group, command, rest @ ..] if group == "container" => {
            let command = if command == "ls" || command == "list" { "ps".into() } else { command.clone() };
            [&[program.clone(), command], rest].concat()
        }
        [program, group] if group == "container" => vec![program.clone(), "--help".into()],
        _ => words.into(),
    }
}

fn in_one_line(error: &clap::Error) -> String {
    let text = error.to_string();
    let lines = text.trim_start_matches("error: ").lines().take_while(|line| !line.is_empty());
    format!("{}; --help shows the usage", Shown(lines.map(str::trim).collect::<Vec<_>>().join(" ")))
}
