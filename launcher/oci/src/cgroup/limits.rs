//! A configuration's resources, as the files of each version of cgroups.

use crate::config::{BlockIo, Disk, Resources};

/// Room for the processes that serve a guest, so that the limit is what its own programs get.
const HELPERS: i64 = 8;

/// Each file with its value, in the order to write them. The controller is the part of the name before the dot.
pub fn settings(resources: &Resources, is_unified: bool) -> Vec<(&str, String)> {
    let Resources { memory, cpu, pids, block_io, unified, .. } = resources;
    let none = if is_unified { "max" } else { "-1" };
    let limit = |value: i64| (value != 0).then(|| if value < 0 { none.into() } else { value.to_string() });
    let number = |value: u64| (value != 0).then(|| value.to_string());
    let text = |value: &String| (!value.is_empty()).then(|| value.clone());
    let processes = (pids.limit != 0).then(|| match pids.limit.saturating_add(HELPERS) {
        most if pids.limit > 0 && most <= 1 << 22 => most.to_string(),
        _ => "max".into(),
    });
    let mut all = vec![("pids.max", processes), ("cpuset.cpus", text(&cpu.cpus)), ("cpuset.mems", text(&cpu.mems))];
    all.extend(disk_settings(block_io, is_unified).into_iter().map(|(file, value)| (file, Some(value))));
    let (burst, idle) = (cpu.burst.map(|it| it.to_string()), cpu.idle.map(|it| it.to_string()));
    if is_unified {
        let swap = if memory.swap > 0 {
            Some((memory.swap - memory.limit.max(0)).max(0).to_string())
        } else {
            // Lifting the limit on memory lifts that on both together, as in version 1.
            limit(if memory.swap == 0 { memory.limit.min(0) } else { memory.swap })
        };
        let period = cpu.period_or_default();
        let quota = limit(cpu.quota).or((cpu.period != 0).then(|| none.into()));
        all.extend([
            ("memory.max", limit(memory.limit)),
            ("memory.swap.max", swap),
            ("memory.low", limit(memory.reservation)),
            ("cpu.weight", (cpu.shares != 0).then(|| weight(cpu.shares).to_string())),
            ("cpu.max", quota.map(|quota| format!("{quota} {period}"))),
            ("cpu.max.burst", burst),
            ("cpu.idle", idle),
        ]);
        all.extend(unified.iter().map(|(file, value)| (file.as_str(), Some(value.clone()))));
    } else {
        all.extend([
            // The limit with swap may never be below the one without.
            ("memory.memsw.limit_in_bytes", limit(memory.swap).map(|_| none.into())),
            ("memory.limit_in_bytes", limit(memory.limit)),
            ("memory.memsw.limit_in_bytes", limit(memory.swap)),
            ("memory.soft_limit_in_bytes", limit(memory.reservation)),
            // Version 2 has no such setting. A value above the range stands for the default.
            ("memory.swappiness", memory.swappiness.filter(|it| *it <= 100).map(|it| it.to_string())),
            ("cpu.shares", number(cpu.shares)),
            ("cpu.cfs_period_us", number(cpu.period)),
            ("cpu.cfs_quota_us", limit(cpu.quota)),
            ("cpu.cfs_burst_us", burst),
            ("cpu.idle", idle),
        ]);
    }
    all.into_iter().filter_map(|(file, value)| Some((file, value?))).collect()
}

fn disk_settings(io: &BlockIo, is_unified: bool) -> Vec<(&'static str, String)> {
    let name = |disk: &Disk| format!("{}:{} ", disk.major, disk.minor);
    let weights = io.weight_device.iter().map(|disk| (name(disk), disk.weight));
    let weights = [(String::new(), io.weight)].into_iter().chain(weights).filter(|(_, weight)| *weight != 0);
    let mut all = Vec::from_iter(weights.map(|(disk, weight)| match is_unified {
        // From 10..=1000 to 1..=10000.
        true => ("io.weight", format!("{disk}{}", 1 + (u32::from(weight).max(10) - 10) * 9999 / 990)),
        false if disk.is_empty() => ("blkio.bfq.weight", weight.to_string()),
        false => ("blkio.bfq.weight_device", format!("{disk}{weight}")),
    }));
    for (disks, key, file) in [
        (&io.throttle_read_bps_device, "rbps", "blkio.throttle.read_bps_device"),
        (&io.throttle_write_bps_device, "wbps", "blkio.throttle.write_bps_device"),
        (&io.throttle_read_iops_device, "riops", "blkio.throttle.read_iops_device"),
        (&io.throttle_write_iops_device, "wiops", "blkio.throttle.write_iops_device"),
    ] {
        all.extend(disks.iter().map(|disk| match (is_unified, disk.rate) {
            (true, 0) => ("io.max", format!("{}{key}=max", name(disk))),
            (true, rate) => ("io.max", format!("{}{key}={rate}", name(disk))),
            (false, rate) => (file, format!("{}{rate}", name(disk))),
        }));
    }
    all
}

/// As runc and crun have it: a curve through the least, the default and the most of each version.
fn weight(shares: u64) -> f64 {
    let bits = (shares.clamp(2, 262_144) as f64).log2();
    10_f64.powf((bits - 1.0) * (bits + 126.0) / 612.0).ceil()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unified(json: &str) -> String {
        let resources = serde_json::from_str(json).unwrap();
        settings(&resources, true).iter().map(|(file, value)| format!("{file}={value};")).collect()
    }

    #[test]
    fn version_2_counts_swap_apart_and_has_its_own_weights() {
        let json = r#"{"memory": {"limit": 100, "swap": 150}, "cpu": {"shares": 1024, "quota": 5000}}"#;
        assert_eq!(unified(json), "memory.max=100;memory.swap.max=50;cpu.weight=100;cpu.max=5000 100000;");
        assert_eq!([1, 2, 102, 512, 2048, 262_144, u64::MAX].map(weight), [1.0, 1.0, 17.0, 59.0, 174.0, 1e4, 1e4]);
        assert_eq!(unified(r#"{"cpu": {"period": 5000}}"#), "cpu.max=max 5000;");
    }

    #[test]
    fn a_disks_limits_go_to_the_files_of_each_version() {
        let json =
            r#"{"blockIO": {"weight": 1000, "throttleWriteIOPSDevice": [{"major": 8, "minor": 16, "rate": 5}]}}"#;
        assert_eq!(unified(json), "io.weight=10000;io.max=8:16 wiops=5;");
        let expected = [("blkio.bfq.weight", "1000".into()), ("blkio.throttle.write_iops_device", "8:16 5".into())];
        assert_eq!(settings(&serde_json::from_str(json).unwrap(), false), expected);
    }

    #[test]
    fn zero_sets_nothing_and_minus_one_lifts_a_limit() {
        assert_eq!(unified(r#"{"memory": {"limit": 0}, "pids": {"limit": 0}, "cpu": null}"#), "");
        assert_eq!(
            unified(r#"{"memory": {"limit": -1}, "pids": {"limit": -1}}"#),
            "pids.max=max;memory.max=max;memory.swap.max=max;"
        );
    }
}
