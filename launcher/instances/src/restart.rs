//! How soon `--restart` starts a guest again.

use std::time::Duration;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// A guest that has run this long gets the first pause again.
const HEALTHY: Duration = Duration::from_secs(10);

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
