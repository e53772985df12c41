//! `/proc` and `/sys`: file systems that are a table of paths.

mod config;
mod cpu_sets;
mod descriptors;
mod hardware;
mod mem;
mod memory;
mod mounts;
mod network;
mod process;
mod sysctl;
mod system;

use alloc::format;
use alloc::rc::Rc;
use alloc::string::String;
use alloc::vec::Vec;
use core::cell::OnceCell;

use crate::fs::attributes::{Attributes, Kind, Usage};
use crate::fs::file::{OpenFile, Timestamp};
use crate::fs::filesystem::{FileSystem, Ino, Listed, Name, NewNode};
use crate::fs::generated::GeneratedFile;
use crate::fs::handle::Handle;
use crate::fs::inode::Inode;
use crate::fs::tree::Entry;
use crate::memory::user::{Sink, Source};
use crate::net::interfaces;
use crate::platform::convert::{Integer, to_usize};
use crate::sched::affinity::cpu_count;
use crate::task::Thread;
use crate::{Errno, Result, fs, sched, task, tty};

pub use system::FILE_SYSTEMS;

sched::layer!(Context over tty::Context, with procfs: State);

#[derive(Default)]
pub struct State {
    boot_id: OnceCell<Vec<u8>>,
    pub console: sysctl::Console,
}

pub const PROC: Synthetic =
    Synthetic { name: "proc", magic: 0x9fa0, tables: &[system::PROC, process::ROWS, network::PROC, sysctl::ROWS] };
pub const SYS: Synthetic =
    Synthetic { name: "sysfs", magic: 0x6265_6572, tables: &[system::SYS, hardware::SYS, network::SYS] };

