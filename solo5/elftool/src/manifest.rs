//! `manifest.json`.

use serde::Deserialize;
use solo5_abi::manifest::{MAX_ENTRIES, MAX_NAME, VERSION};
use solo5_image::{DeviceKind, Notes, is_device_name};

/// 1 MiB. The longest list of devices takes under 10 kB.
pub const MAX_SIZE: usize = 1 << 20;

/// Each message reads on from the file's name.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("is over 1 MiB, so it is not a manifest")]
    TooLarge,
    #[error("is not a valid manifest: {0}")]
    Json(#[from] serde_json::Error),
    #[error("has version {0}; only version {VERSION} is known")]
    Version(u32),
    #[error("declares {0} devices; the limit is {limit}", limit = MAX_ENTRIES - 1)]
    TooManyDevices(usize),
    #[error("names a device {0:?}; use 1 to {MAX_NAME} ASCII letters and digits")]
    Name(String),
    #[error("declares the device {0:?} twice; remove or rename one")]
    Duplicate(String),
}

#[derive(Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields, expecting = "an object with a type, a version and devices")]
pub struct Manifest {
    #[serde(rename = "type")]
    kind: FileKind,
    version: u32,
    pub devices: Vec<Device>,
}

#[derive(Debug, Deserialize, PartialEq)]
enum FileKind {
    #[serde(rename = "solo5.manifest")]
    Manifest,
}

#[derive(Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields, expecting = "a device, with a name and a type")]
pub struct Device {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: Kind,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
pub enum Kind {
    #[serde(rename = "BLOCK_BASIC")]
    Block,
    #[serde(rename = "NET_BASIC")]
    Net,
}

impl Manifest {
    pub fn parse(bytes: &[u8]) -> Result<Self, Error> {
        if bytes.len() > MAX_SIZE {
            return Err(Error::TooLarge);
        }
        let manifest: Self = serde_json::from_str(&decode(bytes))?;
        if manifest.version != VERSION {
            return Err(Error::Version(manifest.version));
        }
        if manifest.devices.len() >= MAX_ENTRIES {
            return Err(Error::TooManyDevices(manifest.devices.len()));
        }
        for (index, device) in manifest.devices.iter().enumerate() {
            if !is_device_name(&device.name) {
                return Err(Error::Name(device.name.chars().take(2 * MAX_NAME).collect()));
            }
            if manifest.devices[..index].contains(device) {
                return Err(Error::Duplicate(device.name.clone()));
            }
        }
        Ok(manifest)
    }

    pub fn of_image(notes: &Notes) -> Self {
        let devices = notes.devices.iter().filter_map(|device| {
            let kind = match device.kind {
                DeviceKind::Block => Kind::Block,
                DeviceKind::Net => Kind::Net,
                DeviceKind::Reserved(_) => return None,
            };
            Some(Device { name: device.name.clone(), kind })
        });
        Self { kind: FileKind::Manifest, version: VERSION, devices: devices.collect() }
    }

    /// One device to a line, for the scripts that read it with grep. Names need no escaping.
    pub fn to_json(&self) -> String {
        let lines = self.devices.iter().map(|Device { name, kind }| {
            let kind = match kind {
                Kind::Block => "BLOCK_BASIC",
                Kind::Net => "NET_BASIC",
            };
            format!("\n    {{ \"name\": \"{name}\", \"type\": \"{kind}\" }}")
        });
        let devices = lines.collect::<Vec<_>>().join(",");
        format!("{{\n  \"type\": \"solo5.manifest\",\n  \"version\": {VERSION},\n  \"devices\": [{devices}\n  ]\n}}\n")
    }
}

/// Follows a byte-order mark, as Windows editors and PowerShell write one.
fn decode(bytes: &[u8]) -> String {
    let utf16 = |text: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&text.chunks_exact(2).map(|pair| unit([pair[0], pair[1]])).collect::<Vec<_>>())
    };
    match bytes {
        [0xff, 0xfe, text @ ..] => utf16(text, u16::from_le_bytes),
        [0xfe, 0xff, text @ ..] => utf16(text, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, text @ ..] | text => String::from_utf8_lossy(text).into_owned(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn manifests() -> impl Strategy<Value = Manifest> {
        prop::collection::btree_map("[A-Za-z0-9]{1,67}", prop_oneof![Just(Kind::Block), Just(Kind::Net)], 0..64)
            .prop_map(|devices| Manifest {
                kind: FileKind::Manifest,
                version: VERSION,
                devices: devices.into_iter().map(|(name, kind)| Device { name, kind }).collect(),
            })
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn what_is_printed_reads_back(manifest in manifests()) {
            prop_assert_eq!(Manifest::parse(manifest.to_json().as_bytes())?, manifest);
        }

        #[test]
        fn damage_never_lets_a_bad_name_into_the_c_file(
            manifest in manifests(),
            place: prop::sample::Index,
            byte: u8,
        ) {
            let mut bytes = manifest.to_json().into_bytes();
            *place.get_mut(&mut bytes) = byte;
            if let Ok(damaged) = Manifest::parse(&bytes) {
                prop_assert!(damaged.devices.iter().all(|device| device.name.chars().all(|c| c.is_ascii_alphanumeric())));
            }
        }
    }
}
