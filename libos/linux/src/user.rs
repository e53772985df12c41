//! The program's memory. A bad address is `EFAULT`: the copy faults, and the trap handler makes it return.

use alloc::vec::Vec;
use core::marker::PhantomData;
use core::mem::MaybeUninit;

use linux_raw_sys::general::{self, PATH_MAX, UIO_MAXIOV};

use crate::memory::{self, Access, PAGE_SIZE, USER_END};
use crate::{Errno, Result, arch};

/// The most that one call reads or writes, as on Linux.
pub const MAX_TRANSFER: usize = 0x7fff_f000;

/// A type that crosses to and from the program as it is.
///
/// # Safety
/// Every pattern of bits is a value of it. One that is written to the program names its padding as fields, or it would
/// carry bytes of our stack there.
pub unsafe trait Plain: Copy {
    fn zeroed() -> Self {
        // SAFETY: the trait's promise.
        unsafe { core::mem::zeroed() }
    }

    /// For a type without padding.
    fn as_bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the trait's promise.
        unsafe { core::slice::from_raw_parts_mut(core::ptr::from_mut(self).cast(), size_of::<Self>()) }
    }
}

/// Declares C structs of integers and raw pointers to be [`Plain`].
#[macro_export]
macro_rules! plain {
    ($($type:ty),* $(,)?) => {$(
        // SAFETY: it is made of integers.
        unsafe impl $crate::user::Plain for $type {}
    )*};
}

plain!(u8, u16, u32, u64, usize, i8, i16, i32, i64, Segment, general::timespec, general::timeval, general::itimerspec);
// SAFETY: an array has nothing but its elements.
unsafe impl<T: Plain, const N: usize> Plain for [T; N] {}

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

    /// Fetches what `count` elements need of mapped files, for a copy that gets no second try. It may block.
    #[inline]
    pub fn prepare(self, count: usize, access: Access) {
        memory::prepare_copy(self.0, count * size_of::<T>(), access);
    }
}

impl<T: Plain> UserPtr<T> {
    pub fn read(self) -> Result<T> {
        let mut value = MaybeUninit::<T>::uninit();
        check(self.0, size_of::<T>())?;
        // SAFETY: the value has room, and any bytes make a `T`.
        unsafe { copy(value.as_mut_ptr() as u64, self.0, size_of::<T>()).map(|()| value.assume_init()) }
    }

    pub fn write(self, value: T) -> Result<()> {
        self.write_slice(&[value])
    }

    pub fn read_unless_null(self) -> Result<Option<T>> {
        if self.is_null() { Ok(None) } else { self.read().map(Some) }
    }

    pub fn write_unless_null(self, value: T) -> Result<()> {
        if self.is_null() { Ok(()) } else { self.write(value) }
    }

    pub fn read_slice(self, values: &mut [T]) -> Result<()> {
        check(self.0, size_of_val(values))?;
        // SAFETY: any bytes make a `T`.
        unsafe { copy(values.as_mut_ptr() as u64, self.0, size_of_val(values)) }
    }

    pub fn write_slice(self, values: &[T]) -> Result<()> {
        check(self.0, size_of_val(values))?;
        // SAFETY: the destination is the program's.
        unsafe { copy(self.0, values.as_ptr() as u64, size_of_val(values)) }
    }

    /// The caller bounds `count`.
    pub fn read_vec(self, count: usize) -> Result<Vec<T>> {
        let mut values = alloc::vec![T::zeroed(); count];
        self.read_slice(&mut values)?;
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
    pub fn read(self, limit: usize) -> Result<Vec<u8>> {
        let mut text = Vec::new();
        let mut piece = [0; 128];
        while text.len() < limit {
            let address = self.0.wrapping_add(text.len() as u64);
            let length = (PAGE_SIZE - address as usize % PAGE_SIZE).min(piece.len()).min(limit - text.len());
            UserPtr::new(address).read_slice(&mut piece[..length])?;
            let end = piece[..length].iter().position(|&byte| byte == 0);
            text.extend_from_slice(&piece[..end.unwrap_or(length)]);
            if end.is_some() {
                break;
            }
        }
        Ok(text)
    }

    pub fn read_path(self) -> Result<Vec<u8>> {
        let path = self.read(PATH_MAX as usize)?;
        if path.len() < PATH_MAX as usize { Ok(path) } else { Err(Errno::ENAMETOOLONG) }
    }
}

#[inline]
fn check(address: u64, length: usize) -> Result<()> {
    if address.saturating_add(length as u64) <= USER_END || length == 0 { Ok(()) } else { Err(Errno::EFAULT) }
}

/// # Safety
/// The destination is the program's, or the caller's to write.
#[inline]
unsafe fn copy(to: u64, from: u64, length: usize) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        // A process without memory can still read a file into a buffer of ours, as it must to execute one.
        if !crate::memory::is_here() && to.min(from) < crate::memory::USER_END {
            Err(Errno::EFAULT)
        } else if arch::copy_or_fault(to, from, length) {
            Ok(())
        } else {
            copy_after_fault(to, from, length)
        }
    }
}

