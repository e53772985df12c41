//! Types that are copied to and from the program byte for byte.

use linux_raw_sys::general;

/// Declares C structs of integers and raw pointers to be [`Plain`].
macro_rules! plain {
    ($($type:ty),* $(,)?) => {$(
        // SAFETY: it is made of integers.
        unsafe impl $crate::platform::Plain for $type {}
    )*};
}
pub(crate) use plain;

plain!(u8, u16, u32, u64, usize, i8, i16, i32, i64, general::timespec, general::timeval, general::itimerspec);

// SAFETY: an array has nothing but its elements.
unsafe impl<T: Plain, const N: usize> Plain for [T; N] {}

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
