//! What the supervisor and its worker say to each other. Both are the same executable, so this has no version.

use blk_client::control::Limits;
use serde::{Deserialize, Serialize};

use crate::extents::Extents;

#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// The first, with the ledger, and the eventfd that counts results.
    Start,
    /// With the disk, the ring, and the kick and wake descriptors.
    Attach(Assignment),
    Detach {
        tenant: u64,
    },
    Limit {
        account: usize,
        limits: Limits,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Assignment {
    pub tenant: u64,
    pub view: View,
    pub disk: Traits,
    pub limits: Limits,
    pub flush_failed: bool,
    /// The sequence number of a request that has killed too many workers.
    pub failing_request: Option<u64>,
}

/// What a tenant sees of a disk.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct View {
    pub extents: Extents,
    pub capacity: u64,
    pub sector_size: u32,
    pub read_only: bool,
    /// The volume's place in the ledger. Tenants of one account share its limits.
    pub account: usize,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Traits {
    pub id: u64,
    pub medium: Medium,
    /// Whether a discard is passed on to the disk.
    pub discards: bool,
    /// The same for a flush. A file that ends with its guest needs none.
    pub flushes: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Medium {
    Ram,
    Cached,
    Uncached,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Report {
    Ready,
    CannotStart(String),
    /// None of the tenant's I/O is in flight, and none will be.
    Detached {
        tenant: u64,
    },
    /// A tenant's first failed request.
    Failed {
        tenant: u64,
        errno: i32,
    },
    /// Sent before any guest hears of it.
    FlushFailed {
        disk: u64,
    },
}
