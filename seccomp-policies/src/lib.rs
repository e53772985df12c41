//! What each of our processes may ask of the kernel.
//!
//! A policy is a TOML file in this folder, and a static of the same name here. It lists the calls that are allowed:
//!
//! ```toml
//! [[rule]]
//! for = "net"                           # optional: one copy for each Subject of this kind, and none without
//! call = "read"
//! args = [{ index = 0, eq = "fd" }]     # a number, or one of the subject's values
//! why = "receives a frame"
//! ```
//!
//! An argument's test is `eq`, `mask` with `eq`, `ge`, `le` or `below`. An argument may have a lower and an upper
//! bound, but no other second test.
//!
//! ```
//! use seccomp_policies::{NABLA, Refusal, Subject};
//!
//! let rules = NABLA.rules(&[Subject::new("net", "service", [("fd", 3)])])?;
//! let filter = rules.compile(Refusal::Kill)?;
//! # assert!(filter.instructions().count() > 0);
//! # Ok::<(), seccomp_policies::Error>(())
//! ```

mod comparisons;
mod filter;
mod rules;

pub use filter::{Filter, Refusal};
use rules::{Condition, Template, Value};
pub use rules::{Policy, Rule, Rules, Subject, Test};

include!(concat!(env!("OUT_DIR"), "/policies.rs"));

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the policy '{policy}' has no rule for a '{kind}'")]
    UnknownSubject { policy: &'static str, kind: &'static str },
    #[error("the rule for {call} needs a value named '{name}'")]
    MissingValue { call: &'static str, name: &'static str },
    #[error("the filter for the policy '{0}' is longer than Linux takes; attach fewer devices")]
    TooLong(&'static str),
    #[error("libseccomp can't compile the filter: {0}")]
    Compile(#[from] libseccomp::error::SeccompError),
    #[error("can't export the system call filter: {0}")]
    Export(std::io::Error),
    #[error("the kernel refused the system call filter: {0}")]
    Install(std::io::Error),
}