/// A path and what is there. Its directory has a row too. These names in it stand for numbers:
const PROCESS: &str = "%p";
const THREAD: &str = "%t";
const DESCRIPTOR: &str = "%d";
/// This one stands for a name, and its index takes the descriptor's place.
const INTERFACE: &str = "%i";
/// So does the number in this one.
const CPU: &str = "cpu%c";
const DESCRIPTORS: &str = "%p/fd";
type Row = (&'static str, Item);

enum Item {
    Directory,
    Text(&'static str),
    Report(fn(&Subject, &mut Context) -> Vec<u8>),
    /// A report with a path in each of its parts, which may make it far longer than what it tells of. See [`join`].
    List(fn(&Subject, &mut Context) -> Result<Vec<u8>>),
    /// A report that can also be written.
    Setting(fn(&Subject, &mut Context) -> Vec<u8>, fn(&Subject, &[u8], &mut Context) -> Result<()>),
    Link(fn(&Subject, &mut Context) -> Vec<u8>),
    /// `/proc/PID/mem`
    Memory,
    /// A link that leads to a file even if no path does.
    Jump(fn(&Subject, &mut Context) -> Result<Destination>),
}

enum Destination {
    Named(Entry),
    Open(Rc<OpenFile>),
}

/// Whom and what a file is about.
struct Subject {
    thread: Rc<Thread>,
    descriptor: i32,
}

impl Subject {
    /// The descriptor's, and whether it is closed on exec.
    fn file(&self, cx: &Context) -> Result<(Rc<OpenFile>, bool)> {
        let table = self.thread.process.descriptors.current();
        table.get(self.descriptor, cx).ok().zip(table.closes_on_exec(self.descriptor, cx).ok()).ok_or(Errno::ENOENT)
    }
}

/// An inode number, taken apart.
#[derive(Clone, Copy, Default)]
struct Node {
    row: u16,
    /// It stands for the file without an inode, such as a socket, that the row's link leads to.
    is_destination: bool,
    /// 0 outside a process's directory.
    thread: i32,
    descriptor: i32,
}

impl Node {
    fn from_ino(ino: Ino) -> Self {
        let (descriptor, thread) = ((ino >> 16 & 0x3f_ffff) as i32, (ino >> 38).low_bits::<i32>());
        Self {
            row: (ino.low_bits::<u16>() & 0x7fff).wrapping_sub(1),
            is_destination: ino & 0x8000 != 0,
            thread,
            descriptor,
        }
    }

    fn ino(self) -> Ino {
        let row = u64::from(self.row) + 1;
        row | u64::from(self.is_destination) << 15
            | self.descriptor.saturate::<u64>() << 16
            | self.thread.saturate::<u64>() << 38
    }

    /// The ids of its process's threads.
    fn threads(self, cx: &Context) -> Vec<i32> {
        let ids = |of: Subject| of.thread.process.threads.read(cx).iter().map(|thread| thread.id.get()).collect();
        self.subject(cx).map(ids).unwrap_or_default()
    }

    fn subject(self, cx: &Context) -> Result<Subject> {
        // A process outlives its first thread.
        let thread =
            task::find_thread(self.thread, cx).ok().or_else(|| task::find_process(self.thread, cx).ok()?.leader(cx));
        // Root passes the files' modes, so what lies outside the caller's sandbox isn't there at all.
        let thread = thread.filter(|it| cx.process().sandbox.reaches(&it.process.sandbox));
        Ok(Subject { thread: thread.ok_or(Errno::ENOENT)?, descriptor: self.descriptor })
    }
}

pub struct Synthetic {
    name: &'static str,
    magic: u64,
    /// The first row is the root's.
    tables: &'static [&'static [Row]],
}

impl Synthetic {
    fn rows(&self) -> impl Iterator<Item = (u16, &'static Row)> {
        (0..).zip(self.tables.iter().copied().flatten())
    }

    fn row(&self, node: Node) -> Result<&'static Row> {
        self.rows().nth(node.row.into()).map(|(_, row)| row).ok_or(Errno::ENOENT)
    }

    /// Each row below the directory, with its last name.
    fn children(&self, directory: Node) -> Result<impl Iterator<Item = (Node, &'static str)>> {
        let path = self.row(directory)?.0;
        // A thread's directory holds what its process's does, but for the threads.
        let (path, left_out) = if path.ends_with(THREAD) { (PROCESS, "task") } else { (path, "") };
        Ok(self.rows().filter_map(move |(row, (child, _))| {
            let name = if path.is_empty() { child } else { child.strip_prefix(path)?.strip_prefix('/')? };
            (name != left_out && !name.is_empty() && !name.contains('/')).then_some((Node { row, ..directory }, name))
        }))
    }

    fn destination(&self, node: Node, cx: &mut Context) -> Result<Option<Destination>> {
        match &self.row(node)?.1 {
            Item::Jump(destination) => match node.subject(cx)? {
                of if of.thread.process.is_open_to_caller(cx) => destination(&of, cx).map(Some),
                _ => Err(Errno::EACCES),
            },
            _ => Ok(None),
        }
    }
}

/// The process whose folder in `/proc` this is, if it is one.
pub fn process_of(open: &OpenFile, cx: &Context) -> Result<Rc<task::Process>> {
    let inode = open.file.handle().map(Handle::inode).filter(|inode| inode.superblock.type_name == PROC.name);
    let node =
        inode.map(|inode| Node::from_ino(inode.ino)).filter(|&it| PROC.row(it).is_ok_and(|row| row.0 == PROCESS));
    Ok(node.ok_or(Errno::EBADF)?.subject(cx).or(Err(Errno::ESRCH))?.thread.process.clone())
}

/// Fails with `ENOMEM` as soon as the text outgrows the guest's memory.
fn join<T>(items: Vec<T>, cx: &mut Context, part: impl Fn(T, &mut Context) -> Vec<u8>) -> Result<Vec<u8>> {
    let mut text = Vec::new();
    for item in items {
        let part = part(item, cx);
        if text.len() + part.len() > text.capacity() {
            let more = part.len().max(text.len() / 4);
            crate::memory::ensure_room_for_records(more, cx)?;
            text.reserve_exact(more);
        }
        text.extend(part);
    }
    Ok(text)
}

