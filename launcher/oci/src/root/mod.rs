//! Turns a container's root folder into the file that a guest maps: once for all containers with the same files.

mod cache;
mod digest;
mod layers;

use std::fs::File;
use std::path::Path;

use cache::Cache;
use digest::{Depth, Digest};
use layers::Layer;

use crate::command_line::Globals;
use crate::config::{Config, Linux};
use crate::host_mounts::HostMounts;
use crate::namespaces::inside;
use crate::{Result, cannot};

pub fn packed(config: &Config, mounts: &HostMounts, globals: &Globals) -> Result<File> {
    let (root, linux) = (&config.root.path, &config.linux);
    let layers = layers::of(root, mounts).unwrap_or_else(|| vec![Layer::Plain(root.clone())]);
    let cache = Cache::new(globals, layers::owner(root, &config.bundle, &layers))?;
    let sighting = recognise(&layers, linux)?;
    if let Some(file) = cache.open_seen(&sighting.key()) {
        return Ok(file);
    }

    let _turn = cache.take_turn(&sighting.key())?;
    if let Some(file) = cache.open_seen(&sighting.key()) {
        return Ok(file);
    }
    sighting.let_clock_pass();
    let mut contents = Digest::new(linux, cache.limit);
    contents.add_tree(root, Depth::Contents)?;
    let _turn = cache.take_turn(&contents.key())?;
    let (file, is_new) = match cache.open(&contents.key()) {
        Some(file) => (file, false),
        None => (pack(root, cache.draft(contents.bytes)?, linux)?, true),
    };
    // A root that changed meanwhile may not be what either key says. It runs, and nothing is remembered.
    if recognise(&layers, linux)?.key() == sighting.key() {
        if is_new {
            cache.store(&contents.key(), &file)?;
        }
        cache.remember(&sighting.key(), &contents.key());
    }
    Ok(file)
}

/// A digest that is quick to take. Roots with the same one are the same, but not the other way round.
fn recognise<'a>(layers: &[Layer], linux: &'a Linux) -> Result<Digest<'a>> {
    let mut digest = Digest::new(linux, u64::MAX);
    for layer in layers {
        match layer {
            Layer::Sealed(path) => digest.add_folder_alone(path)?,
            Layer::Own(path) => digest.add_tree(path, Depth::SmallContents)?,
            Layer::Plain(path) => digest.add_tree(path, Depth::Inodes)?,
        }
    }
    Ok(digest)
}

fn pack(root: &Path, file: File, linux: &Linux) -> Result<File> {
    let owners = |user, group| (inside(&linux.uid_mappings, user), inside(&linux.gid_mappings, group));
    nabla_pack::folder(root, owners, &file).map_err(cannot("pack", root))?;
    // Nobody may have it open for writing once it is stored.
    File::open(launcher::home::lasting_path(&file)).map_err(cannot("pack", root))
}
