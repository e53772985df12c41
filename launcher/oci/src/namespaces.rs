//! Puts the container's process in its namespaces.
//!
//! Only the network's shows to the guest, which has processes, mounts and a host name of its own. The others are for
//! the tools that look at a container from outside, and so that the guest's helpers end with it.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};

use libc::{CLONE_NEWCGROUP, CLONE_NEWIPC, CLONE_NEWNET, CLONE_NEWNS, CLONE_NEWPID, CLONE_NEWUSER, CLONE_NEWUTS};

use rustix::process::{Gid, Pid, Uid};
use rustix::thread;
use serde::{Deserialize, Serialize};

use crate::config::{Config, Linux, Mapping};
use crate::{Error, Result, cannot, failed_to};

pub const KINDS: [(&str, i32); 7] = [
    ("cgroup", CLONE_NEWCGROUP),
    ("ipc", CLONE_NEWIPC),
    ("mount", CLONE_NEWNS),
    ("network", CLONE_NEWNET),
    ("pid", CLONE_NEWPID),
    ("user", CLONE_NEWUSER),
    ("uts", CLONE_NEWUTS),
];

#[derive(Default)]
pub struct Namespaces {
    /// `CLONE_NEW*`.
    new: i32,
    /// The user namespace comes last, since it takes away the right to join the others.
    joined: Vec<(i32, File)>,
    network_path: PathBuf,
}

/// A network namespace that may outlive the container.
#[derive(Deserialize, Serialize)]
pub struct JoinedNetwork {
    path: PathBuf,
    /// A path such as `/proc/PID/ns/net` may come to name another.
    inode: u64,
}

impl JoinedNetwork {
    /// Gives its interface back, for a container of another runtime. The next guest needs no such help.
    pub fn release(&self) {
        let is_same = |file: &File| file.metadata().is_ok_and(|it| it.ino() == self.inode);
        let Some(file) = File::open(&self.path).ok().filter(is_same) else { return };
        let release = move || {
            thread::move_into_link_name_space(file.as_fd(), Some(thread::LinkNameSpaceType::Network))
                .map(|()| nabla_network::container::release())
        };
        // Only that thread changes its namespace.
        _ = std::thread::spawn(release).join();
    }
}

/// False for the root of a user namespace, such as rootless podman's.
pub fn is_hosts_root() -> bool {
    let is_identity = |map: String| map.split_whitespace().eq(["0", "0", "4294967295"]);
    rustix::process::geteuid().is_root() && fs::read_to_string("/proc/self/uid_map").map_or(true, is_identity)
}

fn is_own_network(file: &File) -> bool {
    let own = fs::metadata("/proc/self/ns/net");
    own.is_ok_and(|own| file.metadata().is_ok_and(|it| (it.dev(), it.ino()) == (own.dev(), own.ino())))
}

