//! `run`, where it makes an instance, and `create`.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileTypeExt;

use launcher::{Error, cannot};
use rustix::stdio::{dup2_stderr, dup2_stdin, stderr, stdout};

use crate::attach::{self, Session};
use crate::instance::Instance;
use crate::log::Stream;
use crate::monitor::{self, Run, Start, Streams};
use crate::options::Wanted;
use crate::store::Store;
use crate::{control, print_line, process};

pub fn create(words: &[OsString]) -> Result<u8, Error> {
    match Wanted::parse(words)? {
        Ok(wanted) => print_line(make(&Store::new()?, &wanted)?.record.id).map(|()| 0),
        Err(status) => Ok(status),
    }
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
    if wanted.detach {
        control::start(&store, &instance, Start { is_new: true, ..Start::default() }).inspect_err(forget_id_file)?;
        print_line(&record.id).map(|()| 0)
    } else if record.terminal || wanted.publishes_ports {
        let how = Start { is_new: true, attach: true, own: true, size: attach::terminal_size(), adopt: None };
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

/// This process is the guest, and the monitor only watches it. A third process passes the output on to the caller.
///
/// That may finish just after the guest, which only the reader of a file can't wait for. So a file is written directly.
fn become_guest(store: &Store, instance: &Instance) -> Result<u8, Error> {
    let failed = || instance.cannot("start");
    let is_stream = |it: &File| it.metadata().is_ok_and(|it| !it.is_file() && !it.file_type().is_block_device());
    let (output, errors) = (monitor::out_of_the_way(stdout()), monitor::out_of_the_way(stderr()));
    let (output, errors) = (output.map_err(failed())?, errors.map_err(failed())?);
    let logged = [(Stream::Output, &output), (Stream::Errors, &errors)].into_iter().filter(|(_, it)| is_stream(it));

    let mut seed = None;
    let run = Streams::pipes(logged.map(|(stream, _)| stream)).and_then(|pipes| {
        Run::new(pipes, |sown| {
            seed = Some(sown);
            Ok(std::process::id().cast_signed())
        })
    });
    let how = Start { is_new: true, attach: true, own: true, size: None, adopt: Some(run.map_err(failed())?) };
    let (monitor, (mut seed, _, errors)) = monitor::start(store, instance, how, (seed, output, errors))?;
    let monitor = control::await_start(instance, monitor)?.ok_or_else(|| started_by_another(instance))?;
    let pass_on = || {
        drop(seed.take());
        _ = File::open("/dev/null").map(dup2_stdin);
        _ = attach::print_output(&monitor);
    };
    process::fork_orphan(pass_on).map_err(failed())?;
    drop(monitor);
    let error = seed.expect("only the orphan's copy is taken").grow(instance);
    dup2_stderr(errors).map_err(io::Error::from)?;
    Err(error)
}
