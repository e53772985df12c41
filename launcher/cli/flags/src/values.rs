//! Reads the values of those flags that have a small syntax of their own.

use std::ffi::OsString;
use std::net::IpAddr;
use std::os::unix::ffi::OsStrExt;

use nabla_spec::instance::log;
use nabla_spec::{BlockSource, MIB, TapSource, cpus, size};
use solo5_abi::fork::MOST_PROCESSES;

use crate::options::SeccompSource;
use crate::scan::Given;
use crate::{Options, Problem};

/// Docker's least.
const MIN_MEMORY: u64 = 6 * MIB;

pub fn memory_limit(given: &Given) -> Result<Option<u64>, Problem> {
    given.read("0 for no limit, or a size from 6m to 8t, such as 512m", |text| match size::bytes(text)? {
        0 => Some(None),
        bytes => (bytes >= MIN_MEMORY).then(|| Some(bytes.next_multiple_of(MIB))),
    })
}

/// As for Docker, 0 and -1 set no limit of their own.
pub fn pids_limit(given: &Given) -> Result<Option<u32>, Problem> {
    let text = given.value()?.to_string_lossy();
    let limit = if text == "-1" { Some(0) } else { text.parse().ok().filter(|limit| *limit <= MOST_PROCESSES) };
    Ok(Some(limit.ok_or(Problem::PidsLimit)?).filter(|limit| *limit != 0))
}

/// As for Docker, an empty one is no limit.
pub fn cpu_list(given: &Given) -> Result<Option<String>, Problem> {
    if given.value_or_empty()?.is_empty() {
        return Ok(None);
    }
    given.read("CPUs' numbers and ranges, such as 0-3,8", |text| cpus::parse_list(text).map(|_| Some(text.into())))
}

pub fn tap(text: &str) -> Option<TapSource> {
    match text.strip_prefix('@') {
        Some(number) => number.parse().ok().filter(|number| *number >= 0).map(TapSource::Inherited),
        None if text.len() < libc::IFNAMSIZ && !text.contains(|it: char| it.is_control() || " /:".contains(it)) => {
            Some(TapSource::Named(text.into()))
        }
        None => None,
    }
}

pub fn mac(text: &str) -> Option<[u8; 6]> {
    let byte = |part: &str| {
        let is_hex = (1..=2).contains(&part.len()) && part.bytes().all(|digit| digit.is_ascii_hexdigit());
        u8::from_str_radix(part, 16).ok().filter(|_| is_hex)
    };
    text.split(':').map(byte).collect::<Option<Vec<_>>>()?.try_into().ok()
}

/// `FILE` or `volume:VOL`.
pub fn block_source(given: &Given) -> Result<BlockSource, Problem> {
    match given.value()?.as_bytes().strip_prefix(b"volume:") {
        Some(name) => Ok(BlockSource::Volume(String::from_utf8_lossy(name).into())),
        None => given.path().map(BlockSource::File),
    }
}

pub fn sector_size(given: &Given) -> Result<u32, Problem> {
    let is_valid = |size: &u32| size.is_power_of_two() && (512..=32768).contains(size);
    given.read("a power of two from 512 to 32768", |text| text.parse().ok().filter(is_valid))
}

pub fn absolute_path(given: &Given) -> Result<OsString, Problem> {
    let path = Some(given.value()?).filter(|path| path.as_bytes().starts_with(b"/"));
    Ok(path.ok_or(Problem::Expected("an absolute path"))?.into())
}

/// As in Docker, an empty one leaves the image's.
pub fn user(given: &Given) -> Result<Option<String>, Problem> {
    let text = given.value_or_empty()?.to_str().ok_or(Problem::Expected("USER or USER:GROUP"))?;
    Ok((!text.is_empty()).then(|| text.into()))
}

fn is_host_name(text: &str, longest: usize) -> bool {
    (1..=longest).contains(&text.len()) && text.chars().all(|it| it.is_ascii_alphanumeric() || "._-".contains(it))
}

pub fn host_name(text: &str) -> Option<String> {
    is_host_name(text, 64).then(|| text.into())
}

/// `NAME:ADDRESS` or `NAME=ADDRESS`.
pub fn host_entry(text: &str) -> Option<(String, IpAddr)> {
    let (name, address) = text.split_once(['=', ':']).filter(|(name, _)| is_host_name(name, 253))?;
    Some((name.into(), address.trim_matches(['[', ']']).parse().ok()?))
}

pub fn set_security_option(options: &mut Options, given: &Given) -> Result<(), Problem> {
    let option = given.read("UTF-8", Some)?;
    match option.split_once(['=', ':']).unwrap_or((option, "")) {
        ("no-new-privileges", value @ ("" | "true" | "false")) => options.no_new_privileges = value != "false",
        // A guest has none of the calls that Docker's own profile is there to deny.
        ("seccomp", "unconfined" | "builtin") => options.seccomp = None,
        ("seccomp", text) if text.starts_with('{') => options.seccomp = Some(SeccompSource::Text(text.into())),
        ("seccomp", path) => options.seccomp = Some(SeccompSource::File(given.shell.path(path.as_ref())?)),
        ("apparmor" | "systempaths", "unconfined") | ("label", "disable") => {}
        _ => return Err(Problem::Expected("no-new-privileges or seccomp=FILE; a guest has no AppArmor or SELinux")),
    }
    Ok(())
}

pub fn label(text: &str) -> Option<(String, String)> {
    let (key, value) = text.split_once('=').unwrap_or((text, ""));
    (!key.is_empty()).then(|| (key.into(), value.into()))
}

pub fn set_log_option(bounds: &mut log::Bounds, given: &Given) -> Result<(), Problem> {
    given.read("max-size=SIZE, from 1k up, or max-file=N, from 1 to 100", |text| {
        match text.split_once('=')? {
            ("max-size", text) => bounds.size = size::bytes(text).filter(|it| *it >= log::MIN_SIZE)?,
            ("max-file", text) => bounds.files = text.parse().ok().filter(|it| (1..=log::MAX_FILES).contains(it))?,
            _ => return None,
        }
        Some(())
    })
}

/// `OS[/ARCHITECTURE[/VARIANT]]`, or the architecture alone.
pub fn platform(text: &str) -> Option<()> {
    let text = text.to_ascii_lowercase();
    let rest = text.strip_prefix("linux/").unwrap_or(&text);
    let (architecture, variant) = rest.split_once('/').unwrap_or((rest, "v1"));
    let is_ours = ["amd64", "x86_64", "x86-64"].contains(&architecture) && ["v1", "v2", "v3", "v4"].contains(&variant);
    (text == "linux" || is_ours).then_some(())
}

/// In nanoseconds.
pub fn duration(given: &Given) -> Result<u64, Problem> {
    given.read("a time from 1ms up, such as 30s or 1m30s", |text| {
        humantime::parse_duration(text).ok()?.as_nanos().try_into().ok().filter(|it| !(1..1_000_000).contains(it))
    })
}
