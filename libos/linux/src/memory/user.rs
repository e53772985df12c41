//! The program's memory. A bad address is `EFAULT`: the copy faults, and the trap handler makes it return.

use alloc::vec::Vec;
use core::marker::PhantomData;
use core::mem::MaybeUninit;

use linux_raw_sys::general::{PATH_MAX, UIO_MAXIOV};

use super::Context;
use crate::memory::{Access, PAGE, PAGE_SIZE, USER_END};
use crate::platform::convert::to_usize;
use crate::platform::{Plain, arch, plain};
use crate::sched::{KernelRef, Parallel};
use crate::{Errno, Result};

/// The most that one call reads or writes, as on Linux.
pub const MAX_TRANSFER: usize = 0x7fff_f000;

plain!(Segment);

/// An address that the program gave, of a `T` or of several.
#[repr(transparent)]
pub struct UserPtr<T = u8>(pub u64, PhantomData<T>);

impl<T> Clone for UserPtr<T> {
    fn clone(&self) -> Self {
        *self
    }
}
impl<T> Copy for UserPtr<T> {}
// SAFETY: it is an integer.
unsafe impl<T> Plain for UserPtr<T> {}

impl<T> UserPtr<T> {
    pub const fn new(address: u64) -> Self {
        Self(address, PhantomData)
    }

    pub fn is_null(self) -> bool {
        self.0 == 0
    }

    pub fn cast<U>(self) -> UserPtr<U> {
        UserPtr::new(self.0)
    }

    /// The element at `index`.
    pub fn at(self, index: usize) -> Self {
        Self::new(self.0.wrapping_add(index.wrapping_mul(size_of::<T>()) as u64))
    }

    /// Fetches what `count` elements need of mapped files, for a copy that gets no second try.
    #[inline]
    pub fn prepare(self, count: usize, access: Access, cx: &mut Context) {
        if !cx.memory().fetched_span.is_empty() {
            let end = self.0.saturating_add(count.saturating_mul(size_of::<T>()) as u64);
            cx.memory().spaces.prefetch(self.0..end, access, cx);
        }
    }
}

impl<T: Plain> UserPtr<T> {
    pub fn read(self, cx: &Context) -> Result<T> {
        let mut value = MaybeUninit::<T>::uninit();
        check(self.0, size_of::<T>())?;
        // SAFETY: the value has room, and any bytes make a `T`.
        unsafe { copy(value.as_mut_ptr() as u64, self.0, size_of::<T>(), cx).map(|()| value.assume_init()) }
    }

    pub fn write(self, value: T, cx: &Context) -> Result<()> {
        self.write_slice(&[value], cx)
    }

    pub fn read_unless_null(self, cx: &Context) -> Result<Option<T>> {
        if self.is_null() { Ok(None) } else { self.read(cx).map(Some) }
    }

    pub fn write_unless_null(self, value: T, cx: &Context) -> Result<()> {
        if self.is_null() { Ok(()) } else { self.write(value, cx) }
    }

    pub fn read_slice(self, values: &mut [T], cx: &Context) -> Result<()> {
        check(self.0, size_of_val(values))?;
        // SAFETY: any bytes make a `T`.
        unsafe { copy(values.as_mut_ptr() as u64, self.0, size_of_val(values), cx) }
    }

    pub fn write_slice(self, values: &[T], cx: &Context) -> Result<()> {
        check(self.0, size_of_val(values))?;
        // SAFETY: the destination is the program's.
        unsafe { copy(self.0, values.as_ptr() as u64, size_of_val(values), cx) }
    }

    /// In the shared mode any fault fails a copy, even the first touch of a page.
    #[inline]
    pub fn read_slice_in_parallel(self, values: &mut [T], _: &Parallel) -> Option<()> {
        check(self.0, size_of_val(values)).ok()?;
        // SAFETY: any bytes make a `T`.
        unsafe { arch::copy_or_fault(values.as_mut_ptr() as u64, self.0, size_of_val(values)) }.then_some(())
    }

    #[inline]
    pub fn read_in_parallel(self, cx: &Parallel) -> Option<T> {
        let mut value = [T::zeroed()];
        self.read_slice_in_parallel(&mut value, cx).map(|()| value[0])
    }

