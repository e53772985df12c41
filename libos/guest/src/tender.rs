//! The platform, over hypercalls.

use core::cell::Cell;
use core::ops::Range;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use libos::platform::convert::{Integer, to_usize};
use libos::platform::errno::{Errno, Result};
use libos::platform::{Forked, Forking, Handles, MapError, PageSource, Platform, arch};
use libos::sched::time::{Nanos, SECOND};
use solo5_abi::cores::MOST_CORES;
use solo5_abi::fork;
use solo5_abi::linux::{self, LinuxInfo, rights, source};
use solo5_abi::nabla::{Gate, Reply, call, clock, status};

use crate::trim::trim;
use crate::{SHARED_START, cores};

unsafe extern "C" {
    safe fn solo5_nabla_boot_info() -> &'static LinuxInfo;
}

pub fn info() -> &'static LinuxInfo {
    solo5_nabla_boot_info()
}

/// The callers in this crate pass only buffers that they hold.
pub fn hypercall(number: u64, [a, b, c, d]: [u64; 4]) -> Result<u64, Reply> {
    let reply = if cores::is_shared() {
        cores::call_gate(arch::core_number() as u64, number, [a, b, c, d])
    } else {
        // SAFETY: the tender gave us this function.
        unsafe { core::mem::transmute::<u64, Gate>(info().boot.gate)(number, a, b, c, d) }
    };
    if reply.status == status::OK { Ok(reply.value) } else { Err(reply) }
}

pub fn entropy(buffer: &mut [u8]) {
    hypercall(call::ENTROPY, [buffer.as_mut_ptr() as u64, buffer.len() as u64, 0, 0]).expect("the buffer is ours");
}

pub fn exit(status: u8) -> ! {
    loop {
        _ = hypercall(call::EXIT, [status.into(), 0, 0, 0]);
    }
}

pub fn errno(reply: Reply) -> Errno {
    match reply.status {
        status::AGAIN => Errno::EAGAIN,
        status::INVALID => Errno::EINVAL,
        _ if reply.value != 0 => Errno(reply.value.saturate()),
        _ => Errno::EIO,
    }
}

fn map_error(reply: Reply) -> MapError {
    if reply.status == status::AGAIN { MapError::ForbiddenCode(reply.value) } else { MapError::Refused(errno(reply)) }
}

/// The pieces of the arena in which this host process has ever had memory. Only those need unmapping.
static WAS_MAPPED: [AtomicBool; to_usize(linux::HIGH_ARENA.end.div_ceil(linux::LONGEST_RANGE))] =
    [const { AtomicBool::new(false) }; _];

/// Cuts a range at each multiple of the longest that the tender takes.
fn pieces(mut range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    core::iter::from_fn(move || {
        let piece = range.start..range.end.min((range.start + 1).next_multiple_of(linux::LONGEST_RANGE));
        range.start = piece.end;
        (!piece.is_empty()).then_some(piece)
    })
}

pub fn map(range: Range<u64>, rights: u64, from: PageSource) -> Result<(), MapError> {
    let (source, offset) = match from {
        PageSource::Zeroes => (source::ZEROES, 0),
        PageSource::Root(offset) => (source::ROOT, offset),
        PageSource::Shared(offset) => (source::SHARED, offset),
        PageSource::CopyOf(offset) => (source::COPY, offset),
    };
    for piece in pieces(range.clone()) {
        let was_mapped = &WAS_MAPPED[to_usize(piece.start / linux::LONGEST_RANGE)];
        if was_mapped.load(Relaxed) || rights != 0 || from != PageSource::Zeroes {
            was_mapped.store(true, Relaxed);
            let arguments =
                [piece.start, piece.end - piece.start, rights | source, offset + (piece.start - range.start)];
            hypercall(linux::call::MAP, arguments).map_err(map_error)?;
        }
    }
    Ok(())
}

fn read_clock(clock: u64) -> Nanos {
    type ClockGettime = extern "C" fn(u64, &mut [u64; 2]) -> i32;
    // SAFETY: it is the vDSO's function, or null.
    let fast = unsafe { core::mem::transmute::<u64, Option<ClockGettime>>(info().boot.clock_gettime) };
    let mut time = [0; 2];
    match fast {
        Some(read) if read(clock, &mut time) == 0 => time[0] * SECOND + time[1],
        _ => hypercall(call::CLOCK, [clock, 0, 0, 0]).expect("the host has a clock"),
    }
}

const STACK_SIZE: u64 = 256 << 10;
const GUARD: u64 = 16 << 10;

fn map_stack(top: u64, from: PageSource) -> Result<()> {
    map(top - STACK_SIZE..top, rights::READ | rights::WRITE, from).or(Err(Errno::EAGAIN))
}

pub struct Tender {
    /// Stacks are taken from the top of these addresses.
    stacks: Cell<(u64, u64)>,
    /// Above those lies [`cores::ROOM`], and then the cores' private stacks.
    cores_room: u64,
    process_limit: Result<u64>,
}

impl Tender {
    pub fn new(stacks: Range<u64>) -> Self {
        assert!(stacks.end - stacks.start <= linux::SHARED_STACKS);
        let process_limit = hypercall(fork::call::PROCESS_LIMIT, [0; 4]).map_err(errno);
        let cores_room = stacks.end - u64::from(MOST_CORES) * (GUARD + STACK_SIZE) - GUARD - cores::ROOM;
        Self { stacks: Cell::new((stacks.start, cores_room)), cores_room, process_limit }
    }

