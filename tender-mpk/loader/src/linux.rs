//! What the library OS gets beyond a plain guest: a root image, shared memory, its input and its signals.

use std::fs::{File, Metadata};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::fs::FileExt;

use libc::c_int;
use nabla_host::signals;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use seccomp_policies::Subject;
use solo5_abi::linux::{ARENA, CODE_ARENA, HIGH_ARENA, LONGEST_RANGE, LinuxInfo, SHARED_STACKS, TICK_SIGNAL, feature};
use solo5_abi::nabla::BootInfo;
use solo5_image::PAGE;
use tender_plan::signal::FAULTS;
use tender_plan::{LEASE_PAGE, LIBOS_KEY, RIGHTS_KEY, Region, RegionKind};

use crate::descriptors::{Descriptors, FIRST};
use crate::image::{is_mappable, open_regular, same_file};
use crate::plan::{PlanWriter, READ_WRITE};
use crate::{Error, Linux, Options, lease, outputs};

/// The descriptors of the root image and the shared memory, which come before the devices'.
pub const ROOT: u32 = FIRST;
pub const SHARED: u32 = FIRST + 1;
pub const DESCRIPTORS: u32 = 2;
/// Room for the holes between what the library OS allocates. Untouched, it costs nothing.
const SHARED_PER_BYTE_OF_MEMORY: u64 = 4;

pub struct LinuxFiles {
    root_file: Metadata,
    descriptors: [OwnedFd; DESCRIPTORS as usize],
    lease: Option<File>,
    info: LinuxInfo,
}

pub fn subjects(options: &Options, keys: bool) -> Vec<Subject> {
    let arena = [
        ("end", ARENA.end),
        ("code_end", CODE_ARENA.end),
        ("high_start", HIGH_ARENA.start),
        ("high_end", HIGH_ARENA.end),
        ("length", 2 * LONGEST_RANGE),
        ("root", ROOT.into()),
        ("shared", SHARED.into()),
    ];
    let kinds =
        if keys { ["arena", "keyed-rights", "keyed-writable-code"] } else { ["arena", "rights", "writable-code"] };
    let kinds = &kinds[..if options.executable_heap { 3 } else { 2 }];
    kinds.iter().map(|kind| Subject::new(kind, "memory", arena)).collect()
}

/// Puts the library OS's own memory under its key, as `solo5_abi::linux` describes.
pub fn raise_wall(writer: &mut PlanWriter, regions: &[Region], heap_rights: c_int) {
    if writer.plan.keys == 0 {
        return;
    }
    writer.allocate_key(LIBOS_KEY);
    writer.plan.first_keys = 1 << RIGHTS_KEY | 1 << LIBOS_KEY;
    for &Region { start, end, kind } in regions {
        match kind {
            RegionKind::Data => {
                writer.put_under_key(start, end - PAGE - start, READ_WRITE, LIBOS_KEY);
                writer.put_under_key(end - PAGE, PAGE, READ_WRITE, RIGHTS_KEY);
            }
            RegionKind::Heap | RegionKind::Stack => writer.put_under_key(start, end - start, heap_rights, LIBOS_KEY),
            RegionKind::Boot => writer.put_under_key(start, end - start, READ_WRITE, LIBOS_KEY),
            _ => {}
        }
    }
}

impl LinuxFiles {
    pub fn open(linux: &Linux, options: &Options, keys: bool) -> Result<Self, Error> {
        let (root, root_file) = open_regular(&linux.root)?;
        if !is_mappable(&root) {
            return Err(Error::NoExec(linux.root.clone()));
        }
        let (root, lease) = lease::hold_root(root, &linux.root, keys && !options.executable_heap)?;
        let launch_size = linux.launch.len() as u64;
        let shared_size = options.memory * SHARED_PER_BYTE_OF_MEMORY + launch_size.next_multiple_of(1 << 20);
        let shared_size = shared_size.min(LONGEST_RANGE);
        let shared = File::from(memfd_create("guest", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
        shared.set_len(root_copy(shared_size) + root_file.len().next_multiple_of(PAGE))?;
        shared.write_all_at(&linux.launch, 0)?;
        fcntl_add_seals(&shared, SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL)?;

        let features = [(options.executable_heap, feature::WRITABLE_CODE), (keys, feature::KEYS)];
        let features = features.into_iter().filter_map(|(on, bit)| on.then_some(bit)).sum();
        let info = LinuxInfo { root_size: root_file.len(), shared_size, launch_size, features, ..LinuxInfo::default() };
        Ok(Self { root_file, descriptors: [root.into(), shared.into()], lease, info })
    }

    pub fn is_root(&self, file: &Metadata) -> bool {
        same_file(&self.root_file, file)
    }

    pub fn lease(&self) -> Option<&File> {
        self.lease.as_ref()
    }

    pub fn shared(&self) -> BorrowedFd<'_> {
        self.descriptors[1].as_fd()
    }

    pub fn list_descriptors<'d>(&'d mut self, list: &mut Descriptors<'d>) {
        list.kept.extend(&mut self.descriptors);
        list.files.extend(&mut self.lease);
    }

    pub fn info(&self, boot: BootInfo, offloads: u64) -> LinuxInfo {
        LinuxInfo { boot, offloads, ..self.info }
    }

    /// From here on, stdout and stderr may not block.
    pub fn describe(&self, writer: &mut PlanWriter) {
        if let Some(lease) = &self.lease {
            writer.map_file(LEASE_PAGE, PAGE, libc::PROT_NONE, lease.as_fd(), 0);
        }
        writer.plan.linux = tender_plan::Linux {
            has_lease: self.lease.is_some().into(),
            enabled: 1,
            writable_code: (self.info.features & feature::WRITABLE_CODE != 0).into(),
            root: ROOT,
            shared: SHARED,
            root_size: self.info.root_size,
            root_copy: root_copy(self.info.shared_size),
            blocking_outputs: outputs::stop_blocking().into(),
        };
    }
}

/// The shared memory ends with room for the copy of the root image that the core makes before the file is written.
fn root_copy(shared_size: u64) -> u64 {
    (shared_size + SHARED_STACKS).next_multiple_of(PAGE)
}

/// The set of signals that the library OS reads from a descriptor, and that stay blocked.
pub fn forwarded_signals() -> u64 {
    use libc::{SIGCHLD, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTSTP, SIGTTIN, SIGTTOU};
    let ours = FAULTS.into_iter().chain([TICK_SIGNAL, SIGCHLD]);
    let job_control = [SIGTSTP, SIGTTIN, SIGTTOU, SIGCONT];
    // `nohup` and a shell's `&` ignore these, and a signal that is blocked arrives even so.
    let ignored = [SIGHUP, SIGINT, SIGQUIT].into_iter().filter(|signal| signals::is_ignored(*signal));
    !ours.chain(job_control).chain(ignored).map(|signal| 1 << (signal - 1)).sum::<u64>()
}

/// Unlike `nabla_host`'s, this blocks nothing yet: the helpers that are still to start would inherit that.
pub fn open_signals(signals: u64) -> io::Result<OwnedFd> {
    let flags = libc::SFD_CLOEXEC | libc::SFD_NONBLOCK;
    // SAFETY: the kernel reads 8 bytes, and returns a new descriptor or -1.
    unsafe {
        match i32::try_from(libc::syscall(libc::SYS_signalfd4, -1, &raw const signals, 8, flags)) {
            Ok(descriptor @ 0..) => Ok(OwnedFd::from_raw_fd(descriptor)),
            _ => Err(io::Error::last_os_error()),
        }
    }
}
