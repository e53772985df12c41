//! Writes the plan that the core follows.

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::ops::RangeInclusive;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::fs::FileExt;

use libc::{MAP_ANONYMOUS, MAP_FIXED_NOREPLACE, MAP_NORESERVE, MAP_PRIVATE, c_int, c_long};
use rustix::fs::{MemfdFlags, memfd_create};
use seccomp_policies::Filter;
use tender_plan::{
    DESCRIPTOR, MAGIC, MAX_SIZE, PROLOGUE_LENGTH, Plan, RIGHTS_KEY, Span, Step, TENDER_KEY, TICK_TIMER, report,
};

use crate::Error;

pub const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;

/// A header and the arrays that its spans name.
pub struct Arrays(Vec<u8>);

pub struct PlanWriter {
    pub plan: Plan,
    arrays: Arrays,
    /// The steps so far.
    pub steps: Steps,
    /// For [`Plan::pointers`].
    pointers: Vec<u32>,
    /// The message of the steps that come next.
    failure: Span<u8>,
}

/// Each with the places of those arguments that are offsets in the plan.
pub type Steps = Vec<(Step, &'static [usize])>;

/// A type whose every byte has a value.
///
/// # Safety
/// It has no padding.
pub unsafe trait Packed: Copy {}

macro_rules! packed {
    // SAFETY: each is `repr(C)`, and built of 8-byte fields or of smaller ones that fill them.
    ($($type:ty),*) => { $(unsafe impl Packed for $type {})* };
}
packed!(report::Guest, report::Domain, tender_plan::fork::InitSettings);
packed!(u8, u32, u64, Plan, Step, tender_plan::Region, tender_plan::Device, tender_plan::Debugger);
packed!(tender_plan::Domain, solo5_abi::nabla::BootInfo, solo5_abi::linux::LinuxInfo);
packed!(tender_plan::compat::ShimInfo, solo5_abi::manifest::Header, solo5_abi::manifest::Entry);

pub fn bytes_of<T: Packed>(values: &[T]) -> &[u8] {
    // SAFETY: the promise of `Packed`.
    unsafe { std::slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values)) }
}

pub fn word(value: c_int) -> u64 {
    i64::from(value).cast_unsigned()
}

impl Arrays {
    pub fn after<Header>() -> Self {
        Self(vec![0; size_of::<Header>()])
    }

    /// Where the next array will lie.
    fn end(&self) -> u32 {
        // The plan is refused if it is too large for this.
        u32::try_from(self.0.len().next_multiple_of(8)).unwrap_or(u32::MAX)
    }

    pub fn add<T: Packed>(&mut self, values: &[T]) -> Span<T> {
        let span = Span::new(self.end(), u32::try_from(values.len()).unwrap_or(u32::MAX));
        self.0.resize(span.offset as usize, 0);
        self.0.extend_from_slice(bytes_of(values));
        span
    }

    pub fn finish<Header: Packed>(mut self, header: Header) -> Vec<u8> {
        self.0[..size_of::<Header>()].copy_from_slice(bytes_of(&[header]));
        self.0
    }
}

impl PlanWriter {
    pub fn new(keys: bool, fault_status: Option<u8>) -> Result<Self, Error> {
        let plan =
            Plan { magic: MAGIC, keys: keys.into(), fault_status: fault_status.unwrap_or(0).into(), ..Plan::default() };
        let (arrays, failure) = (Arrays::after::<Plan>(), Span::default());
        let mut writer = Self { plan, arrays, steps: Vec::new(), pointers: Vec::new(), failure };
        let random = random::<32>()?;
        for (word, bytes) in writer.plan.entropy_key.iter_mut().zip(random.as_chunks().0) {
            *word = u32::from_ne_bytes(*bytes);
        }
        writer.on_failure("can't set up the guest's memory; lower its memory limit, or raise the limit of `ulimit -v`");
        if keys {
            writer.allocate_key(TENDER_KEY);
            writer.allocate_key(RIGHTS_KEY);
        }
        Ok(writer)
    }

    pub fn array<T: Packed>(&mut self, values: &[T]) -> Span<T> {
        self.arrays.add(values)
    }

    /// Returns the values' offset, which a pointer can make an address.
    pub fn data<T: Packed>(&mut self, values: &[T]) -> u64 {
        self.array(values).offset.into()
    }

    /// The offset that the next array will have.
    pub fn next_offset(&self) -> u64 {
        self.arrays.end().into()
    }

    /// Has the core make an address of the offset that lies at this one.
    pub fn pointer_at(&mut self, offset: u64) {
        self.pointers.push(u32::try_from(offset).unwrap_or(u32::MAX));
    }

    pub fn on_failure(&mut self, message: &str) {
        self.failure = self.array(message.as_bytes());
    }

    pub fn step(&mut self, call: c_long, arguments: &[u64], result: u64) {
        self.step_with_pointers(call, arguments, &[], result);
    }

    /// The arguments in the places `pointers` come from [`Self::data`].
    pub fn step_with_pointers(&mut self, call: c_long, given: &[u64], pointers: &'static [usize], result: u64) {
        let mut arguments = [0; 6];
        arguments[..given.len()].copy_from_slice(given);
        self.steps.push((Step { call: call.cast_unsigned(), arguments, result, failure: self.failure }, pointers));
    }

    /// Puts the steps so far into the plan, as a list of their own.
    pub fn store_steps(&mut self) -> Span<Step> {
        let (steps, pointers): (Vec<_>, Vec<_>) = std::mem::take(&mut self.steps).into_iter().unzip();
        let span = self.array(&steps);
        for (step, places) in pointers.into_iter().enumerate() {
            for place in places {
                let within = step * size_of::<Step>() + offset_of!(Step, arguments) + 8 * place;
                self.pointer_at(u64::from(span.offset) + within as u64);
            }
        }
        span
    }

