//! `--restart`: whether a guest that has ended starts again, and how soon.

use std::time::Duration;

use serde::{Deserialize, Serialize};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// A guest that has run this long gets the first pause again.
const HEALTHY: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Policy {
    #[default]
    No,
    /// At most so many times; 0 for no limit.
    OnFailure(u32),
    Always,
    UnlessStopped,
}

impl Policy {
    pub fn parse(text: &str) -> Option<Self> {
        match text.strip_prefix("on-failure:") {
            Some(times) => times.parse().ok().map(Self::OnFailure),
            None => [Self::No, Self::OnFailure(0), Self::Always, Self::UnlessStopped]
                .into_iter()
                .find(|it| it.name() == text),
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::No => "no",
            Self::OnFailure(_) => "on-failure",
            Self::Always => "always",
            Self::UnlessStopped => "unless-stopped",
        }
    }

    pub fn restarts(self, status: i32, restarts_so_far: u32) -> bool {
        match self {
            Self::No => false,
            Self::OnFailure(most) => status != 0 && (most == 0 || restarts_so_far < most),
            Self::Always | Self::UnlessStopped => true,
        }
    }
}

pub fn next_pause(last_pause: Duration, ran_for: Duration) -> Duration {
    if ran_for >= HEALTHY { FIRST_PAUSE } else { (last_pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_a_minute_until_a_guest_stays_up() {
        let pauses = std::iter::successors(Some(Duration::ZERO), |last| Some(next_pause(*last, Duration::ZERO)));
        let pauses: Vec<_> = pauses.skip(1).take(12).map(|pause| pause.as_millis()).collect();
        assert_eq!(pauses, [100, 200, 400, 800, 1600, 3200, 6400, 12800, 25600, 51200, 60000, 60000]);
        assert_eq!(next_pause(LONGEST_PAUSE, HEALTHY), FIRST_PAUSE);
    }
}
