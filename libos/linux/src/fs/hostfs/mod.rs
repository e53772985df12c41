//! Folders and files of the host, which the file server shares with the guest.
//!
//! Others change them too. So no content is cached, and names and attributes only under a short [`Lease`]. A
//! container's root goes further, in [`caching`] and [`image`].

mod caching;
mod channel;
mod image;
mod listing;
mod locks;
mod mapped;
mod operations;
mod server;

use alloc::collections::BTreeMap;
use alloc::format;
use alloc::rc::Rc;
use alloc::string::String;
use alloc::vec::Vec;

use file_protocol::{self as protocol, Collision, Operation, Request, Time, VERSION};
use libos_erofs::Image;

use self::caching::{Cached, Moment};
use self::channel::{Answer, Channel};
use self::image::{Copies, Original};
use self::mapped::MappedPages;
use super::Context;
use crate::fs::attributes::{Attributes, Kind, checked_size};
use crate::fs::file::Timestamp;
use crate::fs::filesystem::{Ino, Name};
use crate::fs::transfer::in_steps;
use crate::memory::user::Source;
use crate::platform::convert::to_usize;
use crate::sched::order;
use crate::sched::wait::Mutex;
use crate::sched::{Lock, driver};
use crate::{Errno, Result, fs, memory};

pub use self::server::Lease;
pub(super) use self::server::Server;

/// The most that one call to the server reads or writes.
const STEP: usize = 256 << 10;

/// A file that the server holds for us.
struct Node {
    /// How often it has said so.
    references: u64,
    attributes: Attributes,
    /// As `st_ino` has it.
    number: u64,
    is_untouched: bool,
    original: Original,
    cached: Cached,
    /// The guest has made it, and has given it no extended attribute.
    is_new: bool,
    /// What the server has opened it for.
    is_readable: bool,
    is_writable: bool,
    /// How many open files may write to it.
    writers: usize,
    /// The last to start reading it had `O_NOATIME`.
    keeps_access_time: bool,
    /// For a directory: the open file that has each of the server's cursors.
    listers: Vec<Option<usize>>,
}

pub struct Folder {
    server: Rc<Server>,
    share: u32,
    root: Ino,
    nodes: Lock<BTreeMap<Ino, Node>>,
    mapped: MappedPages,
    saving: Mutex<(), { order::FOLDER_WRITE_BACK }>,
    /// Only a container's root has them.
    copies: Option<Copies>,
}

/// An error is a line for the user.
pub fn mount(wanted: &libos_launch::Mount, share: u32, cx: &mut Context) -> Result<(), String> {
    let (name, path) = (&wanted.volume, wanted.path.escape_ascii());
    fs::mount(&wanted.path, Rc::new(connect(share, name, cx)?), name, wanted.read_only, cx).map_err(|error| {
        format!("can't mount {name} on {path} ({error:?}); a folder goes on a folder, and a file on a file")
    })
}

/// A container's root, whose untouched files `image` has too. An error is a line for the user.
pub fn root(share: u32, image: Image<'static>, cx: &mut Context) -> Result<Folder, String> {
    let (folder, copies) = (connect(share, "the container's root", cx)?, Copies::new(image));
    _ = folder.with_node(folder.root, cx, |node| node.original = copies.root());
    Ok(Folder { copies: Some(copies), ..folder })
}

/// Whatever the host has changed until now is seen from now on.
pub fn catch_up(cx: &Context) {
    if let Some(server) = cx.fs().file_server.get() {
        server.end_lease();
        server.end_epoch();
    }
}

/// An error is a line for the user, which calls the share `name`.
pub fn connect(share: u32, name: &str, cx: &mut Context) -> Result<Folder, String> {
    let device = cx.machine().folders.as_ref();
    let device = device.ok_or_else(|| format!("{name} is not attached"))?;
    let server = cx.fs().file_server.get_or_init(|| {
        let server = Rc::new(Server::new(Channel::new(device.clone())));
        driver::register(server.clone(), cx);
        memory::on_shortage(cx, |_, cx: &Context| {
            let mounts = fs::tree(cx).superblocks(cx);
            mounts.iter().filter_map(|it| it.filesystem.as_folder()).for_each(|folder| folder.mapped.shrink(cx));
        });
        server
    });
    let (nodes, mapped, saving) = Default::default();
    let mut folder = Folder { server: server.clone(), share, root: 0, nodes, mapped, saving, copies: None };
    folder.root = folder.find(0, Operation::Root { version: VERSION }, cx).map_err(|error| match error {
        Errno::EPROTO => {
            "the file server and the library OS are of different versions; install both from one build".into()
        }
        _ => format!("can't share {name} with the guest ({error:?})"),
    })?;
    Ok(folder)
}

