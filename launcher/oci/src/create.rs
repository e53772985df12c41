//! `create`: all that is done outside the container's process, which `init` is the inside of.

use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{self, Path};

use rustix::process::{self, Pid, Signal};

use crate::cgroup::Cgroup;
use crate::channel::Channel;
use crate::command_line::{Create, Globals};
use crate::config::Config;
use crate::console::Console;
use crate::container::{Container, Record, START_SOCKET, Status, replace_file};
use crate::host_mounts::HostMounts;
use crate::init::Init;
use crate::namespaces::Namespaces;
use crate::processes::Identity;
use crate::{Result, bundle, cannot, failed_to, hooks, lifecycle, log, root};

/// After a failure nothing is left. A caller that attends the container may get its terminal's master.
pub fn create(globals: &Globals, options: &Create, is_attended: bool) -> Result<(Container, Option<OwnedFd>)> {
    let Create { id, bundle, pid_file, console_socket, .. } = options;
    let bundle = path::absolute(bundle).map_err(cannot("find", bundle))?;
    let config = Config::read(&bundle)?;
    let mounts = HostMounts::read()?;
    let namespaces = Namespaces::choose(&config.linux)?;
    let record = Record {
        bundle,
        rootfs: config.root.path.clone(),
        created: log::now(),
        annotations: config.annotations.clone(),
        hooks: config.hooks.clone(),
        process: config.process.clone(),
        cgroup: Cgroup::locate(&config.linux, id, globals.cgroups, &mounts)?,
        own_limits: [config.linux.resources.memory.limit, config.linux.resources.pids.limit],
        own_cpus: config.linux.resources.cpu.whole_cpus(),
        cpu_time: (config.linux.resources.cpu.quota, config.linux.resources.cpu.period),
        network: namespaces.joined_network(),
        creator: Identity::of(process::getpid().as_raw_pid()),
        ..Record::default()
    };
    let mut container = Container::make(globals, id, record)?;
    let set_up = || {
        container.save()?;
        let mut root = None;
        let packed_root = || {
            let (file, served) = root::packed(&config, &mounts, globals)?;
            root = served;
            Ok(file)
        };
        let (spec, _files) = bundle::describe(&config, namespaces.has_network(), !globals.denies_host, packed_root)?;
        container.record.cgroup.make(&config.linux.resources, &globals.log)?;
        let Console { slave: terminal, master } =
            Console::open(&config.process, console_socket.as_deref(), is_attended, spec.linux().is_some())?;
        spawn(
            Init { container: &mut container, config: &config, namespaces, spec, root, terminal },
            pid_file.as_deref(),
        )
        .map(|()| master)
    };
    match set_up() {
        Ok(master) => Ok((container, master)),
        Err(error) => {
            lifecycle::destroy(&container, &globals.log).unwrap_or_else(|error| globals.log.warn(error));
            Err(error)
        }
    }
}

fn spawn(mut init: Init, pid_file: Option<&Path>) -> Result<()> {
    let listener =
        UnixListener::bind(init.container.folder().join(START_SOCKET)).map_err(failed_to("make a socket"))?;
    let (ours, theirs) = UnixStream::pair().map_err(failed_to("make a socket"))?;
    let (mut ours, cgroup) = (Some(Channel(ours)), init.container.record.cgroup.open_unified());
    let child = nabla_host::process::fork_into(
        init.namespaces.clone_flags(),
        cgroup.as_ref().map(File::as_fd),
        |is_in_unified| {
            drop(ours.take());
            init.run(Channel(theirs), listener, is_in_unified)
        },
    );
    let child = child.map_err(failed_to("make the container's process"))?;

    let channel = ours.expect("only the child has closed it");
    let result = set_up_child(child, &channel, init.container, init.config, &init.namespaces, pid_file);
    if result.is_err() {
        _ = process::kill_process(child, Signal::KILL);
        _ = nabla_host::process::wait(child);
    }
    result
}

/// Takes the child through its steps. It ends by itself if we do.
fn set_up_child(
    child: Pid,
    channel: &Channel,
    container: &mut Container,
    config: &Config,
    namespaces: &Namespaces,
    pid_file: Option<&Path>,
) -> Result<()> {
    namespaces.map_users(&config.linux, child, &container.folder())?;
    if let Some(score) = config.process.oom_score_adj {
        // Lowering it takes a privilege that a nested runtime may lack, and the container works without.
        _ = fs::write(format!("/proc/{child}/oom_score_adj"), score.to_string());
    }
    channel.proceed();
    container.record.guest = Identity::of(child.as_raw_pid());
    channel.wait()?;

    hooks::run("prestart", &config.hooks.prestart, container, Status::Creating)?;
    hooks::run("createRuntime", &config.hooks.create_runtime, container, Status::Creating)?;
    channel.proceed();
    channel.wait()?;

    pid_file.map(|path| replace_file(path, child.to_string().as_bytes())).transpose()?;
    container.record.creator = None;
    container.save()?;
    channel.proceed();
    Ok(())
}
