//! SHA-256 digests, by which an image names its parts.

use std::fmt;
use std::io;

use serde::Deserialize;
use sha2::{Digest as _, Sha256};

use crate::invalid;

/// 64 hexadecimal digits.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Digest(String);

impl TryFrom<String> for Digest {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.strip_prefix("sha256:").and_then(Self::of_digits).ok_or("a digest is not SHA-256")
    }
}

impl From<Sha256> for Digest {
    fn from(hasher: Sha256) -> Self {
        Self(format!("{:x}", hasher.finalize()))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Sha256::new_with_prefix(bytes).into()
    }

    pub fn of_digits(text: &str) -> Option<Self> {
        (text.len() == 64 && text.bytes().all(|it| matches!(it, b'0'..=b'9' | b'a'..=b'f'))).then(|| Self(text.into()))
    }

    pub fn check(&self, found: &Self) -> io::Result<()> {
        let problem = || invalid(format!("sha256:{self} doesn't match its digest; fetch or save the image again"));
        if self == found { Ok(()) } else { Err(problem()) }
    }
}
