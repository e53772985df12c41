//! What stays in a guest's process. The loader execs it with a plan; it seals the process and enters the guest.
//!
//! It has no libc, no allocator and no thread-local storage. It checks and refuses; it decodes nothing.

#![no_std]
#![no_main]

mod arena;
mod block;
mod cores;
mod cores_trap;
mod debugger;
mod defence;
mod direct;
mod domain;
mod entropy;
mod fatal;
mod fork;
mod gate;
mod hypercall;
mod lease;
mod memory;
mod packet;
mod plan;
mod poll;
mod ranges;
mod rights;
mod seal;
mod stream;
mod syscall;
mod trap;

use tender_bare as _;

/// `_start` calls this with the stack that the kernel made.
unsafe extern "C" fn main(stack: *const u64) -> ! {
    // SAFETY: that is the stack which `_start` found.
    let secret = unsafe { seal::read_auxiliary_vector(stack) };
    let plan = plan::read();
    seal::check_layout(plan);
    seal::own_signals(plan);
    seal::follow(plan.steps);
    debugger::announce(plan);
    block::attach(plan);
    domain::open_gate(plan);
    seal::hide(plan);
    seal::install_filter(plan, secret);
    gate::enter_guest(plan)
}
