//! A command's output and status.

use std::fmt::Display;
use std::io::{self, Write};

use nabla_host::text::say;

use crate::Error;

/// Returns status 0.
pub fn print(text: &str) -> Result<u8, Error> {
    let mut stdout = io::stdout();
    stdout.write_all(text.as_bytes())?;
    Ok(stdout.flush().map(|()| 0)?)
}

pub fn print_line(text: impl Display) -> Result<(), Error> {
    print(&format!("{text}\n")).map(drop)
}

/// As Docker does, it goes on after one that fails, and then gives status 1.
pub fn for_each<T>(items: impl IntoIterator<Item = T>, mut act: impl FnMut(T) -> Result<(), Error>) -> u8 {
    (items.into_iter().filter_map(|item| act(item).map_err(say).err()).count() > 0).into()
}

pub fn is_confirmed(warning: &str) -> io::Result<bool> {
    write!(io::stderr(), "WARNING! {warning}\nAre you sure you want to continue? [y/N] ")?;
    let answer = io::stdin().lines().next().transpose()?.unwrap_or_default();
    Ok(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()))
}