/// The fault may have been the first touch of a page.
///
/// # Safety
/// As for [`copy`].
#[cold]
unsafe fn copy_after_fault(to: u64, from: u64, length: usize) -> Result<()> {
    let space = &crate::task::process().memory;
    loop {
        let address = arch::copy_fault_address();
        let mut sides = [(to, Access::Write), (from, Access::Read)].into_iter();
        let (start, access) =
            sides.find(|(start, _)| address.wrapping_sub(*start) < length as u64).ok_or(Errno::EFAULT)?;
        space.resolve_copy_fault(address..start + length as u64, access).or(Err(Errno::EFAULT))?;
        // All but the last few bytes before the fault have been copied.
        let done = (address - start).saturating_sub(PAGE_SIZE as u64);
        // SAFETY: the caller's promise.
        if unsafe { arch::copy_or_fault(to + done, from + done, length - done as usize) } {
            return Ok(());
        }
    }
}

/// The bytes at `address`, or zeroes if they can't be read.
pub fn read_or_zeroes<const N: usize>(address: u64) -> [u8; N] {
    UserPtr::new(address).read().unwrap_or([0; N])
}

/// Linux's `struct iovec`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Segment {
    pub address: u64,
    pub length: usize,
}

/// Reads the vector of `readv` and its kin.
pub fn read_segments(vector: UserPtr<Segment>, count: usize) -> Result<Vec<Segment>> {
    if count > UIO_MAXIOV as usize {
        return Err(Errno::EINVAL);
    }
    let segments = vector.read_vec(count)?;
    if segments.iter().any(|segment| segment.length > isize::MAX as usize) { Err(Errno::EINVAL) } else { Ok(segments) }
}

/// A position in a list of segments.
#[derive(Clone)]
struct Cursor<'a> {
    current: Segment,
    rest: &'a [Segment],
    remaining: usize,
}

impl<'a> Cursor<'a> {
    fn one(address: u64, length: usize) -> Self {
        Self { current: Segment { address, length }, rest: &[], remaining: length.min(MAX_TRANSFER) }
    }

    fn many(rest: &'a [Segment]) -> Result<Self> {
        rest.iter().try_for_each(|segment| check(segment.address, segment.length))?;
        let total = rest.iter().fold(0usize, |total, segment| total.saturating_add(segment.length));
        Ok(Self { current: Segment::default(), rest, remaining: total.min(MAX_TRANSFER) })
    }

    /// Fetches what the first bytes need of mapped files, which may block. A copy can't: its caller has state borrowed.
    #[inline]
    fn prepared(mut self, access: Access) -> Self {
        memory::prepare_transfer(access, |done, fetch| {
            _ = self.advance(done, |_, _, _| Ok(()));
            _ = self.clone().advance(usize::MAX, |address, _, length| fetch(address..address + length as u64));
        });
        self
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
        *self = Self { current, rest, remaining: self.remaining - length };
        Ok(length)
    }
}

/// The bytes of a write: the program's buffer or vector, or a slice of our own. A clone reads the same bytes again.
#[derive(Clone)]
pub struct Source<'a>(Cursor<'a>);

/// The room for a read: the program's buffer or vector, or a slice of our own.
pub struct Sink<'a>(Cursor<'a>);

macro_rules! transfer {
    ($type:ident, $slice:ty, $access:expr) => {
        impl<'a> $type<'a> {
            /// It may block, as may [`Self::segments`].
            pub fn user(buffer: UserPtr, length: usize) -> Result<Self> {
                check(buffer.0, length).map(|()| Self(Cursor::one(buffer.0, length).prepared($access)))
            }

            pub fn segments(segments: &'a [Segment]) -> Result<Self> {
                Cursor::many(segments).map(|cursor| Self(cursor.prepared($access)))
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
        action(&mut Source(Cursor { current: Segment::default(), rest: &rest, remaining }))
    }

    /// Fills as much of `buffer` as remains, and returns how much that was.
    pub fn read(&mut self, buffer: &mut [u8]) -> Result<usize> {
        let to = buffer.as_mut_ptr() as u64;
        // SAFETY: it stays inside the buffer.
        self.0.advance(buffer.len(), |from, done, length| unsafe { copy(to + done as u64, from, length) })
    }

    /// The bytes that come next, as far as they are in one piece, if they lie in `region`.
    pub fn next_within<'r>(&self, region: &'r [u8]) -> Option<&'r [u8]> {
        let Cursor { current, rest, remaining } = &self.0;
        let next = if current.length == 0 { rest.first()? } else { current };
        region.get((next.address as usize).checked_sub(region.as_ptr().addr())?..)?.get(..next.length.min(*remaining))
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
        let from = bytes.as_ptr() as u64;
        // SAFETY: the segments are the program's, or a slice that we borrow.
        self.0.advance(bytes.len(), |to, done, length| unsafe { copy(to, from + done as u64, length) })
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
        let mut bytes = [b'.'; 8];
        let base = bytes.as_mut_ptr() as u64;
        let segments = [(5, 3), (0, 0), (0, 2)].map(|(at, length)| Segment { address: base + at, length });
        let mut sink = Sink::segments(&segments).unwrap();
        assert_eq!(sink.write(b"ab"), Ok(2));
        assert_eq!(sink.write(b"cdefg"), Ok(3));
        assert_eq!(&bytes, b"de...abc");
    }

    #[test]
    fn a_range_that_wraps_is_a_fault() {
        assert_eq!(UserPtr::<u64>::new(u64::MAX - 3).read(), Err(Errno::EFAULT));
    }
}
