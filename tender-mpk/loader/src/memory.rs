//! Decides where everything lies in the guest's process.
//!
//! A `.nabla` guest gets, from a random address up and with a random gap before each: its image, its heap, and a
//! guard, its stack and the boot area. A Solo5 image gets what Solo5 gives it, with the shim and the boot area in the
//! first MiB, which it never uses.

use std::ops::Range;

use libc::{PROT_EXEC, PROT_READ, c_int};
use solo5_abi::key_instruction;
use solo5_abi::linux::{ARENA, ARENA_REACH};
use solo5_abi::nabla::BootInfo;
use solo5_abi::note::Target;
use solo5_image::{PAGE, Segment};
use tender_plan::compat::ShimInfo;
use tender_plan::fork::TABLE_SIZE;
use tender_plan::{Region, RegionKind, SIGNAL_STACK_SIZE};

use crate::code::{self, Scanner};
use crate::devices::Devices;
use crate::image::{Image, Program};
use crate::linux::{self, LinuxFiles};
use crate::placed::Placed;
use crate::plan::{PlanWriter, READ_WRITE, random};
use crate::redirect::{Redirection, Sites};
use crate::vdso::Vdso;
use crate::{Error, Installation, Options, boot, cores, debugger, domains, layout, processor, report};

const MIB: u64 = 1 << 20;
/// Solo5's bindings abort with less.
const LEAST_HEAP: u64 = 512 << 10;
const STACK_GUARD: u64 = 64 * MIB;
/// Above any image with a fixed address. With the largest memory on top, it is clear of where Linux puts the core: near
/// 128 TiB, or below 22 TiB after `ulimit -s unlimited`, or from 42 TiB in its legacy layout.
const RANDOM_BASES: Range<u64> = 24 << 40..32 << 40;
/// For the library OS, its storage and then its image lie between the arena's reach and the core, which is above 111 TiB.
const LINUX_STORAGE_BASES: Range<u64> = ARENA_REACH..ARENA_REACH + (1 << 40);
const LINUX_BASES: Range<u64> = LINUX_STORAGE_BASES.end + (64 << 30)..LINUX_STORAGE_BASES.end + (2 << 40);
const RANDOM_GAPS: Range<u64> = PAGE..1 << 30;
const STORAGE_BASES: Range<u64> = 0x4000_0000_0000..0x5000_0000_0000;
const TRAMPOLINES: u64 = 0x1_0000;
const SHIM_BASE: u64 = 0x2_0000;
const SHIM_BOOT_AREA: u64 = 0x8_0000;
const BOOT_INFO_SIZE: u64 = 16 << 10;

pub struct GuestMemory {
    image: Placed,
    shim: Option<Placed>,
    trampolines: Vec<u8>,
    target: Target,
    heap: Range<u64>,
    /// Empty, at the heap's end, for a Solo5 image.
    stack: Range<u64>,
    /// The boot information, then the signal stack.
    boot_area: u64,
    /// The process table and the cores' stacks of a guest that may fork, then the disks' state and the rings.
    storage: u64,
    /// Where the core must lie, if Linux would choose badly.
    pub core_base: Option<u64>,
    heap_rights: c_int,
    vdso: Vdso,
}

fn random_page(within: Range<u64>) -> Result<u64, Error> {
    Ok((within.start + u64::from_ne_bytes(random()?) % (within.end - within.start)) / PAGE * PAGE)
}

