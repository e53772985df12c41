//! Files: the tree of names, the file systems in it, and each kind of open file that has an inode.

pub mod attributes;
pub mod changing;
mod devices;
pub mod filesystem;
mod handle;
mod host;
pub mod inode;
mod layout;
pub mod listing;
pub mod locks;
mod mapping;
mod memory;
pub mod naming;
pub mod notify;
pub mod open;
pub mod output;
pub mod permission;
pub mod pipe;
mod privileges;
pub mod regular;
mod restricting;
mod stand_in;
pub mod streams;
mod synthetic;
pub mod terminal;
#[cfg(test)]
mod tests;
mod times;
pub mod transfer;
pub mod tree;
mod volume;
pub mod walk;

use alloc::rc::Rc;
use core::any::Any;
use core::cell::{Cell, OnceCell, RefCell};

pub use handle::Handle;
pub use layout::{mount, start, write_file};
pub use open::open_executable;

use linux_raw_sys::general::CAP_SYS_CHROOT;

use self::attributes::Kind;
use self::filesystem::NewNode;
use self::inode::{Inode, Mount};
use self::naming::Wanted;
use self::permission::{EXECUTE, Identity, WRITE};
use self::tree::{Entry, Tree};
use self::walk::{Caller, Links, Path};
use crate::{Errno, Result, kernel};

/// The guest's part, at `kernel().fs`.
#[derive(Default)]
pub struct State {
    tree: OnceCell<Tree>,
    /// Holds the inodes of pipes and memfds.
    anonymous: OnceCell<Rc<Mount>>,
    volumes: RefCell<alloc::vec::Vec<Rc<volume::Ext4>>>,
    file_server: OnceCell<Rc<host::Server>>,
    pub outputs: output::Outputs,
    lock_waiters: handle::LockWaiters,
    notify: notify::State,
    terminals: terminal::State,
    /// The wall clock's time when the monotonic one showed 0.
    boot_time: OnceCell<crate::time::Nanos>,
    boot_id: OnceCell<alloc::vec::Vec<u8>>,
}

pub fn tree() -> &'static Tree {
    kernel().fs.tree.get().expect("the root is mounted first")
}

/// Names and attributes in the host's folders are asked for anew.
pub fn forget_what_the_host_said() {
    kernel().fs.file_server.get().inspect(|server| server.end_lease());
}

fn anonymous() -> &'static Rc<Mount> {
    kernel().fs.anonymous.get_or_init(|| Mount::new(Rc::new(memory::MemoryFs::empty(0)), 0xff, "none", false))
}

fn anonymous_inode(kind: Kind, permissions: u32) -> Result<Rc<Inode>> {
    let Identity { uid, gid, .. } = Identity::current();
    let node = NewNode { kind, permissions, uid, gid, device: 0, target: &[] };
    anonymous().inode(anonymous().filesystem.create_unnamed(&node).map_err(|_| Errno::ENOMEM)?)
}

fn is_anonymous(inode: &Inode) -> bool {
    Rc::ptr_eq(&inode.mount, anonymous())
}

/// A process's part, at `task::process().fs`.
#[derive(Clone)]
pub struct Context {
    /// Both are the tree's root at first.
    root: RefCell<Option<Rc<Entry>>>,
    working_directory: RefCell<Option<Rc<Entry>>>,
    pub umask: Cell<u32>,
}

impl Default for Context {
    fn default() -> Self {
        Self { root: RefCell::default(), working_directory: RefCell::default(), umask: Cell::new(0o022) }
    }
}

impl Context {
    /// For a process that has ended, and should keep no removed folder in being.
    pub fn forget_folders(&self) {
        drop((self.root.take(), self.working_directory.take()));
    }

    pub fn root(&self) -> Rc<Entry> {
        self.root.borrow().as_ref().unwrap_or(&tree().root).clone()
    }

    pub fn working_directory(&self) -> Rc<Entry> {
        self.working_directory.borrow().as_ref().unwrap_or(&tree().root).clone()
    }

    pub fn change_directory(&self, directory: Rc<Entry>) -> Result<()> {
        check_entering(&directory)?;
        self.working_directory.replace(Some(directory));
        Ok(())
    }

    pub fn change_root(&self, directory: Rc<Entry>) -> Result<()> {
        check_entering(&directory)?;
        if !crate::task::credentials().can(CAP_SYS_CHROOT) {
            return Err(Errno::EPERM);
        }
        self.root.replace(Some(directory));
        Ok(())
    }
}

fn check_entering(directory: &Entry) -> Result<()> {
    if directory.inode.is_directory() {
        Identity::current().check(&directory.inode, EXECUTE)
    } else {
        Err(Errno::ENOTDIR)
    }
}

/// Makes a socket node that leads to `socket` while that lives. Keep the result for as long.
pub fn bind_socket<T: Any>(path: &[u8], socket: &Rc<T>, permissions: u32) -> Result<Rc<Entry>> {
    let made = Caller::current().make(&Path::new(path)?, &Wanted::new(Kind::Socket, permissions));
    let entry = made.map_err(|error| if error == Errno::EEXIST { Errno::EADDRINUSE } else { error })?;
    entry.inode.set_endpoint(socket);
    Ok(entry)
}

/// The socket that is bound to `path`, for someone who may connect to it.
pub fn find_socket<T: Any>(path: &[u8]) -> Result<Rc<T>> {
    let caller = Caller::current();
    let entry = caller.resolve(&Path::new(path)?, Links::Follow)?;
    caller.identity.check(&entry.inode, WRITE)?;
    entry.inode.endpoint().ok_or(Errno::ECONNREFUSED)
}
