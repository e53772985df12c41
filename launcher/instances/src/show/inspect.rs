//! `inspect`, with those of Docker's fields that have a meaning here.

use std::collections::BTreeMap;

use clap::Args;
use launcher::Error;
use serde_json::{Value, json};

use super::format;
use crate::instance::Instance;
use crate::record::Mount;
use crate::restart::Policy;
use crate::state::Phase;
use crate::store::Store;
use crate::{for_each, signal, volume};

#[derive(Args)]
pub struct Inspect {
    /// A Go template, such as '{{.State.Status}}'; or `json`, for an object a line
    #[arg(short, long)]
    format: Option<String>,
    /// Changes nothing, since the output is JSON
    #[arg(long, conflicts_with = "format")]
    json: bool,
    #[arg(value_name = "NAME", required = true)]
    names: Vec<String>,
}

impl Inspect {
    pub fn run(self, store: &Store) -> Result<u8, Error> {
        self.print(|word| store.find(word).and_then(|instance| instance.require_whole().map(|()| describe(&instance))))
    }

    pub fn print(self, describe: impl Fn(&str) -> Result<Value, Error>) -> Result<u8, Error> {
        let mut found = Vec::new();
        let status = for_each(&self.names, |word| describe(word).map(|it| found.push(it)));
        launcher::print(&match self.format {
            Some(template) => format::each(&template, &found)?,
            None => format::json(&found.into(), true),
        })?;
        Ok(status)
    }
}

fn describe(instance: &Instance) -> Value {
    let (record, summary, state) = (&instance.record, &instance.record.summary, instance.state());
    let mut ports = BTreeMap::<_, Vec<_>>::new();
    for port in &state.network.ports {
        let host = json!({"HostIp": port.host.ip(), "HostPort": port.host.port().to_string()});
        ports.entry(&port.guest).or_default().push(host);
    }
    let address = state.network.address.as_deref();
    let (path, arguments) = match summary.command.split_first() {
        Some((program, arguments)) if record.image_name.is_some() => (program, arguments),
        _ => (&summary.image, &summary.command[..]),
    };
    json!({
        "Id": record.id,
        "Name": format!("/{}", instance.name),
        "Created": record.created.to_string(),
        "Path": path,
        "Args": arguments,
        "Image": record.image_name.as_ref().unwrap_or(&summary.image),
        "RestartCount": state.restarts,
        "State": {
            "Status": state.phase.name(),
            "Running": state.phase.is_active(),
            "Paused": false,
            "Restarting": state.phase == Phase::Restarting,
            "Dead": state.phase == Phase::Dead,
            "Pid": state.guest.as_ref().map_or(0, |guest| guest.pid),
            "MonitorPid": instance.holder().unwrap_or(0),
            "ExitCode": state.status,
            "Error": state.error,
            "StartedAt": state.started.to_string(),
            "FinishedAt": state.finished.to_string(),
        },
        "Config": {
            "Image": summary.image,
            "Cmd": summary.command,
            "Env": summary.environment,
            "WorkingDir": summary.working_folder,
            "User": summary.user,
            "Hostname": summary.host_name,
            "Labels": record.labels,
            "Tty": record.terminal,
            "OpenStdin": record.interactive,
            "StopSignal": signal::name(record.stop_signal),
            "StopTimeout": record.stop_timeout,
        },
        "HostConfig": {
            "AutoRemove": record.auto_remove,
            "Memory": if summary.memory == launcher::unlimited_memory() { 0 } else { summary.memory },
            "RestartPolicy": {
                "Name": record.restart.name(),
                "MaximumRetryCount": if let Policy::OnFailure(most) = record.restart { most } else { 0 },
            },
            "LogConfig": {
                "Type": "local",
                "Config": {"max-size": record.log.size.to_string(), "max-file": record.log.files.to_string()},
            },
        },
        "Mounts": summary.mounts.iter().map(mount).collect::<Value>(),
        "NetworkSettings": {
            "IPAddress": address.unwrap_or_default(),
            "Networks": address.map(|address| ("default", json!({"IPAddress": address}))).into_iter().collect::<Value>(),
            "Ports": ports,
        },
    })
}

fn mount(Mount { source, path, read_only }: &Mount) -> Value {
    match source.starts_with('/') {
        true => json!({"Type": "bind", "Name": "", "Source": source, "Destination": path, "RW": !read_only}),
        false => {
            let file = volume::path(source).unwrap_or_default();
            json!({"Type": "volume", "Name": source, "Source": file.to_string_lossy(), "Destination": path, "RW": !read_only})
        }
    }
}
