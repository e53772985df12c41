//! The report of a fault or a refused system call. `solo5-nabla explain` reads it.
//!
//! This lies in the core's file, so that no start pays for mapping it, but it is no part of the core. The core leaves
//! by the gate before it runs, with only key 0 open, and takes its text as it would a guest's.

#![no_std]

mod text;

use solo5_abi::linux::CALL_NAMES;
use solo5_abi::nabla::Registers;
use tender_plan::report::{Domain, END_REPORT, Fault, Guest, Input};
use tender_plan::signal::{SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP, Signal};
use tender_plan::{Region, RegionKind, Span};

use crate::text::Text;

const SEGV_MAPERR: i32 = 1;
const SEGV_PKUERR: i32 = 4;
const SI_KERNEL: i32 = 128;

/// # Safety
/// The input is as the loader and the core make it.
pub unsafe extern "C" fn report_fault(input: &Input) -> ! {
    // SAFETY: the caller's promise. The bytes are aligned to a page.
    let guest = unsafe { &*input.guest.as_ptr().cast() };
    let mut text = Text::EMPTY;
    Report { fault: &input.fault, guest, arrays: &input.guest }.write(&mut text);
    loop {
        // SAFETY: the call only reads the text.
        unsafe { (input.fault.gate)(END_REPORT, text.bytes().as_ptr() as u64, text.bytes().len() as u64, 0, 0) };
    }
}

struct Report<'a> {
    fault: &'a Fault,
    guest: &'a Guest,
    arrays: &'a [u8],
}

