//! Turns a container's root folder into the file that a guest maps: once for all containers with the same files.

mod cache;
mod digest;
mod layers;

use std::fs::File;
use std::path::Path;

use cache::Cache;
use digest::{Depth, Digest};
use layers::Layer;
use nabla_host::descriptors;
use nabla_pack::{Copier, Rules, Treatment, Tree, Writer};
use rustix::fs::Stat;

use crate::command_line::Globals;
use crate::config::{Config, Linux};
use crate::host_mounts::HostMounts;
use crate::namespaces::inside;
use crate::{Result, cannot};

pub fn packed(config: &Config, mounts: &HostMounts, globals: &Globals) -> Result<File> {
    let (root, linux) = (&config.root.path, &config.linux);
    let layers = layers::of(root, mounts).unwrap_or_else(|| vec![Layer::Plain(root.clone())]);
    let cache = Cache::new(globals, layers::owner(root, &config.bundle, &layers))?;
    let quick = quick_digest(&layers, linux)?;
    if let Some(file) = cache.open_seen(&quick.key()) {
        return Ok(file);
    }

    let _lock = cache.lock(&quick.key())?;
    if let Some(file) = cache.open_seen(&quick.key()) {
        return Ok(file);
    }
    quick.wait_for_next_tick();
    let mut contents = Digest::new(linux, cache.limit);
    contents.add_tree(root, Depth::Contents)?;
    let _lock = cache.lock(&contents.key())?;
    let (file, is_new) = match cache.open(&contents.key()) {
        Some(file) => (file, false),
        None => (pack(root, cache.new_file(contents.bytes)?, linux)?, true),
    };
    // A root that changed meanwhile may not be what either key says. It runs, and nothing is remembered.
    if quick_digest(&layers, linux)?.key() == quick.key() {
        if is_new {
            cache.store(&contents.key(), &file)?;
        }
        cache.remember(&quick.key(), &contents.key());
    }
    Ok(file)
}

/// A digest that is quick to take. Roots with the same one are the same, but not the other way round.
fn quick_digest<'a>(layers: &[Layer], linux: &'a Linux) -> Result<Digest<'a>> {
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

struct RootRules<'a> {
    linux: &'a Linux,
    /// The root's own. What is mounted inside it is left out.
    device: u64,
}

impl Rules for RootRules<'_> {
    const KEEPS_EXTENDED_ATTRIBUTES: bool = true;

    fn treatment(&self, _: &Path, status: &Stat) -> Treatment {
        if status.st_dev == self.device { Treatment::Copy } else { Treatment::WithoutContents }
    }

    fn owner(&self, status: &Stat) -> (u32, u32) {
        (inside(&self.linux.uid_mappings, status.st_uid), inside(&self.linux.gid_mappings, status.st_gid))
    }
}

fn pack(root: &Path, file: File, linux: &Linux) -> Result<File> {
    let device = rustix::fs::stat(root).map_err(cannot("pack", root))?.st_dev;
    let (mut tree, mut writer) = (Tree::default(), Writer::new(&file).map_err(cannot("pack", root))?);
    Copier::new(&mut tree, &mut writer, RootRules { linux, device }).copy(root, "/".as_ref())?;
    // Nobody may have it open for writing once it is stored.
    Ok(writer.finish(&tree).and_then(|_| File::open(descriptors::path(&file))).map_err(cannot("pack", root))?)
}
