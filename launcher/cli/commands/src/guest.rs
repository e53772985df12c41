//! `run` where it makes an instance, `create` and `policy`, whose flags `nabla-flags` reads.

use std::ffi::OsString;

use nabla_flags::help::{self, Page};
use nabla_flags::{Dialect, Options, Pull, Request, Shell};
use nabla_host::text::say;
use nabla_instances::run::{NewInstance, Outcome};
use nabla_runtime::Guest;
use seccomp_policies::Rule;
use serde_json::json;

use crate::Error;
use crate::output::{print, print_line};

const CONDITIONS: &str = "A call must also be a 64-bit one, come from the core's own `syscall` instruction, and carry the \
                          core's secret.\nAny other call is reported, and ends the guest with status 159.\n";

fn with_options(
    page: &Page,
    words: &[OsString],
    then: impl FnOnce(Options, &Shell) -> Result<u8, Error>,
) -> Result<u8, Error> {
    let shell = Shell::current();
    match nabla_flags::parse(words, Dialect::Run, &shell)? {
        Request::Guest(options) => then(*options, &shell),
        Request::Help => print(&page.text()),
        Request::Version => print(help::VERSION),
    }
}

pub fn run(words: &[OsString]) -> Result<u8, Error> {
    let outcome =
        with_options(&help::RUN, words, |options, shell| match NewInstance::describe(options, shell)?.run()? {
            Outcome::Detached { id } => print_line(id).map(|()| 0),
            Outcome::Ended(status) => Ok(status),
        });
    outcome.or_else(|error| {
        let status = match &error {
            // The guest has run.
            Error::Output(_) | Error::Instance(nabla_instances::Error::Output(_)) => return Err(error),
            Error::Instance(nabla_instances::Error::Boot(cause)) => cause.status(),
            _ => nabla_flags::failure_status(words),
        };
        say(error);
        Ok(status)
    })
}

pub fn create(words: &[OsString]) -> Result<u8, Error> {
    with_options(&help::CREATE, words, |options, shell| {
        print_line(NewInstance::describe(options, shell)?.create()?.record.id).map(|()| 0)
    })
}

pub fn policy(words: &[OsString]) -> Result<u8, Error> {
    let is_json = words.first().is_some_and(|word| word == "--json");
    with_options(&help::POLICY, &words[is_json.into()..], |mut options, shell| {
        options.pull = Some(Pull::Never);
        nabla_instances::volumes_from::inherit(&mut options, shell)?;
        let (spec, image) = options.into_spec(shell)?;
        let rules = Guest::prepare(&spec, image)?.rules()?;
        if !is_json {
            return print(&format!("{rules}{CONDITIONS}"));
        }
        let rule = |rule: &Rule| json!({"call": rule.call, "conditions": rule.arguments(), "why": rule.reason()});
        let listed: Vec<_> = rules.iter().map(rule).collect();
        print(&format!("{:#}\n", json!({"policy": rules.policy(), "calls": rules.calls(), "rules": listed})))
    })
}
