//! An OCI image's configuration, and what the store keeps of it.

use std::collections::BTreeMap;

use launcher::images::{self, Config};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::digest::Digest;
use crate::manifest::Platform;

/// Docker writes `null` for what is empty.
#[derive(Deserialize)]
pub struct Settings {
    #[serde(flatten)]
    pub platform: Platform,
    pub rootfs: Option<Root>,
    created: Option<String>,
    config: Option<Process>,
}

#[derive(Deserialize)]
pub struct Root {
    pub diff_ids: Option<Vec<Digest>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Process {
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
    env: Option<Vec<String>>,
    user: Option<String>,
    working_dir: Option<String>,
    labels: Option<BTreeMap<String, String>>,
    stop_signal: Option<String>,
    exposed_ports: Option<BTreeMap<String, IgnoredAny>>,
    volumes: Option<BTreeMap<String, IgnoredAny>>,
}

impl Settings {
    pub fn into_config(self, id: &Digest) -> Config {
        let process = self.config.unwrap_or_default();
        let filled = |text: Option<String>| text.filter(|text| !text.is_empty());
        Config {
            id: id.to_string(),
            created: self.created.as_deref().and_then(seconds_since_1970).unwrap_or_else(images::now),
            // `[""]` is how a Dockerfile clears its base's.
            entrypoint: process.entrypoint.filter(|words| words != &[""]).unwrap_or_default(),
            command: process.cmd.unwrap_or_default(),
            environment: process.env.into_iter().flatten().filter(|setting| setting.contains('=')).collect(),
            working_folder: filled(process.working_dir).map(|path| format!("/{}", path.trim_start_matches('/'))),
            user: filled(process.user),
            labels: process.labels.unwrap_or_default(),
            stop_signal: filled(process.stop_signal),
            exposed_ports: process.exposed_ports.unwrap_or_default().into_keys().collect(),
            volumes: process.volumes.unwrap_or_default().into_keys().collect(),
            ..Config::default()
        }
    }
}

/// RFC 3339.
fn seconds_since_1970(text: &str) -> Option<u64> {
    let number = |text: &str, start: usize, length: usize| text.get(start..start + length)?.parse::<i32>().ok();
    let [month, tm_mday, tm_hour, tm_min, tm_sec] = [5, 8, 11, 14, 17].map(|start| number(text, start, 2));
    // SAFETY: zeroes are a valid `tm`.
    let zero: libc::tm = unsafe { std::mem::zeroed() };
    let (tm_year, tm_mon) = (number(text, 0, 4)? - 1900, month? - 1);
    let mut time =
        libc::tm { tm_year, tm_mon, tm_mday: tm_mday?, tm_hour: tm_hour?, tm_min: tm_min?, tm_sec: tm_sec?, ..zero };
    let zone = text.get(19..)?.trim_start_matches(|it: char| it == '.' || it.is_ascii_digit());
    let east = number(zone, 1, 2).zip(number(zone, 4, 2)).map_or(0, |(hours, minutes)| hours * 60 + minutes);
    time.tm_min -= if zone.starts_with('-') { -east } else { east };
    // SAFETY: it reads and writes only `time`.
    Some(u64::try_from(unsafe { libc::timegm(&raw mut time) }).unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_read_in_any_zone() {
        for text in ["2024-02-29T12:00:00Z", "2024-02-29T13:30:00.123456789+01:30", "2024-02-29T07:00:00-05:00"] {
            assert_eq!(seconds_since_1970(text), Some(1_709_208_000), "{text}");
        }
        assert_eq!(["0001-01-01T00:00:00Z", "yesterday"].map(seconds_since_1970), [Some(0), None]);
    }
}
