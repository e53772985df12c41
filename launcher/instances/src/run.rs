//! `run`, where it makes an instance, and `create`.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, IsTerminal, Write};
use std::os::fd::BorrowedFd;

use launcher::{Error, cannot};
use rustix::fs::{FileType, fstat, makedev};
use rustix::stdio::{dup2_stderr, dup2_stdin, stderr, stdin, stdout};

use crate::attach::{self, Session};
use crate::instance::Instance;
use crate::log::Stream;
use crate::monitor::{self, Run, Start, Streams};
use crate::options::Wanted;
use crate::store::Store;
use crate::{control, print_line, process};

pub fn create(words: &[OsString]) -> Result<u8, Error> {
    let mut wanted = match Wanted::parse(words)? {
        Ok(wanted) => wanted,
        Err(status) => return Ok(status),
    };
    wanted.volumes.make_new()?;
    wanted.record.has_volumes = true;
    print_line(make(&Store::new()?, &wanted)?.record.id).map(|()| 0)
}

pub fn run(words: &[OsString]) -> Result<u8, Error> {
    let wanted = match Wanted::parse(words)? {
        Ok(wanted) => wanted,
        Err(status) => return Ok(status),
    };
    let (store, record) = (Store::new()?, &wanted.record);
    let session = Session { input: record.interactive, forward_signals: true };
    if !wanted.detach {
        session.check(record)?;
    }
    let instance = make(&store, &wanted)?;
    let forget_id_file = |_: &Error| _ = wanted.id_file.as_ref().map(fs::remove_file);
    let is_relayed = record.terminal || wanted.publishes_ports;
    if wanted.detach {
        control::start(&store, &instance, Start { is_new: true, ..Start::default() }).inspect_err(forget_id_file)?;
        print_line(&record.id).map(|()| 0)
    } else if is_relayed || !can_lag(stdout()) || !can_lag(stderr()) {
        // Where the output alone calls for a relay, the guest still has this command's input.
        let input =
            (!is_relayed).then(|| stdin().try_clone_to_owned()).transpose().map_err(instance.cannot("start"))?;
        let session = Session { input: session.input && is_relayed, ..session };
        let how = Start { is_new: true, attach: true, own: true, size: attach::terminal_size(), adopt: None, input };
        let monitor = control::start(&store, &instance, how).inspect_err(forget_id_file)?;
        session.run(&instance, monitor.ok_or_else(|| started_by_another(&instance))?)
    } else {
        become_guest(&store, &instance).inspect_err(forget_id_file)
    }
}

fn make(store: &Store, wanted: &Wanted) -> Result<Instance, Error> {
    if let Some(path) = &wanted.id_file {
        let written = File::create_new(path).and_then(|mut file| file.write_all(wanted.record.id.as_bytes()));
        written.map_err(cannot("make", path))?;
    }
    let instance = store.create(wanted.name.as_deref(), &wanted.record, wanted.image.as_ref());
    instance.inspect_err(|_| _ = wanted.id_file.as_ref().map(fs::remove_file))
}

fn started_by_another(instance: &Instance) -> Error {
    format!("another command has started {} meanwhile; use `solo5-nabla attach`", instance.name).into()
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
    let mut errors = Some(monitor::out_of_the_way(stderr()).map_err(failed())?);
    let mut seed = None;
    let run = Streams::pipes([Stream::Output, Stream::Errors]).and_then(|pipes| {
        Run::new(pipes, |sown| {
            seed = Some(sown);
            Ok(std::process::id().cast_signed())
        })
    });
    let how = Start { is_new: true, attach: true, own: true, adopt: Some(run.map_err(failed())?), ..Start::default() };
    let monitor = monitor::start(store, instance, how, || (seed, errors) = (None, None))?;
    let monitor = control::await_start(instance, monitor)?.ok_or_else(|| started_by_another(instance))?;
    let pass_on = || {
        drop(seed.take());
        _ = File::open("/dev/null").map(dup2_stdin);
        _ = attach::print_output(&monitor);
    };
    process::fork_orphan(pass_on).map_err(failed())?;
    drop(monitor);
    let error = seed.expect("only the orphan's copy is taken").grow(instance, true);
    errors.map(dup2_stderr).transpose().map_err(io::Error::from)?;
    Err(error)
}
