//! Man pages and shell completions, for every command.
//!
//! The commands that `solo5-nabla` reads by hand are taken from the text of its `--help`, so the two can't differ.

use std::fs;
use std::path::{Path, PathBuf};

use clap::{Arg, ArgAction, Args, Command, CommandFactory, ValueEnum, ValueHint};
use launcher::help::{self, Page};
use launcher::{Error, cannot};

use crate::cli::Cli;

const PROGRAM: &str = "solo5-nabla";

#[derive(Clone, Copy, ValueEnum)]
enum Shell {
    Bash,
    Fish,
    Zsh,
}

#[derive(Args)]
pub struct Completion {
    shell: Shell,
}

impl Completion {
    pub fn run(self) -> Result<u8, Error> {
        launcher::print(&completions(self.shell))
    }
}

#[derive(Args)]
pub struct Manual {
    share: PathBuf,
}

impl Manual {
    pub fn run(self) -> Result<u8, Error> {
        for (shell, path) in [
            (Shell::Bash, "bash-completion/completions/solo5-nabla"),
            (Shell::Fish, "fish/vendor_completions.d/solo5-nabla.fish"),
            (Shell::Zsh, "zsh/site-functions/_solo5-nabla"),
        ] {
            let path = self.share.join(path);
            make_folder(&path.with_file_name(""))?;
            fs::write(&path, completions(shell)).map_err(cannot("write", &path))?;
        }
        let pages = self.share.join("man/man1");
        make_folder(&pages)?;
        clap_mangen::generate_to(all_commands(true), &pages).map_err(cannot("write in", &pages))?;
        Ok(0)
    }
}

fn make_folder(path: &Path) -> Result<(), Error> {
    fs::create_dir_all(path).map_err(cannot("make", path))
}

fn completions(shell: Shell) -> String {
    let (shell, of_names) = match shell {
        Shell::Bash => (clap_complete::Shell::Bash, include_str!("names.bash")),
        Shell::Fish => (clap_complete::Shell::Fish, include_str!("names.fish")),
        Shell::Zsh => (clap_complete::Shell::Zsh, ""),
    };
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut all_commands(false), PROGRAM, &mut script);
    // clap_complete's script for bash takes the hyphen in our name for a subcommand in one of the two places.
    String::from_utf8_lossy(&script).replace("solo5__subcmd__nabla", "solo5__nabla") + of_names
}

/// The shells' scripts have no form for an option that names a device, as `--net:NAME=TAP` does.
fn all_commands(with_devices: bool) -> Command {
    let ours = <nabla_image_cli::Command as clap::Subcommand>::augment_subcommands(Cli::command());
    let by_hand = help::pages().filter(|page| ours.find_subcommand(page.command).is_none());
    let by_hand: Vec<_> = by_hand.map(|page| command(&page, with_devices)).collect();
    Command::new(PROGRAM)
        .about(help::SUMMARY)
        .version(env!("CARGO_PKG_VERSION"))
        .disable_help_subcommand(true)
        .subcommands(by_hand)
        .subcommands(ours.get_subcommands().filter(|it| !it.is_hide_set()).cloned())
}

fn command(page: &Page, with_devices: bool) -> Command {
    let mut about = page.purpose.to_owned();
    about[..1].make_ascii_uppercase();
    let mut command = Command::new(page.command)
        .about(about)
        .override_usage(format!("{PROGRAM} {} {}", page.command, page.arguments))
        .disable_help_flag(true)
        .arg(Arg::new("words").num_args(0..).value_hint(ValueHint::AnyPath).hide(with_devices));
    let in_usage = page.arguments.split(['[', ']', ' ']).filter(|word| word.len() > 2 && word.starts_with("--"));
    let described = page.options.iter().flat_map(|text| text.lines()).filter_map(|line| line.strip_prefix("  "));
    for option in described.chain(in_usage).chain(["--help  print the usage"]).filter_map(option) {
        let is_new = command.get_arguments().all(|known| known.get_id() != option.get_id());
        if is_new && (with_devices || !option.get_id().as_str().contains(':')) {
            command = command.arg(option);
        }
    }
    command
}

/// From a line such as `-e, --env NAME[=VALUE]   set a variable`.
fn option(line: &str) -> Option<Arg> {
    let (form, meaning) = line.split_once("  ").unwrap_or((line, ""));
    let (short, form) = form.split_once(", --").map_or((None, form), |(short, long)| (short.chars().nth(1), long));
    let form = if short.is_some() { form } else { form.strip_prefix("--")? };
    let (long, value) = form.split_once(['=', ' ']).map_or((form, None), |(long, value)| (long, Some(value)));
    let option = Arg::new(long.to_owned()).long(long.to_owned()).short(short).help(meaning.trim().to_owned());
    Some(match value {
        Some(value) => option.value_name(value.to_owned()).require_equals(form[long.len()..].starts_with('=')),
        None => option.action(ArgAction::SetTrue),
    })
}