impl GuestMemory {
    pub fn lay_out(image: Image, options: &Options, installation: &Installation, keys: bool) -> Result<Self, Error> {
        let Image { mut program, target, .. } = image;
        // A guest that can write code gains nothing from what its image holds.
        let scan = keys && !options.executable_heap;
        // The library OS is one of our installed files, which are trusted.
        if scan && options.linux.is_none() {
            program.file = crate::lease::hold(program.file, &program.path)?;
        }
        let pages = program.layout.pages();
        let too_little = |taken: u64| Error::TooLittleMemory {
            path: options.image.clone(),
            needed: (taken + LEAST_HEAP).div_ceil(MIB),
        };
        let [bases, storage_bases] =
            if options.linux.is_some() { [LINUX_BASES, LINUX_STORAGE_BASES] } else { [RANDOM_BASES, STORAGE_BASES] };
        let (mut base, mut shim) = (0, None);
        let (heap, stack, boot_area);
        if target == Target::Nabla {
            let least_stack = options.stack.unwrap_or(256 << 10);
            let taken = pages.end - pages.start + program.layout.domains.as_ref().map_or(0, domains::memory);
            let spare = options.memory.checked_sub(taken + least_stack + LEAST_HEAP);
            let spare = spare.ok_or_else(|| too_little(taken + least_stack))?;
            let stack_size = options.stack.unwrap_or_else(|| (spare / 8 / PAGE * PAGE).clamp(least_stack, 8 * MIB));
            let mut end = random_page(bases)?;
            if program.layout.position_independent {
                base = end;
                end += pages.end;
            }
            let heap_start = end + random_page(RANDOM_GAPS)?;
            heap = heap_start..heap_start + options.memory - taken - stack_size;
            let stack_start = heap.end + random_page(RANDOM_GAPS)? + STACK_GUARD;
            stack = stack_start..stack_start + stack_size;
            boot_area = stack.end + PAGE;
        } else {
            if options.stack.is_some() {
                return Err(Error::ForeignStack(options.image.clone()));
            } else if target == Target::Hvt && options.memory > 4 << 30 {
                return Err(Error::HvtMemory(options.image.clone()));
            } else if options.memory < pages.end + LEAST_HEAP {
                return Err(too_little(pages.end));
            }
            (heap, stack, boot_area) = (pages.end..options.memory, options.memory..options.memory, SHIM_BOOT_AREA);
            let program = Program::open(&installation.part("solo5-nabla-compat"))?;
            shim = Some(Placed { program, base: SHIM_BASE, patches: Vec::new(), may_fork: false });
        }

        let is_legacy = options.linux.is_some() && layout::is_legacy();
        let mut vdso = Vdso::find();
        // The core's will lie about where ours does. In the arena it has to go, and the clocks then take a system call.
        if is_legacy && (vdso.bytes.as_ptr() as u64) < ARENA_REACH {
            vdso = Vdso::NONE;
        }
        let mut memory = Self {
            image: Placed { program, base, patches: Vec::new(), may_fork: crate::fork::is_wanted(options) },
            shim,
            trampolines: Vec::new(),
            target,
            heap,
            stack,
            boot_area,
            storage: random_page(storage_bases)?,
            heap_rights: READ_WRITE | if options.executable_heap { PROT_EXEC } else { 0 },
            core_base: is_legacy.then(|| random_page(layout::CORE_BASES)).transpose()?,
            vdso,
        };
        memory.inspect_code(scan)?;
        Ok(memory)
    }

    /// Reads the code once, for both the scan and the redirection of a Solo5 image's calls.
    fn inspect_code(&mut self, scan: bool) -> Result<(), Error> {
        let mut sites = Sites::of(self.target);
        for (placed, mut sites) in self.programs().zip([sites.as_mut(), None]).filter(|(_, it)| scan || it.is_some()) {
            let mut scanner = Scanner::default();
            code::visit(&placed.program, |chunk| {
                if let Some(sites) = &mut sites {
                    sites.search(chunk);
                }
                let Some((offset, instruction)) = scan.then(|| scanner.scan(chunk)).flatten() else { return Ok(()) };
                Err(Error::KeyInstruction { path: placed.program.path.clone(), instruction, offset })
            })?;
        }
        if scan && let Some((at, instruction)) = key_instruction::find(self.vdso.bytes) {
            return Err(Error::KeyInstruction { path: "the host's vDSO".into(), instruction, offset: at as u64 });
        }
        if let Some(sites) = sites {
            Redirection { patches: self.image.patches, trampolines: self.trampolines } =
                sites.redirect(self.entry(), TRAMPOLINES);
        }
        Ok(())
    }

    fn programs(&self) -> impl Iterator<Item = &Placed> {
        [&self.image].into_iter().chain(&self.shim)
    }

    fn entry(&self) -> u64 {
        self.shim.as_ref().unwrap_or(&self.image).entry()
    }

    /// Whether the guest's code comes from this file.
    pub fn runs(&self, file: &std::fs::Metadata) -> bool {
        self.programs().any(|placed| placed.program.is(file))
    }

    pub fn has_domains(&self) -> bool {
        self.target == Target::Nabla && self.image.program.layout.domains.is_some()
    }

    pub fn process_table(&self) -> u64 {
        self.storage
    }

    pub fn core_stacks(&self) -> u64 {
        self.storage + TABLE_SIZE
    }

    pub fn files(&mut self) -> impl Iterator<Item = &mut std::fs::File> {
        [&mut self.image].into_iter().chain(&mut self.shim).map(|placed| &mut placed.program.file)
    }

