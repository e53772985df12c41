//! Which of the host's CPUs this process may use, and how many of them its cgroups pay for.
//!
//! `std::thread::available_parallelism` rounds a quota down, and reads the table of mounts, which is slow for a start.

use std::path::Path;

use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::cgroups::{self, Cgroup, Cgroups};

/// Their numbers, in order. None if the process has ended, or the host has more CPUs than a [`CpuSet`] holds.
pub fn allowed_to(process: Option<Pid>) -> Option<Vec<usize>> {
    let set = sched_getaffinity(process).ok()?;
    Some((0..CpuSet::MAX_CPU).filter(|cpu| set.is_set(*cpu)).take(set.count() as usize).collect())
}

/// This process's.
pub fn allowed() -> Vec<usize> {
    allowed_to(None).unwrap_or_else(|| (0..CpuSet::MAX_CPU).collect())
}

/// The least quota of a process's cgroups, in whole CPUs.
pub fn quota(process: &Cgroups) -> Option<u32> {
    cgroup_quota(process.memberships(), cgroups::MOUNT.as_ref())
}

/// How many CPUs it takes to use up so much time in each period. None for no limit.
pub fn to_use_up(time: i64, period: u64) -> Option<u32> {
    let time = u64::try_from(time).ok().filter(|time| *time != 0 && period != 0)?;
    Some(time.div_ceil(period).try_into().unwrap_or(u32::MAX))
}

fn cgroup_quota(memberships: &str, mount: &Path) -> Option<u32> {
    let quota = |cgroup: Cgroup| {
        if cgroup.is_unified {
            let both = cgroup.read("cpu.max")?;
            let (time, period) = both.trim().split_once(' ')?;
            return to_use_up(time.parse().ok()?, period.parse().ok()?);
        }
        let time = cgroup.read("cpu.cfs_quota_us")?.trim().parse().ok().filter(|time| *time > 0)?;
        to_use_up(time, cgroup.read("cpu.cfs_period_us")?.trim().parse().ok()?)
    };
    cgroups::lineage("cpu", memberships, mount).filter_map(quota).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_quota_above_a_cgroup_is_rounded_up_in_either_version() {
        let mount = cgroups::mount_with(&[
            ("a/cpu.max", "250000 100000\n"),
            ("a/b/cpu.max", "max 100000\n"),
            ("a/c/cpu.max", "1000 100000\n"),
            ("cpu/cpu.cfs_quota_us", "-1\n"),
            ("cpu/a/cpu.cfs_quota_us", "100000\n"),
            ("cpu/a/cpu.cfs_period_us", "50000\n"),
        ]);
        let quota = |memberships| cgroup_quota(memberships, mount.path());
        assert_eq!(["0::/a/b\n", "0::/a/c\n", "0::/\n", ""].map(quota), [Some(3), Some(1), None, None]);
        assert_eq!(quota("3:cpuset:/\n2:cpu,cpuacct:/a/b\n0::/a/c\n"), Some(2));
        assert_eq!(quota("2:cpu:/\n0::/a\n"), None);
    }
}