    /// All or nothing, since the call is made again after a failure, and its arguments may lie here too.
    #[inline]
    pub fn write_in_parallel(self, values: &[T], _: &Parallel) -> Option<()> {
        let (start, length) = (self.0, size_of_val(values));
        check(start, length).ok()?;
        let mut edges = (start / PAGE + 1..(start.saturating_add(length as u64)).div_ceil(PAGE)).map(|it| it * PAGE);
        // SAFETY: the destination is the program's. Each probe copies two of its bytes onto themselves.
        unsafe {
            (length == 0
                || edges.all(|edge| arch::copy_or_fault(edge - 1, edge - 1, 2))
                    && arch::copy_or_fault(start, values.as_ptr() as u64, length))
            .then_some(())
        }
    }

    /// The caller bounds `count`.
    pub fn read_vec(self, count: usize, cx: &Context) -> Result<Vec<T>> {
        let mut values = alloc::vec![T::zeroed(); count];
        self.read_slice(&mut values, cx)?;
        Ok(values)
    }
}

/// The address of a string that ends with a NUL. `--trace` prints the string.
#[derive(Clone, Copy)]
pub struct UserString(pub u64);

impl UserString {
    pub fn is_null(self) -> bool {
        self.0 == 0
    }

    /// Returns the bytes before the NUL, or the first `limit` bytes if it isn't among them.
    pub fn read(self, limit: usize, cx: &Context) -> Result<Vec<u8>> {
        let mut text = Vec::new();
        let mut piece = [0; 128];
        while text.len() < limit {
            let address = self.0.wrapping_add(text.len() as u64);
            let length = (PAGE_SIZE - to_usize(address) % PAGE_SIZE).min(piece.len()).min(limit - text.len());
            UserPtr::new(address).read_slice(&mut piece[..length], cx)?;
            let end = piece[..length].iter().position(|&byte| byte == 0);
            text.extend_from_slice(&piece[..end.unwrap_or(length)]);
            if end.is_some() {
                break;
            }
        }
        Ok(text)
    }

    /// `None` unless it fits.
    #[inline]
    pub fn read_in_parallel<'a>(self, room: &'a mut [u8], cx: &Parallel) -> Option<&'a [u8]> {
        let mut done = 0;
        while done < room.len() {
            let address = self.0.wrapping_add(done as u64);
            let end = room.len().min(done + (PAGE_SIZE - to_usize(address) % PAGE_SIZE).min(128));
            UserPtr::new(address).read_slice_in_parallel(&mut room[done..end], cx)?;
            if let Some(length) = room[done..end].iter().position(|&byte| byte == 0) {
                return Some(&room[..done + length]);
            }
            done = end;
        }
        None
    }

    pub fn read_path(self, cx: &Context) -> Result<Vec<u8>> {
        let path = self.read(PATH_MAX as usize, cx)?;
        if path.len() < PATH_MAX as usize { Ok(path) } else { Err(Errno::ENAMETOOLONG) }
    }
}

#[inline]
fn check(address: u64, length: usize) -> Result<()> {
    let end = address.saturating_add(length as u64);
    let is_high = || arch::high_arena().start <= address && end <= arch::high_arena().end;
    if end <= USER_END || length == 0 || is_high() { Ok(()) } else { Err(Errno::EFAULT) }
}

/// # Safety
/// The destination is the program's, or the caller's to write.
#[inline]
unsafe fn copy(to: u64, from: u64, length: usize, cx: &Context) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        if !cx.has_memory() && length != 0 {
            Err(Errno::EFAULT)
        } else if arch::copy_or_fault(to, from, length) {
            Ok(())
        } else {
            copy_after_fault(to, from, length, cx)
        }
    }
}

