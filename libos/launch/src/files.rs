//! How the host reads and writes a guest's files, for `cp`, `diff`, `commit` and `export`.
//!
//! A [`Request`] starts a session of [`crate::exec`]. Its output, or for [`Job::Write`] its input, is a row of files:
//! for each, the length of its [`Header`] in four bytes, that header, and the file's data. The guest sends the top
//! first, under the empty path, and each folder before what it holds. `Refused` carries a [`Failure`], at any time.

use alloc::vec::Vec;

use crate::wire::{Wire, record};

pub const LONGEST_HEADER: usize = 512 << 10;
pub const LONGEST_PATH: usize = 4095;

/// Defines an enum without fields that is sent as the place of its variant.
macro_rules! choice {
    ($(#[$meta:meta])* pub enum $name:ident { $($(#[$doc:meta])* $variant:ident,)* }) => {
        $(#[$meta])*
        pub enum $name { $($(#[$doc])* $variant,)* }

        impl Wire for $name {
            fn put(&self, bytes: &mut Vec<u8>) {
                bytes.push(*self as u8);
            }

            fn take(bytes: &mut &[u8]) -> Option<Self> {
                [$(Self::$variant),*].get(usize::from(u8::take(bytes)?)).copied()
            }
        }
    };
}

choice! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum Job {
        /// The path's header alone, with a size of 0.
        Describe,
        /// The path and all below it.
        Read,
        /// Into the folder at the path.
        Write,
        /// The root, without what is mounted on it.
        ReadRoot,
        /// What of that differs from the image, with the folders above it.
        ReadChanges,
        /// The same, with sizes of 0.
        ListChanges,
    }
}

record! {
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub struct Request {
        pub job: Job,
        /// Absolute.
        pub path: Vec<u8>,
        /// If the path names a symbolic link.
        pub follows_link: bool,
        /// No program runs until the job is done.
        pub pauses: bool,
    }
}

choice! {
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub enum Change {
        /// Also where nothing is compared.
        #[default]
        Added,
        Changed,
        /// Only its path counts.
        Deleted,
    }
}

record! {
    #[derive(Clone, Debug, Default, PartialEq, Eq)]
    pub struct Header {
        /// From the top, with no slash at either end.
        pub path: Vec<u8>,
        pub change: Change,
        /// As `st_mode` has it, and `device` as `st_rdev`.
        pub mode: u32,
        pub device: u64,
        pub user: u32,
        pub group: u32,
        /// When it was modified. The seconds are signed.
        pub seconds: u64,
        pub nanoseconds: u32,
        /// Of the data that follows.
        pub size: u64,
        /// It is another name of the earlier file whose path is `target`.
        pub is_hard_link: bool,
        /// Otherwise, a symbolic link's text.
        pub target: Vec<u8>,
        pub extended: Vec<Extended>,
    }
}

record! {
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub struct Extended {
        pub name: Vec<u8>,
        pub value: Vec<u8>,
    }
}

record! {
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub struct Failure {
        /// One of Linux's error numbers, or of those below.
        pub error: u32,
        /// In the guest.
        pub path: Vec<u8>,
    }
}

/// The file has become shorter than its header said.
pub const SHRUNK: u16 = 1000;
/// The file is made up as it is read, as those in `/proc` are.
pub const GENERATED: u16 = 1001;
/// The guest runs no program, and what was written there would end with it.
pub const IN_MEMORY: u16 = 1002;

impl Request {
    pub fn new(job: Job, path: &[u8]) -> Self {
        Self { job, path: path.into(), follows_link: false, pauses: false }
    }

    pub fn encode(&self) -> Vec<u8> {
        crate::encode(self)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, crate::Error> {
        crate::decode(bytes)
    }
}

fn whole<T: Wire>(mut bytes: &[u8]) -> Option<T> {
    T::take(&mut bytes).filter(|_| bytes.is_empty())
}

impl Header {
    /// With its length before it. None if it is too long.
    pub fn encode(&self) -> Option<Vec<u8>> {
        let mut bytes = Vec::new();
        self.put(&mut bytes);
        let length = u32::try_from(bytes.len()).ok().filter(|_| bytes.len() <= LONGEST_HEADER)?;
        Some([&length.to_le_bytes()[..], &bytes].concat())
    }

    /// None if no header is that long.
    pub fn length(start: [u8; 4]) -> Option<usize> {
        usize::try_from(u32::from_le_bytes(start)).ok().filter(|length| *length <= LONGEST_HEADER)
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        whole(bytes)
    }
}

impl Extended {
    /// The others mean something to the host that reads them, such as its labels and overlayfs's marks.
    pub fn is_copied(name: &[u8]) -> bool {
        name.starts_with(b"user.") || name == b"security.capability"
    }
}

impl Failure {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.put(&mut bytes);
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        whole(bytes)
    }
}