    pub fn set_name(&mut self, name: &CStr) {
        let name = self.data(name.to_bytes_with_nul());
        self.step_with_pointers(libc::SYS_prctl, &[word(libc::PR_SET_NAME), name], &[1], 0);
    }

    pub fn set_signal_mask(&mut self, blocked: u64) {
        let mask = self.data(&[blocked]);
        self.step_with_pointers(libc::SYS_rt_sigprocmask, &[word(libc::SIG_SETMASK), mask, 0, 8], &[1], 0);
    }

    pub fn close(&mut self, descriptors: RangeInclusive<u32>) {
        self.step(libc::SYS_close_range, &[(*descriptors.start()).into(), (*descriptors.end()).into()], 0);
    }

    fn map(&mut self, address: u64, size: u64, rights: c_int, flags: c_int, descriptor: RawFd, offset: u64) {
        if size != 0 {
            let flags = flags | MAP_FIXED_NOREPLACE | MAP_NORESERVE;
            self.step(libc::SYS_mmap, &[address, size, word(rights), word(flags), word(descriptor), offset], address);
        }
    }

    pub fn map_zeroes(&mut self, address: u64, size: u64, rights: c_int) {
        self.map(address, size, rights, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    }

    /// For memory of which little is touched: from Linux 6.7, this keeps huge pages off it.
    pub fn map_sparse(&mut self, address: u64, size: u64, rights: c_int) {
        self.map(address, size, rights, MAP_PRIVATE | MAP_ANONYMOUS | libc::MAP_STACK, -1, 0);
    }

    /// Instances share the pages that none of them writes.
    pub fn map_file(&mut self, address: u64, size: u64, rights: c_int, file: BorrowedFd, offset: u64) {
        self.map(address, size, rights, MAP_PRIVATE, file.as_raw_fd(), offset);
    }

    pub fn map_shared(&mut self, address: u64, size: u64, descriptor: RawFd) {
        self.map(address, size, READ_WRITE, libc::MAP_SHARED, descriptor, 0);
    }

    /// The guest's children will share them.
    pub fn map_shared_zeroes(&mut self, address: u64, size: u64) {
        self.map(address, size, READ_WRITE, libc::MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    }

    pub fn read_file(&mut self, address: u64, size: u64, file: BorrowedFd, offset: u64) {
        self.read(address, size, file.as_raw_fd(), offset);
    }

    fn read(&mut self, address: u64, size: u64, descriptor: RawFd, offset: u64) {
        /// Linux reads a little under 2 GiB at once.
        const MOST: u64 = 1 << 30;
        for done in (0..size.div_ceil(MOST)).map(|piece| piece * MOST) {
            let size = MOST.min(size - done);
            self.step(libc::SYS_pread64, &[word(descriptor), address + done, size, offset + done], size);
        }
    }

    pub fn write(&mut self, address: u64, bytes: &[u8]) {
        let offset = self.array(bytes).offset;
        self.read(address, bytes.len() as u64, DESCRIPTOR, offset.into());
    }

    pub fn protect(&mut self, address: u64, size: u64, rights: c_int) {
        self.step(libc::SYS_mprotect, &[address, size, word(rights)], 0);
    }

    /// Linux hands keys out in order. None is ever freed.
    pub fn allocate_key(&mut self, key: u64) {
        self.step(libc::SYS_pkey_alloc, &[], key);
    }

    pub fn give_to_tender(&mut self, address: u64, size: u64) {
        self.put_under_key(address, size, READ_WRITE, TENDER_KEY);
    }

    pub fn put_under_key(&mut self, address: u64, size: u64, rights: c_int, key: u64) {
        if self.plan.keys != 0 && size != 0 {
            self.step(libc::SYS_pkey_mprotect, &[address, size, word(rights), key], 0);
        }
    }

    /// The last steps close the plan and every descriptor from `first_unused` up, and let signals in. `blocked_signals`
    /// are for the guest to read.
    pub fn finish(mut self, filter: &Filter, first_unused: RawFd, blocked_signals: u64) -> io::Result<File> {
        self.plan.filter =
            self.array(&[0; PROLOGUE_LENGTH].into_iter().chain(filter.instructions()).collect::<Vec<_>>());
        self.on_failure("can't prepare the guest's process");
        self.step(libc::SYS_close, &[word(DESCRIPTOR)], 0);
        self.close(first_unused.unsigned_abs()..=u32::MAX);
        self.set_name(c"solo5-nabla");
        self.set_signal_mask(blocked_signals);
        if self.plan.linux.enabled != 0 {
            let timer = self.data(&TICK_TIMER);
            self.step_with_pointers(libc::SYS_setitimer, &[word(libc::ITIMER_VIRTUAL), timer], &[1], 0);
        }
        self.plan.steps = self.store_steps();
        self.plan.pointers = self.arrays.add(&self.pointers);
        let bytes = self.arrays.finish(self.plan);
        if bytes.len() > MAX_SIZE || self.plan.for_report.count as usize > report::GUEST_SIZE {
            return Err(io::Error::other("the plan for the core is too large"));
        }
        let file = File::from(memfd_create("plan", MemfdFlags::CLOEXEC)?);
        file.write_all_at(&bytes, 0)?;
        Ok(file)
    }
}

pub fn random<const N: usize>() -> Result<[u8; N], Error> {
    let mut bytes = [0; N];
    // Up to 256 bytes are never cut short.
    const { assert!(N <= 256) };
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(bytes)
}