    fn offsets_of_stack(&self, top: u64) -> Range<u64> {
        let end = info().shared_size + (top - self.stacks.get().0);
        end - STACK_SIZE..end
    }
}

impl Platform for Tender {
    fn monotonic(&self) -> Nanos {
        read_clock(clock::MONOTONIC)
    }

    fn wall(&self) -> Nanos {
        read_clock(clock::WALL)
    }

    fn processor_time(&self) -> Nanos {
        hypercall(call::CLOCK, [linux::PROCESSOR_CLOCK, 0, 0, 0]).expect("the host has a clock")
    }

    fn entropy(&self, buffer: &mut [u8]) {
        entropy(buffer);
    }

    fn poll(&self, timeout: Nanos, ignored: Handles, eventfd: Option<u32>) -> Handles {
        hypercall(call::POLL, [timeout, ignored, eventfd.map_or(0, |eventfd| 1 << eventfd), 0]).unwrap_or(0)
    }

    fn read_stream(&self, handle: u32, buffer: &mut [u8]) -> Result<usize> {
        let arguments = [handle.into(), buffer.as_mut_ptr() as u64, buffer.len() as u64, 0];
        Ok(to_usize(hypercall(linux::call::STREAM_READ, arguments).map_err(errno)?))
    }

    fn offer_stream(&self, stream: u32, bytes: &[u8]) -> Result<usize> {
        let arguments = [stream.into(), bytes.as_ptr() as u64, bytes.len() as u64, 0];
        Ok(to_usize(hypercall(linux::call::STREAM_OFFER, arguments).map_err(errno)?))
    }

    fn write_stream(&self, stream: u32, bytes: &[u8]) -> Result<usize> {
        let arguments = [stream.into(), bytes.as_ptr() as u64, bytes.len() as u64, 0];
        Ok(to_usize(hypercall(linux::call::STREAM_WRITE, arguments).map_err(errno)?))
    }

    fn map(&self, range: Range<u64>, rights: u32, source: PageSource) -> Result<(), MapError> {
        map(range, rights.into(), source)
    }

    fn protect(&self, range: Range<u64>, rights: u32) -> Result<(), MapError> {
        pieces(range).try_for_each(|piece| {
            let arguments = [piece.start, piece.end - piece.start, rights.into(), 0];
            hypercall(linux::call::PROTECT, arguments).map(drop).map_err(map_error)
        })
    }

    fn new_stack(&self) -> Result<u64> {
        let (floor, ceiling) = self.stacks.get();
        let top = ceiling - GUARD;
        if top - STACK_SIZE < floor {
            return Err(Errno::EAGAIN);
        }
        self.stacks.set((floor, top - STACK_SIZE));
        Ok(top)
    }

    fn map_stack(&self, top: u64) -> Result<()> {
        map_stack(top, PageSource::Shared(self.offsets_of_stack(top).start))
    }

    fn forking(&self) -> Result<&dyn Forking> {
        self.process_limit.map(|_| self as _)
    }

    fn heap_used(&self) -> usize {
        crate::heap::used()
    }

    fn heap_idle(&self) -> usize {
        crate::heap::idle()
    }

    fn report(&self, event: u64) {
        crate::devices::report(event);
    }

    fn exit(&self, status: u8) -> ! {
        exit(status)
    }
}

impl Forking for Tender {
    fn limit(&self) -> usize {
        to_usize(self.process_limit.unwrap_or(1))
    }

    fn core_limit(&self) -> u32 {
        info().cores.count.max(1).saturate()
    }

    fn private_stack(&self, core: u32) -> Result<u64> {
        let top = self.cores_room + cores::ROOM + u64::from(core + 1) * (GUARD + STACK_SIZE);
        map_stack(top, PageSource::Zeroes).map(|()| top)
    }

    fn start_core(&self, number: u32, begin: extern "C" fn(u64) -> !) -> Result<u32> {
        cores::start(number, begin, self.cores_room)
    }

    fn fork(&self) -> Result<Forked> {
        let value = hypercall(fork::call::FORK, [0; 4]).map_err(errno)?;
        Ok(if value & fork::IN_CHILD != 0 { Forked::Child(value.low_bits()) } else { Forked::Parent(value.low_bits()) })
    }

    fn leave(&self) -> ! {
        _ = hypercall(fork::call::LEAVE, [0; 4]);
        unreachable!("only the first process can't leave")
    }

    fn next_death(&self) -> Option<u32> {
        hypercall(fork::call::NEXT_DEATH, [0; 4]).ok().map(|slot| slot.low_bits())
    }

    fn wake(&self, eventfd: u32) {
        _ = hypercall(fork::call::WAKE, [eventfd.into(), 0, 0, 0]);
    }

    fn clear_wake(&self, eventfd: u32) {
        _ = hypercall(fork::call::CLEAR_WAKE, [eventfd.into(), 0, 0, 0]);
    }

    fn trim_shared(&self, offsets: &mut dyn Iterator<Item = Range<u64>>) {
        trim(offsets);
    }

    fn trim_stacks(&self, tops: &mut dyn Iterator<Item = u64>) {
        // A thread that ends gives its stack back before it leaves it.
        let here = &raw const tops as u64;
        trim(tops.filter(|&top| !(top - STACK_SIZE..top).contains(&here)).map(|top| self.offsets_of_stack(top)));
    }

    fn trim_heap(&self) {
        crate::heap::with_free_pages(|pages| trim(pages.map(|it| it.start - SHARED_START..it.end - SHARED_START)));
    }
}
