//! A guest's end of the real server, and the host that it runs on.

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use blk_client::memory::GuestMemory;
use blk_client::ring::Mapping;
use blk_client::{Attachment, Device, Options, Source};
use blk_ring::{Doorbell, RING_SIZE};
use file_protocol::{Field, Name, New, Operation, REPLY_SIZE, Reply, Request, VERSION};
use libseccomp::{ScmpAction, ScmpFilterContext, ScmpSyscall};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use solo5_abi::nabla::{BlockRequest, operation, status};
use tempfile::TempDir;

pub const WRITABLE: u32 = 0;
pub const READ_ONLY: u32 = 1;
pub const SINGLE_FILE: u32 = 2;
/// `rw/` again, as a container's root that others can reach, and as one that they can't.
pub const PUBLIC_ROOT: u32 = 3;
pub const PRIVATE_ROOT: u32 = 4;
pub const SECRET: &str = "the host's own secret";
pub const MOUNT_CALLS: &[&str] = &["unshare", "open_tree"];
pub const LANDLOCK_CALLS: &[&str] = &["landlock_create_ruleset"];

/// For this thread and what it starts, as on a host that lacks them.
pub fn take_away(calls: &[&str]) {
    let mut filter = ScmpFilterContext::new(ScmpAction::Allow).unwrap();
    for call in calls {
        filter.add_rule(ScmpAction::Errno(libc::ENOSYS), ScmpSyscall::from_name(call).unwrap()).unwrap();
    }
    filter.load().unwrap();
}

/// `rw/` and `ro/` are shared, and so is the file `single`. `outside/` isn't.
pub struct Host(TempDir);

impl Host {
    pub fn new() -> Self {
        let host = Self(TempDir::new().unwrap());
        for folder in ["rw/folder", "ro/folder", "outside/folder"] {
            fs::create_dir_all(host.path(folder)).unwrap();
        }
        for (file, text) in [("outside/file", SECRET), ("rw/file", "rw"), ("ro/file", "ro"), ("single", "single")] {
            fs::write(host.path(file), text).unwrap();
        }
        for share in ["rw", "ro"] {
            symlink(host.path("outside/file"), host.path(share).join("link")).unwrap();
            symlink("../outside", host.path(share).join("way-out")).unwrap();
        }
        host
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Any change to a file shows in this.
    pub fn state(&self, folder: &str) -> Vec<String> {
        let describe = |path: &PathBuf| {
            let it = fs::symlink_metadata(path).unwrap();
            let content = if it.is_file() { fs::read(path).unwrap() } else { Vec::new() };
            format!("{path:?} {:?} {content:?}", (it.mode(), it.uid(), it.nlink(), it.ctime(), it.ctime_nsec()))
        };
        everything_in(&self.path(folder)).iter().map(describe).collect()
    }
}

pub fn everything_in(path: &Path) -> Vec<PathBuf> {
    let mut all = vec![path.to_owned()];
    if fs::symlink_metadata(path).unwrap().is_dir() {
        // So that a user who isn't root can look, and clean up.
        if fs::metadata(path).unwrap().mode() & 0o700 != 0o700 {
            fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o700)).unwrap();
        }
        all.extend(fs::read_dir(path).unwrap().flat_map(|entry| everything_in(&entry.unwrap().path())));
    }
    all.sort();
    all
}

pub fn name(text: &str) -> Name<'_> {
    Name::new(text.as_bytes()).unwrap()
}

pub fn new(mode: u32) -> New {
    New { mode, uid: 0, gid: 0 }
}

pub fn encoded(request: Request) -> Vec<u8> {
    let mut bytes = Vec::new();
    request.put(&mut bytes);
    bytes
}

pub struct Bell(Attachment);

impl Bell {
    fn rings_within(&self, seconds: i64) -> bool {
        poll(&mut [PollFd::new(&self.0.wake, PollFlags::IN)], Some(&Timespec { tv_sec: seconds, tv_nsec: 0 })) == Ok(1)
    }
}

impl Doorbell for Bell {
    fn kick(&self) {
        rustix::io::write(&self.0.kick, &1u64.to_ne_bytes()).unwrap();
    }

    fn wait(&self) -> bool {
        assert!(self.rings_within(120), "the server hangs");
        rustix::io::read(&self.0.wake, &mut [0; 64]).is_ok_and(|count| count != 0)
    }