    pub fn describe(
        &self,
        writer: &mut PlanWriter,
        command_line: &[u8],
        devices: &Devices,
        linux: Option<&LinuxFiles>,
    ) -> Result<(), Error> {
        let mut regions = Vec::new();
        let mut region = |range: Range<u64>, kind| regions.push(Region { start: range.start, end: range.end, kind });
        if self.core_base.is_some() {
            writer.step(libc::SYS_munmap, &[0, ARENA_REACH], 0);
        }
        for (placed, is_shim) in self.programs().zip([false, true]) {
            for segment in &placed.program.layout.segments {
                region(placed.map(writer, segment), kind_of(segment, is_shim));
            }
        }
        if !self.trampolines.is_empty() {
            writer.map_zeroes(TRAMPOLINES, PAGE, READ_WRITE);
            writer.write(TRAMPOLINES, &self.trampolines);
            writer.protect(TRAMPOLINES, PAGE, PROT_READ | PROT_EXEC);
            region(TRAMPOLINES..TRAMPOLINES + PAGE, RegionKind::ShimCode);
        }

        writer.map_zeroes(self.heap.start, self.heap.end - self.heap.start, self.heap_rights);
        if self.stack.is_empty() {
            region(self.heap.clone(), RegionKind::HeapAndStack);
        } else {
            writer.map_sparse(self.stack.start, self.stack.end - self.stack.start, self.heap_rights);
            region(self.heap.clone(), RegionKind::Heap);
            region(self.stack.start - STACK_GUARD..self.stack.start, RegionKind::StackGuard);
            region(self.stack.clone(), RegionKind::Stack);
        }

        let signal_stack = self.boot_area + BOOT_INFO_SIZE;
        writer.map_zeroes(self.boot_area, BOOT_INFO_SIZE + SIGNAL_STACK_SIZE, READ_WRITE);
        writer.write(self.boot_area, &self.boot_bytes(command_line, devices, linux));
        region(self.boot_area..signal_stack, RegionKind::Boot);
        region(signal_stack..signal_stack + SIGNAL_STACK_SIZE, RegionKind::SignalStack);
        let disks = self.storage + if self.image.may_fork { TABLE_SIZE + cores::ROOM } else { 0 };
        region(self.storage..devices.describe(writer, disks, self.image.may_fork).end, RegionKind::Storage);
        let mut domains = Vec::new();
        if let Some(linux) = linux {
            region(ARENA, RegionKind::Arena);
            linux.describe(writer);
            linux::raise_wall(writer, &regions, self.heap_rights);
        } else if self.target == Target::Nabla {
            domains = domains::describe(
                writer,
                &self.image,
                &mut regions,
                signal_stack + SIGNAL_STACK_SIZE,
                self.heap_rights,
            );
        }

        regions.sort_by_key(|region| region.start);
        debugger::describe(writer, self.programs())?;
        report::describe(writer, &self.image, &regions, &domains)?;
        writer.plan = tender_plan::Plan {
            entry: self.entry(),
            stack_top: self.stack.end,
            boot_info: self.boot_area,
            signal_stack,
            vdso_clock: self.vdso.clock_gettime,
            vdso_size: self.vdso.bytes.len() as u64,
            regions: writer.array(&regions),
            keeps_vectors: (linux.is_some() || self.shim.is_some()).into(),
            ..writer.plan
        };
        Ok(())
    }

    fn boot_bytes(&self, command_line: &[u8], devices: &Devices, linux: Option<&LinuxFiles>) -> Vec<u8> {
        let boot = BootInfo {
            heap_start: self.heap.start,
            heap_size: self.heap.end - self.heap.start,
            stack_start: self.stack.start,
            stack_size: self.stack.end - self.stack.start,
            ..BootInfo::default()
        };
        let (address, manifest) = (self.boot_area, &devices.manifest());
        if let Some(linux) = linux {
            boot::area(address, boot, |boot| linux.info(boot, devices.offloads()), manifest, command_line)
        } else if self.shim.is_some() {
            let tsc_frequency = if self.target == Target::Hvt { processor::tsc_frequency() } else { 0 };
            let (target, entry) = (self.target as u64, self.image.entry());
            boot::area(address, boot, |boot| ShimInfo { boot, target, entry, tsc_frequency }, manifest, command_line)
        } else {
            boot::area(address, boot, |boot| boot, manifest, command_line)
        }
    }
}

fn kind_of(segment: &Segment, is_shim: bool) -> RegionKind {
    match (is_shim, segment.writable, segment.executable) {
        (true, true, _) => RegionKind::ShimData,
        (true, false, _) => RegionKind::ShimCode,
        (false, true, _) => RegionKind::Data,
        (false, false, true) => RegionKind::Code,
        (false, false, false) => RegionKind::Constants,
    }
}
