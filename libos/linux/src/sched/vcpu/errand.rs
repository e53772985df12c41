//! A long call to the tender for which the kernel lock is let go, so that other processes aren't kept waiting.
//!
//! The call is made on the private stack. The thread's own is then as if it had blocked, so that it can be taken over,
//! and let go of what it holds, if the host process is killed meanwhile.

use core::cell::Cell;
use core::ptr::NonNull;

use super::kernel_lock;
use crate::platform::{Platform, arch};
use crate::sched::{Context, process_local};

type Call<'a> = dyn FnMut(&dyn Platform) + 'a;

/// What is taken to the private stack.
struct Handoff(Cell<Option<NonNull<Call<'static>>>>);

impl Handoff {
    const fn new() -> Self {
        Self(Cell::new(None))
    }

    fn get() -> &'static Self {
        process_local!(Handoff)
    }
}

/// Whether [`run_errand`] is of use, and no other thread of this host process could run meanwhile.
pub(crate) fn can_run_errand(cx: &Context) -> bool {
    super::has_others(cx) && !cx.vcpu().host.has_several() && cx.vcpu().private_stack.get() != 0
}

/// `call` reaches nothing of the library OS's. The result is `None` if it may no longer hold: another process has left
/// [work](super::pending) for this one meanwhile, which has been done, or the thread has lost its host process.
pub(crate) fn run_errand<T>(cx: &mut Context, call: impl Fn(&dyn Platform) -> T + Send) -> Option<T> {
    extern "C" fn on_private_stack() -> ! {
        // SAFETY: the stack is empty.
        let cx = &unsafe { Context::at_entry() };
        let (mut call, platform) = (Handoff::get().0.take().expect("it has been left there"), cx.platform());
        let resume = cx.current().sched.stack_pointer.get();
        cx.vcpu().is_on_errand.set(true);
        kernel_lock::release(cx);
        // SAFETY: it lies on the thread's stack, which waits for us.
        unsafe { call.as_mut()(platform) };
        kernel_lock::acquire(cx);
        cx.vcpu().is_on_errand.set(false);
        // SAFETY: `switch_to_private_stack` saved it.
        unsafe { arch::switch_stacks(&mut 0, resume) };
        unreachable!("nothing returns to the private stack")
    }

    let state = |cx: &Context| (cx.vcpu().serial, cx.vcpu().host.pending.rounds());
    let (before, thread, mut outcome) = (state(cx), cx.current(), None);
    let mut call = |platform: &dyn Platform| outcome = Some(call(platform));
    // SAFETY: only the lifetime changes, and it is called before this function goes on.
    let call = unsafe { core::mem::transmute::<NonNull<Call>, NonNull<Call<'static>>>(NonNull::from(&mut call)) };
    Handoff::get().0.set(Some(call));
    super::switch_to_private_stack(thread.sched.stack_pointer.as_ptr(), on_private_stack, cx);
    outcome.filter(|_| state(cx) == before)
}
