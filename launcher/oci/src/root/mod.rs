//! Turns a container's root folder into the file that a guest maps: once for all containers with the same files.
//!
//! Where the file server serves the folder itself, that image only spares the guest from asking for the contents of
//! files that haven't changed. So it may lack any file, and needs no layer that is the container's own.

mod cache;
mod digest;
mod layers;
mod reach;

use std::fs::File;
use std::io;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use cache::Cache;
use digest::{Depth, Digest};
use layers::Layer;
use nabla_host::descriptors;
use nabla_pack::{Copier, Rules, Treatment, Tree, Writer};
use rustix::fs::{FileType, MemfdFlags, Stat, memfd_create};
use tender_loader::ContainerRoot;

use crate::command_line::Globals;
use crate::config::{Config, Linux};
use crate::host_mounts::HostMounts;
use crate::namespaces::inside;
use crate::{Error, Result, cannot};

/// Returns the image, and how the file server is to serve the folder. A root that nobody changes needs only the image.
pub fn packed(config: &Config, mounts: &HostMounts, globals: &Globals) -> Result<(File, Option<ContainerRoot>)> {
    let (path, is_served) = (&config.root.path, !config.root.readonly || config.is_podmans());
    let whole = [Layer::Plain(path.clone())];
    let overlay = layers::of(path, mounts);
    let layers = overlay.as_deref().unwrap_or(&whole);
    let (own, lower) = layers.split_at(layers.iter().take_while(|it| matches!(it, Layer::Own(_))).count());
    let shared = Packing { config, globals, left_out: &[], layers, stored_with: lower };
    if !is_served {
        return Ok((shared.find_or_pack()?.0, None));
    }
    let found = match own.first().filter(|it| !it.has_moved_folders()).and_then(Layer::created) {
        Some(created) => Packing { left_out: own, layers: lower, ..shared }.find_or_pack_lower(created),
        // It has what the container wrote, and must not outlast that.
        None => Packing { layers: &whole, stored_with: layers, ..shared }.find_or_pack(),
    };
    // Whatever a container has written, it must start again.
    let (file, packed_before) = found.or_else(|error| match error {
        Error::LargeRoot { .. } | Error::Pack(_) | Error::File(_) => {
            globals
                .log
                .warn(format_args!("the guest shares no pages of its programs, since it has no packed root: {error}"));
            Ok((empty_image().map_err(cannot("pack", path))?, Duration::ZERO))
        }
        _ => Err(error),
    })?;
    let root = ContainerRoot {
        read_only: config.root.readonly,
        packed_before: packed_before.as_nanos().try_into().unwrap_or_default(),
        is_private: own.iter().take(1).chain(&whole).all(|it| reach::is_private(it.path(), &config.linux, mounts)),
    };
    Ok((file, Some(root)))
}

fn empty_image() -> io::Result<File> {
    let file = File::from(memfd_create("root", MemfdFlags::CLOEXEC)?);
    Writer::new(&file)?.finish(&Tree::default())?;
    Ok(file)
}

#[derive(Clone, Copy)]
struct Packing<'a> {
    config: &'a Config,
    globals: &'a Globals,
    /// The layers above, of which other containers must see nothing.
    left_out: &'a [Layer],
    layers: &'a [Layer],
    /// See [`layers::owner`].
    stored_with: &'a [Layer],
}

impl<'a> Packing<'a> {
    fn cache(&self) -> Result<Cache> {
        Cache::new(self.globals, layers::owner(&self.config.root.path, &self.config.bundle, self.stored_with))
    }

    /// `created` is when the container's own layer was made.
    fn find_or_pack_lower(&self, created: Duration) -> Result<(File, Duration)> {
        self.find_earlier_step()?.map_or_else(|| self.find_or_pack().map(|(file, _)| (file, created)), Ok)
    }

    /// Each step of a build adds a layer and runs once, so it makes do with the image of an earlier one. Also returns
    /// when the first layer that this lacks was made.
    fn find_earlier_step(&self) -> Result<Option<(File, Duration)>> {
        let is_sealed = |layer: &Layer| matches!(layer, Layer::Sealed(_));
        if !self.config.is_build_step() || !self.layers.iter().all(is_sealed) {
            return Ok(None);
        }
        for split in 1..self.layers.len() {
            let (later, layers) = self.layers.split_at(split);
            let earlier = Self { layers, stored_with: layers, ..*self };
            if let Some(file) = earlier.cache()?.open_seen(&earlier.quick_digest()?.key()) {
                return Ok(later.iter().map(Layer::created).min().flatten().map(|created| (file, created)));
            }
        }
        Ok(None)
    }

