//! Reads and checks a Solo5 unikernel's ELF file, which is hostile input.
//!
//! [`Notes`] says what the file is, whichever tender it was linked for. [`Layout`] says how it lies in memory.

#![forbid(unsafe_code)]

mod domains;
mod elf;
mod layout;
mod notes;

pub use domains::{Domain, Domains};
pub use elf::{Elf, Source};
pub use layout::{Layout, MAX_SEGMENTS, PAGE, Segment};
pub use notes::{Device, DeviceKind, Notes, is_device_name};

/// Each message reads on from the file's name.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("can't be read: {0}")]
    Read(#[from] std::io::Error),
    #[error("is not an ELF file, so it is not a unikernel")]
    NotElf,
    #[error("is not a 64-bit x86 executable")]
    Foreign,
    #[error("is truncated: the file is too short for its {0}")]
    Truncated(&'static str),
    #[error("is not a Solo5 unikernel of release 0.6 or later: it has no ABI note")]
    NoAbiNote,
    #[error("has no manifest; link it with the output of `solo5-elftool gen-manifest`")]
    NoManifest,
    #[error("has a manifest of version {0}, and only version 1 is known")]
    ManifestVersion(u32),
    #[error("declares {0} devices, and the limit is 63")]
    TooManyDevices(u32),
    #[error("declares {0} protection domains, and the processor has keys for 12; merge some of them")]
    TooManyDomains(u64),
    #[error("declares its protection domains in version {0} of their format, and only version 1 is known")]
    DomainVersion(u64),
    #[error("gives its domain '{0}' a stack or heap of no size, or of over 1 TiB")]
    DomainSize(String),
    #[error("has variables for a protection domain that it doesn't define; check the domains' names")]
    UndefinedDomain,
    #[error("is inconsistent: {0}")]
    Inconsistent(&'static str),
    #[error("is inconsistent: the segment at {address:#x} {problem}")]
    BadSegment { address: u64, problem: &'static str },
}
