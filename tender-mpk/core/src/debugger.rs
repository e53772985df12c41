//! Tells debuggers where the guest is, as a dynamic linker tells them of a library (`struct r_debug` in `<link.h>`).

use tender_plan::Plan;

use crate::plan;

#[derive(Clone, Copy)]
#[repr(C)]
struct Link {
    base: u64,
    path: u64,
    dynamic: u64,
    next: u64,
    previous: u64,
}

/// The core, the image and the shim.
static mut LINKS: [Link; 3] = [Link { base: 0, path: 0, dynamic: 0, next: 0, previous: 0 }; 3];
/// The version, the first link, the breakpoint, the state and the linker's base.
static mut RENDEZVOUS: [u64; 5] = [0; 5];

unsafe extern "C" {
    static mut _DYNAMIC: [u64; 2];
}

/// Debuggers stop at this name, and read the list again.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn _dl_debug_state() {
    // SAFETY: it does nothing, but keeps the call and the stores before it.
    unsafe { core::arch::asm!("") }
}

pub fn announce(plan: &Plan) {
    const DT_DEBUG: u64 = 21;
    let first = (&raw mut LINKS).cast::<Link>();
    // SAFETY: nothing in this process reads these, and the dynamic section is writable and ends with a zero tag.
    unsafe {
        let (base, dynamic) = (crate::seal::core_code().start, &raw const _DYNAMIC as u64);
        first.write(Link { base, path: c"".as_ptr() as u64, dynamic, next: 0, previous: 0 });
        for (at, module) in (0..2).zip(plan::array(plan.modules)) {
            let (previous, link, path) = (first.add(at), first.add(at + 1), plan::locate(module.path) as u64);
            link.write(Link { base: module.base, path, dynamic: module.dynamic, next: 0, previous: previous as u64 });
            (*previous).next = link as u64;
        }
        RENDEZVOUS = [1, first as u64, _dl_debug_state as *const () as u64, 0, 0];

        let mut entry = &raw mut _DYNAMIC;
        while (*entry)[0] != 0 {
            if (*entry)[0] == DT_DEBUG {
                (*entry)[1] = &raw const RENDEZVOUS as u64;
            }
            entry = entry.add(1);
        }
    }
    _dl_debug_state();
}
