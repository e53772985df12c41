//! AppArmor's profiles and SELinux's labels.
//!
//! The host's kernel sees none of a guest's files, sockets or calls, so a policy on the guest's process would match
//! nothing of what its author meant. An engine's own policy only keeps a container from the host's kernel and files,
//! so that one is accepted, and any other is refused.
//!
//! An engine's AppArmor profile is then put on the guest's process. Its SELinux label is not: `container_t` may use
//! only what has a container's label, and the guest lives on the core's file, the packed root, and the memory and
//! sockets of helpers, none of which has one.

use std::fs;

use super::{Error, Process};

const DEFAULT_PROFILES: [&str; 5] =
    ["unconfined", "docker-default", "cri-containerd.apparmor.d", "crio-default", "nerdctl-default"];
/// podman's and older CRI-O's are followed by a version.
const VERSIONED_PROFILES: [&str; 2] = ["containers-default-", "crio-default-"];
const DEFAULT_TYPES: [&str; 6] =
    ["container_t", "container_init_t", "container_kvm_t", "spc_t", "container_runtime_t", "unconfined_t"];

fn is_default_profile(name: &str) -> bool {
    let is_version = |rest: &str| rest.starts_with(|it: char| it.is_ascii_digit()) && rest.contains('.');
    DEFAULT_PROFILES.contains(&name)
        || VERSIONED_PROFILES.iter().any(|it| name.strip_prefix(it).is_some_and(is_version))
}

fn host_has_apparmor() -> bool {
    fs::read("/sys/module/apparmor/parameters/enabled").is_ok_and(|text| text.starts_with(b"Y"))
}

/// A bundle may have been written for another host, so the profile is passed over on one without AppArmor.
pub fn profile_to_apply(process: &Process) -> Option<&str> {
    Some(process.apparmor_profile.as_str()).filter(|name| !["", "unconfined"].contains(name) && host_has_apparmor())
}

pub fn check(Process { apparmor_profile: profile, selinux_label: label, .. }: &Process) -> Result<(), Error> {
    if !profile.is_empty() && !is_default_profile(profile) {
        return Err(Error::AppArmor(profile.clone()));
    }
    if !label.is_empty() && !label.split(':').nth(2).is_some_and(|kind| DEFAULT_TYPES.contains(&kind)) {
        return Err(Error::SeLinux(label.clone()));
    }
    Ok(())
}
