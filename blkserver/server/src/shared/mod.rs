//! The server that many guests share: it listens on a socket, and keeps the volumes of one store and of its memory.

mod catalog;
mod listener;
mod peer;
mod session;

use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Context, Result};
use nabla_host::{descriptors, signals};

use crate::say;
use crate::store::Store;
use crate::supervisor::{Event, Supervisor};
use catalog::Catalog;
use listener::Listener;

const STOPPING: [i32; 3] = [libc::SIGTERM, libc::SIGINT, libc::SIGHUP];

#[derive(clap::Args)]
pub struct Options {
    /// A formatted device or file; without one, there are only RAM volumes
    #[arg(long, value_name = "DEVICE|FILE")]
    store: Option<PathBuf>,
    /// Bypass the page cache for a file, as is always done for a device
    #[arg(long, requires = "store")]
    direct: bool,
    /// Who may connect, in octal
    #[arg(long, value_name = "MODE", default_value = "660", value_parser = parse_mode)]
    socket_mode: u32,
    /// Let flushes succeed again after one has failed
    #[arg(long, requires = "store")]
    forget_failed_flush: bool,
}

fn parse_mode(text: &str) -> Result<u32, &'static str> {
    u32::from_str_radix(text, 8).ok().filter(|mode| *mode <= 0o777).ok_or("give three octal digits, such as 660")
}

pub fn serve(socket: &Path, options: &Options) -> Result<()> {
    // Each tenant takes four descriptors.
    descriptors::raise_limit();
    let store = options.store.as_deref().map(|path| open_store(path, options)).transpose()?;
    let supervisor = &*Box::leak(Box::new(Supervisor::new()?));
    let catalog = &*Box::leak(Box::new(Catalog::new(supervisor, store)));

    let stopping: Vec<_> = STOPPING.into_iter().filter(|signal| !signals::is_ignored(*signal)).collect();
    let stopping = signals::Set::of(&stopping);
    stopping.block();
    let listener = &*Box::leak(Box::new(Listener::bind(socket, options.socket_mode)?));
    supervisor.watch_liveness()?;
    spawn("listener", || listener.admit(catalog))?;
    spawn("signals", move || {
        stopping.wait();
        // There is nothing to save: the table is always whole, and each ring is its own log.
        listener.remove();
        std::process::exit(0);
    })?;
    say(format!("listening on {}", socket.display()));
    tell_systemd();

    let outcome = supervisor.run(|event| {
        if event == Event::FlushFailed {
            spawn("record", || catalog.record_flush_failure()).unwrap_or_else(|error| say(format!("{error:#}")));
        }
        true
    });
    listener.remove();
    outcome
}

fn open_store(path: &Path, options: &Options) -> Result<(PathBuf, Store)> {
    let mut store = Store::open(path, options.direct)?;
    if store.table.flush_failed && options.forget_failed_flush {
        store.record_flush_failure(false)?;
    } else if store.table.flush_failed {
        say(
            "a flush of this store once failed, so all flushes fail; check its volumes, then serve it with --forget-failed-flush",
        );
    }
    Ok((path.to_owned(), store))
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    thread::Builder::new()
        .name(name.to_owned())
        .stack_size(512 << 10)
        .spawn(work)
        .map(drop)
        .context("can't start a thread")
}

fn tell_systemd() {
    let Some(name) = std::env::var_os("NOTIFY_SOCKET") else { return };
    let address = name
        .as_bytes()
        .strip_prefix(b"@")
        .map_or_else(|| SocketAddr::from_pathname(&name), SocketAddr::from_abstract_name);
    if let Err(error) = address.and_then(|address| UnixDatagram::unbound()?.send_to_addr(b"READY=1", &address)) {
        say(format!("can't tell systemd that the server is ready: {error}"));
    }
}
