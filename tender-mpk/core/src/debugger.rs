//! Tells debuggers where the guest is, as a dynamic linker tells them of a library. The loader has made the list.

use tender_plan::Plan;

use crate::plan;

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
    let list = plan::locate(plan.debugger);
    // SAFETY: nothing in this process reads the list, and the dynamic section is writable and ends with a zero tag.
    unsafe {
        (*list).breakpoint = _dl_debug_state as *const () as u64;
        (*list).links[0].base = crate::seal::core_code().start;
        (*list).links[0].dynamic = &raw const _DYNAMIC as u64;
        let mut entry = &raw mut _DYNAMIC;
        while (*entry)[0] != 0 {
            if (*entry)[0] == DT_DEBUG {
                (*entry)[1] = list as u64;
            }
            entry = entry.add(1);
        }
    }
    _dl_debug_state();
}
