//! Files: the tree of names, the file systems in it, and each kind of open file that has an inode.

pub mod aio;
mod anonymous;
pub mod attributes;
pub mod changing;
pub mod dentry;
pub mod descriptors;
pub mod devices;
pub mod epoll;
pub mod eventfd;
pub mod file;
pub mod filesystem;
pub mod generated;
pub mod handle;
pub mod hostfs;
pub mod image;
pub mod inode;
pub mod leases;
pub mod listing;
pub mod locks;
pub mod log;
pub mod mapping;
pub mod mounting;
pub mod mounts;
pub mod naming;
pub mod notify;
pub mod open;
pub mod output;
pub mod parallel;
pub mod permission;
pub mod pipe;
mod privileges;
pub mod regular;
pub mod restricting;
pub mod streams;
#[cfg(test)]
pub mod tests;
pub mod timerfd;
mod times;
pub mod tmpfs;
pub mod transfer;
pub mod tree;
pub mod union;
pub mod volume;
pub mod walk;

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::any::Any;
use core::cell::{Cell, OnceCell};

use linux_raw_sys::general::CAP_SYS_CHROOT;

use self::attributes::Kind;
use self::filesystem::NewNode;
use self::inode::Inode;
use self::mounts::{Mount, Namespace};
use self::naming::Wanted;
use self::permission::{EXECUTE, Identity, WRITE};
use self::tree::{Entry, Tree};
use self::walk::{Caller, Links, Path};
use crate::sched::Lock;
use crate::sched::time::Nanos;
use crate::security::Credentials;
use crate::{Errno, Result, memory, sched};

pub use handle::Handle;
pub(crate) use log::log;
pub use mounting::mount;
pub use open::open_executable;

sched::layer!(Context over memory::Context, with fs: State);
pub struct State {
    tasks: &'static dyn Tasks,
    tree: Tree,
    /// Holds the inodes of pipes and memfds.
    anonymous: OnceCell<Rc<Mount>>,
    file_server: OnceCell<Rc<hostfs::Server>>,
    keeper: OnceCell<Rc<volume::shared::Keeper>>,
    /// The drivers of character devices that the layers above have added.
    character_drivers: Lock<Vec<&'static dyn devices::CharacterDriver>>,
    pub outputs: output::Outputs,
    lock_waiters: handle::LockWaiters,
    pub leases: leases::State,
    notify: notify::State,
    /// Linux's `aio-nr` and `pipe-max-size`.
    pub aio_requests: Cell<usize>,
    pub largest_pipe: Cell<usize>,
    /// When the guest started, on the monotonic clock.
    started: Nanos,
    /// The wall clock's time when the monotonic one showed 0.
    boot_time: OnceCell<Nanos>,
}

impl State {
    pub fn new(tasks: &'static dyn Tasks, started: Nanos) -> Self {
        Self {
            tasks,
            tree: Default::default(),
            anonymous: Default::default(),
            file_server: Default::default(),
            keeper: Default::default(),
            character_drivers: Default::default(),
            outputs: Default::default(),
            lock_waiters: Default::default(),
            leases: Default::default(),
            notify: Default::default(),
            aio_requests: Cell::new(0),
            largest_pipe: Cell::new(pipe::MOST_BYTES),
            started,
            boot_time: Default::default(),
        }
    }
}

/// What this layer asks of the task layer. Each answer is about the current thread.
pub trait Tasks {
    fn thread_id(&self, cx: &Context) -> i32;
    fn process_id(&self, cx: &Context) -> i32;
    fn credentials(&self, cx: &Context) -> Rc<Credentials>;
    fn descriptors(&self, cx: &Context) -> Rc<descriptors::Table>;
    fn directories(&self, cx: &Context) -> Rc<Directories>;

    /// The soft limit on one of `RLIMIT_*`.
    fn limit(&self, resource: u32, cx: &Context) -> u64;

    /// Sends it a signal that its call has caused, such as `SIGPIPE`.
    fn raise(&self, signal: u32, cx: &Context);
}

impl Context {
    pub fn thread_id(&self) -> i32 {
        self.fs().tasks.thread_id(self)
    }

    pub fn process_id(&self) -> i32 {
        self.fs().tasks.process_id(self)
    }

    pub fn credentials(&self) -> Rc<Credentials> {
        self.fs().tasks.credentials(self)
    }

    pub fn descriptors(&self) -> Rc<descriptors::Table> {
        self.fs().tasks.descriptors(self)
    }

    pub fn directories(&self) -> Rc<Directories> {
        self.fs().tasks.directories(self)
    }

    pub fn limit(&self, resource: u32) -> u64 {
        self.fs().tasks.limit(resource, self)
    }

    pub fn raise(&self, signal: u32) {
        self.fs().tasks.raise(signal, self);
    }
}

pub fn tree(cx: &Context) -> &'static Tree {
    &cx.fs().tree
}

