//! The table of hypercalls. `solo5_abi::nabla` says what each does.

use solo5_abi::nabla::{Reply, call, clock, status};
use tender_plan::Device;

use crate::block::Disk;
use crate::memory::GuestRange;
use crate::{gate, host, net, plan, poll, state, trap};

#[derive(Clone, Copy)]
#[repr(u64)]
pub enum Refusal {
    Again = status::AGAIN,
    Invalid = status::INVALID,
    Failed = status::FAILED,
}

pub type Outcome = Result<u64, Refusal>;

/// # Safety
/// Only the gate calls it.
pub unsafe extern "C" fn dispatch(number: u64, a: u64, b: u64, c: u64, d: u64) -> Reply {
    // SAFETY: this is the dispatcher.
    let state = unsafe { state::get() };
    let range = |start, length| GuestRange { start, length };
    let outcome = match number {
        call::EXIT => host::exit(a),
        call::CONSOLE_WRITE => console_write(range(a, b)),
        call::CLOCK => read_clock(a).map(host::nanoseconds),
        call::POLL => Ok(poll::wait(a)),
        call::NET_READ => net::read(a, range(b, c)),
        call::NET_WRITE => net::write(a, range(b, c)),
        call::BLOCK_READ => Disk::get(a).and_then(|disk| disk.read(b, range(c, d))),
        call::BLOCK_WRITE => Disk::get(a).and_then(|disk| disk.write(b, range(c, d))),
        call::BLOCK_FLUSH => Disk::get(a).and_then(Disk::flush),
        call::BLOCK_SUBMIT => {
            let mut taken = 0;
            let outcome = Disk::get(a).and_then(|disk| disk.submit(b, c, &mut taken));
            return Reply { value: taken, ..reply(outcome) };
        }
        call::BLOCK_COLLECT => Disk::get(a).and_then(|disk| disk.collect(b, c)),
        call::ENTROPY => range(a, b).writable().map(|buffer| state.entropy.fill(buffer)).map(|()| 0),
        call::SET_TRAP_HANDLER => {
            // It only ever runs with the guest's rights, so any address will do.
            state.trap_handler = a;
            Ok(0)
        }
        gate::TRAP_CALL => Ok(trap::serve(state, a, b, c != 0)),
        _ => Err(Refusal::Invalid),
    };
    reply(outcome)
}

pub fn reply(outcome: Outcome) -> Reply {
    match outcome {
        Ok(value) => Reply { status: status::OK, value },
        Err(refusal) => Reply { status: refusal as u64, value: 0 },
    }
}

pub fn device(handle: u64) -> Result<&'static Device, Refusal> {
    plan::array(plan::get().devices).get(host::index(handle)).ok_or(Refusal::Invalid)
}

fn console_write(text: GuestRange) -> Outcome {
    host::write_all(host::STDOUT, text.readable()?).map_err(|_| Refusal::Failed)
}

pub fn read_clock(which: u64) -> Result<[u64; 2], Refusal> {
    match which {
        clock::WALL | clock::MONOTONIC => host::clock(which).map_err(|_| Refusal::Failed),
        _ => Err(Refusal::Invalid),
    }
}
