//! Tells the host which processes there are, in the words of `/proc`.
//!
//! `top` asks. podman only reads a folder, so the guest keeps a copy there, which it renews soon after a process has
//! come or gone, and otherwise every few seconds.

use alloc::collections::BTreeMap;
use alloc::format;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::Cell;

use libos_launch::exec::{ProcessFiles, Processes};
use linux_raw_sys::general::O_RDONLY;

use crate::fs::attributes::Kind;
use crate::fs::filesystem::{FileSystem, Ino, Name, NewNode};
use crate::fs::hostfs::{self, Folder};
use crate::fs::walk::{Caller, Path};
use crate::memory::user::{Sink, Source};
use crate::platform::Handles;
use crate::sched::driver::{self, Driver, Interest};
use crate::sched::time::{self, Deadline, MILLISECOND, Nanos, SECOND};
use crate::sched::wait::WaitQueue;
use crate::tty::Context;
use crate::{Errno, Result, sched, task};

/// Only a command line can be longer.
const LONGEST_FILE: usize = 16 << 10;
/// By then a child has usually executed its program.
const SHORTEST_PAUSE: Nanos = 20 * MILLISECOND;
/// The pause after a renewal is this many times as long as that took, but at most a second.
const PAUSE_FACTOR: Nanos = 30;

fn read(path: &str, cx: &mut Context) -> Result<Vec<u8>> {
    let open = Caller::system(cx).open(&Path::new(path.as_bytes(), cx)?, O_RDONLY, 0, cx)?;
    let mut bytes = alloc::vec![0; LONGEST_FILE];
    let length = open.file.read(&open, &mut Sink::slice(&mut bytes), cx)?;
    Ok(bytes[..length].into())
}

fn files_of(id: i32, cx: &mut Context) -> Result<ProcessFiles> {
    let mut read = |name| read(&format!("/proc/{id}/{name}"), cx);
    Ok(ProcessFiles { stat: read("stat")?, status: read("status")?, command_line: read("cmdline")? })
}

fn ids(cx: &Context) -> Vec<i32> {
    task::processes(cx).iter().map(|process| process.id).collect()
}

/// All but the caller's.
pub fn list_others(cx: &mut Context) -> Result<Processes> {
    let own = cx.process_id();
    let all = ids(cx).into_iter().filter(|id| *id != own).filter_map(|id| files_of(id, cx).ok()).collect();
    Ok(Processes { all, uptime: read("/proc/uptime", cx)?, memory_limit: cx.machine().launch.memory_limit })
}

/// Decides when the copy is renewed.
#[derive(Default)]
struct Schedule {
    /// The last id, and the number of processes, that the copy has.
    copied: Cell<(i32, usize)>,
    /// When the last renewal ended, and how long to leave after it.
    ended: Cell<Nanos>,
    pause: Cell<Nanos>,
    due: Cell<Deadline>,
    is_renewing: Cell<bool>,
    started: WaitQueue,
}

fn census(cx: &Context) -> (i32, usize) {
    (task::last_id(cx), task::process_count(cx))
}

impl Driver for Schedule {
    fn prepare(&self, cx: &sched::Context) -> Interest {
        let (now, ended, pause) = (time::monotonic(cx), self.ended.get(), self.pause.get());
        let wanted = match () {
            () if self.is_renewing.get() => None,
            () if self.copied.get() != census(Context::of(cx)) => Some((ended + pause).max(now + SHORTEST_PAUSE)),
            // What comes right after a renewal is the guest going back to sleep.
            () => (now > ended + SHORTEST_PAUSE).then(|| now + SECOND.max(5 * pause)),
        };
        self.due.update(|due| time::earliest(due, wanted));
        Interest { handles: 0, deadline: self.due.get() }
    }

    fn service(&self, _: Handles, cx: &sched::Context) {
        self.due.set(None);
        self.is_renewing.set(true);
        self.started.wake(0, cx);
    }
}

/// Keeps the copy in that share of the file server. A failure only leaves it out of date.
pub fn keep_copy(share: u32, cx: &Context) {
    let schedule = Rc::new(Schedule::default());
    driver::register(schedule.clone(), cx);
    _ = sched::spawn(cx, move |cx| {
        let mut copy = None;
        loop {
            schedule.started.wait_uninterruptibly(cx, |_| schedule.is_renewing.get());
            let start = time::monotonic(cx);
            schedule.copied.set(census(cx));
            copy = copy.or_else(|| ProcCopy::new(share, cx).ok());
            _ = copy.as_mut().map(|copy| copy.renew(cx));
            schedule.ended.set(time::monotonic(cx));
            schedule.pause.set(SECOND.min((schedule.ended.get() - start) * PAUSE_FACTOR));
            schedule.is_renewing.set(false);
        }
    });
}

