//! `--restart`: whether a guest that has ended starts again.

use serde::{Deserialize, Serialize};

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
