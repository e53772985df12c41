//! The bounds on a guest's CPUs, as Docker's `--cpus` and `--cpuset-cpus` give them.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

/// A whole CPU, in the unit of [`Cpus::limit`].
pub const ONE: u64 = 1_000_000_000;
/// Docker's least limit.
const LEAST: u64 = ONE / 100;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cpus {
    /// The most nanoseconds of processor time in each second.
    pub limit: Option<u64>,
    /// The host's CPUs that it may run on, as the user wrote them. [`parse_list`] reads it.
    pub list: Option<String>,
    /// How many whole CPUs an engine's cgroup pays for. The host keeps the guest to that.
    pub granted: Option<u32>,
}

impl Cpus {
    pub fn has_fraction(&self) -> bool {
        self.limit.is_some_and(|limit| !limit.is_multiple_of(ONE))
    }
}

fn number<T: std::str::FromStr>(digits: &str) -> Option<T> {
    digits.parse().ok().filter(|_| !digits.starts_with('+'))
}

/// A decimal number of CPUs. As for Docker, 0 is no limit.
pub fn parse_limit(text: &str) -> Option<Option<u64>> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let places = fraction.trim_end_matches('0');
    if places.len() > 9 || whole.is_empty() && fraction.is_empty() {
        return None;
    }
    match number(&format!("0{whole}{places:0<9}"))? {
        0 => Some(None),
        limit => (limit >= LEAST).then_some(Some(limit)),
    }
}

/// Numbers and ranges with commas between, such as `0-3,8`.
pub fn parse_list(text: &str) -> Option<Vec<RangeInclusive<usize>>> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(number(first)?..=number(last)?).filter(|range| !range.is_empty())
    };
    text.split(',').map(range).collect()
}

/// The list of these, which are in order.
pub fn show_list(cpus: &[usize]) -> String {
    let show = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    cpus.chunk_by(|one, next| one + 1 == *next).map(show).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_is_read_exactly() {
        for (text, limit) in
            [("2", 2 * ONE), ("2.", 2 * ONE), (".5", ONE / 2), ("0.01", LEAST), ("1.0000000010", ONE + 1)]
        {
            assert_eq!(parse_limit(text), Some(Some(limit)), "{text}");
        }
        assert_eq!(["0", "0.000"].map(parse_limit), [Some(None); 2]);
        for text in ["", ".", "-1", "+1", "1.-1", "0.009", "1.0000000001", "1.2.3", "1,5", "two", "99999999999", "١"] {
            assert_eq!(parse_limit(text), None, "{text}");
        }
    }

    #[test]
    fn a_list_has_numbers_and_ranges() {
        assert_eq!(parse_list("8,0-3,2-2"), Some(vec![8..=8, 0..=3, 2..=2]));
        for text in ["", ",", "1,", "-1", "1-", "3-1", "1-2-3", "+1", "0, 1", "all", "99999999999999999999"] {
            assert_eq!(parse_list(text), None, "{text}");
        }
        assert_eq!(show_list(&[0, 1, 2, 4, 6, 7]), "0-2,4,6-7");
    }
}
