//! The report of a fault or a refused system call. `solo5-nabla explain` reads it.

use solo5_abi::nabla::Registers;
use tender_plan::{Domain, RegionKind};

use crate::text::Text;
use crate::trap::{Frame, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP, Signal};
use crate::{domain, gate, plan, rights, seal};

/// By number, each followed by a space.
const CALL_NAMES: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/call_names"));
const SEGV_MAPERR: i32 = 1;
const SEGV_PKUERR: i32 = 4;
const SI_KERNEL: i32 = 128;

pub fn print(frame: &Frame) {
    let (plan, signal) = (plan::get(), &frame.signal);
    let mut text = Text::new();
    let mut instruction = frame.registers.rip;
    let raised = signal.is_raised();
    let stopped_domain = domain::running().filter(|_| raised);

    if signal.number == SIGSYS && raised {
        text.add("solo5-nabla: refused system call: ").add(call_name(signal));
        text.add(" (").decimal(signal.call.into()).add(")");
        // The kernel has stepped over it.
        instruction = instruction.wrapping_sub(2);
    } else {
        text.add("solo5-nabla: guest fault: ").add(what(frame));
    }
    text.add(if gate::interrupted_core() { ", during a hypercall\n" } else { "\n" });
    if let Some(domain) = stopped_domain {
        text.add("  domain:      ").add(plan::array(domain.name)).add(" (stopped; the guest goes on)\n");
    }

    if matches!(signal.number, SIGSEGV | SIGBUS) && raised && signal.code != SI_KERNEL {
        add_place(text.add("  address:     "), signal.address).add(")\n");
    }
    add_place(text.add("  instruction: "), instruction);
    if region(instruction) == Some(RegionKind::Code) {
        text.add(", image+").address(instruction - plan::array(plan.modules)[0].base);
    }
    text.add(")\n  image:       ").add(plan::array(plan.image_name));
    add_registers(&mut text, &frame.registers);
    if plan.fault_status != 0 && stopped_domain.is_none() {
        text.add("solo5-nabla: ABORT: exiting with status ").decimal(plan.fault_status).add("\n");
    }
    text.print();
}

fn call_name(signal: &Signal) -> &'static [u8] {
    if !signal.is_64_bit_call() {
        return b"a 32-bit call";
    }
    let name = CALL_NAMES.split(|byte| *byte == b' ').nth(signal.call as usize);
    name.filter(|name| !name.is_empty()).unwrap_or(b"unknown")
}

fn what(frame: &Frame) -> &'static str {
    const WRITE: u64 = 2;
    const FETCH: u64 = 16;
    let signal = &frame.signal;
    match (signal.number, signal.code) {
        _ if signal.is_the_leases() => "the file that its code comes from was opened for writing",
        (_, ..=0) => "a signal from another process",
        _ if domain::gave_up() => "a domain exited, aborted or panicked",
        _ if domain::running().is_some() && seal::core_code().contains(&frame.registers.rip) => {
            "a domain misused a gate; only the main program may call a domain"
        }
        (SIGSEGV, SI_KERNEL) => "privileged instruction or impossible address",
        (SIGSEGV, SEGV_PKUERR) => "protection key violation",
        (SIGSEGV, _) if overflowed_stack(signal.address, frame.registers.rsp) => "stack overflow",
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
fn overflowed_stack(address: u64, stack_pointer: u64) -> bool {
    match region(address) {
        Some(RegionKind::StackGuard) => true,
        Some(RegionKind::Code | RegionKind::Constants) => address.abs_diff(stack_pointer) < 64 << 10,
        _ => false,
    }
}

/// With the domain that owns it, if one does.
fn find(address: u64) -> Option<(RegionKind, Option<&'static Domain>)> {
    let kind =
        |regions| plan::array::<tender_plan::Region>(regions).iter().find(|it| (it.start..it.end).contains(&address));
    let in_domain = || domain::all().iter().find_map(|domain| Some((kind(domain.regions)?.kind, Some(domain))));
    kind(plan::get().regions).map(|region| (region.kind, None)).or_else(in_domain)
}

fn region(address: u64) -> Option<RegionKind> {
    find(address).map(|(kind, _)| kind)
}

/// Leaves its bracket open.
fn add_place(text: &mut Text, address: u64) -> &mut Text {
    text.address(address).add(" (").add(owner(address));
    match find(address) {
        Some((_, Some(domain))) => text.add(", owned by domain ").add(plan::array(domain.name)),
        Some((RegionKind::Data | RegionKind::Heap | RegionKind::Stack, _)) if !domain::all().is_empty() => {
            text.add(", owned by the main program")
        }
        _ => text,
    }
}

fn owner(address: u64) -> &'static str {
    match region(address) {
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
        None if seal::core_code().contains(&address) => "tender code",
        None if seal::core_data().contains(&address) || rights::pages(false).contains(&address) => "tender data",
        None if seal::core_stack().contains(&address) => "tender stack",
        None if seal::vdso().contains(&address) => "vDSO",
        None => "nobody's",
    }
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
