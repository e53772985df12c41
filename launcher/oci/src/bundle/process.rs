//! A configuration's process, for a container's first and for `exec`.

use std::io::Read;

use nabla_host::text::{Shown, say};
use nabla_spec::{Bytes, Limit, Privileges, Process, User, capabilities, environment, limits};

use super::error::{Error, Result};
use super::view::View;
use crate::config::{self, Rlimit};

const LONGEST_PASSWD: u64 = 16 << 20;

pub fn describe(process: &config::Process, view: &View) -> Result<Process> {
    let config::User { uid, gid, umask, additional_gids } = process.user.clone();
    let home = process.variable("HOME").map_or_else(|| home_of(uid, view), Into::into);
    let mut variables = Vec::new();
    environment::apply(&mut variables, process.env.iter().cloned().map(String::into_bytes));
    Ok(Process {
        arguments: process.args.iter().map(Bytes::new).collect(),
        environment: variables.into_iter().map(Bytes).collect(),
        working_folder: Bytes::new(process.working_folder()),
        user: User { id: uid, group: gid, groups: additional_gids, home },
        privileges: privileges(process),
        umask,
        limits: process.rlimits.iter().map(limit).collect::<Result<_>>()?,
        terminal: process.terminal,
    })
}

fn home_of(user: u32, view: &View) -> String {
    let mut passwd = Vec::new();
    _ = view.open("/etc/passwd").and_then(|file| file.take(LONGEST_PASSWD).read_to_end(&mut passwd));
    User::find(&user.to_string(), &String::from_utf8_lossy(&passwd), "").map_or("/".into(), |user| user.home)
}

/// As for runc, a process has no capability that isn't listed. The specification has an unknown one passed over.
fn privileges(process: &config::Process) -> Privileges {
    let sets = process.capabilities.clone().unwrap_or_default();
    let bit = |name: &String| {
        capabilities::bit(name).unwrap_or_else(|| {
            say(format_args!("a guest has no capability '{}' to give", Shown(name)));
            0
        })
    };
    let set = |names: &[String]| names.iter().fold(0, |set, name| set | bit(name));
    Privileges {
        bounding: set(&sets.bounding),
        effective: set(&sets.effective),
        permitted: set(&sets.permitted),
        inheritable: set(&sets.inheritable),
        ambient: set(&sets.ambient),
        no_new_privileges: process.no_new_privileges,
    }
}

fn limit(Rlimit { r#type, soft, hard }: &Rlimit) -> Result<Limit> {
    match r#type.strip_prefix("RLIMIT_").and_then(limits::resource) {
        Some(resource) if soft <= hard => Ok(Limit { resource, current: *soft, maximum: *hard }),
        Some(_) => Err(Error::SoftLimit(r#type.clone())),
        None => Err(Error::UnknownLimit(r#type.clone())),
    }
}
