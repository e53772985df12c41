//! What stays in a guest's process. The loader execs it with a plan; it seals the process and enters the guest.
//!
//! It has no libc, no allocator, no thread-local storage and one thread. It checks and refuses; it decodes nothing.

#![no_std]
#![no_main]

mod arena;
mod block;
mod debugger;
mod defence;
mod direct;
mod domain;
mod entropy;
mod family;
mod gate;
mod host;
mod hypercall;
mod keeper;
mod lease;
mod memory;
mod packet;
mod plan;
mod poll;
mod ranges;
mod report;
mod rights;
mod seal;
mod stream;
mod text;
mod trap;

use tender_bare as _;

use crate::seal::Process;
use crate::text::Text;

/// `_start` calls this with the stack that the kernel made.
unsafe extern "C" fn main(stack: *const u64) -> ! {
    // SAFETY: that is the stack which `_start` found.
    let process = unsafe { Process::read(stack) };
    process.remember();
    let plan = plan::read();
    seal::follow_steps(plan);
    family::start(plan);
    debugger::announce(plan);
    block::attach(plan);
    domain::open_gate(plan);
    seal::own_signals(plan);
    seal::hide(plan, &process);
    seal::install_filter(plan, process.secret);
    gate::enter_guest(plan, &process)
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    let mut text = Text::new();
    text.add("solo5-nabla: a bug in the tender's core ended the guest");
    if let Some(place) = info.location() {
        text.add(", at ").add(place.file()).add(":").decimal(place.line().into());
    }
    text.add("\n").print();
    host::exit(255)
}
