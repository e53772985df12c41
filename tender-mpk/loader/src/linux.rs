//! What the library OS gets beyond a plain guest: a root image, shared memory, its input and its signals.

use std::fs::{File, Metadata};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::os::unix::fs::FileExt;

use libc::c_int;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use seccomp_policies::Subject;
use solo5_abi::linux::{ARENA, CODE_ARENA, LONGEST_RANGE, LinuxInfo, SHARED_STACKS, TICK_SIGNAL, feature};
use solo5_abi::nabla::BootInfo;
use solo5_image::PAGE;
use tender_plan::{LEASE_PAGE, LIBOS_KEY, RIGHTS_KEY, Region, RegionKind};

use crate::descriptors::FIRST;
use crate::image::{is_mappable, open_regular, same_file};
use crate::plan::{PlanWriter, READ_WRITE};
use crate::{Error, Linux, Options, unchanging};

/// The root image and the shared memory come before the devices.
pub const DESCRIPTORS: u32 = 2;
/// Room for the holes between what the library OS allocates. Untouched, it costs nothing.
const SHARED_PER_BYTE_OF_MEMORY: u64 = 4;

pub struct LinuxFiles {
    root_file: Metadata,
    descriptors: [OwnedFd; DESCRIPTORS as usize],
    lease: Option<OwnedFd>,
    info: LinuxInfo,
    blocked_signals: u64,
}

pub fn subjects(options: &Options, keys: bool) -> Vec<Subject> {
    // The policy spells out the arena's three parts.
    const { assert!(CODE_ARENA.end == 96 << 40 && ARENA.end == 104 << 40) };
    let arena = [("length", 2 * LONGEST_RANGE), ("root", FIRST.into()), ("shared", (FIRST + 1).into())];
    let kinds =
        if keys { ["arena", "keyed-rights", "keyed-writable-code"] } else { ["arena", "rights", "writable-code"] };
    let kinds = &kinds[..if options.executable_heap { 3 } else { 2 }];
    kinds.iter().map(|kind| Subject::new(kind, "memory", arena)).collect()
}

/// Has Linux put the core near the top of the address space, far above the arena. It would lie lower under a large limit
/// on the stack, or in the legacy layout.
pub fn keep_core_high() -> io::Result<()> {
    const MOST_STACK: u64 = 128 << 20;
    let stack = getrlimit(Resource::Stack);
    if stack.current.is_none_or(|current| current > MOST_STACK) {
        setrlimit(Resource::Stack, Rlimit { current: Some(MOST_STACK), ..stack })?;
    }
    // SAFETY: neither call names memory.
    unsafe {
        let persona = libc::personality(0xffff_ffff);
        if persona > 0 && persona & libc::ADDR_COMPAT_LAYOUT != 0 {
            libc::personality((persona & !libc::ADDR_COMPAT_LAYOUT).unsigned_abs().into());
        }
    }
    Ok(())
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
        let (root, lease) = unchanging::hold_root(root, &linux.root, keys && !options.executable_heap)?;
        let launch_size = linux.launch.len() as u64;
        let shared_size = options.memory * SHARED_PER_BYTE_OF_MEMORY + launch_size.next_multiple_of(1 << 20);
        let shared_size = shared_size.min(LONGEST_RANGE);
        let shared = File::from(memfd_create("guest", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
        shared.set_len(shared_size + SHARED_STACKS)?;
        shared.write_all_at(&linux.launch, 0)?;
        fcntl_add_seals(&shared, SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL)?;

        let features = [(options.executable_heap, feature::WRITABLE_CODE), (keys, feature::KEYS)];
        let features = features.into_iter().filter_map(|(on, bit)| on.then_some(bit)).sum();
        let info = LinuxInfo { root_size: root_file.len(), shared_size, launch_size, features, ..LinuxInfo::default() };
        let blocked_signals = forwarded_signals();
        Ok(Self { root_file, descriptors: [root.into(), shared.into()], lease, info, blocked_signals })
    }

    pub fn is_root(&self, file: &Metadata) -> bool {
        same_file(&self.root_file, file)
    }

    pub fn descriptors(&mut self) -> &mut [OwnedFd] {
        &mut self.descriptors
    }

    pub fn info(&self, boot: BootInfo, offloads: u64) -> LinuxInfo {
        LinuxInfo { boot, offloads, ..self.info }
    }

    pub fn describe(&self, writer: &mut PlanWriter) -> io::Result<()> {
        if let Some(lease) = &self.lease {
            fcntl_setfd(lease, FdFlags::empty())?;
            writer.map_file(LEASE_PAGE, PAGE, libc::PROT_NONE, lease.as_fd(), 0);
        }
        writer.plan.linux = tender_plan::Linux {
            has_lease: self.lease.is_some().into(),
            enabled: 1,
            writable_code: (self.info.features & feature::WRITABLE_CODE != 0).into(),
            root: FIRST,
            shared: FIRST + 1,
            blocked_signals: self.blocked_signals,
            blocking_outputs: 0,
        };
        Ok(())
    }
}

pub fn open_signals() -> io::Result<OwnedFd> {
    let (signals, flags) = (forwarded_signals(), libc::SFD_CLOEXEC | libc::SFD_NONBLOCK);
    // SAFETY: the kernel reads 8 bytes, and returns a new descriptor or -1.
    unsafe {
        match i32::try_from(libc::syscall(libc::SYS_signalfd4, -1, &raw const signals, 8, flags)) {
            Ok(descriptor @ 0..) => Ok(OwnedFd::from_raw_fd(descriptor)),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

fn bit(signal: i32) -> u64 {
    1 << (signal - 1)
}

fn forwarded_signals() -> u64 {
    use libc::{SIGBUS, SIGCHLD, SIGCONT, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP, SIGTSTP, SIGTTIN, SIGTTOU};
    let ours = [SIGILL, SIGTRAP, SIGBUS, SIGFPE, SIGSEGV, SIGSYS, TICK_SIGNAL, SIGCHLD];
    let job_control = [SIGTSTP, SIGTTIN, SIGTTOU, SIGCONT];
    // `nohup` and a shell's `&` ignore these, and a signal that is blocked arrives even so.
    let ignored = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT].into_iter().filter(|signal| is_ignored(*signal));
    !ours.into_iter().chain(job_control).chain(ignored).map(bit).sum::<u64>()
}

fn is_ignored(signal: i32) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: it only writes `action`, for which zeroes are valid.
    unsafe {
        libc::sigaction(signal, std::ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}