/// The part of `/proc` that podman's `top` reads.
struct ProcCopy {
    folder: Folder,
    written: BTreeMap<i32, ProcessFiles>,
}

/// These are links in each process's folder to the one of that name above it.
const SHARED_NAMES: [&str; 3] = ["ns", "uid_map", "gid_map"];

impl ProcCopy {
    fn new(share: u32, cx: &mut Context) -> Result<Self> {
        let folder = hostfs::connect(share, "/proc", cx).or(Err(Errno::EIO))?;
        let (root, copy) = (folder.root(), Self { folder, written: BTreeMap::new() });
        copy.write(root, "stat", &read("/proc/stat", cx)?, cx)?;
        ["uid_map", "gid_map"].iter().try_for_each(|name| copy.write(root, name, b"0 0 4294967295\n", cx))?;
        let namespaces = copy.make(root, "ns", Kind::Directory, "", cx)?;
        copy.link(namespaces, "pid", "pid:[1]", cx).map(|()| copy)
    }

    fn renew(&mut self, cx: &mut Context) -> Result<()> {
        let now: BTreeMap<_, _> = ids(cx).into_iter().filter_map(|id| Some((id, files_of(id, cx).ok()?))).collect();
        let before = core::mem::take(&mut self.written);
        for id in before.keys().filter(|id| !now.contains_key(id)) {
            _ = self.remove(&format!("{id}"), cx);
        }
        let changed = now.iter().filter(|(id, files)| before.get(id) != Some(files));
        let outcomes: Vec<_> =
            changed.map(|(id, files)| self.update(&format!("{id}"), before.get(id), files, cx)).collect();
        self.written = now;
        outcomes.into_iter().collect()
    }

    /// podman passes over a process that lacks a file, so it never sees half of one.
    fn update(&self, id: &str, old: Option<&ProcessFiles>, new: &ProcessFiles, cx: &mut Context) -> Result<()> {
        let root = self.folder.root();
        let directory = match old {
            Some(_) => self.folder.lookup(named(root, id), cx)?,
            None => self.make(root, id, Kind::Directory, "", cx)?,
        };
        let mut links = SHARED_NAMES.iter().filter(|_| old.is_none());
        let mut changed = by_name(new).into_iter().filter(|file| !old.is_some_and(|old| by_name(old).contains(file)));
        let outcome = (links.try_for_each(|name| self.link(directory, name, &format!("../{name}"), cx)))
            .and_then(|()| changed.try_for_each(|(name, bytes)| self.write(directory, name, bytes, cx)));
        self.folder.release(directory, cx);
        outcome
    }

    fn remove(&self, id: &str, cx: &mut Context) -> Result<()> {
        let directory = self.folder.lookup(named(self.folder.root(), id), cx)?;
        for name in by_name(&ProcessFiles::default()).map(|(name, _)| name).into_iter().chain(SHARED_NAMES) {
            _ = self.folder.remove(named(directory, name), cx);
        }
        self.folder.release(directory, cx);
        self.folder.remove(named(self.folder.root(), id), cx)
    }

    fn make(&self, directory: Ino, name: &str, kind: Kind, target: &str, cx: &mut Context) -> Result<Ino> {
        let new = NewNode { kind, permissions: 0o755, uid: 0, gid: 0, device: 0, target: target.as_bytes() };
        self.folder.create(named(directory, name), &new, cx)
    }

    fn link(&self, directory: Ino, name: &str, target: &str, cx: &mut Context) -> Result<()> {
        self.make(directory, name, Kind::Symlink, target, cx).map(|link| self.folder.release(link, cx))
    }

    /// A reader sees all of it or none.
    fn write(&self, directory: Ino, name: &str, bytes: &[u8], cx: &mut Context) -> Result<()> {
        const DRAFT: &str = "draft";
        let file = self.make(directory, DRAFT, Kind::Regular, "", cx)?;
        let written = self.folder.write(file, 0, &mut Source::slice(bytes), cx);
        self.folder.release(file, cx);
        match written {
            Ok(count) if count == bytes.len() => {
                self.folder.rename(named(directory, DRAFT), named(directory, name), cx)
            }
            _ => self.folder.remove(named(directory, DRAFT), cx),
        }
    }
}

fn named(directory: Ino, name: &str) -> Name<'_> {
    Name { directory, name: name.as_bytes() }
}

fn by_name(files: &ProcessFiles) -> [(&'static str, &[u8]); 3] {
    [("cmdline", &files.command_line), ("status", &files.status), ("stat", &files.stat)]
}
