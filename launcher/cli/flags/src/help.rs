//! The text of `--help`, made from the table of flags.

use std::fmt::Write;

use crate::{FLAGS, Flag, Form, Scope};

pub const VERSION: &str = concat!("solo5-nabla ", env!("CARGO_PKG_VERSION"), "\n");

/// A command that takes the flags of `run`.
pub struct Page {
    pub command: &'static str,
    pub arguments: &'static str,
    pub purpose: &'static str,
    pub scopes: &'static [Scope],
    pub takes_json: bool,
}

const ALL: &[Scope] = &[Scope::AnyGuest, Scope::Linux, Scope::Instance];
pub const RUN: Page = Page {
    command: "run",
    arguments: "[OPTIONS] [--] FILE|IMAGE [ARGS...]",
    purpose: "Start a guest",
    scopes: ALL,
    takes_json: false,
};
pub const CREATE: Page = Page { command: "create", purpose: "Make an instance, for `start` to start", ..RUN };
pub const POLICY: Page = Page {
    command: "policy",
    arguments: "[--json] [OPTIONS] [--] FILE|IMAGE",
    purpose: "Print the system calls that a guest would be allowed",
    scopes: &[Scope::AnyGuest, Scope::Linux],
    takes_json: true,
};

impl Page {
    pub fn usage(&self) -> String {
        format!("solo5-nabla {} {}", self.command, self.arguments)
    }

    pub fn text(&self) -> String {
        let sections: Vec<_> = self.scopes.iter().map(|scope| section(*scope)).collect();
        format!("{}\n\nUsage: {}\n\n{}", self.purpose, self.usage(), sections.join("\n"))
    }
}

impl Scope {
    pub fn heading(self) -> &'static str {
        match self {
            Self::AnyGuest => "Options",
            Self::Linux => "Options for an image of Linux programs",
            Self::Instance => "Options for an instance, which `ps` lists; -p makes one too",
        }
    }

    /// Those that `--help` lists.
    pub fn flags(self) -> impl Iterator<Item = &'static Flag> {
        FLAGS.iter().filter(move |flag| flag.scope == self && !flag.help.is_empty())
    }
}

pub fn section(scope: Scope) -> String {
    scope.flags().fold(format!("{}:\n", scope.heading()), |mut text, flag| {
        let short = flag.short.map(|letter| format!("-{}, ", char::from(letter))).unwrap_or_default();
        let value = match flag.form {
            Form::Switch | Form::Boolean => String::new(),
            Form::Value(name) => format!(" {name}"),
            Form::Attached(name) => format!("={name}"),
            Form::Device(name) => format!(":NAME={name}"),
            Form::DeviceSwitch => ":NAME".into(),
        };
        _ = writeln!(text, "  {:<33}  {}", format!("{short}--{}{value}", flag.long), flag.help);
        text
    })
}
