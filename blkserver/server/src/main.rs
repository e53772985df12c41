//! The storage server. A supervisor holds the rings and the disks; a confined worker, which it replaces at need,
//! serves them. `private` serves one guest's files, and `shared` carves volumes out of a `store`.

mod commands;
mod extents;
mod foreign;
mod ledger;
mod orders;
mod private;
mod shared;
mod store;
mod supervisor;
mod worker;

use std::io::{self, Write};
use std::process::ExitCode;

use nabla_host::text::Shown;

fn main() -> ExitCode {
    match commands::run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            say(format!("{error:#}"));
            ExitCode::FAILURE
        }
    }
}

/// Prints one line. A server goes on when nobody reads its messages.
fn say(message: impl AsRef<str>) {
    let _ = io::stderr().write_all(format!("solo5-blkserver: {}\n", Shown(message.as_ref())).as_bytes());
}

#[expect(clippy::cast_possible_truncation, reason = "x86-64 only")]
const fn to_usize(value: u64) -> usize {
    value as usize
}

/// Makes a property test try the same cases on every run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}