/// The fault may have been the first touch of a page.
///
/// # Safety
/// As for [`copy`].
#[cold]
unsafe fn copy_after_fault(to: u64, from: u64, length: usize, cx: &Context) -> Result<()> {
    loop {
        let address = arch::copy_fault_address();
        let mut sides = [(to, Access::Write), (from, Access::Read)].into_iter();
        let (start, access) =
            sides.find(|(start, _)| address.wrapping_sub(*start) < length as u64).ok_or(Errno::EFAULT)?;
        cx.memory().spaces.resolve_copy_fault(address..start + length as u64, access, cx)?;
        // All but the last few bytes before the fault have been copied.
        let done = (address - start).saturating_sub(PAGE_SIZE as u64);
        // SAFETY: the caller's promise.
        if unsafe { arch::copy_or_fault(to + done, from + done, length - to_usize(done)) } {
            return Ok(());
        }
    }
}

#[inline]
fn is_present(address: u64, length: usize) -> bool {
    let mut byte = 0u8;
    let mut pages = (address & !(PAGE - 1)..address + length as u64).step_by(PAGE_SIZE);
    // SAFETY: the destination is ours, and a fault only makes the copy return.
    length == 0 || pages.all(|page| unsafe { arch::copy_or_fault(&raw mut byte as u64, page.max(address), 1) })
}

/// The bytes at `address`, or zeroes if they can't be read.
pub fn read_or_zeroes<const N: usize>(address: u64, cx: &Context) -> [u8; N] {
    UserPtr::new(address).read(cx).unwrap_or([0; N])
}

/// Linux's `struct iovec`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Segment {
    pub address: u64,
    pub length: usize,
}

/// Reads the vector of `readv` and its kin.
pub fn read_segments(vector: UserPtr<Segment>, count: usize, cx: &Context) -> Result<Vec<Segment>> {
    if count > UIO_MAXIOV as usize {
        return Err(Errno::EINVAL);
    }
    let segments = vector.read_vec(count, cx)?;
    if segments.iter().any(|segment| segment.length > isize::MAX as usize) { Err(Errno::EINVAL) } else { Ok(segments) }
}

/// A position in a list of segments.
#[derive(Clone)]
struct Cursor<'a> {
    current: Segment,
    rest: &'a [Segment],
    remaining: usize,
    /// None if no fault is to be resolved: in slices of our own, and in the shared mode.
    kernel: Option<KernelRef>,
}

impl<'a> Cursor<'a> {
    fn one(address: u64, length: usize) -> Self {
        Self { current: Segment { address, length }, rest: &[], remaining: length.min(MAX_TRANSFER), kernel: None }
    }

    #[inline]
    fn many(rest: &'a [Segment]) -> Result<Self> {
        rest.iter().try_for_each(|segment| check(segment.address, segment.length))?;
        let total = rest.iter().fold(0usize, |total, segment| total.saturating_add(segment.length));
        Ok(Self { current: Segment::default(), rest, remaining: total.min(MAX_TRANSFER), kernel: None })
    }

    /// Makes it the program's, and fetches what its first bytes need of mapped files. A copy can't: it doesn't block.
    #[inline]
    fn prepared(mut self, access: Access, cx: &mut Context) -> Self {
        self.kernel = Some(cx.kernel_ref());
        if !cx.memory().fetched_span.is_empty() {
            self.prefetch(access, cx);
        }
        self
    }

    fn prefetch(&mut self, access: Access, cx: &mut Context) {
        let spaces = cx.memory().spaces;
        let (done, mut budget) = spaces.resume_transfer(cx);
        _ = self.advance(done, |_, _, _| Ok(()));
        _ = self.clone().advance(usize::MAX, |address, _, length| {
            budget -= spaces.prefetch(address..address + budget.min(length as u64), access, cx);
            if budget == 0 { Err(Errno::ENOMEM) } else { Ok(()) }
        });
    }

    /// # Safety
    /// As for [`copy`].
    #[inline]
    unsafe fn copy(kernel: Option<KernelRef>, to: u64, from: u64, length: usize) -> Result<()> {
        match kernel {
            // SAFETY: the caller's promise.
            Some(kernel) => kernel.enter(&(), move |(), cx: &Context| unsafe { copy(to, from, length, cx) }),
            // SAFETY: the caller's promise.
            None if unsafe { arch::copy_or_fault(to, from, length) } => Ok(()),
            None => Err(Errno::EFAULT),
        }
    }

