//! An instance's mounts, as Docker lists them: its volumes and what it shares of the host.

use nabla_instances::record::Record;
use nabla_spec::{Mount, MountSource};
use serde_json::{Value, json};

/// Each with the volume's name or the host's path.
pub fn listed(record: &Record) -> impl Iterator<Item = (String, &Mount)> {
    record.mounts().iter().filter_map(|mount| match &mount.source {
        MountSource::Volume { name, .. } | MountSource::Anonymous { name: Some(name), .. } => {
            Some((name.to_string(), mount))
        }
        MountSource::Bind(path) => Some((path.absolute().to_string_lossy().into(), mount)),
        _ => None,
    })
}

/// For `inspect`.
pub fn describe(record: &Record) -> Value {
    let describe = |(source, mount): (String, &Mount)| {
        let file = |name| nabla_volume::files::path(name).unwrap_or_default().to_string_lossy().into_owned();
        let (kind, name, source) = match mount.volume() {
            Some(name) => ("volume", source, file(name)),
            None => ("bind", String::new(), source),
        };
        let target = mount.target.to_string_lossy();
        json!({"Type": kind, "Name": name, "Source": source, "Destination": target, "RW": !mount.read_only})
    };
    listed(record).map(describe).collect()
}