/// Whether the file tells of a process's memory or descriptors, and the caller may not look into that process.
fn is_withheld(path: &str, of: &Subject, cx: &Context) -> bool {
    const PRIVATE: [&str; 6] = ["/auxv", "/environ", "maps", "/smaps_rollup", "/fdinfo/%d", "%p/io"];
    PRIVATE.iter().any(|name| path.ends_with(name)) && !of.thread.process.is_open_to_caller(cx)
}

fn of_interfaces(node: Node, cx: &Context) -> impl Iterator<Item = (&'static str, Node)> + use<> {
    interfaces::all(cx).into_iter().map(move |it| (it.name, Node { descriptor: it.index.cast_signed(), ..node }))
}

fn of_cpus(node: Node, cx: &Context) -> impl Iterator<Item = (String, Node)> + use<> {
    (0..cpu_count(cx).cast_signed()).map(move |cpu| (format!("cpu{cpu}"), Node { descriptor: cpu, ..node }))
}

/// The nodes that a name in the table stands for, each with its number. None if it stands for itself.
fn numbered(node: Node, name: &str, cx: &Context) -> Option<Vec<(i32, Node)>> {
    let of_thread = |thread| (thread, Node { thread, ..node });
    Some(match name {
        PROCESS => {
            let all = task::processes(cx).into_iter().filter(|it| cx.process().sandbox.reaches(&it.sandbox));
            all.map(|process| of_thread(process.id)).collect()
        }
        THREAD => node.threads(cx).into_iter().map(of_thread).collect(),
        DESCRIPTOR => {
            let numbers =
                node.subject(cx).map(|of| of.thread.process.descriptors.current().all(cx)).unwrap_or_default();
            numbers.into_iter().map(|number| (number, Node { descriptor: number, ..node })).collect()
        }
        _ => return None,
    })
}

