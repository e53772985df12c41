//! Keeps the core out of a Linux program's addresses, wherever the host would put it.
//!
//! Linux maps a position-independent program where it starts to look for free addresses. That is near the top, far above
//! the arena, unless the limit on the stack is large or the process has the legacy layout.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::ops::Range;

use object::elf::{ET_EXEC, FileHeader64, ProgramHeader64};
use object::{LittleEndian as LE, pod};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use solo5_abi::linux::{ARENA_REACH, HIGH_ARENA, LONGEST_RANGE};

/// Above all that a guest can map, and below the stack.
pub const CORE_BASES: Range<u64> = HIGH_ARENA.end + 2 * LONGEST_RANGE..0x7f80 << 32;

/// Undoes what the caller chose for this process.
pub fn ask_for_high_addresses() -> io::Result<()> {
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

/// Whether every process of this host has the legacy layout, which none can undo.
pub fn is_legacy() -> bool {
    // SAFETY: it replaces nothing. It takes no memory, and goes with the exec.
    let probe = unsafe { mmap_anonymous(std::ptr::null_mut(), 1, ProtFlags::empty(), MapFlags::PRIVATE) };
    // The probe is cheaper than the file, which few hosts then need.
    probe.is_ok_and(|address| (address as u64) < ARENA_REACH)
        && fs::read("/proc/sys/vm/legacy_va_layout").is_ok_and(|value| value != b"0\n")
}

/// A copy of the core that Linux must map at `base`. It relocates itself wherever it lies.
pub fn fixed_copy(mut core: &File, base: u64) -> io::Result<File> {
    let mut bytes = Vec::new();
    core.read_to_end(&mut bytes)?;
    let damaged = |()| io::Error::from(io::ErrorKind::InvalidData);
    // Its linker script puts the program headers right after the file's.
    let (header, rest) = pod::from_bytes_mut::<FileHeader64<LE>>(&mut bytes).map_err(damaged)?;
    header.e_type.set(LE, ET_EXEC);
    header.e_entry.set(LE, base + header.e_entry.get(LE));
    let count = header.e_phnum.get(LE).into();
    for segment in pod::slice_from_bytes_mut::<ProgramHeader64<LE>>(rest, count).map_err(damaged)?.0 {
        segment.p_vaddr.set(LE, base + segment.p_vaddr.get(LE));
    }
    let mut copy = File::from(memfd_create("solo5-nabla-core", MemfdFlags::CLOEXEC)?);
    copy.write_all(&bytes)?;
    Ok(copy)
}
