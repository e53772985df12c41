//! The list of commands. One that is added here gets its help, man page and completion from its definition.

use std::ffi::OsString;

use clap::{FromArgMatches, Subcommand};
use nabla_image_cli::UsageError;
use nabla_instances::pause;
use nabla_instances::store::Store;

use crate::output::print;
use crate::{Error, control, doctor, exec, explain, guest, image, manual, network, show, system, volume};

#[derive(Subcommand)]
pub enum Command {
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
    /// Suspend all processes of instances
    Pause(control::Pause),
    /// Let paused instances go on
    Unpause(control::Pause),
    /// Give an instance another name
    Rename(control::Rename),
    /// Print what happens to instances
    Events(show::events::Events),
    /// Wait for instances to end, and print their statuses
    Wait(control::Wait),
    /// Connect this terminal to a running instance
    Attach(control::Attach),
    /// Run a command inside a running instance
    Exec(exec::Exec),
    /// Print all about instances or images, as JSON
    Inspect(show::inspect::InspectAny),
    /// List an instance's published ports
    Port(show::port::Port),
    /// Show what instances use of the processor and memory
    Stats(show::stats::Stats),
    /// List an instance's processes
    Top(show::top::Top),
    /// Remove all stopped instances
    Prune(control::Prune),
    /// List images
    Images(show::images::Images),
    /// List, describe and remove images
    #[command(subcommand, arg_required_else_help = false, after_help = image::OTHERS)]
    Image(image::Command),
    /// Show what is stored
    #[command(subcommand, arg_required_else_help = false)]
    System(system::Command),
    /// Make, list and remove volumes
    #[command(subcommand, arg_required_else_help = false)]
    Volume(volume::Volume),
    /// Make, list and remove networks
    #[command(subcommand, arg_required_else_help = false)]
    Network(network::Command),
    /// Turn a fault report into function, file and line
    Explain(explain::Explain),
    /// Say what this host offers and lacks
    Doctor(doctor::Doctor),
    /// Print a shell's completions
    Completion(manual::Completion),
    /// Write the man pages and completions under a `share` folder
    #[command(hide = true)]
    Manual(manual::Manual),
}

pub fn serve(words: &[OsString]) -> Result<u8, Error> {
    let words = without_group(words);
    match words.get(1).ok_or(Error::NoCommand)?.to_str() {
        Some("run") => return guest::run(&words[2..]),
        Some("create") => return guest::create(&words[2..]),
        Some("policy") => return guest::policy(&words[2..]),
        Some("--help" | "-h" | "help") => return print(&manual::overview()),
        Some("--version" | "-V") => return print(nabla_flags::help::VERSION),
        _ => {}
    }
    let definition = Command::augment_subcommands(manual::program());
    if definition.find_subcommand(&words[1]).is_none() {
        return Err(Error::UnknownCommand(words[1].clone()));
    }
    let command = match definition.try_get_matches_from(&words).and_then(|it| Command::from_arg_matches(&it)) {
        Ok(command) => command,
        Err(help) if !help.use_stderr() => return print(&help.to_string()),
        Err(error) => return Err(UsageError(error).into()),
    };
    match command {
        Command::Ps(it) => it.run(&Store::new()?),
        Command::Logs(it) => it.run(&Store::new()?),
        Command::Stop(it) => it.stop(&Store::new()?),
        Command::Kill(it) => it.run(&Store::new()?),
        Command::Rm(it) => it.run(&Store::new()?),
        Command::Start(it) => it.run(&Store::new()?),
        Command::Restart(it) => it.restart(&Store::new()?),
        Command::Pause(it) => it.run(&Store::new()?, pause::pause),
        Command::Unpause(it) => it.run(&Store::new()?, pause::unpause),
        Command::Rename(it) => it.run(&Store::new()?),
        Command::Events(it) => it.run(),
        Command::Wait(it) => it.run(&Store::new()?),
        Command::Attach(it) => it.run(&Store::new()?),
        Command::Exec(it) => it.run(&Store::new()?),
        Command::Inspect(it) => it.run(&Store::new()?),
        Command::Port(it) => it.run(&Store::new()?),
        Command::Stats(it) => it.run(&Store::new()?),
        Command::Top(it) => it.run(&Store::new()?),
        Command::Prune(it) => it.run(&Store::new()?),
        Command::Volume(it) => it.run(&Store::new()?),
        Command::Network(it) => it.run(),
        Command::Images(it) => it.run(),
        Command::Image(it) => it.run(),
        Command::System(it) => it.run(&Store::new()?),
        Command::Explain(it) => it.run(),
        Command::Doctor(it) => it.run(),
        Command::Completion(it) => it.run(),
        Command::Manual(it) => it.run(),
    }
}

/// Docker's `container ls` is `ps`, and `container stop` is `stop`.
fn without_group(words: &[OsString]) -> Vec<OsString> {
    match words {
        [program, group, command, rest @ ..] if group == "container" => {
            let command = if command == "ls" || command == "list" { "ps".into() } else { command.clone() };
            let kind = (command == "inspect").then(|| "--type=container".into());
            [&[program.clone(), command], kind.as_slice(), rest].concat()
        }
        [program, group] if group == "container" => vec![program.clone(), "--help".into()],
        _ => words.into(),
    }
}
