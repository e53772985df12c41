//! Numbers of bytes, as people write them.

use std::fmt;
use std::str::FromStr;

const PREFIXES: [&str; 6] = ["", "K", "M", "G", "T", "P"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size(pub u64);

impl Size {
    /// `1.5G`, `1.5g`, `1.5GB` and `1.5 GiB` are the same, in powers of 1024. A number without a unit counts in `bare`.
    pub fn parse(text: &str, bare: u64) -> Result<Self, &'static str> {
        const EXPECTED: &str = "give a number of bytes, or of K, M, G or T (powers of 1024), such as 512M or 1.5G";
        const TOO_LARGE: &str = "the largest size is 1024P";
        let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
        let unit = unit.trim_start().to_ascii_uppercase();
        let prefix = unit.strip_suffix("IB").filter(|it| !it.is_empty()).or(unit.strip_suffix('B')).unwrap_or(&unit);
        let power = PREFIXES.iter().position(|known| *known == prefix).ok_or(EXPECTED)?;
        let unit = if unit.is_empty() { bare } else { 1 << (10 * power) };
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let scaled: u64 = [whole, fraction].concat().parse().or(Err(EXPECTED))?;
        let scale =
            u32::try_from(fraction.len()).ok().and_then(|digits| 10_u128.checked_pow(digits)).ok_or(EXPECTED)?;
        let bytes = u64::try_from((u128::from(scaled) * u128::from(unit)).div_ceil(scale)).or(Err(TOO_LARGE))?;
        // Few fractions come to a whole number of sectors, which a disk must have.
        let step = if fraction.is_empty() || unit < 1 << 20 { 1 } else { 4096 };
        (bytes <= 1 << 60).then(|| Self(bytes.next_multiple_of(step))).ok_or(TOO_LARGE)
    }
}

impl FromStr for Size {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::parse(text, 1)
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.0.max(1).ilog2() as usize / 10).min(PREFIXES.len() - 1) {
            0 => write!(f, "{} B", self.0),
            power => {
                // Rounded down, so that what is shown as free does fit.
                let tenths = (u128::from(self.0) * 10) >> (10 * power);
                let fraction = if tenths % 10 == 0 { String::new() } else { format!(".{}", tenths % 10) };
                write!(f, "{}{fraction} {}iB", tenths / 10, PREFIXES[power])
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_and_shown_in_powers_of_1024() {
        for text in ["1G", "1g", "1GB", "1 GiB", "1024M", "1073741824", "1.0g", "1073741824b"] {
            assert_eq!(text.parse(), Ok(Size(1 << 30)), "{text}");
        }
        for text in ["", "G", "-1", "+1", ".", "1.2.3", "1,5G", "1X", "1iB", "99999999P", "１G"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
        assert_eq!(["1.5g", ".5k", "0.1M"].map(str::parse), [3 << 29, 512, 26 * 4096].map(|it| Ok(Size(it))));
        assert_eq!([0, 1536, 1 << 30].map(|bytes| Size(bytes).to_string()), ["0 B", "1.5 KiB", "1 GiB"]);
    }
}
