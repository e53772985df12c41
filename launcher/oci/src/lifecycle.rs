//! The commands that change a container that exists.

use std::fs;
use std::os::unix::net::UnixStream;
use std::path::Path;

use nabla_host::cpus;
use nabla_host::helpers::{FILE_WORKER, GUEST_IS_OVER};

use crate::channel::Channel;
use crate::command_line::Globals;
use crate::container::Status::{Created, Creating, Paused, Running, Stopped};
use crate::container::{Container, Record, START_SOCKET};
use crate::log::Log;
use crate::namespaces::JoinedNetwork;
use crate::processes::Identity;
use crate::{Error, Result, config, failed_to, hooks};

/// How many seconds a killed guest gets to be gone.
pub const KILL_TIMEOUT: u32 = 30;
/// How many seconds its file server gets before that.
const SAVE_TIMEOUT: u32 = 5;

pub fn start(container: &Container, log: &Log) -> Result<()> {
    let guest = container.guest_if(&[Created], "start")?;
    let socket = container.folder().join(START_SOCKET);
    let connection = UnixStream::connect(&socket).map_err(failed_to("reach the container's process"))?;
    // Of two at once, only one gets past this.
    fs::remove_file(&socket).map_err(failed_to("start the container"))?;
    if let Err(error) = Channel(connection).wait_or_end() {
        guest.wait_for_end(KILL_TIMEOUT);
        return Err(error);
    }
    hooks::run_or_warn("poststart", &container.record.hooks.poststart, container, Running, log);
    Ok(())
}

/// The guest's own processes and its helpers.
pub fn members(container: &Container) -> Vec<Identity> {
    let family = || container.record.guest.map(Identity::with_descendants);
    container.record.cgroup.members().or_else(family).unwrap_or_default()
}

pub fn kill(container: &Container, signal: i32, everyone: bool) -> Result<()> {
    // The library OS takes signals from outside through its first process alone, and the helpers must outlast it.
    if everyone && signal == libc::SIGKILL {
        container.record.guest.map(|guest| kill_guest(container, guest)).transpose()?;
        return members(container).into_iter().try_for_each(|member| member.signal(signal));
    }
    match container.guest_if(&[Created, Running, Paused], "signal") {
        Ok(guest) if signal == libc::SIGKILL => kill_guest(container, guest),
        Ok(guest) if signal != 0 => guest.signal_guest(signal),
        Err(error) if !everyone => Err(error),
        _ => Ok(()),
    }
}

/// Linux kills the helpers along with the first process of their PID namespace. So the file server is first told to
/// write what the guest has stored through shared mappings.
fn kill_guest(container: &Container, guest: Identity) -> Result<()> {
    let all = if guest.is_alive() { members(container) } else { Vec::new() };
    let Some(server) = all.iter().find(|it| it.is_called(FILE_WORKER.name)) else { return guest.signal(libc::SIGKILL) };
    let tell_others = |signal| all.iter().filter(|it| *it != server).for_each(|other| _ = other.signal(signal));
    tell_others(libc::SIGSTOP);
    if server.signal(GUEST_IS_OVER).and_then(|()| server.signal(libc::SIGCONT)).is_ok() {
        server.wait_for_end(SAVE_TIMEOUT);
    }
    // Without a PID namespace, they end by themselves.
    guest.signal(libc::SIGKILL).inspect(|()| tell_others(libc::SIGCONT))
}

/// A guest can't tell SIGSTOP from a freezer, and this needs no cgroup.
pub fn pause(container: &mut Container, paused: bool) -> Result<()> {
    let (from, action, signal) =
        if paused { (Running, "pause", libc::SIGSTOP) } else { (Paused, "resume", libc::SIGCONT) };
    container.guest_if(&[from], action)?;
    // Until no more turn up: one may fork meanwhile.
    let mut done = Vec::new();
    while let fresh = members(container).into_iter().filter(|it| !done.contains(it)).collect::<Vec<_>>()
        && !fresh.is_empty()
    {
        fresh.iter().try_for_each(|member| member.signal(signal))?;
        done.extend(fresh);
        if !paused {
            break;
        }
    }
    container.record.paused = paused;
    container.save()
}

pub fn update(container: &mut Container, path: &Path) -> Result<()> {
    container.guest_if(&[Created, Running, Paused], "update")?;
    let mut resources: config::Resources = config::read_json(path)?;
    resources.check()?;
    let wanted = [("memory", resources.memory.limit), ("processes", resources.pids.limit)];
    for ((what, new), first) in wanted.into_iter().zip(container.record.own_limits) {
        if first > 0 && !(0..=first).contains(&new) {
            return Err(Error::RaisedLimit { what, first });
        }
    }
    complete_quota(&mut resources.cpu, &mut container.record)?;
    match &container.record.cgroup.limit(&resources)?[..] {
        [] => container.save(),
        missing => Err(Error::NoCgroup { id: container.id.clone(), controllers: missing.into() }),
    }
}

/// Keeps the quota if only its period is given, and the other way round. Threads could not use a quota of more CPUs than
/// the guest has, so that is refused.
fn complete_quota(cpu: &mut config::Cpu, record: &mut Record) -> Result<()> {
    if (cpu.quota, cpu.period) == (0, 0) {
        return Ok(());
    }
    let (quota, period) = record.cpu_time;
    cpu.quota = if cpu.quota == 0 { quota } else { cpu.quota };
    cpu.period = if cpu.period == 0 { period } else { cpu.period };
    record.cpu_time = (cpu.quota, cpu.period);
    let of_host = cpus::allowed().len().try_into().unwrap_or(u32::MAX);
    match record.own_cpus {
        Some(first) if cpu.whole_cpus().unwrap_or(u32::MAX).min(of_host) > first => {
            Err(Error::RaisedLimit { what: "CPUs", first: first.into() })
        }
        _ => Ok(()),
    }
}

pub fn delete(globals: &Globals, id: &str, force: bool) -> Result<()> {
    let container = if force { Container::find(globals, id)? } else { Some(Container::open(globals, id)?) };
    let Some(container) = container else { return Ok(()) };
    match container.status() {
        status @ (Creating | Running | Paused) if !force => Err(Error::NotStopped { id: id.into(), status }),
        Creating => container.record.creator.map_or(Ok(()), end).and_then(|()| destroy(&container, &globals.log)),
        _ => destroy(&container, &globals.log),
    }
}

fn end(process: Identity) -> Result<()> {
    process.signal(libc::SIGKILL)?;
    match process.wait_for_end(KILL_TIMEOUT) {
        true => Ok(()),
        false => Err(Error::Unkillable(process.pid)),
    }
}

pub fn destroy(container: &Container, log: &Log) -> Result<()> {
    container.record.guest.map(|guest| kill_guest(container, guest).and_then(|()| end(guest))).transpose()?;
    container.record.network.iter().for_each(JoinedNetwork::release);
    container.record.cgroup.remove()?;
    container.remove()?;
    if container.record.guest.is_some() {
        hooks::run_or_warn("poststop", &container.record.hooks.poststop, container, Stopped, log);
    }
    Ok(())
}