    /// Passes over up to `length` bytes, calling `each(address, bytes before, length)`. A failure moves nothing.
    #[inline]
    fn advance(&mut self, length: usize, mut each: impl FnMut(u64, usize, usize) -> Result<()>) -> Result<usize> {
        let length = length.min(self.remaining);
        let (mut current, mut rest, mut done) = (self.current, self.rest, 0);
        while done < length {
            if current.length == 0 {
                (current, rest) = (rest[0], &rest[1..]);
            }
            let step = current.length.min(length - done);
            each(current.address, done, step)?;
            current = Segment { address: current.address + step as u64, length: current.length - step };
            done += step;
        }
        (self.current, self.rest, self.remaining) = (current, rest, self.remaining - length);
        Ok(length)
    }
}

/// The bytes of a write: the program's buffer or vector, or a slice of our own. A clone reads the same bytes again.
#[derive(Clone)]
pub struct Source<'a>(Cursor<'a>);

/// The room for a read: the program's buffer or vector, or a slice of our own.
#[derive(Clone)]
pub struct Sink<'a>(Cursor<'a>);

macro_rules! transfer {
    ($type:ident, $slice:ty, $access:expr) => {
        impl<'a> $type<'a> {
            pub fn user(buffer: UserPtr, length: usize, cx: &mut Context) -> Result<Self> {
                check(buffer.0, length).map(|()| Self(Cursor::one(buffer.0, length).prepared($access, cx)))
            }

            pub fn segments(segments: &'a [Segment], cx: &mut Context) -> Result<Self> {
                Cursor::many(segments).map(|cursor| Self(cursor.prepared($access, cx)))
            }

            /// The program's. Any fault fails the copy, even the first touch of a page.
            #[inline]
            pub fn in_parallel(segments: &'a [Segment], _: &Parallel) -> Option<Self> {
                Cursor::many(segments).ok().map(Self)
            }

            pub fn slice(bytes: $slice) -> Self {
                let length = bytes.len();
                Self(Cursor::one(core::ptr::NonNull::from(bytes).cast::<u8>().as_ptr() as u64, length))
            }

            pub fn remaining(&self) -> usize {
                self.0.remaining
            }

            /// Leaves at most `length` bytes remaining.
            pub fn limit(&mut self, length: usize) {
                self.0.remaining = self.0.remaining.min(length);
            }

            pub fn skip(&mut self, length: usize) {
                _ = self.0.advance(length, |_, _, _| Ok(()));
            }
        }
    };
}
transfer!(Source, &'a [u8], Access::Read);
transfer!(Sink, &'a mut [u8], Access::Write);

impl Source<'_> {
    /// Gives `action` a source of several slices of our own.
    pub fn gather<'a, T>(slices: impl Iterator<Item = &'a [u8]>, action: impl FnOnce(&mut Source) -> T) -> T {
        let rest: Vec<_> =
            slices.map(|bytes| Segment { address: bytes.as_ptr() as u64, length: bytes.len() }).collect();
        let remaining = rest.iter().map(|segment| segment.length).sum();
        action(&mut Source(Cursor { current: Segment::default(), rest: &rest, remaining, kernel: None }))
    }

    /// Fills as much of `buffer` as remains, and returns how much that was.
    pub fn read(&mut self, buffer: &mut [u8]) -> Result<usize> {
        let (to, kernel) = (buffer.as_mut_ptr() as u64, self.0.kernel);
        // SAFETY: it stays inside the buffer.
        self.0
            .advance(buffer.len(), |from, done, length| unsafe { Cursor::copy(kernel, to + done as u64, from, length) })
    }

    /// As [`Self::read`], but a fault is an error only at the first byte. A later one cuts it short.
    #[inline]
    pub fn read_until_fault(&mut self, buffer: &mut [u8]) -> Result<usize> {
        self.read(buffer).or_else(|_| self.read_by_pages(buffer))
    }

    #[cold]
    fn read_by_pages(&mut self, buffer: &mut [u8]) -> Result<usize> {
        let mut done = 0;
        loop {
            let end = buffer.len().min(done + self.rest_of_page());
            match self.read(&mut buffer[done..end]) {
                Ok(count @ 1..) => done += count,
                Err(error) if done == 0 => return Err(error),
                _ => return Ok(done),
            }
        }
    }

    /// How many of the next bytes are sure to lie in one page, so that all can be read or none. It is at least 1.
    pub fn rest_of_page(&self) -> usize {
        let next = self.next_piece();
        next.length.clamp(1, PAGE_SIZE - to_usize(next.address) % PAGE_SIZE)
    }

    /// The bytes that come next, as far as they are in one piece, if they lie in `region`.
    pub fn next_within<'r>(&self, region: &'r [u8]) -> Option<&'r [u8]> {
        let next = self.next_piece();
        region.get(to_usize(next.address).checked_sub(region.as_ptr().addr())?..)?.get(..next.length)
    }

    /// Where the bytes that come next lie, as far as they are in one piece.
    pub fn next_piece(&self) -> Segment {
        let Cursor { current, rest, remaining, .. } = &self.0;
        let next = if current.length == 0 { rest.first().copied().unwrap_or_default() } else { *current };
        Segment { length: next.length.min(*remaining), ..next }
    }

    /// The next `length` bytes where they lie, if they are in one piece and reading them would not fault.
    ///
    /// # Safety
    /// The caller only copies from them, since another process may change them. It is done before it blocks or takes
    /// memory from the account, either of which may unmap them.
    pub unsafe fn in_place(&self, length: usize) -> Option<&[u8]> {
        let next = self.next_piece();
        let has_memory = self.0.kernel.is_none_or(|kernel| kernel.enter(&(), |(), cx: &Context| cx.has_memory()));
        if !has_memory || next.address == 0 || !(1..=next.length).contains(&length) {
            return None;
        }
        // SAFETY: each of its pages has just been read, and the rest is the caller's promise.
        is_present(next.address, length).then(|| unsafe { core::slice::from_raw_parts(next.address as _, length) })
    }

    /// Whether all of it can be read. That stays so, since only the exclusive mode takes pages away.
    #[inline]
    pub fn is_present(&self, _: &Parallel) -> bool {
        let probe = |address, _, length| if is_present(address, length) { Ok(()) } else { Err(Errno::EFAULT) };
        self.0.clone().advance(usize::MAX, probe).is_ok()
    }

    /// The caller bounds [`Self::remaining`].
    pub fn read_to_vec(&mut self) -> Result<Vec<u8>> {
        let mut bytes = alloc::vec![0; self.remaining()];
        self.read(&mut bytes)?;
        Ok(bytes)
    }
}

