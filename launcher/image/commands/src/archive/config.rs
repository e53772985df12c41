//! An OCI image's configuration, and what the store keeps of it.

use std::collections::BTreeMap;

use nabla_image::{Config, HealthCheck, Sandbox};
use oci_spec::image::{self as oci, Arch, Os};
use serde::Deserialize;

use super::digest::Digest;
use super::error::{Error, Result};

/// oci-spec's `ImageConfiguration` would refuse an image without layers, for which Docker leaves `diff_ids` out and
/// podman writes `null`, and a signature's configuration, which is to be passed over.
#[derive(Deserialize)]
pub struct ImageConfig {
    pub os: Option<Os>,
    pub architecture: Option<Arch>,
    pub rootfs: Option<RootFs>,
    created: Option<String>,
    config: Option<Process>,
}

/// The OCI's fields, and the one that Docker adds.
#[derive(Default, Deserialize)]
struct Process {
    #[serde(flatten)]
    process: oci::Config,
    #[serde(rename = "Healthcheck")]
    health_check: Option<HealthCheck>,
}

#[derive(Deserialize)]
pub struct RootFs {
    pub diff_ids: Option<Vec<oci::Digest>>,
}

impl ImageConfig {
    pub fn for_store(self, id: &Digest) -> Result<Config> {
        let Process { process, health_check } = self.config.unwrap_or_default();
        let filled = |text: &Option<String>| text.clone().filter(|text| !text.is_empty());
        let sorted = |keys: &Option<Vec<String>>| {
            let mut keys = keys.clone().unwrap_or_default();
            keys.sort();
            keys
        };
        let mut labels: BTreeMap<_, _> = process.labels().clone().into_iter().flatten().collect();
        let sandbox = labels.remove(Sandbox::LABEL).map(|text| serde_json::from_str(&text)).transpose();
        Ok(Config {
            sandbox: sandbox.map_err(|cause| Error::Json { name: format!("the label {}", Sandbox::LABEL), cause })?,
            id: id.to_string(),
            created: self.created.as_deref().and_then(seconds_since_1970).unwrap_or_else(nabla_image::now),
            // `[""]` is how a Dockerfile clears its base's.
            entrypoint: process.entrypoint().clone().filter(|words| words != &[""]).unwrap_or_default(),
            command: process.cmd().clone().unwrap_or_default(),
            environment: process.env().iter().flatten().filter(|setting| setting.contains('=')).cloned().collect(),
            working_folder: filled(process.working_dir()).map(|path| format!("/{}", path.trim_start_matches('/'))),
            user: filled(process.user()),
            labels,
            stop_signal: filled(process.stop_signal()),
            exposed_ports: sorted(process.exposed_ports()),
            volumes: sorted(process.volumes()),
            health_check,
            ..Config::default()
        })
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
