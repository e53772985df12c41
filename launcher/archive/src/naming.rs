//! Gives images their names and takes them away: `tag`, `rmi`, and what `load` calls an image.

use std::ffi::{OsStr, OsString};
use std::path::Path;

use launcher::images::{self, Catalog, Config, Image, LISTING_HINT, Name, Pinned};
use launcher::{Error, print, say};
use nabla_host::text::Shown;

use crate::manifest::Given;
use crate::read_options;

/// An OCI archive often gives only a tag, or nothing. Its file's name then stands in, unless another image has that.
pub fn choose(given: &[Given], file: Option<&Path>, id: &str) -> Vec<Name> {
    let stem = file.and_then(|path| Some(path.file_name()?.to_str()?.split('.').next()?.to_ascii_lowercase()));
    let after_file = |tag: &str| {
        let name = Name::parse(format!("{}:{tag}", stem.as_ref()?).as_ref())?;
        Image::open(name.clone()).ok()?.is_none_or(|other| other.config.id == id).then_some(name)
    };
    let read = |given: &Given| match given {
        Given::Tag(tag) => after_file(tag),
        // Without a tag, a name with a digest must not take `latest` from another image.
        Given::Name(text) => match text.split_once('@') {
            Some((name, _)) if !name.rsplit('/').next()?.contains(':') => None,
            split => Name::parse(split.map_or(&text[..], |(name, _)| name).as_ref()).filter(|name| !name.is_id()),
        },
    };
    if given.is_empty() { after_file("latest").into_iter().collect() } else { given.iter().filter_map(read).collect() }
}

/// Returns the names that it has in the store. Without any, that is its ID.
pub fn store(names: &[Name], root: &Path, mut config: Config) -> Result<Vec<Name>, Error> {
    let mut names: Vec<_> = names.iter().map(Name::familiar).collect();
    if names.is_empty() {
        names.push(Name::of_id(&config.id));
    }
    for old in names.iter().filter_map(|name| Image::open(name.clone()).ok()?).filter(|old| old.config.id == config.id)
    {
        config.digests.extend(old.config.digests);
    }
    config.digests.sort();
    config.digests.dedup();
    images::store(&names[0], root, &config)?;
    names[1..].iter().try_for_each(|other| images::add_name(&names[0], other))?;
    Ok(names)
}

/// The image of that name, or each name of the image that has that digest, or whose ID starts so.
fn find(word: &OsStr, catalog: &Catalog) -> Result<Vec<Name>, Error> {
    if let Some(pinned) = Pinned::parse(word) {
        return pinned.find(catalog);
    }
    let name = Name::require(word)?;
    if let Some(stored) = images::stored_name(&name) {
        return Ok(vec![stored]);
    }
    let found = catalog.with_id(word)?;
    if found.is_empty() { Err(format!("there is no image {name}; {LISTING_HINT}").into()) } else { Ok(found) }
}

pub fn tag(words: &[OsString]) -> Result<u8, Error> {
    let [source, target] = read_options(words, &[], |_| Ok(false))?[..] else {
        return Err("name an image and its new name: tag IMAGE NAME[:TAG]".to_owned().into());
    };
    let (source, target) = (find(source, &Catalog::read()?)?.remove(0), Name::require(target)?);
    if target.is_id() {
        return Err(format!("{target} would be taken for an ID; choose another name").into());
    }
    images::add_name(&source, &target)?;
    if source.is_id() {
        images::remove(&source)?;
    }
    Ok(0)
}

/// As Docker does, it goes on after a name that fails.
pub fn remove(words: &[OsString]) -> Result<u8, Error> {
    let mut is_forced = false;
    let words = read_options(words, &[], |flag| {
        is_forced = matches!(flag.option, "-f" | "--force") && flag.switch()?;
        Ok(is_forced)
    })?;
    if words.is_empty() {
        return Err(format!("name the images to remove; {LISTING_HINT}").into());
    }
    let mut catalog = Catalog::read()?;
    let mut remove_one = |word: &OsString| -> Result<(), Error> {
        let names = match find(word, &catalog) {
            Err(_) if is_forced && catalog.with_id(word).is_ok() => return Ok(()),
            names => names?,
        };
        if names.len() > 1 && !is_forced {
            return Err(format!("the image {} has {} names; remove each, or add -f", Shown(word), names.len()).into());
        }
        let mut id = None;
        for name in names {
            let image = Image::open(name.clone()).ok().flatten();
            images::remove(&name)?;
            id = image.inspect(|image| catalog.forget(image)).map(|image| image.config.id);
            print(&if name.is_id() { String::new() } else { format!("Untagged: {name}\n") })?;
        }
        match id {
            Some(id) if catalog.with_id(id.as_ref())?.is_empty() => print(&format!("Deleted: sha256:{id}\n")).map(drop),
            _ => Ok(()),
        }
    };
    Ok((words.into_iter().filter_map(|word| remove_one(word).err()).map(say).count() > 0).into())
}