impl FileSystem for Synthetic {
    fn type_name(&self) -> &'static str {
        self.name
    }

    fn usage(&self, _: &mut fs::Context) -> Result<Usage> {
        Ok(Usage { magic: self.magic, ..Usage::default() })
    }

    fn root(&self) -> Ino {
        Node::default().ino()
    }

    fn is_volatile(&self) -> bool {
        true
    }

    /// A process that has changed its user can still list its own descriptors.
    fn admits_caller(&self, ino: Ino, cx: &fs::Context) -> bool {
        let (node, cx) = (Node::from_ino(ino), Context::of(cx));
        self.row(node).is_ok_and(|(path, _)| *path == DESCRIPTORS)
            && node.subject(cx).is_ok_and(|of| of.thread.process.id == cx.process_id())
    }

    fn attributes(&self, ino: Ino, cx: &mut fs::Context) -> Result<Attributes> {
        let cx = Context::of_mut(cx);
        let node = Node::from_ino(ino);
        let (path, item) = self.row(node)?;
        let (kind, permissions, links) = match item {
            _ if node.is_destination => (Kind::Socket, 0o777, 1),
            // Programs count their threads by this.
            Item::Directory if path.ends_with("/task") => {
                (Kind::Directory, 0o555, 2 + node.threads(cx).len().saturate::<u32>())
            }
            Item::Directory if *path == DESCRIPTORS => (Kind::Directory, 0o500, 2),
            Item::Directory => (Kind::Directory, 0o555, 2),
            _ if is_withheld(path, &node.subject(cx)?, cx) => (Kind::Regular, 0o400, 1),
            Item::Text(_) | Item::Report(_) | Item::List(_) => (Kind::Regular, 0o444, 1),
            Item::Setting(..) => (Kind::Regular, 0o644, 1),
            Item::Memory => (Kind::Regular, 0o600, 1),
            Item::Jump(_) if path.ends_with(DESCRIPTOR) => {
                (Kind::Symlink, descriptors::link_mode(&node.subject(cx)?, cx), 1)
            }
            Item::Link(_) | Item::Jump(_) => (Kind::Symlink, 0o777, 1),
        };
        let thread = node.subject(cx)?.thread;
        let is_public = matches!(item, Item::Directory | Item::Setting(..)) && *path != DESCRIPTORS;
        let is_hidden = thread.process.settings.is_undumpable.get() && !is_public;
        let owner = thread.credentials.get();
        let (uid, gid) =
            if node.thread == 0 || is_hidden { (0, 0) } else { (owner.user.effective, owner.group.effective) };
        let made = if node.thread == 0 {
            Timestamp::of_start(cx)
        } else {
            Timestamp::of_monotonic(thread.process.started, cx)
        };
        let [accessed, modified, changed] = [made; 3];
        Ok(Attributes {
            kind,
            permissions,
            links,
            uid,
            gid,
            size: 0,
            blocks: 0,
            device: 0,
            accessed,
            modified,
            changed,
            created: None,
        })
    }

    fn lookup(&self, Name { directory, name }: Name, cx: &mut fs::Context) -> Result<Ino> {
        let cx = Context::of_mut(cx);
        let is_plain = |text: &&str| *text == "0" || !text.starts_with(['0', '+', '-']);
        let number = str::from_utf8(name).ok().filter(is_plain).and_then(|text| text.parse::<i32>().ok());
        let found = self.children(Node::from_ino(directory))?.find_map(|(node, pattern)| match pattern {
            DESCRIPTOR => number
                .map(|descriptor| Node { descriptor, ..node })
                .filter(|it| it.subject(cx).is_ok_and(|of| of.file(cx).is_ok())),
            THREAD => number.filter(|id| node.threads(cx).contains(id)).map(|thread| Node { thread, ..node }),
            PROCESS => {
                number.map(|thread| Node { thread, ..node }).filter(|node| node.thread != 0 && node.subject(cx).is_ok())
            }
            INTERFACE => of_interfaces(node, cx).find(|(it, _)| it.as_bytes() == name).map(|(_, node)| node),
            CPU => of_cpus(node, cx).find(|(it, _)| it.as_bytes() == name).map(|(_, node)| node),
            _ => (pattern.as_bytes() == name).then_some(node),
        });
        found.map(Node::ino).ok_or(Errno::ENOENT)
    }

    fn list(
        &self,
        directory: Ino,
        position: u64,
        cx: &mut fs::Context,
        take: &mut dyn FnMut(Listed) -> bool,
    ) -> Result<()> {
        let cx = Context::of_mut(cx);
        for (node, name) in self.children(Node::from_ino(directory))? {
            let kind = Some(self.attributes(node.ino(), cx)?.kind);
            let mut offer = |name: &str, node: Node, number: i32| {
                let place = u64::from(node.row) << 32 | number.saturate::<u64>();
                place < position || take(Listed { name: name.as_bytes(), ino: node.ino(), kind, next: place + 1 })
            };
            let goes_on = match numbered(node, name, cx) {
                Some(nodes) => nodes.into_iter().all(|(number, node)| offer(&format!("{number}"), node, number)),
                None if name == INTERFACE => {
                    of_interfaces(node, cx).all(|(name, node)| offer(name, node, node.descriptor))
                }
                None if name == CPU => of_cpus(node, cx).all(|(name, node)| offer(&name, node, node.descriptor)),
                None => offer(name, node, 0),
            };
            if !goes_on {
                break;
            }
        }
        Ok(())
    }

    fn read_link(&self, ino: Ino, cx: &mut fs::Context) -> Result<Vec<u8>> {
        let cx = Context::of_mut(cx);
        let node = Node::from_ino(ino);
        match (&self.row(node)?.1, self.destination(node, cx)?) {
            (Item::Link(text), _) => Ok(text(&node.subject(cx)?, cx)),
            (_, Some(Destination::Named(entry))) => Ok(entry.shown_path(&cx.directories().root(cx))),
            (_, Some(Destination::Open(open))) => Ok(open.file.name(cx)),
            _ => Err(Errno::EINVAL),
        }
    }

    fn create(&self, _: Name, _: &NewNode, _: &mut fs::Context) -> Result<Ino> {
        Err(Errno::ENOENT)
    }

    fn jump(&self, link: &Inode, cx: &mut fs::Context) -> Result<Option<Entry>> {
        let cx = Context::of_mut(cx);
        let node = Node::from_ino(link.ino);
        Ok(match self.destination(node, cx)? {
            None => None,
            Some(Destination::Named(entry)) => Some(entry),
            Some(Destination::Open(open)) => Some(match open.file.handle() {
                Some(handle) => handle.entry.clone(),
                None => {
                    let stand_in = link.superblock.inode(Node { is_destination: true, ..node }.ino(), cx)?;
                    Entry::unnamed(stand_in, &open.file.name(cx), cx)
                }
            }),
        })
    }

    fn stands_for(&self, inode: &Inode, cx: &mut fs::Context) -> Option<Rc<OpenFile>> {
        let cx = Context::of_mut(cx);
        if let Destination::Open(open) = self.destination(Node::from_ino(inode.ino), cx).ok()?? {
            Some(open)
        } else {
            None
        }
    }

    fn open_volatile(&self, handle: Handle, flags: u32, cx: &mut fs::Context) -> Result<Rc<OpenFile>> {
        let (node, cx) = (Node::from_ino(handle.inode().ino), Context::of(cx));
        Ok(match self.row(node)?.1 {
            Item::Memory => OpenFile::new(mem::MemoryFile::open(handle, &node.subject(cx)?.thread, cx)?, flags),
            _ => OpenFile::new(GeneratedFile::new(handle), flags),
        })
    }

    fn generate(&self, ino: Ino, cx: &mut fs::Context) -> Result<Vec<u8>> {
        let cx = Context::of_mut(cx);
        let node = Node::from_ino(ino);
        let (path, item) = self.row(node)?;
        match item {
            _ if node.subject(cx).is_ok_and(|of| is_withheld(path, &of, cx)) => Err(Errno::EACCES),
            Item::Text(text) => Ok(text.as_bytes().into()),
            Item::Report(report) | Item::Setting(report, _) => Ok(report(&node.subject(cx).or(Err(Errno::ESRCH))?, cx)),
            Item::List(list) => list(&node.subject(cx).or(Err(Errno::ESRCH))?, cx),
            _ => Err(Errno::EINVAL),
        }
    }

    fn read(&self, ino: Ino, offset: u64, to: &mut Sink, cx: &mut fs::Context) -> Result<usize> {
        to.write(self.generate(ino, cx)?.get(to_usize(offset)..).unwrap_or_default())
    }

    fn write(&self, ino: Ino, _: u64, from: &mut Source, cx: &mut fs::Context) -> Result<usize> {
        let cx = Context::of_mut(cx);
        let (node, length) = (Node::from_ino(ino), from.remaining());
        let Item::Setting(_, set) = &self.row(node)?.1 else { return Err(Errno::EINVAL) };
        from.limit(crate::memory::PAGE_SIZE);
        set(&node.subject(cx)?, &from.read_to_vec()?, cx).map(|()| length)
    }

    /// A setting is replaced whole, so `O_TRUNC` has nothing to do.
    fn truncate(&self, _: Ino, _: u64, _: &mut fs::Context) -> Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_row_has_a_directory() {
        for filesystem in [PROC, SYS] {
            let rows: Vec<_> = filesystem.tables.iter().copied().flatten().collect();
            for (path, _) in &rows {
                let parent = path.rsplit_once('/').map_or("", |(parent, _)| parent);
                assert!(rows.iter().any(|row| matches!(row, (other, Item::Directory) if *other == parent)), "{path}");
            }
        }
    }
}
