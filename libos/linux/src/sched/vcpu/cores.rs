//! The further virtual processors of a process: each is made when threads wait for one, and ends when it isn't needed.

use alloc::rc::Rc;
use core::sync::atomic::Ordering::Relaxed;

use super::{Vcpu, host, kernel_lock, sleep};
use crate::platform::arch;
use crate::platform::convert::Integer;
use crate::sched::time::{self, Deadline, Nanos, SECOND};
use crate::sched::{self, Context};

/// Starting one takes about a ten-thousandth of this.
const LONGEST_UNNEEDED: Nanos = 2 * SECOND;

/// Returns a new one, which is idle. None if the process has all that it may have, or the host refuses.
pub(crate) fn start(cx: &Context) -> Option<Rc<Vcpu>> {
    let (platform, host) = (cx.platform().forking().ok()?, &cx.vcpu().host);
    // Each counts against the limit on processes, of which they may take half.
    if 2 * cx.sched().vcpus.all.read(cx).len() >= platform.limit() {
        return None;
    }
    let number = (0..platform.core_limit()).find(|&it| host.vcpus.read(cx).iter().all(|vcpu| vcpu.number != it))?;
    super::prepare_private_stack(cx).ok()?;
    let vcpu = Vcpu::idle(Some(host.clone()), number, platform.private_stack(number).ok()?, cx);
    vcpu.current.replace(Some(cx.current()));
    vcpu.needed_at.set(time::monotonic(cx));
    cx.local().vcpus[number as usize].set(Some(super::lasting(&vcpu)));
    kernel_lock::share(cx);
    vcpu.slot.store(platform.start_core(number, begin).ok()?, Relaxed);
    host::add(&vcpu, cx);
    Some(vcpu)
}

extern "C" fn begin(slot_and_number: u64) -> ! {
    arch::set_core_number(slot_and_number.low_bits());
    // SAFETY: the stack is empty.
    let cx = &mut unsafe { Context::at_entry() };
    cx.own_vcpu().slot.store((slot_and_number >> 32).low_bits(), Relaxed);
    kernel_lock::acquire(cx);
    sched::begin_turn(cx);
    super::switch_to_private_stack(&mut 0, sched::enter_idle, cx);
    unreachable!("it has a private stack")
}

impl Vcpu {
    /// When it is to end, if it is idle then.
    pub(crate) fn retirement(&self, cx: &Context) -> Deadline {
        let is_spare = self.host.has_several() && self.host.first_vcpu(cx).serial != self.serial;
        is_spare.then(|| self.needed_at.get() + LONGEST_UNNEEDED)
    }
}

/// Ends this one, which is idle. The others hear of it as of a death.
pub(crate) fn retire(cx: &Context) -> ! {
    let vcpu = cx.vcpu();
    sched::usage::settle(cx);
    let first = vcpu.host.first_vcpu(cx);
    vcpu.is_retired.set(true);
    for thread in vcpu.host.threads.read(cx).iter().filter(|thread| thread.sched.is_here(cx)) {
        thread.sched.vcpu.replace(Some(first.clone()));
    }
    // It may be the only one that knows of a timer.
    sleep::alert(&first, cx);
    drop(first);
    sleep::hand_over_devices(cx);
    kernel_lock::release(cx);
    cx.platform().exit(0)
}
