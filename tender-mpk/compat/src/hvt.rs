//! Solo5's hvt ABI without a virtual machine: the image's port writes and privileged instructions fault, and are
//! carried out here. The port writes that the loader has recognised come without a fault.

use solo5_abi::nabla::{BootInfo, Registers, call, clock};
use tender_plan::compat::HVT_PORTS;

use crate::tender;

const SIGSEGV: i32 = 11;
const SI_KERNEL: i32 = 128;
const MSR_FS_BASE: u64 = 0xc000_0100;
const LOW: u64 = 0xffff_ffff;

pub fn boot_info(boot: &BootInfo, tsc_frequency: u64) -> *const u64 {
    static mut INFO: [u64; 7] = [0; 7];
    // The two zeroes offer no shared network ring.
    let info = [tender::memory_end(boot), boot.heap_start, tsc_frequency, boot.command_line, boot.manifest, 0, 0];
    // SAFETY: this runs once, before the image does.
    unsafe { INFO = info };
    (&raw const INFO).cast()
}

pub unsafe extern "C" fn on_trap(signal: i32, code: i32, registers: *mut Registers) -> bool {
    // SAFETY: they lie in the signal's frame. A bad pointer in them faults, as the image's own would.
    signal == SIGSEGV && code == SI_KERNEL && unsafe { emulate(&mut *registers) }.is_some()
}

unsafe fn emulate(r: &mut Registers) -> Option<()> {
    let mut next = r.rip;
    // SAFETY: the processor has just fetched these bytes; each is read only if the ones before call for it.
    let mut fetch = || unsafe {
        next += 1;
        *((next - 1) as *const u8)
    };
    let mut opcode = fetch();
    let rex = if opcode & 0xf0 == 0x40 { core::mem::replace(&mut opcode, fetch()) } else { 0 };
    match opcode {
        // out %eax, (%dx)
        // SAFETY: the caller's promise.
        0xef => unsafe { call(r.rdx & 0xffff, (r.rax & LOW) as *mut u64) }.then_some(())?,
        // mov to a segment register
        0x8e => skip_operand(fetch(), &mut fetch),
        // lretq, which reloads the code segment
        0xcb if rex & 8 != 0 => {
            // SAFETY: the caller's promise.
            r.rip = unsafe { (r.rsp as *const u64).read_unaligned() };
            r.rsp += 16;
            return Some(());
        }
        0x0f => match fetch() {
            // wrmsr
            0x30 if r.rcx & LOW == MSR_FS_BASE => tender::set_tls_base(r.rdx << 32 | r.rax & LOW).then_some(())?,
            group @ (0x00 | 0x01) => {
                let operand = fetch();
                match (group, operand >> 6 == 3, operand >> 3 & 7) {
                    // ltr, lgdt and lidt
                    (0x00, _, 3) | (0x01, false, 2 | 3) => skip_operand(operand, &mut fetch),
                    _ => return None,
                }
            }
            _ => return None,
        },
        _ => return None,
    }
    r.rip = next;
    Some(())
}

/// Steps over what follows a ModRM byte.
fn skip_operand(modrm: u8, fetch: &mut impl FnMut() -> u8) {
    let (mode, register) = (modrm >> 6, modrm & 7);
    let base = if mode != 3 && register == 4 { fetch() & 7 } else { register };
    let displacement = match (mode, base) {
        (0, 5) | (2, _) => 4,
        (1, _) => 1,
        _ => 0,
    };
    (0..displacement).for_each(|_| _ = fetch());
}

/// `block` holds the arguments and takes the results, 8 bytes to a field. False for an unknown port.
pub unsafe extern "C" fn call(port: u64, block: *mut u64) -> bool {
    // SAFETY: the caller's promise, for all three.
    let get = |field| unsafe { block.add(field).read_unaligned() };
    // SAFETY: as above.
    let set = |field, value: u64| unsafe { block.add(field).write_unaligned(value) };
    // SAFETY: as above.
    let set_low = |field, value: u64| unsafe { block.add(field).cast::<u32>().write_unaligned((value & LOW) as u32) };
    let block_call = |call| set_low(4, tender::call(call, [get(0), get(1), get(2), get(3)]).status);
    match (port + 1).wrapping_sub(*HVT_PORTS.start()) {
        1 => set(0, tender::now(clock::WALL)),
        2 => _ = tender::call(call::CONSOLE_WRITE, [get(0), get(1), 0, 0]),
        3 => {
            let ready = tender::sleep_until(tender::now(clock::MONOTONIC).saturating_add(get(0)));
            set(1, ready);
            set_low(2, ready.count_ones().into());
        }
        4 => block_call(call::BLOCK_WRITE),
        5 => block_call(call::BLOCK_READ),
        6 => set_low(3, tender::call(call::NET_WRITE, [get(0), get(1), get(2), 0]).status),
        7 => {
            let reply = tender::call(call::NET_READ, [get(0), get(1), get(2), 0]);
            set(2, reply.value);
            set_low(3, reply.status);
        }
        // SAFETY: the caller's promise. The field is the block's last, and 4 bytes long.
        8 => tender::exit(unsafe { block.add(1).cast::<u32>().read_unaligned() }.into()),
        _ => return false,
    }
    true
}
