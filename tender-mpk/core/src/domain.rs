//! Protection domains: what a domain may ask of the core, and the way back to the main program after its fault.
//!
//! The domain that is running is the one whose rights are in force. No domain can write those.

use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use solo5_abi::domain::Table;
use solo5_abi::nabla::call;
use tender_plan::{Domain, MAIN_KEY, Plan, RIGHTS_KEY, Region, with_keys};

use crate::defence::Defence;
use crate::gate::{self, label};
use crate::plan;
use crate::rights::{self, OPEN};

pub const MAIN_RIGHTS: u32 = with_keys(1 << RIGHTS_KEY | 1 << MAIN_KEY);

/// The running domain has asked to exit. That is refused, and the bindings then fault.
pub static GAVE_UP: AtomicBool = AtomicBool::new(false);

unsafe extern "C" {
    fn abandon_domain(signal_stack: u64, failed: u64) -> !;
}

fn all() -> &'static [Domain] {
    plan::array(plan::get().domains)
}

pub fn running() -> Option<&'static Domain> {
    all().iter().find(|domain| domain.rights == u64::from(rights::current()))
}

pub fn open_gate(plan: &Plan) {
    if !all().is_empty() {
        let gate = gate::choose(label!(domain_call_keyed), label!(domain_call_plain));
        // SAFETY: the loader has checked that the table is aligned and lies in the image's data.
        unsafe { (*(plan.domain_table as *mut Table)).gate = gate };
        OPEN.rights.entries_end.store(plan.domain_table, Relaxed);
        rights::set(MAIN_RIGHTS);
    }
}

/// Whether this hypercall is refused, in a guest that has domains.
#[inline]
pub fn forbids(number: u64) -> bool {
    match number {
        call::CONSOLE_WRITE | call::CLOCK | call::ENTROPY => false,
        // A handler runs on the signal stack, which a domain that it called could rewrite.
        call::SET_TRAP_HANDLER => Defence::DomainsHaveNoHandler.is_on(),
        _ if rights::current() == MAIN_RIGHTS => false,
        _ => {
            GAVE_UP.store(number == call::EXIT, Relaxed);
            Defence::DomainCalls.is_on()
        }
    }
}

/// The memory that the running code may name in a hypercall.
pub fn regions() -> &'static [Region] {
    plan::array(running().filter(|_| Defence::DomainRanges.is_on()).map_or(plan::get().regions, |it| it.regions))
}

/// Fails the running domain's call. No hypercall that it may make leaves work half done.
pub fn fail_call() -> ! {
    let failed = gate::choose(label!(domain_failed_keyed), label!(domain_failed_plain));
    // SAFETY: nothing on the core's stacks is needed again, and the tender's key is closed before the guest runs.
    unsafe { abandon_domain(plan::get().signal_stack, failed) }
}
