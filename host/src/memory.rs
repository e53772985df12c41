//! How much memory the host has, in bytes.

use std::path::Path;

use crate::cgroups::{self, Cgroup, Cgroups};

/// Without swap.
pub fn total() -> u64 {
    let host = rustix::system::sysinfo();
    host.totalram * u64::from(host.mem_unit)
}

pub fn total_with_swap() -> u64 {
    let host = rustix::system::sysinfo();
    (host.totalram + host.totalswap) * u64::from(host.mem_unit)
}

/// The [`total`], or less if the cgroups of the process say so.
pub fn available_to(process: &Cgroups) -> u64 {
    cgroup_limits(process.memberships(), cgroups::MOUNT.as_ref()).fold(total(), u64::min)
}

fn cgroup_limits(memberships: &str, mount: &Path) -> impl Iterator<Item = u64> {
    let limit = |it: Cgroup| it.read(if it.is_unified { "memory.max" } else { "memory.limit_in_bytes" });
    cgroups::lineage("memory", memberships, mount).filter_map(move |cgroup| limit(cgroup)?.trim().parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cgroup_has_the_limits_of_its_ancestors_in_either_version() {
        let mount = cgroups::mount_with(&[
            ("a/memory.max", "500\n"),
            ("a/b/memory.max", "max\n"),
            ("a/c/memory.max", "7\n"),
            ("memory/memory.limit_in_bytes", "900\n"),
        ]);
        let limits = |memberships| cgroup_limits(memberships, mount.path()).collect::<Vec<_>>();
        assert_eq!(limits("0::/a/b\n"), [500]);
        assert_eq!(limits("5:pids:/a/c\n4:cpu,memory:/outside/the/mount\n0::/\n"), [900]);
    }
}