    /// Also returns a time that is after the last change of a plain folder's files, and before their next.
    fn find_or_pack(&self) -> Result<(File, Duration)> {
        let (cache, quick) = (self.cache()?, self.quick_digest()?);
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let file = cache.open_seen(&quick.key()).map_or_else(|| self.pack_once(&cache, &quick), Ok)?;
        Ok((file, now.min(quick.last_change() + Duration::from_nanos(1))))
    }

    fn pack_once(&self, cache: &Cache, quick: &Digest) -> Result<File> {
        let _lock = cache.lock(&quick.key())?;
        if let Some(file) = cache.open_seen(&quick.key()) {
            return Ok(file);
        }
        let above = self.digest_of_left_out()?;
        [quick, &above].into_iter().for_each(Digest::wait_for_next_tick);
        let mut contents = self.new_digest(cache.limit);
        match self.left_out {
            [] => contents.add_tree(&self.config.root.path, Depth::Contents)?,
            _ => self.layers.iter().try_for_each(|layer| contents.add_tree(layer.path(), Depth::Contents))?,
        }
        let _lock = cache.lock(&contents.key())?;
        let (file, is_new) = match cache.open(&contents.key()) {
            Some(file) => (file, false),
            None => (self.pack(cache.new_file(contents.bytes)?)?, true),
        };
        // A root that changed meanwhile may not be what either key says. It runs, and nothing is remembered.
        if self.quick_digest()?.key() == quick.key() && self.digest_of_left_out()?.key() == above.key() {
            if is_new {
                cache.store(&contents.key(), &file)?;
            }
            cache.remember(&quick.key(), &contents.key());
        }
        Ok(file)
    }

    fn new_digest(&self, limit: u64) -> Digest<'a> {
        let mut digest = Digest::new(&self.config.linux, limit);
        if !self.left_out.is_empty() {
            digest.mark_as_lower_layers();
        }
        digest
    }

    /// A digest that is quick to take. Roots with the same one are the same, but not the other way round.
    fn quick_digest(&self) -> Result<Digest<'a>> {
        let mut digest = self.new_digest(u64::MAX);
        for layer in self.layers {
            match layer {
                Layer::Sealed(path) => digest.add_folder_alone(path)?,
                Layer::Own(path) => digest.add_tree(path, Depth::SmallContents)?,
                Layer::Plain(path) => digest.add_tree(path, Depth::Inodes)?,
            }
        }
        Ok(digest)
    }

    fn digest_of_left_out(&self) -> Result<Digest<'a>> {
        let mut digest = self.new_digest(u64::MAX);
        self.left_out.iter().try_for_each(|layer| digest.add_tree(layer.path(), Depth::Inodes)).map(|()| digest)
    }

    fn pack(&self, file: File) -> Result<File> {
        let (root, Self { left_out, layers, .. }) = (&self.config.root.path, *self);
        let device = rustix::fs::stat(root).map_err(cannot("pack", root))?.st_dev;
        let (mut tree, mut writer) = (Tree::default(), Writer::new(&file).map_err(cannot("pack", root))?);
        let own_from = left_out.first().and_then(Layer::created);
        let rules = RootRules { linux: &self.config.linux, device, left_out, layers, own_from };
        Copier::new(&mut tree, &mut writer, rules).copy(root, "/".as_ref())?;
        // Nobody may have it open for writing once it is stored.
        Ok(writer.finish(&tree).and_then(|_| File::open(descriptors::path(&file))).map_err(cannot("pack", root))?)
    }
}

struct RootRules<'a> {
    linux: &'a Linux,
    /// The root's own. What is mounted inside it is left out.
    device: u64,
    left_out: &'a [Layer],
    layers: &'a [Layer],
    /// A file that has changed since then is the container's. With `index=on`, `left_out` has only one of its names.
    own_from: Option<Duration>,
}

impl Rules for RootRules<'_> {
    const KEEPS_EXTENDED_ATTRIBUTES: bool = true;

    fn treatment(&self, path: &Path, status: &Stat) -> Treatment {
        let has_it =
            |layer: &Layer| layer.path().join(path.strip_prefix("/").unwrap_or(path)).symlink_metadata().is_ok();
        let is_folder = FileType::from_raw_mode(status.st_mode) == FileType::Directory;
        let changed =
            Duration::from_secs(status.st_ctime.try_into().unwrap_or(0)) + Duration::from_nanos(status.st_ctime_nsec);
        match () {
            () if !is_folder && self.own_from.is_some_and(|time| changed >= time) => Treatment::LeaveOut,
            () if self.left_out.iter().any(has_it) && !(is_folder && self.layers.iter().any(has_it)) => {
                Treatment::LeaveOut
            }
            () if status.st_dev == self.device => Treatment::Copy,
            () => Treatment::WithoutContents,
        }
    }

    fn owner(&self, status: &Stat) -> (u32, u32) {
        (inside(&self.linux.uid_mappings, status.st_uid), inside(&self.linux.gid_mappings, status.st_gid))
    }
}
