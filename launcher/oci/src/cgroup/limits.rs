//! A configuration's resources, as the files of each version of cgroups.

use crate::config::Resources;

/// Room for the processes that serve a guest, so that the limit is what its own programs get.
const HELPERS: i64 = 8;

/// Each file with its value, in the order to write them. The controller is the part of the name before the dot.
pub fn settings(resources: &Resources, is_unified: bool) -> Vec<(&str, String)> {
    let Resources { memory, cpu, pids, unified } = resources;
    let none = if is_unified { "max" } else { "-1" };
    let limit = |value: i64| (value != 0).then(|| if value < 0 { none.into() } else { value.to_string() });
    let number = |value: u64| (value != 0).then(|| value.to_string());
    let text = |value: &String| (!value.is_empty()).then(|| value.clone());
    let processes = (pids.limit != 0).then(|| match pids.limit.saturating_add(HELPERS) {
        most if pids.limit > 0 && most <= 1 << 22 => most.to_string(),
        _ => "max".into(),
    });
    let mut all = vec![("pids.max", processes), ("cpuset.cpus", text(&cpu.cpus)), ("cpuset.mems", text(&cpu.mems))];
    if is_unified {
        let swap = if memory.swap > 0 {
            Some((memory.swap - memory.limit.max(0)).max(0).to_string())
        } else {
            // Lifting the limit on memory lifts that on both together, as in version 1.
            limit(if memory.swap == 0 { memory.limit.min(0) } else { memory.swap })
        };
        let period = if cpu.period == 0 { 100_000 } else { cpu.period };
        let quota = limit(cpu.quota).or((cpu.period != 0).then(|| none.into()));
        all.extend([
            ("memory.max", limit(memory.limit)),
            ("memory.swap.max", swap),
            ("memory.low", limit(memory.reservation)),
            ("cpu.weight", (cpu.shares != 0).then(|| weight(cpu.shares).to_string())),
            ("cpu.max", quota.map(|quota| format!("{quota} {period}"))),
        ]);
        all.extend(unified.iter().map(|(file, value)| (file.as_str(), Some(value.clone()))));
    } else {
        all.extend([
            // The limit with swap may never be below the one without.
            ("memory.memsw.limit_in_bytes", limit(memory.swap).map(|_| none.into())),
            ("memory.limit_in_bytes", limit(memory.limit)),
            ("memory.memsw.limit_in_bytes", limit(memory.swap)),
            ("memory.soft_limit_in_bytes", limit(memory.reservation)),
            ("cpu.shares", number(cpu.shares)),
            ("cpu.cfs_period_us", number(cpu.period)),
            ("cpu.cfs_quota_us", limit(cpu.quota)),
        ]);
    }
    all.into_iter().filter_map(|(file, value)| Some((file, value?))).collect()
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
    fn zero_sets_nothing_and_minus_one_lifts_a_limit() {
        assert_eq!(unified(r#"{"memory": {"limit": 0}, "pids": {"limit": 0}, "cpu": null}"#), "");
        assert_eq!(
            unified(r#"{"memory": {"limit": -1}, "pids": {"limit": -1}}"#),
            "pids.max=max;memory.max=max;memory.swap.max=max;"
        );
    }
}
