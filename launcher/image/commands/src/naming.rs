//! Gives images their names and takes them away: `tag`, `rmi`, and what `load` calls an image.

use std::cell::LazyCell;
use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::process::ExitCode;

use nabla_host::text::say;
use nabla_image::{Catalog, Config, Image, Name};
use nabla_image_cli::{Remove, Tag};

use crate::archive::Given;
use crate::{Error, Result, print_line};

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
pub fn store(names: &[Name], root: &Path, mut config: Config) -> Result<Vec<Name>> {
    let mut names: Vec<_> = names.iter().map(Name::familiar).collect();
    let id = Name::of_id(&config.id);
    if names.is_empty() {
        names.push(id.clone());
    }
    let earlier = names.iter().chain([&id]).filter_map(|name| Image::open(name.clone()).ok()?);
    config.digests.extend(earlier.filter(|old| old.config.id == id.tag).flat_map(|old| old.config.digests));
    config.digests.sort();
    config.digests.dedup();
    keep_displaced(&names, &config.id)?;
    nabla_image::store(&names[0], root, &config)?;
    names[1..].iter().try_for_each(|other| nabla_image::add_name(&names[0], other))?;
    if !names.contains(&id) {
        _ = nabla_image::remove(&id);
    }
    Ok(names)
}

/// As in Docker, an image that is about to lose its last name to the image `id` stays under its own ID.
fn keep_displaced(names: &[Name], id: &str) -> Result<()> {
    let catalog = LazyCell::new(|| Catalog::read().unwrap_or_default());
    for old in names.iter().filter_map(|name| Image::open_stored(name.clone()).ok()).filter(|it| it.config.id != id) {
        if catalog.with_id(old.config.id.as_ref())?.iter().all(|name| names.contains(name)) {
            nabla_image::add_name(&old.name, &Name::of_id(&old.config.id))?;
        }
    }
    Ok(())
}

/// A name that an image is to get.
pub fn new_name(word: &OsStr) -> Result<Name> {
    let name = Name::require(word)?;
    if name.is_id() { Err(Error::NameIsId(name)) } else { Ok(name) }
}

pub fn tag(Tag { image, name }: &Tag) -> Result<()> {
    let (source, target) = (Catalog::read()?.find(image)?.remove(0), new_name(name)?);
    // A look at all images could miss one that changes its name.
    let _held = nabla_image::layers::hold()?;
    keep_displaced(&[target.familiar()], &Image::open_stored(source.clone())?.config.id)?;
    nabla_image::add_name(&source, &target)?;
    if source.is_id() {
        nabla_image::remove(&source)?;
    }
    Ok(())
}

/// As Docker does, it goes on after a name that fails.
pub fn remove(Remove { force, images }: &Remove) -> Result<ExitCode> {
    let mut catalog = Catalog::read()?;
    let mut remove_one = |word: &OsString| -> Result<()> {
        let names = match catalog.find(word) {
            Err(_) if *force && catalog.with_id(word).is_ok() => return Ok(()),
            names => names?,
        };
        if names.len() > 1 && !force {
            return Err(Error::SeveralNames { image: word.clone(), count: names.len() });
        }
        let mut id = None;
        for name in names {
            let image = Image::open(name.clone()).ok().flatten();
            nabla_image::remove(&name)?;
            id = image.inspect(|image| catalog.forget(image)).map(|image| image.config.id);
            if !name.is_id() {
                print_line(format_args!("Untagged: {name}"))?;
            }
        }
        match id {
            Some(id) if catalog.with_id(id.as_ref())?.is_empty() => print_line(format_args!("Deleted: sha256:{id}")),
            _ => Ok(()),
        }
    };
    let failures = images.iter().filter_map(|word| remove_one(word).err()).map(say).count();
    Ok(if failures == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
