//! `--help`, man pages and shell completions, for every command of every program.
//!
//! They are made from the definitions that the commands are parsed by, so none can lack a flag.

use std::fs;
use std::path::{Path, PathBuf};

use clap::{Arg, ArgAction, Args, Command, Subcommand, ValueEnum, ValueHint};
use nabla_flags::help::{self, Page};
use nabla_flags::{Flag, Form};
use nabla_home::cannot;

use crate::output::print;
use crate::{Error, command};

const PROGRAM: &str = "solo5-nabla";
const SUMMARY: &str = "Runs unikernels, and Linux programs as unikernels, in confined Linux processes";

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
        print(&completions(self.shell))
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
    Ok(fs::create_dir_all(path).map_err(cannot("make", path))?)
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

/// Without its commands.
pub fn program() -> Command {
    Command::new(PROGRAM).bin_name(PROGRAM).disable_help_subcommand(true)
}

pub fn overview() -> String {
    let advice = "Each command has a --help of its own. Start with `solo5-nabla run --help`.";
    all_commands(false).after_help(advice).render_help().to_string()
}

/// The shells' scripts have no form for an option that names a device, as `--net:NAME=TAP` does.
fn all_commands(with_devices: bool) -> Command {
    let of_guests = [help::RUN, help::CREATE, help::POLICY].map(|page| guest_command(&page, with_devices));
    let others = command::Command::augment_subcommands(nabla_image_cli::Command::augment_subcommands(program()));
    let others = others.get_subcommands().filter(|it| !it.is_hide_set()).cloned();
    let in_order = of_guests.into_iter().chain(others).zip(0..).map(|(command, place)| command.display_order(place));
    program().about(SUMMARY).version(env!("CARGO_PKG_VERSION")).subcommands(in_order)
}

fn guest_command(page: &Page, with_devices: bool) -> Command {
    let switch = |long, help| Arg::new(long).long(long).help(help).action(ArgAction::SetTrue);
    let flags = page.scopes.iter().flat_map(|scope| scope.flags());
    let flags = flags.filter(|flag| with_devices || !matches!(flag.form, Form::Device(_) | Form::DeviceSwitch));
    Command::new(page.command)
        .about(page.purpose)
        .override_usage(page.usage())
        .disable_help_flag(true)
        .arg(Arg::new("words").num_args(0..).value_hint(ValueHint::AnyPath).hide(with_devices))
        .args(page.takes_json.then(|| switch("json", "print them as JSON")))
        .args(flags.map(argument))
        .arg(switch("help", "print the usage"))
}

fn argument(flag: &Flag) -> Arg {
    let argument = Arg::new(flag.long).long(flag.long).short(flag.short.map(char::from)).help(flag.help);
    let of_device = || argument.clone().long(format!("{}:NAME", flag.long));
    match flag.form {
        Form::Device(value) => of_device().value_name(value).require_equals(true),
        Form::DeviceSwitch => of_device().action(ArgAction::SetTrue),
        Form::Switch | Form::Boolean => argument.action(ArgAction::SetTrue),
        Form::Value(value) => argument.value_name(value),
        Form::Attached(value) => argument.value_name(value).require_equals(true),
    }
}
