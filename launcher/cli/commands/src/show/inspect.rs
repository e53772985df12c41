//! `inspect`, with those of Docker's fields that have a meaning here.

use std::cell::LazyCell;
use std::collections::BTreeMap;

use clap::{Args, ValueEnum};
use nabla_image::Catalog;
use nabla_instances::Error::NoSuchInstance;
use nabla_instances::health::{self, Health, Outcome};
use nabla_instances::instance::Instance;
use nabla_instances::pod;
use nabla_instances::state::Phase;
use nabla_instances::store::Store;
use nabla_spec::Network;
use nabla_spec::instance::restart::Policy;
use nabla_spec::instance::signal;
use serde_json::{Value, json};

use super::{format, images, mounts};
use crate::output::{for_each, print};
use crate::{Error, image};

#[derive(Args)]
pub struct Inspect {
    /// A Go template, such as '{{.State.Status}}'; or `json`, for an object a line
    #[arg(short, long)]
    format: Option<String>,
    /// Changes nothing, since the output is JSON
    #[arg(long, conflicts_with = "format")]
    json: bool,
    /// Changes nothing, since sizes are always given
    #[arg(short, long)]
    size: bool,
    #[arg(value_name = "NAME", required = true)]
    names: Vec<String>,
}

#[derive(Args)]
pub struct InspectAny {
    /// What the names stand for [default: an instance, or else an image]
    #[arg(long = "type", value_enum)]
    kind: Option<Kind>,
    #[command(flatten)]
    inspect: Inspect,
}

#[derive(Clone, Copy, ValueEnum)]
enum Kind {
    Container,
    Image,
}

impl InspectAny {
    pub fn run(self, store: &Store) -> Result<u8, Error> {
        let catalog = LazyCell::new(|| Catalog::read().unwrap_or_default());
        self.inspect.print(|word| match (self.kind, store.find(word)) {
            (Some(Kind::Image), _) => image::describe(word, &catalog),
            (None, Err(missing @ NoSuchInstance { .. })) => image::describe(word, &catalog).or(Err(missing.into())),
            (_, instance) => describe(&instance?),
        })
    }
}

impl Inspect {
    pub fn print(self, describe: impl Fn(&str) -> Result<Value, Error>) -> Result<u8, Error> {
        let mut found = Vec::new();
        let status = for_each(&self.names, |word| describe(word).map(|it| found.push(it)));
        print(&match self.format {
            Some(template) => format::each(&template, &found)?,
            None => format::json(&found.into(), true),
        })?;
        Ok(status)
    }
}

fn describe(instance: &Instance) -> Result<Value, Error> {
    let (record, spec, state) = (&instance.record, instance.spec()?, instance.state());
    let (command, linux) = (record.command(), spec.linux());
    let environment = linux.map(|it| it.process.whole_environment()).unwrap_or_default();
    let mut ports = BTreeMap::<_, Vec<_>>::new();
    for port in &state.network.ports {
        let host = json!({"HostIp": port.host.ip(), "HostPort": port.host.port().to_string()});
        ports.entry(&port.guest).or_default().push(host);
    }
    let address = state.network.address.as_deref();
    let (bridge, mode) = match &spec.network {
        Network::Bridge(bridge) => (Some(bridge), pod::network_name(instance).unwrap_or("bridge").into()),
        Network::Container(id) => (None, format!("container:{id}")),
        Network::None { .. } => (None, "none".into()),
        Network::Tap(_) | Network::Namespace { .. } => (None, "tap".into()),
    };
    let networks = match bridge.and_then(|it| it.membership.as_ref()) {
        Some(it) => Some((&it.network[..], json!({"IPAddress": address.unwrap_or_default(), "Aliases": it.aliases}))),
        None => address.map(|address| ("default", json!({"IPAddress": address}))),
    };
    let (path, arguments) = match command.split_first() {
        Some((program, arguments)) if record.image_name().is_some() => (program, arguments),
        _ => (&record.image, &command[..]),
    };
    let layer = linux.filter(|it| !it.read_only_root).map(|_| instance.shown_layer_file());
    let layer = layer.map(|file| json!({"UpperFile": file.to_string_lossy()}));
    let storage_options = linux.and_then(|it| it.layer_size).map(|size| json!({"size": size.to_string()}));
    Ok(json!({
        "Id": record.id,
        "Name": format!("/{}", instance.name),
        "Created": record.created.to_string(),
        "Path": path,
        "Args": arguments,
        "Image": record.image_name().unwrap_or(&record.image),
        "RestartCount": state.restarts,
        "SizeRw": instance.layer_bytes(),
        "SizeRootFs": images::size_of_root(instance),
        "GraphDriver": {"Name": "ext4", "Data": layer},
        "State": {
            "Status": state.name(),
            "Running": state.phase.is_active(),
            "Paused": state.is_paused(),
            "Restarting": state.phase == Phase::Restarting,
            "OOMKilled": state.oom_killed,
            "Dead": state.phase == Phase::Dead,
            "Pid": state.guest.as_ref().map_or(0, |guest| guest.pid),
            "MonitorPid": instance.holder().unwrap_or(0),
            "ExitCode": state.status,
            "Error": state.error,
            "StartedAt": state.started.to_string(),
            "Health": health::of(instance, &state).map(describe_health),
            "FinishedAt": state.finished.to_string(),
        },
        "Config": {
            "Image": record.image,
            "Cmd": command,
            "Env": environment.iter().map(|entry| String::from_utf8_lossy(entry)).collect::<Value>(),
            "WorkingDir": linux.map(|it| it.process.working_folder.to_string_lossy()).unwrap_or_default(),
            "User": record.user,
            "Hostname": linux.map_or("", |it| &it.host_name),
            "Healthcheck": record.health_check,
            "Labels": record.labels,
            "Tty": record.terminal,
            "OpenStdin": record.interactive,
            "StopSignal": signal::name(record.stop_signal),
            "StopTimeout": record.stop_timeout,
        },
        "HostConfig": {
            "AutoRemove": record.auto_remove,
            "CpusetCpus": spec.cpus.list.as_deref().unwrap_or_default(),
            "NanoCpus": spec.cpus.limit.unwrap_or(0),
            "Memory": spec.memory.unwrap_or(0),
            "NetworkMode": mode,
            "AllowOut": bridge.map_or(&[][..], |it| &it.allowed_out),
            "ReadonlyRootfs": linux.is_some_and(|it| it.read_only_root),
            "StorageOpt": storage_options,
            "RestartPolicy": {
                "Name": record.restart.name(),
                "MaximumRetryCount": if let Policy::OnFailure(most) = record.restart { most } else { 0 },
            },
            "LogConfig": {
                "Type": "local",
                "Config": {"max-size": record.log.size.to_string(), "max-file": record.log.files.to_string()},
            },
        },
        "Mounts": mounts::describe(record),
        "NetworkSettings": {
            "IPAddress": address.unwrap_or_default(),
            "Networks": networks.into_iter().collect::<Value>(),
            "Ports": ports,
        },
    }))
}

fn describe_health(health: Health) -> Value {
    let describe = |Outcome { start, end, status, output, .. }| json!({"Start": start.to_string(), "End": end.to_string(), "ExitCode": status, "Output": output});
    let log: Value = health.results.into_iter().map(describe).collect();
    json!({"Status": health.status.name(), "FailingStreak": health.failing_streak, "Log": log})
}
