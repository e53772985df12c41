//! The sizes of memory and volumes, as a command line gives them.

use nabla_host::text::Size;

use crate::{MAX_SIZE, MIB};

/// A smaller volume has no room for a journal and files.
pub const MIN_VOLUME: u64 = 16 * MIB;

/// Mebibytes, unless it has a unit. It is rounded up to whole ones.
pub fn mebibytes(text: &str) -> Option<u64> {
    let size = Size::parse(text, MIB).ok()?.0;
    (MIB..=MAX_SIZE).contains(&size).then(|| size.next_multiple_of(MIB))
}

/// As Docker's `--memory` has it: bytes, unless it has a unit.
pub fn bytes(text: &str) -> Option<u64> {
    Some(text.parse::<Size>().ok()?.0).filter(|bytes| *bytes <= MAX_SIZE)
}

pub fn of_volume(text: &str) -> Option<u64> {
    mebibytes(text).filter(|size| *size >= MIN_VOLUME)
}

/// Docker's form, rounded down to whole mebibytes, since it is a bound.
pub fn of_layer(text: &str) -> Option<u64> {
    bytes(text).map(|size| size - size % MIB).filter(|size| *size >= MIN_VOLUME)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_mebibytes_unless_they_have_a_unit() {
        for (text, count) in [("2", 2), ("512M", 512), ("1G", 1024), ("1g", 1024), ("3GiB", 3072), ("8T", 8 << 20)] {
            assert_eq!(mebibytes(text), Some(count * MIB), "{text}");
        }
        assert_eq!(["1.5g", "1.5", "2048k"].map(mebibytes), [1536, 2, 2].map(|it| Some(it * MIB)));
        for text in ["", "0", "0G", "-1", "+1", "0.5", "G", "1K", "9T", "18446744073709551615", "١"] {
            assert_eq!(mebibytes(text), None, "{text}");
        }
    }

    #[test]
    fn dockers_sizes_are_bytes_unless_they_have_a_unit() {
        for (text, size) in [("0", 0), ("7", 7), ("7b", 7), ("2k", 2048), ("64MiB", 64 << 20), ("1.5G", 3 << 29)] {
            assert_eq!(bytes(text), Some(size), "{text}");
        }
        for text in ["", ".", "g", "-1", "+1", "1.2.3", "1ib", "9t", "99999999999999999999"] {
            assert_eq!(bytes(text), None, "{text}");
        }
    }
}
