//! `--log-opt`: how much of an instance's output is kept.

use serde::{Deserialize, Serialize};

pub const MIN_SIZE: u64 = 1 << 10;
pub const MAX_FILES: u64 = 100;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Bounds {
    /// Of each file, in bytes.
    pub size: u64,
    pub files: u64,
}

impl Default for Bounds {
    fn default() -> Self {
        Self { size: 10 << 20, files: 3 }
    }
}