    fn is_ringing(&self) -> bool {
        self.rings_within(0)
    }
}

pub struct Client {
    ring: Box<blk_ring::Client>,
    pub memory: Mapping,
    pub bell: Bell,
}

impl Client {
    pub fn start(host: &Host) -> Self {
        Self::start_with(host, None)
    }

    pub fn start_with(host: &Host, guest_memory: Option<&GuestMemory>) -> Self {
        let share = |(how, path): (&str, &str)| OsString::from_iter([how.as_ref(), host.path(path).as_os_str()]);
        let shares = [("rw:", "rw"), ("ro:", "ro"), ("rw:", "single")].map(share);
        let roots = [("rw,public=0:", "rw"), ("rw,private=0:", "rw")].map(share);
        let arguments = ["0:0".into()].into_iter().chain(shares).chain(roots).collect();
        let source = Source::Service { program: env!("CARGO_BIN_EXE_fileserver").into(), arguments };
        let device = Device { name: "folders".into(), source, sector_size: None, read_only: false, uncached: false };
        let options = Options { bin_dir: "/".into(), socket: None };
        let (ends, service) = blk_client::attach(&[device], &options).unwrap().remove(0);
        guest_memory.inspect(|memory| memory.send(&service.unwrap()).unwrap());
        let (memory, mut ring) = (Mapping::new(&ends.ring, RING_SIZE).unwrap(), Box::new(blk_ring::Client::DETACHED));
        // SAFETY: it is a new ring, which `self` keeps.
        assert!(unsafe { ring.attach(memory.start(), ends.capacity) });
        Self { ring, memory, bell: Bell(ends) }
    }

    /// `None` if the server took it for no call at all.
    pub fn send(&mut self, message: &[u8], head: usize, room: usize) -> Option<(Reply, Vec<u8>)> {
        let mut answer = vec![0; room];
        let write = (operation::WRITE, head, message.as_ptr(), message.len());
        for (operation, offset, buffer, length) in [write, (operation::READ, 0, answer.as_mut_ptr(), room)] {
            let (offset, buffer, length) = (offset as u64, buffer as u64, length as u64);
            let request = BlockRequest { tag: 0, offset, buffer, length, operation, reserved: 0 };
            // SAFETY: both buffers stay until both are collected.
            assert_eq!(unsafe { self.ring.submit(&request) }, status::OK);
        }
        self.ring.notify(&self.bell);
        let mut statuses = Vec::new();
        while statuses.len() < 2 {
            let sleeps = self.ring.arm();
            assert!(!sleeps || self.bell.rings_within(120), "the server hangs");
            self.ring.disarm(&self.bell, sleeps);
            self.ring.collect(&self.bell, 2, |_, completion| statuses.push(u64::from(completion.status)));
        }
        assert!(!statuses.contains(&status::FAILED), "the server has ended");
        (statuses == [status::OK; 2]).then(|| {
            let reply = Reply::take(&mut &answer[..]).unwrap();
            (reply, answer[REPLY_SIZE..][..reply.payload_length as usize].into())
        })
    }

    pub fn ask(&mut self, share: u32, node: u64, operation: Operation) -> Result<(Reply, Vec<u8>), Errno> {
        let request = encoded(Request { share, node, operation });
        match self.send(&[&request[..], b"payload"].concat(), request.len(), 4096).unwrap() {
            answer @ (Reply { error: 0, .. }, _) => Ok(answer),
            (Reply { error, .. }, _) => Err(Errno::from_raw_os_error(error.into())),
        }
    }

    /// The node at a path below the share's root.
    pub fn find(&mut self, share: u32, path: &str) -> Result<u64, Errno> {
        let names = path.split('/').filter(|text| !text.is_empty()).map(|text| Operation::Lookup { name: name(text) });
        let mut steps = [Operation::Root { version: VERSION }].into_iter().chain(names);
        steps.try_fold(0, |node, step| Ok(self.ask(share, node, step)?.0.attributes.unwrap().node))
    }

    pub fn at(&mut self, share: u32, path: &str, operation: Operation) -> Result<Vec<u8>, Errno> {
        let node = self.find(share, path)?;
        Ok(self.ask(share, node, operation)?.1)
    }
}
