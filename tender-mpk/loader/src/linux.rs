//! What the library OS gets beyond a plain guest: a root image, shared memory, its input and its signals.

use std::fs::{File, Metadata};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::Path;

use libc::c_int;
use nabla_host::signals;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use seccomp_policies::Subject;
use solo5_abi::linux::{ARENA, CODE_ARENA, HIGH_ARENA, LONGEST_RANGE, LinuxInfo, SHARED_STACKS, TICK_SIGNAL, feature};
use solo5_abi::nabla::BootInfo;
use solo5_image::PAGE;
use tender_plan::signal::FAULTS;
use tender_plan::{FIRST_LAYER, LEASE_PAGE, LIBOS_KEY, MOST_LAYERS, RIGHTS_KEY, Region, RegionKind};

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
    /// The image's own, and then its layers'.
    root_files: Vec<Metadata>,
    descriptors: [OwnedFd; DESCRIPTORS as usize],
    layers: Vec<OwnedFd>,
    layer_starts: Vec<u64>,
    leases: Vec<File>,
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
        ("first_layer", FIRST_LAYER.into()),
    ];
    let kinds =
        if keys { ["arena", "keyed-rights", "keyed-writable-code"] } else { ["arena", "rights", "writable-code"] };
    let kinds = &kinds[..if options.executable_heap { 3 } else { 2 }];
    let layers = options.linux.iter().any(|linux| !linux.root.layers.is_empty()).then_some(&"layers");
    kinds.iter().chain(layers).map(|kind| Subject::new(kind, "memory", arena)).collect()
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
        let (mut root_files, mut leases) = (Vec::new(), Vec::new());
        let mut open = |path: &Path, least: u64| -> Result<OwnedFd, Error> {
            let (file, metadata) = open_regular(path)?;
            if metadata.len() < least {
                return Err(Error::Open { path: path.into(), cause: io::ErrorKind::UnexpectedEof.into() });
            }
            if !is_mappable(&file) {
                return Err(Error::NoExec(path.into()));
            }
            let (file, lease) = lease::hold_root(file, path, keys && !options.executable_heap)?;
            root_files.push(metadata);
            leases.extend(lease);
            Ok(file.into())
        };
        let (root, layers) = (open(&linux.root.image, 0)?, linux.root.layers.iter().take(MOST_LAYERS));
        let layers = layers.map(|it| open(&it.path, it.place.end - it.place.start)).collect::<Result<_, _>>()?;
        let root_size = linux.root.layers.last().map_or(root_files[0].len(), |layer| layer.place.end);
        let launch_size = linux.launch.len() as u64;
        let shared_size = shared_size(linux, options);
        let shared = File::from(memfd_create("guest", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
        shared.set_len(root_copy(shared_size) + root_size.next_multiple_of(PAGE))?;
        shared.write_all_at(&linux.launch, 0)?;
        fcntl_add_seals(&shared, SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL)?;

        let features = [(options.executable_heap, feature::WRITABLE_CODE), (keys, feature::KEYS)];
        let features = features.into_iter().filter_map(|(on, bit)| on.then_some(bit)).sum();
        let info = LinuxInfo { root_size, shared_size, launch_size, features, ..LinuxInfo::default() };
        let layer_starts = linux.root.layers.iter().map(|layer| layer.place.start).collect();
        Ok(Self { root_files, descriptors: [root, shared.into()], layers, layer_starts, leases, info })
    }

    pub fn is_root(&self, file: &Metadata) -> bool {
        self.root_files.iter().any(|root| same_file(root, file))
    }

    pub fn leases(&self) -> &[File] {
        &self.leases
    }

    pub fn shared(&self) -> BorrowedFd<'_> {
        self.descriptors[1].as_fd()
    }

    pub fn list_descriptors<'d>(&'d mut self, list: &mut Descriptors<'d>) {
        list.kept.extend(&mut self.descriptors);
        list.layers.extend(&mut self.layers);
        list.files.extend(&mut self.leases);
    }

    pub fn info(&self, boot: BootInfo, offloads: u64) -> LinuxInfo {
        LinuxInfo { boot, offloads, ..self.info }
    }

    /// From here on, stdout and stderr may not block.
    pub fn describe(&self, writer: &mut PlanWriter) {
        for (lease, number) in self.leases.iter().zip(0..) {
            writer.map_file(LEASE_PAGE + number * PAGE, PAGE, libc::PROT_NONE, lease.as_fd(), 0);
        }
        writer.plan.linux = tender_plan::Linux {
            leases: self.leases.len() as u64,
            layer_starts: writer.array(&self.layer_starts),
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

pub fn shared_size(linux: &Linux, options: &Options) -> u64 {
    let launch_size = (linux.launch.len() as u64).next_multiple_of(1 << 20);
    (options.memory * SHARED_PER_BYTE_OF_MEMORY + launch_size).min(LONGEST_RANGE)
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
