//! Linux's two ways to write a set of CPUs.

use alloc::string::String;
use alloc::vec::Vec;
use alloc::{format, vec};

/// As `0-3,8`. They come in order.
pub(super) fn list(cpus: impl IntoIterator<Item = u32>) -> String {
    let show = |run: &[u32]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => format!("{}", run[0]),
    };
    Vec::from_iter(cpus).chunk_by(|one, next| one + 1 == *next).map(show).collect::<Vec<_>>().join(",")
}

/// In hexadecimal, with room for the machine's `count` CPUs and a comma for each 32.
pub(super) fn mask(cpus: impl IntoIterator<Item = u32>, count: u32) -> String {
    let mut words = vec![0_u32; count.div_ceil(32) as usize];
    cpus.into_iter().for_each(|cpu| words[cpu as usize / 32] |= 1 << (cpu % 32));
    let digits = |index: usize| (count as usize - 32 * index).min(32).div_ceil(4);
    let shown = words.iter().enumerate().rev().map(|(index, word)| format!("{word:0width$x}", width = digits(index)));
    shown.collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sets_are_written_as_linux_writes_them() {
        assert_eq!([list(0..1), list(0..2), list([0, 1, 2, 4, 6, 7])], ["0", "0-1", "0-2,4,6-7"]);
        assert_eq!([mask(0..1, 1), mask([1], 6), mask(0..32, 32)], ["1", "02", "ffffffff"]);
        assert_eq!([mask([0, 33], 40), mask([64], 65)], ["02,00000001", "1,00000000,00000000"]);
    }
}
