//! The platform of unit tests. Its clock moves only when every thread sleeps, and then at once.

pub mod cores;
pub mod heap;

use std::cell::Cell;
use std::ops::Range;

use crate::platform::{Forking, Handles, Machine, MapError, PageSource, Platform};
use crate::sched::time::{Nanos, SECOND};
use crate::{Errno, Result, sched};

/// A device with this handle is ready whenever nothing else is waited for.
pub const DISK_HANDLE: u32 = 50;

struct FakePlatform {
    now: Cell<Nanos>,
    random: Cell<u64>,
    host: Option<&'static cores::Host>,
}

impl FakePlatform {
    fn new(host: Option<&'static cores::Host>) -> Self {
        Self { now: Cell::new(SECOND), random: Cell::new(1), host }
    }
}

thread_local! {
    static HAS_KERNEL: Cell<bool> = const { Cell::new(false) };
    static USED: Cell<Nanos> = const { Cell::new(0) };
    static BOOTED: Cell<Nanos> = const { Cell::new(1_700_000_000 * SECOND) };
}

/// Lets time pass in which the current thread has the processor.
pub fn compute(time: Nanos, cx: &sched::Context) {
    cx.platform().poll(time, 0, None);
    USED.set(USED.get() + time);
}

pub fn set_wall_clock(to: Nanos, cx: &sched::Context) {
    BOOTED.set(to - crate::sched::time::monotonic(cx));
}

pub fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(5);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}

fn leak(size: usize) -> u64 {
    (vec![0u8; size + 4096].leak().as_mut_ptr() as u64).next_multiple_of(4096)
}

pub use crate::boot::mounts::mount_system;
pub use crate::calls::Task;

/// Makes a kernel for the calling test alone. The cases of a property test share one.
pub fn start() -> &'static mut Task {
    const SHARED_SIZE: usize = 256 << 20;
    let cx = if HAS_KERNEL.replace(true) {
        // SAFETY: the last case has ended, and with it the use of its context.
        unsafe { sched::Context::at_entry() }
    } else {
        // The first page lists the dirty tables.
        let machine =
            Machine { shared_base: leak(SHARED_SIZE), page_offsets: 4096..SHARED_SIZE as u64, ..Machine::default() };
        let platform = Box::leak(Box::new(FakePlatform::new(None)));
        // SAFETY: each test has a thread, and so process-local values, of its own.
        unsafe { crate::boot::kernel::create(platform, machine) }
    };
    Task::of_mut(Box::leak(Box::new(cx)))
}

impl Platform for FakePlatform {
    fn monotonic(&self) -> Nanos {
        self.now.get()
    }

    fn wall(&self) -> Nanos {
        self.now.get() + BOOTED.get()
    }

    fn processor_time(&self) -> Nanos {
        USED.get()
    }

    fn entropy(&self, buffer: &mut [u8]) {
        buffer.fill_with(|| {
            self.random.set(self.random.get().wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
            (self.random.get() >> 56) as u8
        });
    }

    fn poll(&self, timeout: Nanos, ignored: Handles, eventfd: Option<u32>) -> Handles {
        if let Some(host) = self.host {
            return host.poll(timeout, eventfd);
        } else if !ignored == 1 << DISK_HANDLE {
            return 1 << DISK_HANDLE;
        }
        assert_ne!(timeout, Nanos::MAX, "every thread sleeps for ever");
        self.now.set(self.now.get() + timeout);
        0
    }

    fn read_stream(&self, _: u32, _: &mut [u8]) -> Result<usize> {
        Ok(0)
    }

    fn offer_stream(&self, stream: u32, bytes: &[u8]) -> Result<usize> {
        self.write_stream(stream, bytes)
    }

    fn write_stream(&self, _: u32, bytes: &[u8]) -> Result<usize> {
        print!("{}", String::from_utf8_lossy(bytes));
        Ok(bytes.len())
    }

    fn map(&self, _: Range<u64>, _: u32, _: PageSource) -> Result<(), MapError> {
        Err(MapError::Refused(Errno::ENOSYS))
    }

    fn protect(&self, _: Range<u64>, _: u32) -> Result<(), MapError> {
        Err(MapError::Refused(Errno::ENOSYS))
    }

    fn new_stack(&self) -> Result<u64> {
        Ok(self.host.map_or_else(|| leak(1 << 20) + (1 << 20), cores::Host::new_stack))
    }

    fn map_stack(&self, _: u64) -> Result<()> {
        Ok(())
    }

    fn forking(&self) -> Result<&dyn Forking> {
        self.host.as_ref().map(|host| host as _).ok_or(Errno::EINVAL)
    }

    fn heap_used(&self) -> usize {
        0
    }

    fn heap_idle(&self) -> usize {
        0
    }

    fn report(&self, _: u64) {}

    fn exit(&self, status: u8) -> ! {
        self.host.inspect(|host| host.exit());
        panic!("the guest exited with status {status}")
    }
}
