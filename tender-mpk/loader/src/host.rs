//! What this host offers, and where we are installed on it.

use std::arch::x86_64::_rdtsc;
use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use object::read::elf::{ElfFile64, FileHeader, Sym};
use object::{LittleEndian, Object, ObjectSection};

use crate::{Error, Keys, Options};

const PARTS: &str = "lib/solo5-nabla";

/// Our programs find each other relative to their own real path.
pub struct Installation {
    pub bin: PathBuf,
}

impl Installation {
    pub fn find() -> Result<Self, Error> {
        let mut bin = std::env::current_exe().map_err(Error::Installation)?;
        bin.pop();
        if bin.ends_with(PARTS) {
            bin.pop();
            bin.pop();
            bin.push("bin");
        }
        Ok(Self { bin })
    }

    /// A program that isn't a command.
    pub fn part(&self, name: &str) -> PathBuf {
        self.bin.with_file_name(PARTS).join(name)
    }
}

/// Asks the kernel, since under a hypervisor `cpuid` takes far longer, and since an outer filter may forbid keys.
pub fn has_keys() -> bool {
    // SAFETY: no memory gets the key.
    unsafe {
        let key = libc::syscall(libc::SYS_pkey_alloc, 0, 0);
        key > 0 && libc::syscall(libc::SYS_pkey_free, key) == 0
    }
}

pub fn has_tls_instructions() -> bool {
    const HWCAP2_FSGSBASE: u64 = 2;
    // SAFETY: it only reads the auxiliary vector.
    unsafe { libc::getauxval(libc::AT_HWCAP2) & HWCAP2_FSGSBASE != 0 }
}

pub fn choose_keys(wanted: Keys) -> Result<bool, Error> {
    match wanted {
        _ if !has_tls_instructions() => Err(Error::NoTlsInstructions),
        Keys::Off => Ok(false),
        Keys::Auto => Ok(has_keys()),
        Keys::Require => has_keys().then_some(true).ok_or(Error::NoKeys),
    }
}

pub fn warn_of_weakness(options: &Options, keys: bool, has_domains: bool) {
    let warn = |line: &str| _ = std::io::stderr().write_all(line.as_bytes());
    if has_domains && !keys {
        warn("solo5-nabla: running without protection keys, so this guest's domains aren't enforced\n");
    } else if options.keys == Keys::Auto && !keys {
        warn("solo5-nabla: running without protection keys, which this host lacks; --mpk=off silences this\n");
    }
    if options.executable_heap {
        warn(
            "solo5-nabla: --x-exec-heap lets the guest write code, so protection keys catch its bugs but not attacks\n",
        );
    }
}

/// The vDSO, which is the same in the core's process as in this one.
pub struct Vdso {
    pub bytes: &'static [u8],
    /// An offset; 0 if there is no such function.
    pub clock_gettime: u64,
}

impl Vdso {
    pub fn find() -> Self {
        Self::parse().unwrap_or(Self { bytes: &[], clock_gettime: 0 })
    }

    fn parse() -> Option<Self> {
        type Header = object::elf::FileHeader64<LittleEndian>;
        // SAFETY: the kernel maps the whole file there, which ends with its section headers, for as long as we live.
        let bytes = unsafe {
            let header = (libc::getauxval(libc::AT_SYSINFO_EHDR) as *const Header).as_ref()?;
            let sections = usize::from(header.e_shnum(LittleEndian)) * usize::from(header.e_shentsize(LittleEndian));
            let size = usize::try_from(header.e_shoff(LittleEndian)).ok()? + sections;
            std::slice::from_raw_parts(std::ptr::from_ref(header).cast::<u8>(), size)
        };
        let file = ElfFile64::<LittleEndian>::parse(bytes).ok()?;
        // Asking for a symbol's name would run `cpuid`, which under a hypervisor takes a twentieth of a start.
        let symbols = file.elf_dynamic_symbol_table();
        let names = file.section_by_index(symbols.string_section()).ok()?.data().ok()?;
        let name_at = |offset: u32| names.get(offset as usize..).unwrap_or_default();
        let symbol =
            symbols.iter().find(|it| name_at(it.st_name(LittleEndian)).starts_with(b"__vdso_clock_gettime\0"))?;
        Some(Self { bytes, clock_gettime: symbol.st_value(LittleEndian) })
    }
}

/// Measures the time-stamp counter against the monotonic clock, to about 10 parts in a million. Linux tells user space
/// the frequency nowhere.
pub fn tsc_frequency() -> u64 {
    // The tightest of several tries is the one that nothing interrupted.
    let sample = || {
        // SAFETY: every x86-64 processor has the instruction.
        let tries = (0..16).map(|_| unsafe { (_rdtsc(), Instant::now(), _rdtsc()) });
        let (before, time, after) =
            tries.min_by_key(|(before, _, after)| after.wrapping_sub(*before)).expect("16 tries");
        (before.midpoint(after), time)
    };
    let (first, start) = sample();
    std::thread::sleep(Duration::from_millis(2));
    let (last, end) = sample();
    let frequency = u128::from(last.wrapping_sub(first)) * 1_000_000_000 / (end - start).as_nanos().max(1);
    u64::try_from(frequency).unwrap_or(u64::MAX).max(1)
}
