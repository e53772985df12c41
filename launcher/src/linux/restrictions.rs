//! The options of `run` that say what an image's programs may do.

use std::fs::File;
use std::io::Read;

use libos_launch::{Limit, Privileges, Restrictions};

use super::capabilities::Choice;
use super::seccomp::Profile;
use crate::flag::Flag;

const LARGEST_PROFILE: u64 = 1 << 20;
/// From 0 up, each without its `RLIMIT_`.
const RESOURCES: &str =
    "CPU FSIZE DATA STACK CORE RSS NPROC NOFILE MEMLOCK AS LOCKS SIGPENDING MSGQUEUE NICE RTPRIO RTTIME";

#[derive(Default)]
pub struct RestrictionOptions {
    pub capabilities: Choice,
    no_new_privileges: bool,
    /// With its text.
    profile: Option<(Profile, String)>,
    pub limits: Vec<Limit>,
    pub read_only_root: bool,
}

/// Its number. The name may be in either case.
pub fn resource(name: &str) -> Option<u32> {
    RESOURCES.split(' ').zip(0..).find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|(_, number)| number)
}

fn limit(text: &str) -> Option<Limit> {
    let (name, values) = text.split_once('=')?;
    let (soft, hard) = values.split_once(':').unwrap_or((values, values));
    let number = |text: &str| if text == "-1" { Some(u64::MAX) } else { text.parse().ok() };
    let limit = Limit { resource: resource(name)?, current: number(soft)?, maximum: number(hard)? };
    (limit.current <= limit.maximum).then_some(limit)
}

/// As for Docker's daemon, `source` may be the profile itself in place of a file's name.
fn read_profile(source: &str) -> Result<(Profile, String), String> {
    let mut text = String::new();
    if source.starts_with('{') {
        text.push_str(source);
    } else {
        let read = File::open(source).and_then(|file| file.take(LARGEST_PROFILE + 1).read_to_string(&mut text));
        read.map_err(|cause| format!("can't read the profile: {cause}"))?;
    }
    if text.len() as u64 > LARGEST_PROFILE {
        return Err("the profile is larger than the limit of 1 MiB".into());
    }
    let malformed =
        |cause: serde_json::Error| format!("the profile is malformed: {}", nabla_host::text::Shown(cause.to_string()));
    Ok((serde_json::from_str(&text).map_err(malformed)?, text.trim_start().into()))
}

impl RestrictionOptions {
    /// False if the option is not one of these.
    pub fn add(&mut self, flag: &Flag) -> Result<bool, String> {
        const CAPABILITY: &str = "a capability such as NET_ADMIN, or ALL";
        const LIMIT: &str = "NAME=SOFT[:HARD] such as nofile=1024:4096, with SOFT at most HARD";
        let Choice { added, dropped, is_privileged } = &mut self.capabilities;
        match flag.option {
            "--cap-add" => *added = flag.read(CAPABILITY, |name| added.and(name))?,
            "--cap-drop" => *dropped = flag.read(CAPABILITY, |name| dropped.and(name))?,
            "--privileged" => *is_privileged = flag.boolean()?,
            "--read-only" => self.read_only_root = flag.boolean()?,
            "--ulimit" => self.limits.push(flag.read(LIMIT, limit)?),
            "--security-opt" => self.secure(flag.read("UTF-8", Some)?).map_err(|problem| flag.bad(&problem))?,
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn secure(&mut self, option: &str) -> Result<(), String> {
        match option.split_once(['=', ':']).unwrap_or((option, "")) {
            ("no-new-privileges", value @ ("" | "true" | "false")) => self.no_new_privileges = value != "false",
            // A guest has none of the calls that Docker's own profile is there to deny.
            ("seccomp", "unconfined" | "builtin") => self.profile = None,
            ("seccomp", source) => self.profile = Some(read_profile(source)?),
            ("apparmor" | "systempaths", "unconfined") | ("label", "disable") => {}
            _ => return Err("expected no-new-privileges or seccomp=FILE; a guest has no AppArmor or SELinux".into()),
        }
        Ok(())
    }

    /// The option that gives the same seccomp profile without its file.
    pub fn profile_in_one_word(&self) -> Option<String> {
        self.profile.as_ref().map(|(_, text)| format!("--security-opt=seccomp={text}"))
    }

    pub fn privileges(&self, user: u32) -> Privileges {
        Privileges { no_new_privileges: self.no_new_privileges, ..self.capabilities.for_user(user) }
    }

    /// As under Docker, any user may bind any port.
    pub fn restrictions(&self) -> Result<Restrictions, String> {
        let seccomp = self.profile.as_ref().map(|(profile, _)| profile.compile(self.privileges(0).bounding));
        let seccomp = seccomp.transpose().map_err(|problem| format!("can't use the seccomp profile: {problem}"))?;
        Ok(Restrictions { seccomp, ..Restrictions::default() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_is_read_as_docker_reads_it() {
        assert_eq!(limit("nofile=5"), Some(Limit { resource: 7, current: 5, maximum: 5 }));
        assert_eq!(limit("cpu=1:-1"), Some(Limit { resource: 0, current: 1, maximum: u64::MAX }));
        for text in ["", "nofile", "nofile=", "files=1", "cpu=2:1", "cpu=-1:1", "cpu=-2", "cpu=1:2:3", "cpu=1k"] {
            assert_eq!(limit(text), None, "{text}");
        }
    }
}
