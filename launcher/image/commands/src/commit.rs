//! `solo5-nabla commit`.

use std::time::SystemTime;

use libos_launch::files::{Job, Request};
use nabla_image::Config;
use nabla_image_cli::{Commit, Unpacking};
use nabla_instances::events;
use nabla_instances::files::{OnEnd, Scope};
use nabla_instances::record::Record;
use nabla_instances::store::Store;
use nabla_spec::environment::DEFAULT_TERMINAL;
use nabla_spec::instance::signal;
use nabla_spec::{Linux, MountSource, Port};

use crate::archive::{self, Allowance};
use crate::files::{self, TarStream};
use crate::layers::configuration::{self, Step};
use crate::layers::{self, NewLayer};
use crate::{Error, Result, import, naming, print_line};

pub fn commit(options: &Commit) -> Result<()> {
    let name = options.name.as_deref().map(naming::new_name).transpose()?;
    let instance = Store::new()?.find(&options.instance)?;
    let _held = nabla_image::layers::hold()?;
    let no_files = || nabla_instances::Error::NoFiles(instance.name.clone());
    let (linux, image) = instance.spec()?.linux().zip(instance.image()?).ok_or_else(no_files)?;
    let mut config = settings(&instance.record, linux, image.config.clone());
    import::change(&mut config, &options.changes)?;

    let scratch = nabla_image::scratch()?;
    let root = scratch.path.join("root");
    let request = Request { pauses: options.pause && !options.no_pause, ..Request::new(Job::ReadChanges, b"/") };
    let layer = files::reach(&instance, Scope::Root, OnEnd::Repeat, "commit", |guest| {
        let mut room = Allowance::new(&Unpacking::quiet(options.max_size));
        Ok(NewLayer::store_stream(&root, TarStream::layer(files::read(guest, &request)?), &mut room)?)
    })?;

    let unreadable = |cause| Error::Root { name: image.name.clone(), cause };
    let (base, mut all) = layers::for_sharing(&image, &root).map_err(unreadable)?;
    let base = archive::parse(&base, "its configuration").map_err(unreadable)?;
    let (author, comment) = (options.author.as_deref(), options.message.as_deref());
    let step = Step { created: SystemTime::now(), created_by: &instance.record.command().join(" "), author, comment };
    let configuration = configuration::extend(base, &config, &layer.digest, &step);
    all.push(layer);
    let failed =
        |cause: archive::Error| Error::Files { action: "commit", name: instance.name.clone(), cause: cause.into() };
    let config = layers::assemble(&configuration, &all, &root).map_err(failed)?;
    let id = format!("sha256:{}", config.id);
    naming::store(name.as_slice(), &root, config)?;
    events::note(&instance, "commit", &[("comment", comment.unwrap_or_default()), ("imageID", &id)]);
    print_line(id)
}

/// As in Docker, the image's, with what the instance was given.
fn settings(record: &Record, linux: &Linux, mut config: Config) -> Config {
    let mut command = record.command();
    if let Some(program) = &record.entrypoint {
        config.entrypoint = Some(program.clone()).into_iter().filter(|it| !it.is_empty()).collect();
    }
    config.command = command.split_off(config.entrypoint.len().min(command.len()));

    // These describe one run.
    let passing = [Some(format!("HOSTNAME={}", linux.host_name)), record.terminal.then(|| DEFAULT_TERMINAL.into())];
    let is_lasting =
        |entry: &String| config.environment.contains(entry) || !passing.iter().flatten().any(|it| it == entry);
    let environment = linux.process.environment.iter().map(|entry| entry.to_string_lossy().into());
    config.environment = environment.filter(is_lasting).collect();

    let folder = linux.process.working_folder.to_string_lossy();
    config.working_folder = (folder != "/" || config.working_folder.is_some()).then(|| folder.into());
    config.user = Some(record.user.clone()).filter(|user| !user.is_empty()).or(config.user);
    config.labels.extend(record.labels.clone());
    config.health_check = record.health_check.clone();
    if record.stop_signal != config.stop_signal.as_deref().and_then(signal::parse).unwrap_or(libc::SIGTERM) {
        config.stop_signal = Some(signal::name(record.stop_signal));
    }
    let anonymous = linux.mounts.iter().filter(|mount| matches!(mount.source, MountSource::Anonymous { .. }));
    config.volumes.extend(anonymous.map(|mount| mount.target.to_string_lossy().into()));
    if let Some(nabla_spec::Network::Bridge(bridge)) = record.guest.as_ref().map(|spec| &spec.network) {
        config.exposed_ports.extend(bridge.ports.iter().map(Port::in_guest));
    }
    config.exposed_ports.extend_from_slice(&record.exposed_ports);
    config
}
