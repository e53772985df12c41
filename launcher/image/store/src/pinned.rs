//! `NAME[:TAG]@DIGEST`, which stands for the image that has a manifest or an index with that digest.

use std::ffi::OsStr;

use crate::{Catalog, Error, Name};

#[derive(Clone, Debug)]
pub struct Pinned {
    /// Its tag counts for nothing.
    pub name: Name,
    /// 64 hexadecimal digits.
    pub digest: String,
}

impl Pinned {
    pub fn parse(word: &OsStr) -> Option<Self> {
        let (name, digest) = word.to_str()?.split_once("@sha256:")?;
        let is_digest = digest.len() == 64 && digest.bytes().all(|it| matches!(it, b'0'..=b'9' | b'a'..=b'f'));
        Some(Self { name: Name::parse(name.as_ref()).filter(|_| is_digest)?, digest: digest.into() })
    }

    /// What it is stored as: under tags of that name, or under its ID alone.
    pub fn find(&self, catalog: &Catalog) -> Result<Vec<Name>, Error> {
        let forms = self.name.forms();
        let fits = |name: &Name| name.is_id() || forms.iter().any(|form| form.repository == name.repository);
        let names: Vec<_> = catalog.with_digest(&self.digest).iter().filter(|name| fits(name)).cloned().collect();
        if names.is_empty() {
            return Err(Error::NoSuchDigest(self.clone()));
        }
        Ok(names)
    }
}

impl std::fmt::Display for Pinned {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}@sha256:{}", self.name.repository, self.digest)
    }
}
