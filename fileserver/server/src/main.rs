//! Serves host folders to one guest, and ends with it: `fileserver UID:GID {ro|rw}[,ROOT]:PATH...`.
//!
//! The ids are the guest's user's, and `ROOT` describes a [`ContainerRoot`].
//! The ring and the guest's memory come over standard input.
//! `docs/design-storage.md` has the design.

mod attributes;
mod confinement;
mod container_root;
mod content;
mod journal;
mod locks;
mod mapped;
mod names;
mod owners;
mod recovery;
mod replay;
mod ring;
mod service;
mod share;
mod watches;

use std::convert::Infallible;
use std::error::Error;
use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStrExt;

use blk_client::handover;
use blk_client::memory::GuestMemory;
use blk_client::ring::Mapping;
use blk_ring::RING_SIZE;
use nabla_host::helpers::{FILE_SUPERVISOR, GUEST_IS_OVER};
use nabla_host::process::{self, Role};
use nabla_host::signals::{self, Set, SignalFd};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::confinement::Wanted;
use crate::container_root::ContainerRoot;
use crate::journal::{Journal, MOST_DESCRIPTORS};
use crate::owners::Owners;
use crate::ring::Ring;
use crate::service::Service;
use crate::share::Share;

type Failure = Box<dyn Error>;

fn main() {
    let Err(why) = serve();
    eprintln!("solo5-nabla: the server of host folders has failed: {why}");
    end(1)
}

fn serve() -> Result<Infallible, Failure> {
    let words: Vec<_> = std::env::args_os().skip(1).collect();
    let (user, (wanted, container_roots)) = parse(&words).ok_or("it is for solo5-nabla to start")?;
    // SAFETY: nothing has been opened yet.
    let launcher = unsafe { process::inherit_channel() };
    let (ends, guest_memory) =
        (&*Box::leak(Box::new(handover::take_ring(&launcher)?)), GuestMemory::receive(&launcher)?);
    drop(launcher);
    let memory = Box::leak(Box::new(Mapping::new(&ends.ring, RING_SIZE)?));
    prepare_process()?;
    let last_call = SignalFd::new(Set::of(&[GUEST_IS_OVER]))?;
    let (owners, journal) = (Owners::new(user)?, Journal::new()?);
    owners.act_as_engines_user()?;
    let (confinement, roots) = confinement::enter(&wanted)?;
    if FILE_SUPERVISOR.run(&mut ())? != Role::Worker {
        end(0);
    }

    let own_root = confinement.complete()?;
    let mut in_use = vec![libc::STDOUT_FILENO, libc::STDERR_FILENO, last_call.as_fd().as_raw_fd()];
    in_use.extend(guest_memory.iter().map(|it| it.file.as_raw_fd()));
    in_use.extend(ends.as_fds().map(|it| it.as_raw_fd()));
    in_use.extend(roots.iter().chain(&own_root).map(AsRawFd::as_raw_fd));
    // What an earlier worker left is read only under the filter.
    let ring = Ring::seal(memory, ends, guest_memory, last_call)?;
    let shares = (roots.into_iter().zip(&wanted).zip(container_roots))
        .map(|((root, wanted), container_root)| Share::new(root, wanted.read_only, container_root, owners));
    // SAFETY: those are all that have an owner.
    ring.serve(unsafe { Service::new(shares.collect::<Result<_, _>>()?, journal, &in_use) })
}

type Shares = (Vec<Wanted>, Vec<Option<ContainerRoot>>);

fn parse(words: &[OsString]) -> Option<((u32, u32), Shares)> {
    let (user, shares) = words.split_first()?;
    let (uid, gid) = user.to_str()?.split_once(':')?;
    let wanted = |word: &OsString| {
        let mut parts = word.as_bytes().splitn(2, |byte| *byte == b':');
        let (mut how, path) = (str::from_utf8(parts.next()?).ok()?.split(','), OsStr::from_bytes(parts.next()?));
        let read_only = how.next().filter(|access| matches!(*access, "ro" | "rw"))? == "ro";
        let root = how.next().map_or(Some(None), |text| ContainerRoot::parse(text).map(Some))?;
        Some((Wanted { path: path.into(), read_only, is_container_root: root.is_some() }, root))
    };
    Some(((uid.parse().ok()?, gid.parse().ok()?), shares.iter().map(wanted).collect::<Option<_>>()?))
}

fn prepare_process() -> Result<(), Failure> {
    // The guest has applied its own.
    rustix::process::umask(rustix::fs::Mode::empty());
    // A write past `ulimit -f` then fails with EFBIG.
    signals::set_ignored(libc::SIGXFSZ, true);
    let most = getrlimit(Resource::Nofile).maximum.map(|most| most.min(MOST_DESCRIPTORS as u64));
    Ok(setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?)
}

/// Closes stderr first: the guest's caller may be waiting for its end, and taking our mounts down is slow.
fn end(status: u8) -> ! {
    // SAFETY: nothing more is written.
    unsafe { libc::close(libc::STDERR_FILENO) };
    process::exit(status)
}
