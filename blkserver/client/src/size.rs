//! Numbers of bytes, as people write them.

use std::fmt;
use std::str::FromStr;

const PREFIXES: [&str; 6] = ["", "K", "M", "G", "T", "P"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = &'static str;

    /// `1G`, `1g`, `1GB` and `1GiB` are all 2^30.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "give a whole number of bytes, or of K, M, G or T (powers of 1024), such as 512M";
        let (digits, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
        let unit = unit.trim_start().to_ascii_uppercase();
        let prefix = unit.strip_suffix("IB").filter(|it| !it.is_empty()).or(unit.strip_suffix('B')).unwrap_or(&unit);
        let power = PREFIXES.iter().position(|known| *known == prefix).ok_or(EXPECTED)?;
        let bytes = digits.parse::<u64>().map_err(|_| EXPECTED)?.checked_mul(1 << (10 * power));
        bytes.filter(|bytes| *bytes <= 1 << 60).map(Self).ok_or("the largest size is 1024P")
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
        for text in ["1G", "1g", "1GB", "1 GiB", "1024M", "1073741824"] {
            assert_eq!(text.parse(), Ok(Size(1 << 30)), "{text}");
        }
        for text in ["", "G", "-1", "1.5G", "1X", "1iB", "99999999P", "１G"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
        assert_eq!([0, 1536, 1 << 30].map(|bytes| Size(bytes).to_string()), ["0 B", "1.5 KiB", "1 GiB"]);
    }
}