impl Namespaces {
    pub fn choose(linux: &Linux) -> Result<Self> {
        let (mut namespaces, mut seen) = (Self::default(), 0);
        for namespace in &linux.namespaces {
            let (path, known) = (&namespace.path, KINDS.into_iter().find(|(name, _)| *name == namespace.r#type));
            let (name, kind) = known.ok_or_else(|| Error::UnknownNamespace(namespace.r#type.clone()))?;
            if seen & kind != 0 {
                return Err(Error::NamespaceTwice(name));
            }
            seen |= kind;
            // Joining another's processes or mounts would show the guest nothing.
            if path == Path::new("") || matches!(kind, CLONE_NEWPID | CLONE_NEWNS) {
                namespaces.new |= kind;
                continue;
            }
            let file = File::open(path).map_err(cannot("open the namespace", path))?;
            if kind == CLONE_NEWNET {
                namespaces.network_path.clone_from(path);
            }
            if kind != CLONE_NEWNET || !is_own_network(&file) {
                namespaces.joined.push((kind, file));
            }
        }
        namespaces.joined.sort_by_key(|(kind, _)| *kind == CLONE_NEWUSER);
        Ok(namespaces)
    }

    fn has(&self, kind: i32) -> bool {
        self.new & kind != 0 || self.joined.iter().any(|(joined, _)| *joined == kind)
    }

    /// False if the container is to share the runtime's, whose interfaces no guest may take.
    pub fn has_network(&self) -> bool {
        self.has(CLONE_NEWNET)
    }

    pub fn joined_network(&self) -> Option<JoinedNetwork> {
        let (_, file) = self.joined.iter().find(|(kind, _)| *kind == CLONE_NEWNET)?;
        Some(JoinedNetwork { path: self.network_path.clone(), inode: file.metadata().ok()?.ino() })
    }

    pub fn has_mounts(&self) -> bool {
        self.has(CLONE_NEWNS)
    }

    /// Those that only a new process can enter.
    pub fn clone_flags(&self) -> i32 {
        self.new & (CLONE_NEWUSER | CLONE_NEWPID)
    }

    /// For the parent.
    pub fn map_users(&self, linux: &Linux, child: Pid, folder: &Path) -> Result<()> {
        if self.new & CLONE_NEWUSER == 0 {
            return Ok(());
        }
        let write = |name, text: &str| {
            let path = format!("/proc/{child}/{name}");
            fs::write(&path, text).map_err(cannot("write", path))
        };
        let text = |map: &[Mapping]| {
            map.iter().map(|it| format!("{} {} {}\n", it.inside, it.outside, it.size)).collect::<String>()
        };
        if !rustix::process::geteuid().is_root() {
            write("setgroups", "deny")?;
        }
        write("uid_map", &text(&linux.uid_mappings))?;
        write("gid_map", &text(&linux.gid_mappings))?;
        // Its root makes a socket there. No other process of that user can pass through the folder above.
        let root = |map: &[Mapping]| map.iter().find(|it| it.inside == 0).map(|it| it.outside);
        Ok(chown(folder, root(&linux.uid_mappings), root(&linux.gid_mappings)).map_err(cannot("hand over", folder))?)
    }

    /// For the child. The mount namespace is the loader's to make, once the helpers have found the host's files.
    pub fn enter(&mut self, config: &Config) -> Result<()> {
        for (kind, file) in &self.joined {
            let name = KINDS.iter().find(|(_, known)| known == kind).map_or("", |(name, _)| name);
            // SAFETY: it touches no memory.
            if unsafe { libc::setns(file.as_raw_fd(), *kind) } != 0 {
                return Err(Error::JoinNamespace { name, cause: io::Error::last_os_error() });
            }
        }
        // SAFETY: as above.
        if unsafe { libc::unshare(self.new & !(CLONE_NEWUSER | CLONE_NEWPID | CLONE_NEWNS)) } != 0 {
            return Err(failed_to("make the container's namespaces")(io::Error::last_os_error()));
        }
        if self.new & CLONE_NEWUTS != 0 && !config.hostname.is_empty() {
            rustix::system::sethostname(config.hostname.as_bytes()).map_err(failed_to("set the host name"))?;
        }
        Ok(())
    }

    /// Until then the child is, to the host, still the user who ran the runtime.
    pub fn become_root(&self) -> Result<()> {
        if !self.has(CLONE_NEWUSER) {
            return Ok(());
        }
        // A namespace that an ordinary user made forbids this, and that user's groups grant nothing new.
        _ = thread::set_thread_groups(&[]);
        thread::set_thread_res_gid(Gid::ROOT, Gid::ROOT, Gid::ROOT)
            .and_then(|()| thread::set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT))
            .map_err(failed_to("become root in the user namespace, which must map user and group 0"))
    }
}

/// The container's number for one of the host's users or groups.
pub fn inside(map: &[Mapping], id: u32) -> u32 {
    const NOBODY: u32 = 65534;
    let through = |it: &Mapping| id.checked_sub(it.outside).filter(|offset| *offset < it.size)?.checked_add(it.inside);
    if map.is_empty() { id } else { map.iter().find_map(through).unwrap_or(NOBODY) }
}
