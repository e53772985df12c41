//! An image's file: the root as EROFS, the [`Config`] as JSON, spaces, and a footer that ends a page.
//!
//! Being one file, an image is replaced by a rename, and a guest that has it open keeps the old one.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;
/// The same with a sandbox, which a program that knows only the first would pass over.
const SANDBOXED_VERSION: u32 = 2;
const MAGIC: &[u8; 8] = b"NABLAIMG";
/// The length of the JSON with its spaces, [`VERSION`] and [`MAGIC`].
const FOOTER: usize = 16;
const PAGE: usize = 4096;
const MAX_CONFIG: u32 = 64 << 20;

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Config {
    /// In seconds since 1970.
    pub created: u64,
    pub command: Vec<String>,
    pub environment: Vec<String>,
    pub working_folder: Option<String>,
    pub user: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sandbox: Option<super::Sandbox>,
    /// The root's `/etc/passwd` and `/etc/group`, so that starting a guest needn't read the root.
    pub passwd: String,
    pub group: String,
}

#[derive(Debug, thiserror::Error)]
pub enum Unreadable {
    #[error("is damaged; build it again")]
    Damaged,
    #[error(
        "has format version {0}, and this solo5-nabla reads versions {VERSION} and {SANDBOXED_VERSION}; build it again"
    )]
    Version(u32),
    #[error("can't be read: {0}")]
    Host(#[from] io::Error),
}

impl Config {
    pub fn append_to(&self, root: &File) -> io::Result<()> {
        let mut bytes = serde_json::to_vec(self)?;
        bytes.resize((bytes.len() + FOOTER).next_multiple_of(PAGE) - FOOTER, b' ');
        let length = u32::try_from(bytes.len()).ok().filter(|length| *length <= MAX_CONFIG);
        let length = length.ok_or_else(|| io::Error::other("its settings and users take more than 64 MiB"))?;
        let version = if self.sandbox.is_some() { SANDBOXED_VERSION } else { VERSION };
        bytes.extend([&length.to_le_bytes()[..], &version.to_le_bytes(), MAGIC].concat());
        root.write_all_at(&bytes, root.metadata()?.len().next_multiple_of(PAGE as u64))
    }

    pub fn read(image: &File) -> Result<Self, Unreadable> {
        let end = image.metadata()?.len().checked_sub(FOOTER as u64).ok_or(Unreadable::Damaged)?;
        let mut footer = [0; FOOTER];
        image.read_exact_at(&mut footer, end)?;
        let [l0, l1, l2, l3, v0, v1, v2, v3, magic @ ..] = footer;
        let length = match u32::from_le_bytes([v0, v1, v2, v3]) {
            _ if magic != *MAGIC => return Err(Unreadable::Damaged),
            VERSION | SANDBOXED_VERSION => u32::from_le_bytes([l0, l1, l2, l3]),
            other => return Err(Unreadable::Version(other)),
        };
        let start = end.checked_sub(length.into()).filter(|_| length <= MAX_CONFIG).ok_or(Unreadable::Damaged)?;
        let mut json = vec![0; length as usize];
        image.read_exact_at(&mut json, start)?;
        serde_json::from_slice(&json).map_err(|_| Unreadable::Damaged)
    }
}