impl Sink<'_> {
    /// Takes as much of `bytes` as there is room for, and returns how much that was.
    pub fn write(&mut self, bytes: &[u8]) -> Result<usize> {
        let (from, kernel) = (bytes.as_ptr() as u64, self.0.kernel);
        // SAFETY: the segments are the program's, or a slice that we borrow.
        self.0.advance(bytes.len(), |to, done, length| unsafe { Cursor::copy(kernel, to, from + done as u64, length) })
    }

    pub fn write_zeroes(&mut self, length: usize) -> Result<usize> {
        static ZEROES: [u8; PAGE_SIZE] = [0; PAGE_SIZE];
        let length = length.min(self.remaining());
        for done in (0..length).step_by(PAGE_SIZE) {
            self.write(&ZEROES[..PAGE_SIZE.min(length - done)])?;
        }
        Ok(length)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sink_fills_its_segments_in_order_and_passes_over_empty_ones() {
        let cx = crate::testing::start();
        let mut bytes = [b'.'; 8];
        let base = bytes.as_mut_ptr() as u64;
        let segments = [(5, 3), (0, 0), (0, 2)].map(|(at, length)| Segment { address: base + at, length });
        let mut sink = Sink::segments(&segments, cx).unwrap();
        assert_eq!(sink.write(b"ab"), Ok(2));
        assert_eq!(sink.write(b"cdefg"), Ok(3));
        assert_eq!(&bytes, b"de...abc");
    }

    #[test]
    fn a_range_that_wraps_is_a_fault() {
        let cx = crate::testing::start();
        assert_eq!(UserPtr::<u64>::new(u64::MAX - 3).read(cx), Err(Errno::EFAULT));
    }
}
