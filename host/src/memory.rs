//! How much memory the host has, in bytes.

use std::fmt::Display;
use std::fs;
use std::path::Path;

/// Without swap.
pub fn total() -> u64 {
    let host = rustix::system::sysinfo();
    host.totalram * u64::from(host.mem_unit)
}

pub fn total_with_swap() -> u64 {
    let host = rustix::system::sysinfo();
    (host.totalram + host.totalswap) * u64::from(host.mem_unit)
}

/// The [`total`], or less if the cgroups of the process say so. `process` is its name in `/proc`.
pub fn available_to(process: impl Display) -> u64 {
    let memberships = fs::read_to_string(format!("/proc/{process}/cgroup")).unwrap_or_default();
    cgroup_limits(&memberships, "/sys/fs/cgroup".as_ref()).fold(total(), u64::min)
}

/// Those of each cgroup and its ancestors. In a container the mount starts further down, so some may be missing.
fn cgroup_limits<'a>(memberships: &'a str, mount: &'a Path) -> impl Iterator<Item = u64> + 'a {
    let files_of = |line: &'a str| match line.split_once(':')?.1.split_once(":/")? {
        ("", path) => Some(("", path, "memory.max")),
        (controllers, path) => {
            controllers.split(',').any(|it| it == "memory").then_some(("memory", path, "memory.limit_in_bytes"))
        }
    };
    memberships.lines().filter_map(files_of).flat_map(move |(hierarchy, path, name)| {
        let read = move |cgroup| fs::read_to_string(mount.join(hierarchy).join(cgroup).join(name)).ok();
        Path::new(path).ancestors().filter_map(move |cgroup| read(cgroup)?.trim().parse().ok())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cgroup_has_the_limits_of_its_ancestors_in_either_version() {
        let mount = tempfile::tempdir().unwrap();
        for (file, limit) in [
            ("a/memory.max", "500\n"),
            ("a/b/memory.max", "max\n"),
            ("a/c/memory.max", "7\n"),
            ("memory/memory.limit_in_bytes", "900\n"),
        ] {
            fs::create_dir_all(mount.path().join(file).parent().unwrap()).unwrap();
            fs::write(mount.path().join(file), limit).unwrap();
        }
        let limits = |memberships| cgroup_limits(memberships, mount.path()).collect::<Vec<_>>();
        assert_eq!(limits("0::/a/b\n"), [500]);
        assert_eq!(limits("5:pids:/a/c\n4:cpu,memory:/outside/the/mount\n0::/\n"), [900]);
    }
}
