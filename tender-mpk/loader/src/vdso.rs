//! The vDSO, from which a guest reads the clocks.

use object::read::elf::{ElfFile64, FileHeader, Sym};
use object::{LittleEndian, Object, ObjectSection};

/// It is the same in the core's process as in this one.
pub struct Vdso {
    pub bytes: &'static [u8],
    /// An offset; 0 if there is no such function.
    pub clock_gettime: u64,
}

impl Vdso {
    pub const NONE: Self = Self { bytes: &[], clock_gettime: 0 };

    pub fn find() -> Self {
        Self::parse().unwrap_or(Self::NONE)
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
