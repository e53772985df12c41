//! The devices that a unikernel's manifest declares.

use std::os::fd::RawFd;

use serde::{Deserialize, Serialize};

use crate::{HostPath, OpenFile};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NetDevice {
    pub name: String,
    pub source: TapSource,
    /// Random if not given.
    pub mac: Option<[u8; 6]>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TapSource {
    /// The name of a tap that exists.
    Named(String),
    Inherited(RawFd),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BlockDevice {
    pub name: String,
    pub source: BlockSource,
    /// The disk's smallest if not given.
    pub sector_size: Option<u32>,
    pub read_only: bool,
    /// It bypasses the host's page cache.
    pub uncached: bool,
    /// The tender does the I/O, without a server.
    pub direct: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BlockSource {
    /// A file or a block device.
    File(HostPath),
    Open(OpenFile),
    /// A volume of the shared storage server.
    Volume(String),
}

impl BlockDevice {
    pub fn new(name: String, source: BlockSource) -> Self {
        Self { name, source, sector_size: None, read_only: false, uncached: false, direct: false }
    }
}