/// Names and attributes in the host's folders are asked for anew.
pub fn invalidate_host_cache(cx: &Context) {
    cx.fs().file_server.get().inspect(|server| server.end_lease());
}

fn anonymous(cx: &Context) -> &'static Rc<Mount> {
    cx.fs().anonymous.get().expect("it is mounted with the root")
}

fn anonymous_inode(kind: Kind, permissions: u32, cx: &mut Context) -> Result<Rc<Inode>> {
    let Identity { uid, gid, .. } = Identity::current(cx);
    let node = NewNode { kind, permissions, uid, gid, device: 0, target: &[] };
    let superblock = anonymous(cx).superblock();
    superblock.inode(superblock.filesystem.create_unnamed(&node, cx).map_err(|_| Errno::ENOMEM)?, cx)
}

fn is_anonymous(inode: &Inode, cx: &Context) -> bool {
    Rc::ptr_eq(&inode.superblock, anonymous(cx).superblock())
}

/// A process's root and working directory, its mounts and its umask: Linux's `fs_struct`.
#[derive(Clone)]
pub struct Directories {
    /// Both are the tree's root at first.
    root: Lock<Option<Entry>>,
    working_directory: Lock<Option<Entry>>,
    /// The first one, unless it has left that.
    namespace: Lock<Option<Rc<Namespace>>>,
    pub umask: Cell<u32>,
}

impl Default for Directories {
    fn default() -> Self {
        let (root, working_directory, namespace) = Default::default();
        Self { root, working_directory, namespace, umask: Cell::new(0o022) }
    }
}

impl Directories {
    /// For a process that has ended, and should keep no removed folder in being.
    pub fn forget_folders(&self) {
        drop((self.root.take(), self.working_directory.take(), self.namespace.take()));
    }

    pub fn root(&self, cx: &Context) -> Entry {
        self.root.get().unwrap_or_else(|| tree(cx).root())
    }

    pub fn working_directory(&self, cx: &Context) -> Entry {
        self.working_directory.get().unwrap_or_else(|| tree(cx).root())
    }

    pub fn namespace(&self, cx: &Context) -> Rc<Namespace> {
        self.namespace.get().unwrap_or_else(|| tree(cx).first_namespace().clone())
    }

    /// A copy of its mount namespace, with its root and its working directory there.
    pub fn copy_of_mounts(&self, cx: &Context) -> Result<(Rc<Namespace>, [Entry; 2])> {
        self.namespace(cx).copy([self.root(cx), self.working_directory(cx)], cx)
    }

    pub fn enter_namespace(&self, namespace: Rc<Namespace>, [root, working_directory]: [Entry; 2]) {
        self.root.replace(Some(root));
        self.working_directory.replace(Some(working_directory));
        self.namespace.replace(Some(namespace));
    }

    /// For `pivot_root`.
    pub fn replace_root(&self, old: &Entry, new: &Entry) {
        for folder in [&self.root, &self.working_directory].into_iter().filter(|it| it.get().as_ref() == Some(old)) {
            folder.replace(Some(new.clone()));
        }
    }

    pub fn change_directory(&self, directory: Entry, cx: &mut Context) -> Result<()> {
        check_entering(&directory, cx)?;
        self.working_directory.replace(Some(directory));
        Ok(())
    }

    pub fn change_root(&self, directory: Entry, cx: &mut Context) -> Result<()> {
        check_entering(&directory, cx)?;
        if !cx.credentials().can(CAP_SYS_CHROOT) {
            return Err(Errno::EPERM);
        }
        self.root.replace(Some(directory));
        Ok(())
    }
}

fn check_entering(directory: &Entry, cx: &mut Context) -> Result<()> {
    // The names of all the folders above it are then in use.
    memory::ensure_room_for_records(0, cx)?;
    if directory.inode.is_directory() {
        Identity::current(cx).check(directory, EXECUTE, cx)
    } else {
        Err(Errno::ENOTDIR)
    }
}

/// Makes a socket node that leads to `socket` while that lives. Keep the result for as long.
pub fn bind_socket<T: Any>(path: &[u8], socket: &Rc<T>, permissions: u32, cx: &mut Context) -> Result<Entry> {
    let made = Caller::current(cx).make(&Path::new(path, cx)?, &Wanted::new(Kind::Socket, permissions), cx);
    let entry = made.map_err(|error| if error == Errno::EEXIST { Errno::EADDRINUSE } else { error })?;
    entry.inode.set_endpoint(socket, cx);
    Ok(entry)
}

/// The socket that is bound to `path`, for someone who may connect to it.
pub fn find_socket<T: Any>(path: &[u8], cx: &mut Context) -> Result<Rc<T>> {
    let caller = Caller::current(cx);
    let entry = caller.resolve(&Path::new(path, cx)?, Links::Follow, cx)?;
    caller.identity.check(&entry, WRITE, cx)?;
    entry.inode.endpoint(cx).ok_or(Errno::ECONNREFUSED)
}
