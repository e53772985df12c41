//! Describes a further process for a running guest.

use nabla_spec::{Privileges, Process, capabilities};
use nabla_streams::exec::Request;

/// It is like the guest's first process, but for its arguments, and has no terminal.
pub fn request(process: &Process, arguments: Vec<Vec<u8>>) -> Request {
    let Privileges { bounding, no_new_privileges, .. } = process.privileges;
    Request {
        arguments,
        environment: process.whole_environment(),
        working_folder: process.working_folder.0.clone(),
        user: process.user.id,
        group: process.user.group,
        groups: process.user.groups.clone(),
        privileges: Privileges { no_new_privileges, ..capabilities::for_user(bounding, process.user.id) },
        umask: process.umask,
        limits: process.limits.clone(),
        terminal: false,
    }
}
