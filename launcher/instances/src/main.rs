//! The commands for instances, which `solo5-nabla` hands over: `run -d`, `ps`, `logs`, `stop` and the rest.
//!
//! There is no daemon. An instance is a folder in the `store`, and while it runs, a guest and its `monitor`.

mod assemble;
mod attach;
mod cli;
mod control;
mod errand;
mod exec;
mod instance;
mod kept_image;
mod log;
mod manual;
mod message;
mod monitor;
mod names;
mod options;
mod process;
mod record;
mod restart;
mod run;
mod show;
mod signal;
mod state;
mod state_file;
mod store;
mod time;
mod volume;

use std::path::absolute;
use std::process::ExitCode;

use launcher::Error;

fn main() -> ExitCode {
    // `ps | head` should end quietly, and a guest would inherit the ignoring.
    signal::set_ignored(libc::SIGPIPE, false);
    // A monitor and its guest each work in another folder.
    if let Some(home) = launcher::home::folder("").ok().filter(|it| it.is_relative()).and_then(|it| absolute(it).ok()) {
        // SAFETY: there is one thread.
        unsafe { std::env::set_var("SOLO5_NABLA_HOME", home) };
    }
    let result = cli::serve(&std::env::args_os().collect::<Vec<_>>());
    result.map_err(launcher::say).unwrap_or(1).into()
}

/// As Docker does, it goes on after one that fails, and then gives status 1.
fn for_each<T>(items: impl IntoIterator<Item = T>, mut act: impl FnMut(T) -> Result<(), Error>) -> u8 {
    (items.into_iter().filter_map(|item| act(item).map_err(launcher::say).err()).count() > 0).into()
}

fn print_line(text: impl std::fmt::Display) -> Result<(), Error> {
    launcher::print(&format!("{text}\n")).map(drop)
}
