//! `create`: all that is done outside the container's process, which `init` is the inside of.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{self, Path};

use rustix::process::{self, Pid, Signal, WaitOptions};

use crate::cgroup::Cgroup;
use crate::channel::Channel;
use crate::command_line::{Arguments, Globals, Known};
use crate::config::Config;
use crate::console::Console;
use crate::container::{Container, Record, START_SOCKET, Status, replace_file};
use crate::guest::Plan;
use crate::host_mounts::HostMounts;
use crate::init::Init;
use crate::namespaces::Namespaces;
use crate::processes::Identity;
use crate::{Result, cannot, failed_to, hooks, lifecycle, log};

pub const OPTIONS: [Known; 6] = [
    &["--bundle", "-b", "="],
    &["--pid-file", "="],
    &["--console-socket", "="],
    &["--preserve-fds", "="],
    // A guest has no keyring, and no root on the host.
    &["--no-new-keyring"],
    &["--no-pivot"],
];

pub fn refuse_descriptors(arguments: &Arguments) -> Result<()> {
    match arguments.all("--preserve-fds").all(|count| count == "0") {
        true => Ok(()),
        false => Err("a guest can't use the host's descriptors; leave out --preserve-fds".to_owned().into()),
    }
}

/// After a failure nothing is left. A caller that attends the container may get its terminal's master.
pub fn create(globals: &Globals, arguments: &Arguments, is_attended: bool) -> Result<(Container, Option<OwnedFd>)> {
    let id = arguments.id()?;
    refuse_descriptors(arguments)?;
    let bundle = arguments.path("--bundle").unwrap_or(Path::new("."));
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
        network: namespaces.joined_network(),
        creator: Identity::of(process::getpid().as_raw_pid()),
        ..Record::default()
    };
    let mut container = Container::make(globals, id, record)?;
    let set_up = || {
        container.save()?;
        let plan = Plan::make(&config, &namespaces, &mounts, globals)?;
        container.record.cgroup.make(&config.linux.resources, &globals.log)?;
        let Console { slave: terminal, master } =
            Console::open(&config.process, arguments, is_attended, plan.is_linux())?;
        spawn(Init { container: &mut container, config: &config, namespaces, plan, terminal }, arguments)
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

fn spawn(init: Init, arguments: &Arguments) -> Result<()> {
    let listener =
        UnixListener::bind(init.container.folder().join(START_SOCKET)).map_err(failed_to("make a socket"))?;
    let (ours, theirs) = UnixStream::pair().map_err(failed_to("make a socket"))?;
    let (child, is_in_unified) = init.namespaces.fork(init.container.record.cgroup.open_unified().as_ref())?;
    let Some(child) = child else {
        drop(ours);
        init.live(Channel(theirs), listener, is_in_unified)
    };
    drop((theirs, listener));

    let result =
        guide(child, &Channel(ours), init.container, init.config, &init.namespaces, arguments.path("--pid-file"));
    if result.is_err() {
        _ = process::kill_process(child, Signal::KILL);
        _ = process::waitpid(Some(child), WaitOptions::empty());
    }
    result
}

/// Takes the child through its steps. It ends by itself if we do.
fn guide(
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
