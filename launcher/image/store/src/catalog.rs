//! The stored images by ID and by digest. Each image is read once, however many a command asks about.

use std::collections::BTreeMap;
use std::ffi::OsStr;

use crate::{Error, Image, Name, Pinned};

#[derive(Default)]
pub struct Catalog {
    ids: BTreeMap<String, Vec<Name>>,
    digests: BTreeMap<String, Vec<Name>>,
}

impl Catalog {
    pub fn read() -> Result<Self, Error> {
        let mut catalog = Self::default();
        for Image { name, config, .. } in crate::names()?.into_iter().filter_map(|name| Image::open_stored(name).ok()) {
            config.digests.into_iter().for_each(|digest| catalog.digests.entry(digest).or_default().push(name.clone()));
            catalog.ids.entry(config.id).or_default().push(name);
        }
        Ok(catalog)
    }

    /// The image of that name, or each name of the image that has that digest, or whose ID starts so. Never none.
    pub fn find(&self, word: &OsStr) -> Result<Vec<Name>, Error> {
        if let Some(pinned) = Pinned::parse(word) {
            return pinned.find(self);
        }
        let name = Name::require(word)?;
        if let Some(stored) = crate::stored_name(&name) {
            return Ok(vec![stored]);
        }
        let found = self.with_id(word)?;
        if found.is_empty() { Err(Error::NoSuchName(name)) } else { Ok(found) }
    }

    /// The names of the one image whose ID starts with `word`.
    pub fn with_id(&self, word: &OsStr) -> Result<Vec<Name>, Error> {
        let Some(start) = id_digits(word) else { return Ok(Vec::new()) };
        let mut found = self.ids.range(start.to_owned()..).take_while(|(id, _)| id.starts_with(start));
        match (found.next(), found.next()) {
            (only, None) => Ok(only.map(|(_, names)| names.clone()).unwrap_or_default()),
            _ => Err(Error::AmbiguousId(start.into())),
        }
    }

    pub fn with_digest(&self, digest: &str) -> &[Name] {
        self.digests.get(digest).map_or(&[], Vec::as_slice)
    }

    /// For a name that has been removed.
    pub fn forget(&mut self, Image { name, config, .. }: &Image) {
        let lists = [(&mut self.ids, std::slice::from_ref(&config.id)), (&mut self.digests, &config.digests[..])];
        for (list, keys) in lists {
            for key in keys {
                list.entry(key.clone()).or_default().retain(|it| it != name);
                if list[key].is_empty() {
                    list.remove(key);
                }
            }
        }
    }
}

/// None if the word can't be the start of an ID.
pub fn id_digits(word: &OsStr) -> Option<&str> {
    let digits = word.to_str()?.trim_start_matches("sha256:");
    (!digits.is_empty() && digits.bytes().all(|digit| digit.is_ascii_hexdigit())).then_some(digits)
}
