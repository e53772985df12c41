//! The table of hypercalls. `solo5_abi::nabla` says what each does.

use core::sync::atomic::Ordering::Relaxed;

use solo5_abi::cores::call::{DECLINE, SHARE};
use solo5_abi::fork::call::{FORK, WAKE_INIT};
use solo5_abi::linux;
use solo5_abi::nabla::{Reply, call, clock, status};
use tender_plan::report::END_REPORT;
use tender_plan::{Device, DeviceKind};

use crate::block::Disk;
use crate::memory::GuestRange;
use crate::{arena, cores, domain, entropy, fatal, fork, packet, plan, poll, stream, syscall, trap};

#[derive(Clone, Copy)]
pub enum Refusal {
    Again,
    Invalid,
    Failed,
    /// The host refused, with this errno.
    Host(u64),
    /// Code has an instruction at this address that could open the tender's key.
    KeyInstruction(u64),
}

pub type Outcome = Result<u64, Refusal>;
type Call = extern "C" fn(u64, u64, u64, u64, u64) -> Reply;

/// A copy of [`serve`] for each number, so that no call saves the registers that another needs.
macro_rules! calls {
    ($($row:literal)*) => { [$(calls!(@ $row: 0 1 2 3 4 5 6 7)),*] };
    (@ $row:literal: $($column:literal)*) => { [$(serve_one::<{ $row * 8 + $column }>),*] };
}
/// The gate calls through this, and refuses a number beyond it.
pub static CALLS: [[Call; 8]; 8] = calls!(0 1 2 3 4 5 6 7);

extern "C" fn serve_one<const NUMBER: u64>(_: u64, a: u64, b: u64, c: u64, d: u64) -> Reply {
    serve(NUMBER, a, b, c, d)
}

#[inline(always)]
fn serve(number: u64, a: u64, b: u64, c: u64, d: u64) -> Reply {
    let range = |start, length| GuestRange { start, length };
    if number == END_REPORT && fatal::is_reporting() {
        fatal::end_report(range(a, b));
    } else if plan::get().domains.count != 0 && domain::forbids(number) {
        return reply(Err(Refusal::Invalid));
    }
    let outcome = match number {
        call::EXIT => fork::exit(a),
        call::CONSOLE_WRITE => stream::write(syscall::STDOUT.into(), range(a, b)),
        call::CLOCK => read_clock(a).map(syscall::nanoseconds),
        call::POLL => Ok(poll::wait(a, if is_linux() { b } else { 0 }, c)),
        call::NET_READ => device(a, packet::NET).and_then(|net| packet::read(net, range(b, c))),
        call::NET_WRITE => device(a, packet::NET).and_then(|net| packet::write(net, range(b, c))),
        call::BLOCK_READ => Disk::get(a).and_then(|disk| disk.read(b, range(c, d))),
        call::BLOCK_WRITE => Disk::get(a).and_then(|disk| disk.write(b, range(c, d))),
        call::BLOCK_FLUSH => Disk::get(a).and_then(Disk::flush),
        call::BLOCK_SUBMIT => {
            let mut taken = 0;
            let outcome = Disk::get(a).and_then(|disk| disk.submit(b, c, &mut taken));
            return Reply { value: taken, ..reply(outcome) };
        }
        call::BLOCK_COLLECT => Disk::get(a).and_then(|disk| disk.collect(b, c)),
        call::ENTROPY => {
            range(a, b).writable().map(|buffer| entropy::fill(&plan::get().entropy_key, buffer)).map(|()| 0)
        }
        call::SET_TRAP_HANDLER => {
            trap::HANDLER.store(a, Relaxed);
            Ok(0)
        }
        linux::call::MAP if is_linux() => arena::map(range(a, b), c, d),
        linux::call::PROTECT if is_linux() => arena::protect(range(a, b), c),
        linux::call::STREAM_READ if is_linux() => stream::read(a, range(b, c)),
        linux::call::STREAM_WRITE if is_linux() => stream::write(a, range(b, c)),
        linux::call::BLOCK_ALLOCATE if is_linux() => Disk::get(a).and_then(|disk| disk.allocate(b, c)),
        linux::call::STREAM_OFFER if is_linux() => stream::offer(a, range(b, c)),
        linux::call::EXEC_READ => device(a, packet::EXEC).and_then(|relay| packet::read(relay, range(b, c))),
        linux::call::EXEC_WRITE => device(a, packet::EXEC).and_then(|relay| packet::write(relay, range(b, c))),
        FORK..=WAKE_INIT => fork::serve(number, a),
        SHARE..=DECLINE => cores::serve(number, a, b),
        _ => Err(Refusal::Invalid),
    };
    reply(outcome)
}

#[inline]
pub fn reply(outcome: Outcome) -> Reply {
    let (status, value) = match outcome {
        Ok(value) => (status::OK, value),
        Err(Refusal::Again) => (status::AGAIN, 0),
        Err(Refusal::Invalid) => (status::INVALID, 0),
        Err(Refusal::Failed) => (status::FAILED, 0),
        Err(Refusal::Host(errno)) => (status::FAILED, errno),
        Err(Refusal::KeyInstruction(address)) => (status::AGAIN, address),
    };
    Reply { status, value }
}

fn is_linux() -> bool {
    plan::get().linux.enabled != 0
}

#[inline]
pub fn device(handle: u64, kinds: &[DeviceKind]) -> Result<&'static Device, Refusal> {
    let device = plan::array(plan::get().devices).get(syscall::index(handle));
    device.filter(|device| kinds.contains(&device.kind)).ok_or(Refusal::Invalid)
}

pub fn read_clock(which: u64) -> Result<[u64; 2], Refusal> {
    let is_known = matches!(which, clock::WALL | clock::MONOTONIC) || which == linux::PROCESSOR_CLOCK && is_linux();
    if is_known { syscall::clock(which).map_err(|_| Refusal::Failed) } else { Err(Refusal::Invalid) }
}
