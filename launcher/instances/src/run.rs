//! Makes a new instance from the options of `run` or `create`, and starts it.

use std::fs::{self, File};
use std::io::{IsTerminal, Write};
use std::os::fd::BorrowedFd;
use std::path::PathBuf;

use nabla_flags::{Options, Shell};
use nabla_home::cannot;
use nabla_host::process;
use nabla_runtime::Guest;
use nabla_spec::instance::restart::Policy;
use nabla_spec::instance::signal;
use nabla_spec::{GuestSpec, MountSource, Program};
use nabla_streams::terminal::Size;
use rustix::fs::{FileType, fstat, makedev};
use rustix::stdio::{dup2_stderr, dup2_stdin, stderr, stdin, stdout};

use crate::attach::{self, Session};
use crate::instance::{Instance, SHORT_ID};
use crate::log::Stream;
use crate::monitor::{self, Run, Start, Streams};
use crate::record::Record;
use crate::store::Store;
use crate::time::Moment;
use crate::{Error, health, lifecycle, names, pod, volumes_from};

const DEFAULT_STOP_TIMEOUT: i64 = 10;

/// One that has been checked, and is not stored yet.
pub struct NewInstance {
    record: Record,
    guest: Guest,
    image: Option<File>,
    name: Option<String>,
    id_file: Option<PathBuf>,
    detach: bool,
    publishes_ports: bool,
}

pub enum Outcome {
    Detached {
        id: String,
    },
    /// With the guest's status.
    Ended(u8),
}

impl NewInstance {
    /// It changes nothing, though it may pull the image.
    pub fn describe(mut options: Options, shell: &Shell) -> Result<Self, Error> {
        let (wanted, publishes_ports) = (options.instance.clone(), options.publishes_ports());
        let id = names::new_id().map_err(cannot("make", "an id"))?;
        pod::choose(&mut options)?;
        options.host_name.get_or_insert_with(|| id[..SHORT_ID].into());
        let mut record = Record {
            id,
            created: Moment::now(),
            image: options.guest.to_string_lossy().into(),
            user: options.user.clone().unwrap_or_default(),
            entrypoint: options.entrypoint(),
            exposed_ports: options.exposed_ports(),
            bind_folder: options.bind_folder.clone(),
            terminal: wanted.terminal,
            interactive: wanted.interactive,
            input_once: !wanted.detach,
            auto_remove: wanted.auto_remove,
            restart: wanted.restart.unwrap_or_default(),
            log: wanted.log.unwrap_or_default(),
            stop_timeout: wanted.stop_timeout.unwrap_or(DEFAULT_STOP_TIMEOUT),
            ..Record::default()
        };
        if record.auto_remove && record.restart != Policy::No {
            return Err(Error::RemoveAndRestart);
        }
        volumes_from::inherit(&mut options, shell)?;
        let (mut spec, image) = options.into_spec(shell)?;
        name_anonymous_volumes(&mut spec)?;
        let config = image.as_ref().map(|image| &image.config);
        record.labels = config.iter().flat_map(|it| it.labels.clone()).chain(wanted.labels).collect();
        let images_signal = || signal::parse(config?.stop_signal.as_deref()?);
        record.stop_signal = wanted.stop_signal.or_else(images_signal).unwrap_or(libc::SIGTERM);

        let images_check = config.and_then(|it| it.health_check.clone());

        let file = image.as_ref().and_then(|image| image.file.try_clone().ok());
        let guest = Guest::prepare(&spec, image)?;
        record.guest = Some(spec);
        record.health_check =
            health::choose(wanted.health_check, wanted.no_health_check, images_check, guest.may_fork())?;
        let id_file = wanted.id_file.map(|path| path.shortest().into());
        Ok(Self { record, guest, image: file, name: wanted.name, id_file, detach: wanted.detach, publishes_ports })
    }

    /// Stores it with its volumes, for a later start.
    pub fn create(mut self) -> Result<Instance, Error> {
        let store = Store::new()?;
        self.record.has_volumes = true;
        let instance = self.guest.make_mounts().map_err(Error::from).and_then(|()| self.store(&store));
        instance.inspect_err(|_| _ = store.remove_anonymous_volumes(&self.record))
    }

