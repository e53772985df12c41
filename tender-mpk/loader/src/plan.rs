//! Writes the plan that the core follows.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::fs::FileExt;

use libc::{MAP_ANONYMOUS, MAP_FIXED_NOREPLACE, MAP_NORESERVE, MAP_PRIVATE, c_int, c_long};
use rustix::fs::{MemfdFlags, memfd_create};
use seccomp_policies::Filter;
use tender_plan::{DESCRIPTOR, MAGIC, MAX_SIZE, PROLOGUE_LENGTH, Plan, RIGHTS_KEY, Span, Step, TENDER_KEY};

use crate::Error;

pub const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;

pub struct PlanWriter {
    pub plan: Plan,
    /// Starts with room for `plan`.
    bytes: Vec<u8>,
    steps: Vec<Step>,
}

/// A type whose every byte has a value.
///
/// # Safety
/// It has no padding.
pub unsafe trait Packed: Copy {}

macro_rules! packed {
    // SAFETY: each is `repr(C)`, and built of 8-byte fields or of smaller ones that fill them.
    ($($type:ty),*) => { $(unsafe impl Packed for $type {})* };
}
packed!(u8, u64, Plan, Step, tender_plan::Region, tender_plan::Device, tender_plan::Module);
packed!(tender_plan::Domain, solo5_abi::nabla::BootInfo, solo5_abi::linux::LinuxInfo);
packed!(tender_plan::compat::ShimInfo, solo5_abi::manifest::Header, solo5_abi::manifest::Entry);

pub fn bytes_of<T: Packed>(values: &[T]) -> &[u8] {
    // SAFETY: the promise of `Packed`.
    unsafe { std::slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values)) }
}

fn word(value: c_int) -> u64 {
    i64::from(value).cast_unsigned()
}

impl PlanWriter {
    pub fn new(keys: bool, fault_status: Option<u8>) -> Result<Self, Error> {
        let plan =
            Plan { magic: MAGIC, keys: keys.into(), fault_status: fault_status.unwrap_or(0).into(), ..Plan::default() };
        let mut writer = Self { plan, bytes: vec![0; size_of::<Plan>()], steps: Vec::new() };
        let random = random::<32>()?;
        for (word, bytes) in writer.plan.seed.iter_mut().zip(random.as_chunks().0) {
            *word = u32::from_ne_bytes(*bytes);
        }
        if keys {
            writer.allocate_key(TENDER_KEY);
            writer.allocate_key(RIGHTS_KEY);
        }
        Ok(writer)
    }

    pub fn array<T: Packed>(&mut self, values: &[T]) -> Span<T> {
        self.bytes.resize(self.bytes.len().next_multiple_of(8), 0);
        // `finish` refuses a plan that is too large for these.
        let narrow = |size| u32::try_from(size).unwrap_or(u32::MAX);
        let span = Span::new(narrow(self.bytes.len()), narrow(values.len()));
        self.bytes.extend_from_slice(bytes_of(values));
        span
    }

    fn step(&mut self, call: c_long, given: &[u64], result: u64) {
        let mut arguments = [0; 6];
        arguments[..given.len()].copy_from_slice(given);
        self.steps.push(Step { call: call.cast_unsigned(), arguments, result });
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

    pub fn map_shared(&mut self, address: u64, size: u64, file: BorrowedFd) {
        self.map(address, size, READ_WRITE, libc::MAP_SHARED, file.as_raw_fd(), 0);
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

    /// The last steps close the plan, and every descriptor from `first_unused` up.
    pub fn finish(mut self, filter: &Filter, first_unused: RawFd) -> io::Result<File> {
        self.plan.filter =
            self.array(&[0; PROLOGUE_LENGTH].into_iter().chain(filter.instructions()).collect::<Vec<_>>());
        self.step(libc::SYS_close, &[word(DESCRIPTOR)], 0);
        self.step(libc::SYS_close_range, &[word(first_unused), u32::MAX.into()], 0);
        let steps = std::mem::take(&mut self.steps);
        self.plan.steps = self.array(&steps);
        if self.bytes.len() > MAX_SIZE {
            return Err(io::Error::other("the plan for the core is too large"));
        }
        self.bytes[..size_of::<Plan>()].copy_from_slice(bytes_of(&[self.plan]));
        let file = File::from(memfd_create("plan", MemfdFlags::CLOEXEC)?);
        file.write_all_at(&self.bytes, 0)?;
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
