//! What `/proc` says of open files and their locks.

use alloc::collections::BTreeSet;
use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use linux_raw_sys::general::{O_CLOEXEC, SEEK_CUR};

use super::{Context, Subject};
use crate::Result;
use crate::fs::file::OpenFile;
use crate::fs::locks::{FileLock, Owner};
use crate::task::{self, Process};

/// That of a link in `/proc/PID/fd` shows how the file was opened.
pub(super) fn link_mode(of: &Subject, cx: &Context) -> u32 {
    let mode =
        |open: &OpenFile| if open.is_readable() { 0o500 } else { 0 } | if open.is_writable() { 0o300 } else { 0 };
    of.file(cx).map_or(0, |(open, _)| mode(&open))
}

/// The locks that the process holds through this file, each as a line of `/proc/locks` without its number.
fn locks_of(open: &OpenFile, process: &Process, cx: &Context) -> Vec<(Owner, String)> {
    let Some(handle) = open.file.handle() else { return Vec::new() };
    let inode = handle.inode();
    let line = |&FileLock { owner, exclusive, first, last }: &FileLock| {
        let (kind, holder) = match owner {
            Owner::Process(id) if id == process.id => ("POSIX ", id),
            Owner::OpenFile(id) if id == handle.id() => ("OFDLCK", -1),
            Owner::Flock(id) if id == handle.id() => ("FLOCK ", process.id),
            _ => return None,
        };
        let (access, device) = (if exclusive { "WRITE" } else { "READ" }, inode.superblock.device);
        let last = if last == FileLock::END { "EOF".into() } else { format!("{last}") };
        Some((owner, format!("{kind} ADVISORY  {access} {holder} 00:{device:02x}:{} {first} {last}\n", inode.ino)))
    };
    inode.locks.read(cx).all().iter().filter_map(line).collect()
}

fn numbered(lines: impl IntoIterator<Item = String>, prefix: &str) -> String {
    (1..).zip(lines).map(|(number, line)| format!("{prefix}{number}: {line}")).collect()
}

pub(super) fn locks(_: &Subject, cx: &mut Context) -> Vec<u8> {
    let (mut seen, mut lines) = (BTreeSet::new(), BTreeSet::new());
    for process in task::processes(cx).iter().filter(|it| cx.process().sandbox.reaches(&it.sandbox)) {
        for open in process
            .descriptors
            .current()
            .all(cx)
            .into_iter()
            .filter_map(|it| process.descriptors.current().get(it, cx).ok())
        {
            // An open file's own locks go by the first process that has it.
            let is_first = seen.insert(alloc::rc::Rc::as_ptr(&open).addr());
            let held = locks_of(&open, process, cx).into_iter();
            lines
                .extend(held.filter(|(owner, _)| is_first || matches!(owner, Owner::Process(_))).map(|(_, line)| line));
        }
    }
    numbered(lines, "").into()
}

/// `/proc/PID/fdinfo`
pub(super) fn details(of: &Subject, cx: &mut Context) -> Result<String> {
    let (open, closes_on_exec) = of.file(cx)?;
    let flags = open.flags.get() | if closes_on_exec { O_CLOEXEC } else { 0 };
    let (position, stat) = (open.file.seek(0, SEEK_CUR, cx).unwrap_or(0), open.file.stat(cx)?);
    let mount = open.file.handle().map_or(0, |handle| handle.entry.mount.id);
    let locks = numbered(locks_of(&open, &of.thread.process, cx).into_iter().map(|(_, line)| line), "lock:\t");
    let own = open.file.details(cx);
    Ok(format!("pos:\t{position}\nflags:\t0{flags:o}\nmnt_id:\t{mount}\nino:\t{}\n{locks}{own}", stat.inode))
}