impl Report<'_> {
    fn array<T>(&self, span: Span<T>) -> &[T] {
        let bytes = &self.arrays[span.offset as usize..][..span.count as usize * size_of::<T>()];
        // SAFETY: the loader put that many aligned values there.
        unsafe { core::slice::from_raw_parts(bytes.as_ptr().cast(), span.count as usize) }
    }

    fn running_domain(&self) -> Option<&Domain> {
        self.array(self.guest.domains).iter().find(|domain| domain.rights == u64::from(self.fault.rights))
    }

    fn write(&self, text: &mut Text) {
        let (guest, frame, signal) = (self.guest, &self.fault.frame, &self.fault.frame.signal);
        let mut instruction = frame.registers.rip;
        let raised = signal.is_raised();
        let stopped_domain = self.running_domain().filter(|_| raised);

        if signal.number == SIGSYS && raised {
            text.add("solo5-nabla: refused system call: ").add(call_name(signal));
            text.add(" (").decimal(signal.call.into()).add(")");
            // The kernel has stepped over it.
            instruction = instruction.wrapping_sub(2);
        } else {
            text.add("solo5-nabla: guest fault: ").add(self.what());
        }
        text.add(if self.fault.interrupted_core { ", during a hypercall\n" } else { "\n" });
        if let Some(domain) = stopped_domain {
            text.add("  domain:      ").add(self.array(domain.name)).add(" (stopped; the guest goes on)\n");
        }

        if matches!(signal.number, SIGSEGV | SIGBUS) && raised && signal.code != SI_KERNEL {
            self.add_place(text.add("  address:     "), signal.address).add(")\n");
        }
        self.add_place(text.add("  instruction: "), instruction);
        if self.region(instruction) == Some(RegionKind::Code) {
            text.add(", image+").address(instruction - guest.image_base);
        }
        text.add(")\n  image:       ").add(self.array(guest.image_name));
        add_registers(text, &frame.registers);
        if guest.fault_status != 0 && stopped_domain.is_none() {
            text.add("solo5-nabla: ABORT: exiting with status ").decimal(guest.fault_status).add("\n");
        }
    }

    fn what(&self) -> &'static str {
        const WRITE: u64 = 2;
        const FETCH: u64 = 16;
        let (frame, signal) = (&self.fault.frame, &self.fault.frame.signal);
        match (signal.number, signal.code) {
            _ if signal.is_the_leases() => "the file that its code comes from was opened for writing",
            (_, ..=0) => "a signal from another process",
            _ if self.fault.domain_gave_up => "a domain exited, aborted or panicked",
            _ if self.running_domain().is_some() && self.fault.core_code.contains(&frame.registers.rip) => {
                "a domain misused a gate; only the main program may call a domain"
            }
            (SIGSEGV, SI_KERNEL) => "privileged instruction or impossible address",
            (SIGSEGV, SEGV_PKUERR) => "protection key violation",
            (SIGSEGV, _) if self.overflowed_stack(signal.address, frame.registers.rsp) => "stack overflow",
            (SIGSEGV, _) if frame.error & FETCH != 0 => "jump to memory that isn't code",
            (SIGSEGV, SEGV_MAPERR) if frame.error & WRITE != 0 => "write to unmapped memory",
            (SIGSEGV, _) if frame.error & WRITE != 0 => "write to read-only memory",
            (SIGSEGV, _) => "read of unmapped memory",
            (SIGBUS, _) => "bus error: a misaligned access, or the image's file was cut short",
            (SIGILL, _) => "illegal instruction",
            (SIGFPE, _) => "arithmetic error",
            (SIGTRAP, _) => "breakpoint or single step",
            _ => "a forged signal",
        }
    }

    /// The stack pointer has left the stack, and the access was next to it. A Solo5 image has no guard: its stack runs on
    /// through its heap and data, until it meets something read-only.
    fn overflowed_stack(&self, address: u64, stack_pointer: u64) -> bool {
        match self.region(address) {
            Some(RegionKind::StackGuard) => true,
            Some(RegionKind::Code | RegionKind::Constants) => address.abs_diff(stack_pointer) < 64 << 10,
            _ => false,
        }
    }

    /// With the domain that owns it, if one does.
    fn find(&self, address: u64) -> Option<(RegionKind, Option<&Domain>)> {
        let kind = |regions| self.array::<Region>(regions).iter().find(|it| (it.start..it.end).contains(&address));
        let in_domain = || {
            self.array(self.guest.domains).iter().find_map(|domain| Some((kind(domain.regions)?.kind, Some(domain))))
        };
        kind(self.guest.regions).map(|region| (region.kind, None)).or_else(in_domain)
    }

    fn region(&self, address: u64) -> Option<RegionKind> {
        self.find(address).map(|(kind, _)| kind)
    }

    /// Leaves its bracket open.
    fn add_place<'t>(&self, text: &'t mut Text, address: u64) -> &'t mut Text {
        text.address(address).add(" (").add(self.owner(address));
        match self.find(address) {
            Some((_, Some(domain))) => text.add(", owned by domain ").add(self.array(domain.name)),
            Some((RegionKind::Data | RegionKind::Heap | RegionKind::Stack, _))
                if !self.array(self.guest.domains).is_empty() =>
            {
                text.add(", owned by the main program")
            }
            _ => text,
        }
    }

    fn owner(&self, address: u64) -> &'static str {
        match self.region(address) {
            Some(RegionKind::Code) => "guest code",
            Some(RegionKind::Constants) => "guest read-only data",
            Some(RegionKind::Data) => "guest data",
            Some(RegionKind::Heap) => "guest heap",
            Some(RegionKind::Stack) => "guest stack",
            Some(RegionKind::HeapAndStack) => "guest heap and stack",
            Some(RegionKind::Arena) => "Linux program's memory",
            Some(RegionKind::Boot) => "guest boot information",
            Some(RegionKind::SignalStack) => "guest signal stack",
            Some(RegionKind::ShimCode | RegionKind::ShimData) => "compatibility shim",
            Some(RegionKind::StackGuard) => "guard below the guest stack",
            Some(RegionKind::HeapGuard) => "guard above the guest heap",
            Some(RegionKind::Exchange) => "domains' exchange",
            Some(RegionKind::Storage) => "tender's storage rings",
            None if self.fault.core_code.contains(&address) => "tender code",
            None if self.fault.core_data.contains(&address) => "tender data",
            None if self.fault.core_stack.contains(&address) => "tender stack",
            None if self.fault.vdso.contains(&address) => "vDSO",
            None => "nobody's",
        }
    }
}

fn call_name(signal: &Signal) -> &'static str {
    if !signal.is_64_bit_call() {
        return "a 32-bit call";
    }
    CALL_NAMES.split_ascii_whitespace().nth(signal.call as usize).filter(|name| *name != "-").unwrap_or("unknown")
}

fn add_registers(text: &mut Text, r: &Registers) {
    const NAMES: &[u8] = b"raxrbxrcxrdxrsirdirbprsp r8 r9r10r11r12r13r14r15ripflg";
    let values = [
        r.rax, r.rbx, r.rcx, r.rdx, r.rsi, r.rdi, r.rbp, r.rsp, r.r8, r.r9, r.r10, r.r11, r.r12, r.r13, r.r14, r.r15,
        r.rip, r.rflags,
    ];
    for (at, (name, value)) in NAMES.chunks(3).zip(values).enumerate() {
        text.add(if at % 4 == 0 { "\n  " } else { " " }).add(name).add("=").word(value);
    }
    text.add("\n");
}
