//! SHA-256 digests, by which an image names its parts.

use std::fmt;

use oci_spec::image::DigestAlgorithm;
use sha2::{Digest as _, Sha256};

use super::error::{Error, Result};

/// 64 hexadecimal digits.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Digest(String);

impl TryFrom<&oci_spec::image::Digest> for Digest {
    type Error = Error;

    fn try_from(any: &oci_spec::image::Digest) -> Result<Self> {
        (*any.algorithm() == DigestAlgorithm::Sha256).then(|| Self(any.digest().into())).ok_or(Error::DigestAlgorithm)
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

    pub fn check(&self, found: &Self) -> Result<()> {
        if self == found { Ok(()) } else { Err(Error::DigestMismatch(self.clone())) }
    }
}
