//! Points in time, and how Docker writes and reads them.

use std::fmt;
use std::str::FromStr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

/// Nanoseconds since 1970; 0 for never.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Moment(pub u64);

impl From<SystemTime> for Moment {
    fn from(time: SystemTime) -> Self {
        Self(time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos().try_into().unwrap_or(u64::MAX))
    }
}

impl Moment {
    pub fn now() -> Self {
        SystemTime::now().into()
    }

    /// Such as "About a minute".
    pub fn age(self) -> String {
        span(Duration::from_nanos(Self::now().0.saturating_sub(self.0)).as_secs())
    }
}

fn span(seconds: u64) -> String {
    let (minutes, hours) = (seconds / 60, (seconds + 1800) / 3600);
    match (seconds, hours / 24) {
        (0, _) => "Less than a second".into(),
        (1, _) => "1 second".into(),
        (..60, _) => format!("{seconds} seconds"),
        (..120, _) => "About a minute".into(),
        (..3600, _) => format!("{minutes} minutes"),
        (..5400, _) => "About an hour".into(),
        (_, ..2) => format!("{hours} hours"),
        (_, days @ ..14) => format!("{days} days"),
        (_, days @ ..60) => format!("{} weeks", days / 7),
        (_, days @ ..730) => format!("{} months", days / 30),
        (_, days) => format!("{} years", days / 365),
    }
}

impl fmt::Display for Moment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            0 => f.write_str("0001-01-01T00:00:00Z"),
            nanoseconds => humantime::format_rfc3339_nanos(UNIX_EPOCH + Duration::from_nanos(nanoseconds)).fmt(f),
        }
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("expected a time such as 2025-01-02T13:23:37Z, seconds since 1970, or an age such as 42m")]
pub struct BadMoment;

impl FromStr for Moment {
    type Err = BadMoment;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let unix = || {
            let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
            let nanoseconds = format!("{fraction:0<9}").get(..9)?.parse().ok()?;
            UNIX_EPOCH.checked_add(Duration::new(seconds.parse().ok()?, nanoseconds))
        };
        let ago = || SystemTime::now().checked_sub(humantime::parse_duration(text).ok()?);
        let time = unix().or_else(|| date(text)).or_else(ago);
        time.map(Self::from).ok_or(BadMoment)
    }
}

/// UTC, unless it ends with an offset. It may stop after the day, the hour or the minute.
fn date(text: &str) -> Option<SystemTime> {
    const FIRST_MOMENT: &str = "1970-01-01T00:00:00";
    const DAY: usize = "1970-01-01".len();
    let (time, zone) = text.split_at(text.rfind(['+', '-', 'Z']).filter(|at| *at >= DAY).unwrap_or(text.len()));
    let omitted = if [DAY, DAY + 3, DAY + 6].contains(&time.len()) { &FIRST_MOMENT[time.len()..] } else { "" };
    let time = humantime::parse_rfc3339_weak(&format!("{time}{omitted}")).ok()?;
    if matches!(zone, "" | "Z") {
        return Some(time);
    }
    let (hours, minutes) = zone.strip_prefix(['+', '-'])?.split_once(':')?;
    let minutes = u64::from(hours.parse::<u8>().ok()?) * 60 + u64::from(minutes.parse::<u8>().ok()?);
    let offset = Duration::from_secs(minutes * 60);
    if zone.starts_with('+') { time.checked_sub(offset) } else { time.checked_add(offset) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spans_are_worded_as_docker_words_them() {
        let day = 86400;
        for (seconds, words) in [
            (0, "Less than a second"),
            (59, "59 seconds"),
            (119, "About a minute"),
            (3599, "59 minutes"),
            (5400, "2 hours"),
            (2 * day, "2 days"),
            (59 * day, "8 weeks"),
            (730 * day, "2 years"),
        ] {
            assert_eq!(span(seconds), words);
        }
    }

    #[test]
    fn a_time_is_read_in_each_form() {
        let whole = ["86400", "1970-01-02T00:00:00Z", "1970-01-02T01:30:00+01:30", "1970-01-01T23:00:00.0-01:00"];
        let short = ["1970-01-02", "1970-01-02Z", "1970-01-02-00:00", "1970-01-02T00", "1970-01-02T00:00"];
        for text in whole.into_iter().chain(short).chain(["1970-01-02T02+02:00", "1970-01-02 00:00Z"]) {
            assert_eq!(text.parse(), Ok(Moment(86400 * 1_000_000_000)), "{text}");
        }
        assert_eq!("1790000000.000000001".parse(), Ok(Moment(1_790_000_000_000_000_001)));
        assert_eq!(["1h30m", "1.5h"].map(|text| text.parse::<Moment>().unwrap().age()), ["2 hours"; 2]);
        for text in ["", "soon", "-1", "1e99", "1970-13-01", "1970-01", "1970-01-02T0", "1970-01-02T00:00:00+x"] {
            assert!(text.parse::<Moment>().is_err(), "{text}");
        }
    }
}