    /// It may never return, as this process can become the guest.
    pub fn run(self) -> Result<Outcome, Error> {
        let store = Store::new()?;
        let session = Session { input: self.record.interactive, forward_signals: true };
        if !self.detach {
            session.check(&self.record)?;
        }
        let instance = self.store(&store)?;
        let Self { record, guest, image, id_file, detach, publishes_ports, .. } = self;
        drop((guest, image));
        let remove_id_file = |_: &Error| _ = id_file.as_ref().map(fs::remove_file);
        let is_relayed = record.terminal || publishes_ports;
        if detach {
            lifecycle::start_detached(&store, &instance, true, || {}).inspect_err(remove_id_file)?;
            Ok(Outcome::Detached { id: record.id })
        } else if is_relayed || !can_lag(stdout()) || !can_lag(stderr()) {
            // Where the output alone calls for a relay, the guest still has this command's input.
            let input =
                (!is_relayed).then(|| stdin().try_clone_to_owned()).transpose().map_err(instance.cannot("start"))?;
            let session = Session { input: session.input && is_relayed, ..session };
            let size = Size::of_own_terminal();
            let how = Start { is_new: true, attach: true, own: true, size, input, ..Start::default() };
            let monitor = lifecycle::start_monitor(&store, &instance, how).inspect_err(remove_id_file)?;
            let monitor = monitor.ok_or_else(|| Error::StartedByAnother(instance.name.clone()))?;
            session.run(&instance, monitor).map(Outcome::Ended)
        } else {
            become_guest(&store, &instance).inspect_err(remove_id_file).map(Outcome::Ended)
        }
    }

    fn store(&self, store: &Store) -> Result<Instance, Error> {
        if let Some(path) = &self.id_file {
            let written = File::create_new(path).and_then(|mut file| file.write_all(self.record.id.as_bytes()));
            written.map_err(cannot("make", path))?;
        }
        let instance = store.create(self.name.as_deref(), &self.record, self.image.as_ref());
        instance.inspect_err(|_| _ = self.id_file.as_ref().map(fs::remove_file))
    }
}

/// With names, they outlast each run of the guest.
fn name_anonymous_volumes(spec: &mut GuestSpec) -> Result<(), Error> {
    let Program::Linux(linux) = &mut spec.program else { return Ok(()) };
    for mount in &mut linux.mounts {
        if let MountSource::Anonymous { name: name @ None, .. } = &mut mount.source {
            *name = Some(names::new_volume_name().map_err(cannot("make", "a volume's name"))?);
        }
    }
    Ok(())
}

/// Whether output may reach it just after the command has ended. The reader of a file can't wait for that, and a write
/// that fails there, as on a full disk, must show in the command's status.
fn can_lag(stream: BorrowedFd) -> bool {
    fstat(stream).is_ok_and(|it| match FileType::from_raw_mode(it.st_mode) {
        FileType::Fifo | FileType::Socket => true,
        FileType::CharacterDevice => it.st_rdev == makedev(1, 3) || stream.is_terminal(),
        _ => false,
    })
}

/// This process is the guest, and the monitor only watches it. A third process passes the output on to the caller.
fn become_guest(store: &Store, instance: &Instance) -> Result<u8, Error> {
    let failed = || instance.cannot("start");
    let mut errors = Some(monitor::duplicate_above_devices(stderr()).map_err(failed())?);
    let mut guest_side = None;
    let run = Streams::pipes([Stream::Output, Stream::Errors]).and_then(|pipes| {
        Run::new(pipes, |side| {
            guest_side = Some(side);
            Ok(std::process::id().cast_signed())
        })
    });
    let how = Start { is_new: true, attach: true, own: true, adopt: Some(run.map_err(failed())?), ..Start::default() };
    let monitor = monitor::start(store, instance, how, || (guest_side, errors) = (None, None))?;
    let monitor =
        lifecycle::await_start(instance, monitor)?.ok_or_else(|| Error::StartedByAnother(instance.name.clone()))?;
    let pass_on = || {
        drop(guest_side.take());
        _ = File::open("/dev/null").map(dup2_stdin);
        attach::relay_output(&monitor);
    };
    process::fork_orphan(pass_on).map_err(failed())?;
    drop(monitor);
    let error = guest_side.expect("only the orphan's copy is taken").become_guest(instance, true, None);
    errors.map(dup2_stderr).transpose().map_err(|cause| failed()(cause.into()))?;
    Err(error)
}
