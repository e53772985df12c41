//! Conversions between integers. `as` is used only where it can lose nothing, and the cast lints hold that.
//!
//! A value that must fit takes `try_from`. One that only changes its sign takes `cast_signed` or `cast_unsigned`. The
//! rest say here what happens to a value that doesn't fit.

const _: () = assert!(usize::BITS == u64::BITS);

/// Loses nothing, since addresses have 64 bits.
#[inline]
#[expect(clippy::cast_possible_truncation, reason = "the assertion above rules it out")]
pub const fn to_usize(value: u64) -> usize {
    value as usize
}

pub trait Integer: Copy {
    const MIN: i128;
    const MAX: i128;

    fn widen(self) -> i128;

    fn from_low_bits(value: i128) -> Self;

    /// As C converts: for a register that holds a narrower argument, and for a field of bits.
    #[inline]
    fn low_bits<T: Integer>(self) -> T {
        T::from_low_bits(self.widen())
    }

    /// The nearest value that fits: for a count or a size.
    #[inline]
    fn saturate<T: Integer>(self) -> T {
        T::from_low_bits(self.widen().clamp(T::MIN, T::MAX))
    }
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        #[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "`from_low_bits` is meant to")]
        impl Integer for $type {
            const MIN: i128 = <$type>::MIN as i128;
            const MAX: i128 = <$type>::MAX as i128;

            #[inline]
            fn widen(self) -> i128 {
                self as i128
            }

            #[inline]
            fn from_low_bits(value: i128) -> Self {
                value as Self
            }
        }
    )*};
}

integers!(u8, u16, u32, u64, usize, i8, i16, i32, i64);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_that_does_not_fit_keeps_its_low_bits_or_stops_at_the_bound() {
        assert_eq!((0x1_ffff_fffe_u64.low_bits::<i32>(), (-1_i32).low_bits::<u64>()), (-2, u64::MAX));
        assert_eq!(
            (u64::MAX.saturate::<i32>(), (-1_i64).saturate::<usize>(), 7_u64.saturate::<u8>()),
            (i32::MAX, 0, 7)
        );
    }
}
