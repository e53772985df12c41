//! Makes a process that has no parent into what the host asked for.

use alloc::rc::Rc;
use alloc::vec::Vec;

use libos_launch::Privileges;
use linux_raw_sys::general::AT_FDCWD;

use super::Command;
use crate::security::{Credentials, Filter, Ids, Limit};
use crate::tty::Context;
use crate::{Errno, Result};

/// With the guest's limits, umask and seccomp profile.
pub fn become_user(user: u32, group: u32, groups: &[u32], privileges: &Privileges, cx: &Context) -> Result<()> {
    let launch = &cx.machine().launch;
    impose(launch.umask, &launch.limits, cx);
    cx.thread().credentials.replace(Rc::new(Credentials {
        user: Ids::all(user),
        group: Ids::all(group),
        groups: groups.into(),
        capabilities: privileges.into(),
        no_new_privileges: privileges.no_new_privileges,
        filter: launch.restrictions.seccomp.as_ref().map(Filter::of_profile).transpose()?.map(Rc::new),
        is_secure: false,
    }));
    Ok(())
}

pub fn impose(umask: Option<u32>, limits: &[libos_launch::Limit], cx: &Context) {
    let process = cx.process();
    umask.inspect(|mask| process.directories.current().umask.set(mask & 0o777));
    for wanted in limits {
        process.limits.impose(wanted.resource, Limit { current: wanted.current, maximum: wanted.maximum });
    }
}

/// As `execvp` does.
pub fn execute(arguments: &[Vec<u8>], environment: &[Vec<u8>], cx: &mut Context) -> Result<()> {
    let name = &arguments[0];
    let search = environment.iter().find_map(|variable| variable.strip_prefix(b"PATH="));
    let paths: Vec<Vec<u8>> = if name.contains(&b'/') {
        alloc::vec![name.clone()]
    } else {
        let folders = search.unwrap_or(b"/usr/local/bin:/usr/bin:/bin").split(|&byte| byte == b':');
        folders.map(|folder| [if folder.is_empty() { b"." } else { folder }, b"/", name].concat()).collect()
    };
    let mut failure = Errno::ENOENT;
    for path in paths {
        let (arguments, environment) = (arguments.to_vec(), environment.to_vec());
        match super::execute(Command { directory: AT_FDCWD, path, flags: 0, arguments, environment }, cx) {
            Err(Errno::ENOENT | Errno::ENOTDIR) => {}
            Err(Errno::EACCES) => failure = Errno::EACCES,
            outcome => return outcome,
        }
    }
    Err(failure)
}
