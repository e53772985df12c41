//! A health check, as Docker's images write it.

use serde::{Deserialize, Serialize};

/// Times are in nanoseconds. What is empty or 0 hasn't been set.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct HealthCheck {
    /// `NONE`, `CMD` and its words, or `CMD-SHELL` and a script.
    pub test: Option<Vec<String>>,
    pub interval: u64,
    pub timeout: u64,
    pub start_period: u64,
    pub start_interval: u64,
    pub retries: u64,
}

impl HealthCheck {
    /// Takes from `other` what this one hasn't set.
    pub fn or(self, other: &Self) -> Self {
        let either = |own, others| if own == 0 { others } else { own };
        Self {
            test: self.test.or_else(|| other.test.clone()),
            interval: either(self.interval, other.interval),
            timeout: either(self.timeout, other.timeout),
            start_period: either(self.start_period, other.start_period),
            start_interval: either(self.start_interval, other.start_interval),
            retries: either(self.retries, other.retries),
        }
    }

    /// None if there is nothing to run.
    pub fn command(&self) -> Option<Vec<&str>> {
        let (kind, words) = self.test.as_ref()?.split_first().filter(|(_, words)| !words.is_empty())?;
        let shell: &[&str] = match kind.as_str() {
            "CMD" => &[],
            "CMD-SHELL" => &["/bin/sh", "-c"],
            _ => return None,
        };
        Some(shell.iter().copied().chain(words.iter().map(String::as_str)).collect())
    }
}