fn checked(name: Name<'_>) -> Result<protocol::Name<'_>> {
    protocol::Name::new(name.name).ok_or(Errno::EINVAL)
}

fn convert(it: protocol::Attributes) -> Result<Attributes> {
    let time = |Time { seconds, nanoseconds }| Timestamp { seconds, nanoseconds };
    let protocol::Attributes { links, uid, gid, size, blocks, device, .. } = it;
    let size = checked_size(size)?;
    let (kind, permissions) = (Kind::from_mode(it.mode).ok_or(Errno::EIO)?, it.mode & 0o7777);
    let [accessed, modified, changed] = [it.accessed, it.modified, it.changed].map(time);
    let created = it.created.map(time);
    Ok(Attributes { kind, permissions, links, uid, gid, size, blocks, device, accessed, modified, changed, created })
}

impl Folder {
    pub fn lease(&self, cx: &Context) -> Lease {
        self.server.lease(cx)
    }

    fn is_root(&self) -> bool {
        self.copies.is_some()
    }

    /// As `st_ino` has it.
    pub(super) fn number(&self, ino: Ino, cx: &Context) -> u64 {
        self.with_node(ino, cx, |node| node.number).unwrap_or(ino)
    }

    /// The file server passes them on only in a container's root, and asking takes a round trip.
    pub(super) fn may_have_capabilities(&self, ino: Ino, cx: &Context) -> bool {
        self.is_root() && self.with_node(ino, cx, |node| node.is_new) != Ok(true)
    }

    fn with_node<T>(&self, ino: Ino, cx: &Context, action: impl FnOnce(&mut Node) -> T) -> Result<T> {
        self.nodes.write(cx).get_mut(&ino).map(action).ok_or(Errno::ESTALE)
    }

    fn post(&self, node: Ino, operation: Operation, cx: &Context) {
        self.server.channel.post(Request { share: self.share, node, operation }, cx);
    }

    fn ask(&self, node: Ino, operation: Operation, room: usize, cx: &mut Context) -> Result<Answer> {
        self.ask_with(node, operation, |_| Ok(()), room, cx)
    }

    /// Takes note of any attributes that come with the answer.
    fn ask_with(
        &self,
        node: Ino,
        operation: Operation,
        fill: impl FnOnce(&mut Vec<u8>) -> Result<()>,
        room: usize,
        cx: &mut Context,
    ) -> Result<Answer> {
        if operation.is_change() {
            self.note_change(node, operation, cx);
        }
        let (changes, epoch) = (self.server.changes.get(), self.server.epoch.get());
        let answer = self.server.channel.call(Request { share: self.share, node, operation }, fill, room, cx)?;
        if let Some(found) = answer.reply.attributes {
            // A write that has been sent meanwhile ends no epoch.
            let epoch = if self.server.changes.get() == changes { epoch } else { 0 };
            let (attributes, learned) = (convert(found)?, Moment { lease: self.lease(cx), changes, epoch });
            let new = Node {
                references: 0,
                attributes,
                number: found.inode,
                is_untouched: false,
                original: Original::None,
                cached: Cached::default(),
                is_new: false,
                is_readable: false,
                is_writable: false,
                writers: 0,
                keeps_access_time: false,
                listers: Vec::new(),
            };
            let mut nodes = self.nodes.write(cx);
            let node = nodes.entry(found.node).or_insert(new);
            (node.attributes, node.number, node.cached.learned) = (attributes, found.inode, learned);
            node.is_untouched = found.is_untouched;
            if !found.is_untouched {
                node.forget_contents();
            }
        }
        Ok(answer)
    }

    /// Before the server is asked for it.
    fn note_change(&self, ino: Ino, operation: Operation, cx: &Context) {
        use Operation::{Allocate, Open, Truncate, Write};
        self.server.changes.update(|count| count + 1);
        if !self.is_root() {
            return;
        }
        if !matches!(operation, Open { .. } | Write { .. } | Truncate { .. } | Allocate { .. }) {
            self.server.end_epoch();
        }
        _ = self.with_node(ino, cx, |node| {
            node.forget_contents();
            node.cached.learned = Moment::default();
        });
    }

    /// For an operation that finds or makes a file.
    fn find(&self, directory: Ino, operation: Operation, cx: &mut Context) -> Result<Ino> {
        let ino = self.ask(directory, operation, 0, cx)?.reply.attributes.ok_or(Errno::EIO)?.node;
        let is_made = matches!(operation, Operation::Create { .. } | Operation::CreateUnnamed { .. });
        self.with_node(ino, cx, |node| {
            node.references += 1;
            node.is_new |= is_made;
            node.is_readable |= is_made;
            node.is_writable |= is_made;
            ino
        })
    }

    /// The host may refuse what the guest's own checks allow.
    pub(super) fn open(&self, ino: Ino, reads: bool, writes: bool, cx: &mut Context) -> Result<()> {
        if !writes && self.known_contents(ino, cx).is_some() {
            return Ok(());
        }
        if self.with_node(ino, cx, |node| reads && !node.is_readable || writes && !node.is_writable)? {
            self.ask(ino, Operation::Open { reads, writes }, 0, cx)?;
        }
        self.with_node(ino, cx, |node| {
            node.is_readable |= reads;
            node.is_writable |= writes;
        })
    }

    /// The host sets the access time, as its own mount has it, when the server reads.
    pub(super) fn note_access(&self, ino: Ino, keeps_time: bool, cx: &Context) {
        _ = self.with_node(ino, cx, |node| {
            node.keeps_access_time = keeps_time;
            if !node.is_untouched && !keeps_time && node.attributes.is_access_time_due(Timestamp::now(cx)) {
                node.cached.learned = Moment::default();
            }
        });
    }

    pub(super) fn access_if_due(&self, ino: Ino, cx: &mut Context) {
        let is_due = |node: &mut Node| {
            !node.is_untouched && !node.keeps_access_time && node.attributes.is_access_time_due(Timestamp::now(cx))
        };
        if self.with_node(ino, cx, is_due) == Ok(true) {
            _ = self.read_once(ino, 0, 1, cx);
        }
    }

    /// The host too allows `O_NOATIME` only to a file's owner.
    pub(super) fn check_keeping_access_time(&self, ino: Ino, cx: &mut Context) -> Result<()> {
        match self.ask(ino, Operation::Read { offset: 0, keeps_time: true }, 0, cx) {
            Err(Errno::EPERM) => Err(Errno::EPERM),
            _ => Ok(()),
        }
    }

    pub(super) fn note_opening(&self, ino: Ino, writes: bool, cx: &Context) {
        _ = self.with_node(ino, cx, |node| node.writers += usize::from(writes));
    }

    /// Until the last writer is gone, the host can't run the file, and its watchers don't hear that it is complete.
    pub(super) fn note_closing(&self, ino: Ino, open_file: usize, wrote: bool, cx: &Context) {
        self.server.forget_soon(cx);
        _ = self.with_node(ino, cx, |node| node.end_listing(open_file));
        let was_last = |node: &mut Node| {
            node.writers -= 1;
            node.is_writable &= node.writers != 0;
            node.writers == 0
        };
        if wrote && self.with_node(ino, cx, was_last) == Ok(true) {
            self.post(ino, Operation::Close, cx);
        }
    }

    pub(super) fn watch(&self, ino: Ino, cx: &mut Context) -> Result<()> {
        self.ask(ino, Operation::Watch, 0, cx).map(|_| self.server.channel.listen(cx))
    }

    pub(super) fn move_name(&self, from: Name, to: Name, collision: Collision, cx: &mut Context) -> Result<()> {
        let (name, new_name) = (checked(from)?, checked(to)?);
        self.ask(from.directory, Operation::Rename { name, directory: to.directory, new_name, collision }, 0, cx)?;
        self.note_displaced(to, cx);
        if collision == Collision::Exchange {
            self.note_displaced(from, cx);
        }
        Ok(())
    }

    fn read_once(&self, ino: Ino, offset: u64, length: usize, cx: &mut Context) -> Result<Answer> {
        let keeps_time = self.with_node(ino, cx, |node| node.keeps_access_time)?;
        self.ask(ino, Operation::Read { offset, keeps_time }, length, cx)
    }

    /// Returns how much of the start of `from` was written, and the offset after it.
    fn write_once(&self, ino: Ino, offset: Option<u64>, from: &Source, cx: &mut Context) -> Result<(usize, u64)> {
        let length = from.remaining().min(STEP);
        let fill = |message: &mut Vec<u8>| {
            let head = message.len();
            message.resize(head + length, 0);
            from.clone().read_until_fault(&mut message[head..]).map(|count| message.truncate(head + count))
        };
        let reply = self.ask_with(ino, Operation::Write { offset }, fill, 0, cx)?.reply;
        let count = length.min(to_usize(reply.value));
        let end = offset.map(|offset| offset + count as u64).or(reply.attributes.map(|attributes| attributes.size));
        Ok((count, end.ok_or(Errno::EIO)?))
    }

    /// Without an offset it appends, wherever the host's own appends have left the end. Returns the count, and the
    /// offset after it.
    pub(super) fn write_or_append(
        &self,
        ino: Ino,
        offset: Option<u64>,
        from: &mut Source,
        cx: &mut Context,
    ) -> Result<(usize, u64)> {
        let mut end = 0;
        let count = in_steps(from.remaining(), |done| {
            let count;
            (count, end) = self.write_once(ino, offset.map(|offset| offset + done as u64), from, cx)?;
            self.mapped.overwrite(ino, end.saturating_sub(count as u64)..end, from, cx);
            from.skip(count);
            Ok(count)
        })?;
        Ok((count, end))
    }
}
